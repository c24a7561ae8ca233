//! Pausing ranks that wait for each other.
//!
//! A fast rank spends nearly all its time waiting for a slow one, so hardly any moment finds both idle. Here the fast
//! one keeps its gate closed, while those that are idle run on in short slices until its wait is over.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpunap_protocol::Result;
use gpunap_protocol::job::{Request, Sharing};

use super::{Job, Member};

/// How long a paused process waits for the others before it runs another slice.
const GRACE: Duration = Duration::from_millis(8);

/// Sends `request`, a pause, to every member, and gives out slices for as long as `patience`.
pub fn pause(job: &Job, request: &Request, patience: Duration) -> Vec<Result<Sharing>> {
    let deadline = Instant::now() + patience;
    // The number of members whose request has not been answered.
    let (unanswered, changed) = (Mutex::new(job.members.len()), Condvar::new());
    job.each(|member: &Member| {
        let mut slices = 0;
        loop {
            let outcome = member.ask(request);
            let mut count = unanswered.lock().unwrap_or_else(PoisonError::into_inner);
            *count -= 1;
            changed.notify_all();
            let waited = changed.wait_timeout_while(count, GRACE, |count| *count > 0);
            let (mut count, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if *count == 0 || outcome.is_err() || Instant::now() >= deadline {
                return outcome;
            }
            *count += 1;
            drop(count);
            // If this fails, so does the next pause.
            let _ = member.ask::<()>(&Request::Proceed);
            slices += 1;
            std::thread::sleep(Duration::from_micros(250 << (slices % 5)));
        }
    })
}

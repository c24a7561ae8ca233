//! Bringing processes to a standstill together.
//!
//! One may be waiting for GPU work that a paused one has yet to launch. So attempts are short at first, and all run on
//! between them.

use std::time::{Duration, Instant};

use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{Paused, Request};
use gpunap_protocol::{Failure, Kind, Result};
use parking_lot::{Condvar, Mutex};

use crate::group::Group;
use crate::member::Member;

/// How long a paused process waits for the others before it runs another slice.
pub const GRACE: Duration = Duration::from_millis(8);

/// Makes ever longer attempts until one does not time out, or `timeout` has passed. Each is given its number and its
/// time, and has to let everything run on if it fails.
pub fn in_rounds<T>(timeout: Duration, mut attempt: impl FnMut(u64, Duration) -> Result<T>) -> Result<T> {
    let (started, mut round) = (Instant::now(), 0);
    loop {
        let left = timeout.saturating_sub(started.elapsed());
        let patience = Duration::from_millis(250 << (round / 3).min(8)).min(left).max(Duration::from_millis(50));
        match attempt(round, patience) {
            Err(failure) if failure.kind == Kind::Timeout && started.elapsed() < timeout => {
                tracing::debug!(round, %failure, "no standstill yet");
            }
            outcome => return outcome,
        }
        round += 1;
        std::thread::sleep(Duration::from_millis(5 + 7 * (round % 5)));
    }
}

/// Pauses every member, or none. The answers are in the members' order.
pub fn pause(group: &Group, timeout: Duration, may_keep_context: bool) -> Result<Vec<Paused>> {
    in_rounds(timeout, |round, patience| match attempt(group, round, patience, may_keep_context) {
        Ok(Attempt::Paused(answers)) => Ok(Ok(answers)),
        Ok(Attempt::NotYet(failure)) => Err(failure),
        Err(failure) => Ok(Err(failure)),
    })?
}

/// How an attempt has ended that leaves room for another.
pub enum Attempt<T = ()> {
    /// All stand still.
    Paused(T),
    /// One was still at work, so all run on.
    NotYet(Failure),
}

/// One of the attempts of [`in_rounds`].
pub fn attempt(group: &Group, round: u64, patience: Duration, may_keep_context: bool) -> Result<Attempt<Vec<Paused>>> {
    let request = Request::Pause { timeout_ms: patience.as_millis() as u64, may_keep_context };
    // If an unpause fails, so does the next pause.
    let unpause = |member: &&Member, _| _ = member.ask::<()>(&Request::Unpause);
    let outcomes = stop_all(group.members.iter().collect(), round, patience, |member| member.ask(&request), unpause);
    let failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    let Some(worst) = failures.min_by_key(|failure| failure.kind == Kind::Timeout).cloned() else {
        return Ok(Attempt::Paused(outcomes.into_iter().flatten().collect()));
    };
    // A member that has been given up on cannot be asked again.
    if group.unpause().is_ok() && worst.kind == Kind::Timeout { Ok(Attempt::NotYet(worst)) } else { Err(worst) }
}

/// Whether those that are idle run on in slices in this round, until the others are idle too.
pub fn has_slices(round: u64) -> bool {
    round % 2 == 1
}

/// How long the slice with this number lasts.
pub fn slice(number: u32) -> Duration {
    Duration::from_micros(250 << (number % 5))
}

/// Stops processes at once, also ranks that wait for each other.
///
/// A fast rank spends nearly all its time waiting for a slow one, so hardly any moment finds both idle. In a round
/// with slices the fast one keeps its gate closed, while those that are idle run on until its wait is over.
pub(crate) fn stop_all<P: Send, T: Send>(
    processes: Vec<P>,
    round: u64,
    patience: Duration,
    stop: impl Fn(&P) -> Result<T> + Sync,
    let_run: impl Fn(&P, T) + Sync,
) -> Vec<Result<T>> {
    if !has_slices(round) {
        return in_parallel(processes, usize::MAX, |process| stop(&process));
    }
    let deadline = Instant::now() + patience;
    // The number of processes that have not answered.
    let (unanswered, changed) = (Mutex::new(processes.len()), Condvar::new());
    in_parallel(processes, usize::MAX, |process| {
        let mut slices = 0;
        loop {
            let outcome = stop(&process);
            let mut count = unanswered.lock();
            *count -= 1;
            changed.notify_all();
            changed.wait_while_for(&mut count, |count| *count > 0, GRACE);
            if *count == 0 || outcome.is_err() || Instant::now() >= deadline {
                return outcome;
            }
            *count += 1;
            drop(count);
            let_run(&process, outcome?);
            slices += 1;
            std::thread::sleep(slice(slices));
        }
    })
}

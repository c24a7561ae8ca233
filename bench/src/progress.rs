//! The step that a run is at: a line on stderr, and a time limit.
//!
//! Waits for commands and answers have limits of their own. This one is for whatever else may hang, such as CRIU or
//! a disk.

use std::cell::RefCell;
use std::io::Write;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

/// How long a step has to fail once its workloads are gone.
const GRACE: Duration = Duration::from_secs(30);

pub struct Progress {
    /// `None` where no time is to be shown.
    began: Option<Instant>,
    step: RefCell<String>,
    watchdog: Sender<(String, Duration)>,
}

impl Progress {
    pub fn new(timed: bool) -> Self {
        let (watchdog, steps) = mpsc::channel();
        std::thread::spawn(move || {
            let stuck = watch(&steps, GRACE, |step, limit| {
                note(format_args!("{step}: not done after {} s; killing the workloads", limit.as_secs()));
                crate::job::kill_all();
            });
            if let Some(step) = stuck {
                note(format_args!("gpunap: the benchmark is stuck in {step}"));
                std::process::exit(1);
            }
        });
        Self { began: timed.then(Instant::now), step: RefCell::default(), watchdog }
    }

    /// Begins a step of `what`, which lasts until the next one begins.
    pub fn begin(&self, what: &str, step: &str, limit: Duration) {
        let line = format!("{what}: {step}");
        let clock = self.began.map(|began| format!("[{:4} s] ", began.elapsed().as_secs()));
        note(format_args!("{}{line}", clock.unwrap_or_default()));
        self.step.replace(step.into());
        let _ = self.watchdog.send((line, limit));
    }

    /// Keeps failures from being put down to the current step.
    pub fn forget(&self) {
        self.step.take();
    }

    /// A failure, with the name of the current step.
    pub fn blame(&self, cause: &str) -> String {
        match self.step.borrow().as_str() {
            "" => cause.into(),
            step => format!("{step}: {cause}"),
        }
    }
}

fn note(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Calls `overdue` for each step that outlasts its limit, and returns the first that also outlasts `grace`.
fn watch(
    steps: &Receiver<(String, Duration)>,
    grace: Duration,
    mut overdue: impl FnMut(&str, Duration),
) -> Option<String> {
    let (mut step, mut limit) = steps.recv().ok()?;
    loop {
        let mut next = steps.recv_timeout(limit);
        if next == Err(RecvTimeoutError::Timeout) {
            overdue(&step, limit);
            next = steps.recv_timeout(grace);
        }
        (step, limit) = match next {
            Ok(next) => next,
            Err(RecvTimeoutError::Timeout) => return Some(step),
            Err(RecvTimeoutError::Disconnected) => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overdue_step_is_named_and_only_one_that_stays_stuck_ends_the_run() {
        let (sender, steps) = mpsc::channel();
        let begin = |step: &str| sender.send((step.to_owned(), Duration::ZERO)).unwrap();
        begin("quick");
        begin("slow");
        let mut named = Vec::new();
        let stuck = watch(&steps, Duration::ZERO, |step, _| {
            named.push(step.to_owned());
            if step == "slow" {
                begin("stuck");
            }
        });
        assert_eq!(named, ["slow", "stuck"]);
        assert_eq!(stuck.as_deref(), Some("stuck"));

        begin("last");
        drop(sender);
        assert_eq!(watch(&steps, Duration::ZERO, |step, _| panic!("{step} has ended")), None);
    }
}

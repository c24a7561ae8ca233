//! Notices a CRIU that would wait for ever.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use crate::{Pid, proc, spawn};

pub(crate) const LOOK: Duration = Duration::from_secs(1);

/// Frees a dumping CRIU that waits for a process which has been killed, until the result is dropped.
///
/// CRIU waits for a process's main thread. The kernel reports that thread's death only after the other threads have
/// been collected, which is up to their tracer: CRIU itself. So it waits for ever, and the job can never be reaped.
pub(crate) fn watch_dump(criu: Pid) -> Sender<()> {
    let (watching, ended) = mpsc::channel();
    let _ = thread::Builder::new().name("watch-criu".into()).spawn(move || {
        while ended.recv_timeout(LOOK) == Err(RecvTimeoutError::Timeout) {
            if is_stuck(criu) {
                // CRIU takes this for its own timeout: it gives up, and lets the other processes go unharmed.
                let _ = spawn::kill(criu, libc::SIGALRM);
            }
        }
    });
    watching
}

fn is_stuck(criu: Pid) -> bool {
    let is_its_zombie =
        |pid| proc::status(pid).is_some_and(|status| status.tracerpid == criu && status.state.starts_with('Z'));
    proc::text(format!("/proc/{criu}/syscall")).starts_with(&format!("{} ", libc::SYS_wait4))
        && proc::all().any(is_its_zombie)
}

/// Follows a restore from look to look.
pub(crate) struct Progress {
    looks: u64,
    /// For how many looks all its threads have slept, and the processor time that they had then.
    asleep: (u64, u64),
    limit: u64,
}

/// How a restore is getting on.
pub(crate) enum Verdict {
    Fine,
    /// The user should hear this.
    Slow(String),
    /// It should be ended for this reason.
    Stuck(String),
}

impl Progress {
    /// A restore in which nothing has stirred for `limit` is stuck.
    pub fn new(limit: Duration) -> Self {
        Self { looks: 0, asleep: (0, 0), limit: (limit.as_secs() / LOOK.as_secs()).max(2) }
    }

    /// Call it every [`LOOK`] with CRIU's processes and the job's.
    pub fn look(&mut self, processes: &[Pid]) -> Verdict {
        const REPORT_EVERY: u64 = 20;
        let threads: Vec<_> = processes.iter().flat_map(|&pid| gpunap_os::process::threads(pid as u32)).collect();
        let time = threads.iter().map(|thread| thread.utime + thread.stime).sum();
        let in_state = |state| threads.iter().find(|thread| thread.state == state);
        let stirs = time != self.asleep.1 || in_state('R').or(in_state('D')).is_some();
        (self.looks, self.asleep) = (self.looks + 1, (if stirs { 0 } else { self.asleep.0 + 1 }, time));
        let waits = |thread: Pid| (thread, proc::text(format!("/proc/{thread}/wchan")));
        let describe = |(thread, place)| format!("{} waits in the kernel's {place}", proc::describe(thread));
        if self.asleep.0 >= self.limit {
            // The others wait on a futex for the one that is stuck.
            let first = processes.iter().rev().map(|&pid| waits(pid)).find(|(_, place)| !place.contains("futex"));
            let seconds = self.asleep.0 * LOOK.as_secs();
            Verdict::Stuck(format!(
                "it made no progress for {seconds} s{}",
                first.map(|it| format!(": {}", describe(it))).unwrap_or_default()
            ))
        } else if self.looks.is_multiple_of(REPORT_EVERY) {
            let blocked = in_state('D').map(|thread| format!("; {}", describe(waits(thread.pid))));
            Verdict::Slow(format!(
                "CRIU is still restoring the job after {} s{}",
                self.looks * LOOK.as_secs(),
                blocked.unwrap_or_default()
            ))
        } else {
            Verdict::Fine
        }
    }
}

//! Frees a dumping CRIU that waits for a process which has been killed.
//!
//! CRIU waits for a process's main thread. The kernel reports that thread's death only after the other threads have
//! been collected, which is up to their tracer: CRIU itself. So it waits for ever, and the job can never be reaped.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use crate::{Pid, procfs, spawn};

const LOOK: Duration = Duration::from_secs(1);

/// Watches a CRIU until the result is dropped.
pub(crate) fn watch(criu: Pid) -> Sender<()> {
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
    let is_its_corpse = |pid| {
        let status = procfs::text(format!("/proc/{pid}/status"));
        procfs::value(&status, "TracerPid") == Some(&criu.to_string())
            && procfs::value(&status, "State").is_some_and(|state| state.starts_with('Z'))
    };
    procfs::text(format!("/proc/{criu}/syscall")).starts_with(&format!("{} ", libc::SYS_wait4))
        && procfs::numbered("/proc").any(is_its_corpse)
}

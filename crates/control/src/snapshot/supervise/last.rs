//! The snapshot that answers a warning. A warning comes once, so no passing obstacle may cost it.

use std::time::{Duration, Instant};

use gpunap_protocol::job::State;
use gpunap_protocol::{Kind, Result};

use crate::job::Job;
use crate::resume::Resume;
use crate::suspend::Suspend;

/// How often a failure is tried again that may come from the warning itself, or from a process that starts or ends.
const RETRIES: u32 = 2;

/// Calls `take` until it works, for as long as `timeout`. A suspended job is resumed for it, and suspended again if
/// there is no snapshot after all.
pub fn insist<T>(job: &Job, timeout: Duration, mut take: impl FnMut() -> Result<T>) -> Result<T> {
    let (started, mut pause, mut retries, mut resumed) = (Instant::now(), Duration::from_millis(50), 0, false);
    let failure = loop {
        // The first pause lets the job's processes get over the signal, so that none is saved with it.
        std::thread::sleep(pause);
        let left = timeout.saturating_sub(started.elapsed());
        let mut attempt = || {
            if job.status().is_ok_and(|all| all.processes.iter().any(|it| it.status.state == State::Suspended)) {
                job.host.note(&"resuming the job for its snapshot");
                job.resume(&Resume { wait: left, timeout, ..Resume::default() })?;
                resumed = true;
            }
            take()
        };
        let failure = match attempt() {
            Ok(taken) => return Ok(taken),
            Err(failure) => failure,
        };
        let may_pass = match failure.kind {
            Kind::Busy => !left.is_zero() || retries < RETRIES,
            Kind::NoJob | Kind::WrongState | Kind::Failed => retries < RETRIES,
            _ => false,
        };
        if !may_pass || job.live_pid().is_err() {
            break failure;
        }
        tracing::info!(%failure, "trying the snapshot again");
        retries += u32::from(failure.kind != Kind::Busy || left.is_zero());
        pause = (pause * 2).min(Duration::from_secs(2));
    };
    Err(match resumed.then(|| job.suspend(&Suspend::default())) {
        Some(Ok(_)) => failure.and("it has been suspended again"),
        Some(Err(second)) => failure.and(format_args!("it could not be suspended again: {second}")),
        None => failure,
    })
}

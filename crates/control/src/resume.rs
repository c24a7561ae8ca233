//! Resuming a job.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_protocol::job::ResumeOptions;
use gpunap_protocol::{Kind, Result};

use crate::group::Group;
use crate::guard::Purpose;
use crate::host::Host;
use crate::job::{DEFAULT_TIMEOUT, Job};
use crate::operation::Operation;
use crate::report::Report;

/// How to resume.
#[derive(Clone, Debug)]
pub struct Resume {
    /// Prove that every chunk is as it was.
    pub check: bool,
    /// Give the host copy back.
    pub drop_cache: bool,
    /// Go ahead despite a failed check, shared memory that is lost, or too little room for the driver's state.
    pub force: bool,
    /// How long to wait for the GPU to have room.
    pub wait: Duration,
    /// How long to wait for other commands, for neighbours, and for a process that makes no progress.
    pub timeout: Duration,
}

impl Default for Resume {
    fn default() -> Self {
        Self { check: false, drop_cache: false, force: false, wait: Duration::ZERO, timeout: DEFAULT_TIMEOUT }
    }
}

impl Job {
    /// Brings the job back to the GPU. After a failure it is suspended as before, or the failure says where it is.
    pub fn resume(&self, how: &Resume) -> Result<Report> {
        let started = Instant::now();
        resume(&self.host, self.group()?, how, started)
    }

    /// Resumes the job's root alone, with the processes that share its GPU memory, wherever they are.
    pub fn resume_with_peers(&self, how: &Resume) -> Result<Report> {
        let started = Instant::now();
        resume(&self.host, Group::around(self.live_pid()?)?, how, started)
    }
}

fn resume(host: &Arc<dyn Host>, group: Group, how: &Resume, started: Instant) -> Result<Report> {
    let Resume { check, drop_cache, force, wait, timeout } = *how;
    let mut operation = Operation::begin(host, group, Purpose::Resume { force }, timeout, started)?;
    let loaded = operation.load(ResumeOptions { check, drop_cache, force, room_checked: false }, wait);
    match loaded.and_then(|parts| operation.unpause().map(|()| parts)) {
        Ok(parts) => Ok(operation.report("resumed", parts)),
        Err(failure) if failure.kind == Kind::NoGpuMemory => Err(failure.and("the job stays suspended")),
        Err(failure) => Err(operation.aftermath(failure, "the job runs on")),
    }
}

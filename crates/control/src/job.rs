//! The handle on a job. Its operations are in the modules that are named after them.

use std::sync::Arc;
use std::time::Duration;

use gpunap_os::process::ProcessId;
use gpunap_protocol::job::Request;
use gpunap_protocol::{Kind, Result, keeper};
use serde::de::DeserializeOwned;

use crate::group::{self, Group};
use crate::host::Host;

/// How long an operation waits for a job, unless it is told otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A process and all below it. The handle holds nothing of the job's, so it can be kept for as long as that lives.
#[derive(Clone)]
pub struct Job {
    pub(crate) host: Arc<dyn Host>,
    root: ProcessId,
}

impl Job {
    /// The job whose root has this pid. It need not use CUDA yet.
    pub fn new(host: &Arc<dyn Host>, pid: u32) -> Result<Self> {
        Ok(Self { host: host.clone(), root: group::check_owner(pid)? })
    }

    /// The pid of its root.
    pub fn pid(&self) -> u32 {
        self.root.pid
    }

    /// The pid of its root, unless that has ended and the pid may be another's.
    pub(crate) fn live_pid(&self) -> Result<u32> {
        let ended = || Kind::NoJob.because(format_args!("process {} has ended", self.pid()));
        self.root.is_alive().then_some(self.pid()).ok_or_else(ended)
    }

    /// Connects to its CUDA processes as they are now.
    pub(crate) fn group(&self) -> Result<Group> {
        Group::find(self.live_pid()?)
    }

    /// Puts a question to each of its CUDA processes. The answers come with the pids.
    pub fn ask<T: DeserializeOwned + Send>(&self, question: &Request, timeout: Duration) -> Result<Vec<(u32, T)>> {
        let mut group = self.group()?;
        group.set_timeout(timeout);
        group.all(|member| member.ask(question))
    }

    /// Has its keepers give up their own GPU memory until they next need it.
    pub fn release_keeper(&self) -> Result<()> {
        let mut group = self.group()?;
        group.set_timeout(DEFAULT_TIMEOUT);
        group.all(|member| member.keeper()?.ask::<()>(&keeper::Request::Release)).map(drop)
    }
}

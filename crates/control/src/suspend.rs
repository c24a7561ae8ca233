//! Suspending a job.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpunap_protocol::job::{Request, State, SuspendOptions};
use gpunap_protocol::{Kind, Result};

use crate::group::Group;
use crate::guard::{Contexts, Purpose};
use crate::job::{DEFAULT_TIMEOUT, Job};
use crate::operation::Operation;
use crate::report::Report;

/// How to suspend.
#[derive(Clone, Debug)]
pub struct Suspend {
    /// Whether the contexts leave the GPU too.
    pub contexts: Contexts,
    /// Copy everything, also zeros and unchanged chunks.
    pub full: bool,
    /// Have the next resume prove that every chunk is as it was.
    pub check: bool,
    /// Keep the data in an unnamed file in this folder, not in memory.
    pub to: Option<PathBuf>,
    /// How long to wait for GPU work to end, and for a process that makes no progress.
    pub timeout: Duration,
}

impl Default for Suspend {
    fn default() -> Self {
        Self { contexts: Contexts::default(), full: false, check: false, to: None, timeout: DEFAULT_TIMEOUT }
    }
}

impl Suspend {
    /// Whether this takes a group off the GPU, or further away.
    pub(crate) fn purpose(&self, group: &Group) -> Purpose {
        let frees = self.contexts == Contexts::Free && group.members.iter().any(|member| member.status.context_stays);
        let is_suspended = group.members.iter().all(|member| member.status.state == State::Suspended);
        match (frees || self.to.is_some()) && is_suspended {
            true => Purpose::Sink(if frees { Contexts::Free } else { Contexts::Keep }),
            false => Purpose::Suspend(self.contexts),
        }
    }

    pub(crate) fn options(&self) -> SuspendOptions {
        SuspendOptions { full: self.full, check: self.check, streaming: true, ..SuspendOptions::default() }
    }
}

impl Job {
    /// Moves the job's GPU state to the host. After a failure it runs on, or the failure says where it is.
    ///
    /// A job that is suspended already goes further: [`Contexts::Free`] frees the contexts that it has kept, and
    /// [`Suspend::to`] moves its data to disk.
    pub fn suspend(&self, how: &Suspend) -> Result<Report> {
        self.with_host_memory(|| self.suspend_once(how))
    }

    fn suspend_once(&self, how: &Suspend) -> Result<Report> {
        let started = Instant::now();
        let folder = how.to.as_deref().map(open_folder).transpose()?;
        let group = self.group()?;
        let purpose = how.purpose(&group);
        let mut operation = Operation::begin(&self.host, group, purpose, how.timeout, started)?;
        let folder = folder.as_ref().map(File::as_fd);
        if let Purpose::Sink(contexts) = purpose {
            return sink(&mut operation, contexts, folder).map_err(|failure| failure.and("the job stays suspended"));
        }
        match operation.pause().and_then(|()| operation.unload(&how.options(), folder)) {
            Ok(parts) => Ok(operation.report("suspended", parts)),
            Err(failure) => Err(operation.roll_back(failure, "the job runs on")),
        }
    }
}

pub(crate) fn sink(operation: &mut Operation, contexts: Contexts, folder: Option<BorrowedFd>) -> Result<Report> {
    let free_context = contexts == Contexts::Free;
    if free_context {
        operation.hold_neighbours(Default::default())?;
    }
    let parts = operation.group.all(|member| member.ask_with(&Request::Sink { free_context }, folder))?;
    Ok(operation.report("suspended", parts))
}

pub(crate) fn open_folder(path: &Path) -> Result<File> {
    gpunap_os::files::private_folder(path)
        .map_err(|error| Kind::Failed.because(format_args!("cannot use {} as a folder: {error}", path.display())))
}

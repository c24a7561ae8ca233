//! The job's root process, a child of the supervisor.

use std::process::{Child, ExitStatus};
use std::sync::Arc;

use gpunap_criu::{Forwarding, Pid, Restored};
use gpunap_os::process;
use gpunap_protocol::Result;
use rustix::process::WaitOptions;

use crate::snapshot::stores::criu_failure;
use crate::snapshot::take::kill_tree;

/// See the module.
pub enum Root {
    Started(Child),
    Restored(Box<Restored>),
}

/// Has the job's orphans come to this process, and lets it wait for children even if it began with `SIGCHLD` ignored.
pub fn adopt_orphans() -> Result<()> {
    signal_hook::flag::register(libc::SIGCHLD, Arc::default())?;
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid())).map_err(std::io::Error::from)?)
}

impl Root {
    pub fn pid(&self) -> u32 {
        match self {
            Self::Started(child) => child.id(),
            Self::Restored(restored) => restored.root() as u32,
        }
    }

    pub fn forward_signals(&self, except: &[i32]) -> Result<Forwarding> {
        match self {
            Self::Started(child) => Ok(Forwarding::to_child(child.id() as Pid, except)?),
            Self::Restored(restored) => restored.forward_signals(except).map_err(criu_failure),
        }
    }

    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        match self {
            Self::Started(child) => Ok(child.try_wait()?),
            Self::Restored(restored) => restored.try_wait().map_err(criu_failure),
        }
    }

    /// Collects the orphans that have ended.
    pub fn reap_orphans(&self) {
        let orphans = process::children(std::process::id()).into_iter().filter(|&pid| pid != self.pid());
        for pid in orphans.filter_map(|pid| rustix::process::Pid::from_raw(pid as i32)) {
            let _ = rustix::process::waitpid(Some(pid), WaitOptions::NOHANG);
        }
    }

    /// Ends what a crashed root has left behind, which would hold its successor's GPU memory, ports and pids.
    pub fn clear_up(mut self) {
        if let Self::Restored(restored) = &mut self {
            let _ = restored.kill();
        }
        kill_tree(std::process::id());
        self.reap_orphans();
    }
}

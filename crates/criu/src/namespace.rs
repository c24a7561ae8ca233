//! A pid namespace for a job whose pids are taken, or that has a network of its own.
//!
//! The job's root is the caller's own child there too, so the namespace's init has nothing to report and can be a
//! shell loop: it reaps orphans, and ends when it is alone.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::path::Path;
use std::thread;

use gpunap_os::process;

use crate::error::{Context, Result};
use crate::spawn::{self, Place};
use crate::{Pid, proc};

const INIT: &str = "PATH=$PATH:/usr/bin:/bin; read -r _; while kill -0 -1; do sleep 1; done";

const NAME: &str = "gpunap-init";

/// Whether a process is the init of such a namespace, or its pause. It outlasts a job whose end nobody collects.
pub fn is_init(pid: Pid) -> bool {
    let is_it = |pid| process::command(pid).last().is_some_and(|name| name == NAME);
    is_it(pid as u32)
        || process::command(pid as u32) == ["sleep", "1"] && process::parent(pid as u32).is_some_and(is_it)
}

#[derive(Debug)]
pub(crate) struct Namespace {
    pub init: Pid,
    /// While this is open, the init waits for the job to arrive.
    hold: Option<PipeWriter>,
}

impl Namespace {
    /// Creates a namespace that gives out only pids above `last_pid`, in the network of the process `network`.
    pub fn create(last_pid: Pid, network: Option<Pid>) -> Result<Self> {
        let create = || {
            let (held, hold) = io::pipe()?;
            let null = File::options().write(true).open("/dev/null")?;
            let arguments = ["-c", INIT, NAME].map(Into::into);
            let descriptors = [held.as_fd(), null.as_fd(), null.as_fd()];
            let init = spawn::spawn(Path::new("/bin/sh"), &arguments, &descriptors, Place::Init { last_pid, network })?;
            Ok(Self { init, hold: Some(hold) })
        };
        create().cannot(|| "create a pid namespace for the job".into())
    }

    /// Lets the namespace end with its last process.
    pub fn release(&mut self) {
        self.hold = None;
    }

    /// Each process's pid inside the namespace and outside it.
    pub fn members(&self) -> Vec<(Pid, Pid)> {
        let Some(identity) = proc::namespace(self.init, "pid") else { return Vec::new() };
        let inside = proc::all().filter(|&pid| pid != self.init && proc::namespace(pid, "pid") == Some(identity));
        inside.filter_map(|pid| Some((proc::own_id(pid)?, pid))).collect()
    }

    /// Kills everything inside.
    pub fn kill(&self) {
        let _ = spawn::kill(self.init, libc::SIGKILL);
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // The init outlives the job's last process, which may be far off.
        let init = self.init;
        let _ = thread::Builder::new().name("reap-init".into()).spawn(move || spawn::wait(init));
    }
}

//! A restored job, as its parent sees it.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::error::{Context, Result};
use crate::files::Applied;
use crate::namespace::Namespace;
use crate::signals::Forwarding;
use crate::tree::Tree;
use crate::{Pid, proc, spawn};

/// A process of a restored job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RestoredProcess {
    /// Its pid as the caller of the dump saw it.
    pub dumped_pid: Pid,
    /// Its pid as it sees it itself.
    pub own_pid: Pid,
    /// Its pid as the caller of the restore sees it.
    pub pid: Pid,
}

/// A running job whose root is a child of this process. Dropping this leaves it running.
#[derive(Debug)]
pub struct Restored {
    processes: Vec<RestoredProcess>,
    handles: Vec<Handle>,
    /// The job is in a session of its own, so the caller's terminal sends it no signals.
    detached: bool,
    namespace: Option<Namespace>,
    status: Option<ExitStatus>,
    pub(crate) notes: Vec<String>,
    pub(crate) applied: Applied,
}

/// What is known of a job when CRIU has made it, and before it runs.
pub(crate) struct Launched {
    handles: Vec<Handle>,
    notes: Vec<String>,
}

impl Launched {
    pub fn new(pids: impl Iterator<Item = Pid>, notes: Vec<String>) -> Self {
        Self { handles: pids.filter_map(Handle::open).collect(), notes }
    }
}

impl Restored {
    /// `locate` gives the caller's pid for a process's own, and must know the root.
    pub(crate) fn new(
        tree: &Tree,
        locate: impl Fn(Pid) -> Option<Pid>,
        detached: bool,
        namespace: Option<Namespace>,
        Launched { mut handles, notes }: Launched,
    ) -> Self {
        let located = tree.processes.iter().filter_map(|process| {
            Some(RestoredProcess { dumped_pid: process.pid, own_pid: process.own_pid, pid: locate(process.own_pid)? })
        });
        let processes: Vec<_> = located.collect();
        handles.retain(|handle| processes.iter().any(|process| process.pid == handle.pid));
        Self { processes, handles, detached, namespace, status: None, notes, applied: Applied::default() }
    }

    /// The root's pid as the caller sees it.
    pub fn root(&self) -> Pid {
        self.processes[0].pid
    }

    /// The processes, the root first. One that exited at once may be missing.
    pub fn processes(&self) -> &[RestoredProcess] {
        &self.processes
    }

    /// The pid, as the caller sees it, of the process that the caller of the dump knew as `dumped_pid`.
    pub fn pid_of(&self, dumped_pid: Pid) -> Option<Pid> {
        self.processes.iter().find(|process| process.dumped_pid == dumped_pid).map(|process| process.pid)
    }

    /// Whether the job runs in a new pid namespace.
    pub fn in_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    /// What was done to the job and its files that the user should hear of, a line each.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Sends a signal to the root, unless it has been waited for.
    pub fn signal(&self, signal: c_int) -> Result<()> {
        if self.status.is_some() {
            return Ok(());
        }
        spawn::kill(self.root(), signal).cannot(|| format!("send signal {signal} to process {}", self.root()))
    }

    /// Until the result is dropped, passes on what this process receives from `kill` or its terminal: hang-up,
    /// interrupt, quit, terminate, the user signals, window changes and Ctrl-Z. The signals in `except` are left alone.
    pub fn forward_signals(&self, except: &[c_int]) -> Result<Forwarding> {
        Forwarding::start(self.root(), self.detached, except).cannot(|| "forward signals to the job".into())
    }

    /// Waits for the root to end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        loop {
            if let Some(status) = self.collect(0)? {
                return Ok(status);
            }
        }
    }

    /// The root's exit status, if it has ended.
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        self.collect(libc::WNOHANG)
    }

    /// The exit status of the process that the caller of the dump knew as `dumped_pid`, once it has been waited for.
    /// Before Linux 6.15 only the root's is known.
    pub fn status_of(&self, dumped_pid: Pid) -> Option<ExitStatus> {
        match self.pid_of(dumped_pid)? {
            pid if pid == self.root() => self.status,
            pid => self.handles.iter().find(|handle| handle.pid == pid)?.status(),
        }
    }

    fn collect(&mut self, flags: c_int) -> Result<Option<ExitStatus>> {
        if self.status.is_none() {
            self.status = spawn::reap(self.root(), flags).cannot(|| format!("wait for process {}", self.root()))?;
        }
        Ok(self.status)
    }

    /// Kills the restored processes and their descendants, also after the root has ended, and waits until they have
    /// let go of their files and ports. Returns the root's exit status.
    pub fn kill(&mut self) -> Result<ExitStatus> {
        if let Some(namespace) = &self.namespace {
            self.handles.extend(namespace.members().into_iter().filter_map(|(_, pid)| Handle::open(pid)));
            namespace.kill();
        }
        // Each process is stopped before its children are listed, so that it adds none.
        let mut next = 0;
        while let Some(handle) = self.handles.get(next) {
            next += 1;
            if handle.signal(Signal::STOP) {
                let mut found = proc::tree(handle.pid).split_off(1);
                found.retain(|pid| self.handles.iter().all(|known| known.pid != *pid || !known.signal(Signal::STOP)));
                self.handles.extend(found.into_iter().filter_map(Handle::open));
            }
        }
        self.handles.iter().for_each(|handle| _ = handle.signal(Signal::KILL));
        self.signal(libc::SIGKILL)?;
        let status = self.wait();
        self.handles.drain(..).for_each(Handle::wait);
        status
    }

    /// Kills a job that could not be made whole, and puts the files back as the restore found them. The error
    /// says which it could not, and where it has kept what they have received meanwhile.
    pub fn roll_back(mut self) -> Result<()> {
        self.kill()?;
        self.applied.roll_back()
    }
}

/// A reference to a process that does not pass to another when its pid does.
#[derive(Debug)]
struct Handle {
    pid: Pid,
    descriptor: OwnedFd,
}

impl Handle {
    fn open(pid: Pid) -> Option<Self> {
        Some(Self { pid, descriptor: pidfd_open(rustix::process::Pid::from_raw(pid)?, PidfdFlags::empty()).ok()? })
    }

    /// Returns whether the process was there to get it.
    fn signal(&self, signal: Signal) -> bool {
        pidfd_send_signal(&self.descriptor, signal).is_ok()
    }

    fn status(&self) -> Option<ExitStatus> {
        // SAFETY: the struct is plain numbers.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        info.mask = libc::PIDFD_INFO_EXIT.into();
        // SAFETY: the request is that for this struct, which outlives the call. rustix does not have it.
        let is_told = unsafe { libc::ioctl(self.descriptor.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) } == 0;
        (is_told && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0).then(|| ExitStatus::from_raw(info.exit_code))
    }

    fn wait(self) {
        let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None));
    }
}

//! Has CRIU restore the processes, in the caller's pid namespace or a new one, and completes them before they run.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::path::Path;

use gpunap_os::namespace::is_rootless;
use gpunap_os::process;
use rustix::process::{WaitId, WaitIdOptions, waitid};

use crate::error::{Context, Error, Result};
use crate::files::sqlite::Moved;
use crate::images::{Files, Image, core, ids, pstree};
use crate::kernel_files::{self, Postponed};
use crate::namespace::Namespace;
use crate::restored::{Launched, Restored};
use crate::spawn::{self, Place};
use crate::stuck::{Progress, Verdict};
use crate::tool::{Criu, Log};
use crate::tree::{Process, Tree};
use crate::worker::Worker;
use crate::{Pid, explain, proc, rootless, settings};

/// CRIU's log in a restore's work directory.
pub const RESTORE_LOG: &str = "restore.log";

/// A file in a restore's work directory, written before the job runs. It names the root or its pid namespace's init, so
/// that another process can end the job if the caller dies.
pub const RESTORE_PID_FILE: &str = "restored.pid";

/// Words in CRIU's errors that mean a pid was taken after all.
const PID_TAKEN: [&str; 5] =
    ["Can't fork for", "Unable to create a thread", "do not match expected", "Thread pid mismatch", "intersects with"];

/// CRIU lets the threads go one by one, and fails with these words if the first ends its process before the last is free.
pub(crate) const ENDED_EARLY: &str = "Unable to detach";

/// A restore whose files are in place.
pub(crate) struct Launch<'a> {
    pub criu: &'a Criu,
    pub tree: &'a Tree,
    pub images: &'a Path,
    /// The images as CRIU is to see them, except `processes` and `files`.
    pub overlay: &'a Path,
    pub processes: &'a Image,
    pub files: &'a Files,
    pub work: &'a Path,
    /// The job's three streams, and whatever CRIU should keep open.
    pub held: &'a [BorrowedFd<'a>],
    pub notify: &'a dyn Fn(&str),
    /// A process whose network the job is to have. It then gets a pid namespace too.
    pub network: Option<Pid>,
    /// Prepares the mounts of a new pid namespace, whose init it is given.
    pub furnish: &'a dyn Fn(Pid) -> Result<()>,
    /// Keeps the processes stopped until CRIU has ended. They can notice that, so it is only for a second attempt.
    pub holds_back: bool,
}

impl Launch<'_> {
    pub fn run(&self) -> Result<Restored> {
        let outcome = self.in_place().and_then(|restored| restored.map_or_else(|| self.in_namespace(), Ok));
        outcome.map_err(|error| explain::restore(error, self.tree))
    }

    fn root(&self) -> Pid {
        self.tree.processes[0].own_pid
    }

    /// Restores into the caller's pid namespace; `None` if a pid is taken.
    fn in_place(&self) -> Result<Option<Restored>> {
        let mut processes = self.processes.clone();
        let (session, group) = (spawn::session(), spawn::group());
        let exists = |target| !spawn::kill(target, 0).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH));
        if self.network.is_some()
            || session == 0
            || group == 0
            || ids(&processes).any(|id| id == session || exists(id) || exists(-id))
        {
            return Ok(None);
        }
        // The job joins the caller's session and group, and so its terminal, unless it led a session of its own.
        let detached = processes.entries[0].number(pstree::SESSION) == self.root() as u64;
        if !detached {
            move_root(&mut processes, pstree::SESSION, session);
            move_root(&mut processes, pstree::GROUP, group);
        }
        match self.attempt(&processes, None, &mut Vec::new()) {
            Ok(launched) => Ok(Some(Restored::new(self.tree, Some, detached, None, launched))),
            Err(error) => {
                reap_failed(self.root());
                match &error {
                    Error::Failed { cause, .. } if PID_TAKEN.iter().any(|words| cause.contains(words)) => Ok(None),
                    _ => Err(error),
                }
            }
        }
    }

    fn in_namespace(&self) -> Result<Restored> {
        tracing::info!("restoring the job in a new pid namespace");
        let (mut processes, root) = (self.processes.clone(), self.root());
        // CRIU moves the job into its own new session, in which the root leads a group that signals can be sent to.
        move_root(&mut processes, pstree::GROUP, root);
        let leaders =
            processes.entries.iter().flat_map(|entry| [pstree::GROUP, pstree::SESSION].map(|f| entry.number(f)));
        let last_pid = ids(&processes).chain(leaders.map(|id| id as Pid)).max().unwrap_or(root);
        let mut namespace = Namespace::create(last_pid, self.network)?;
        let pid_file = self.work.join(RESTORE_PID_FILE);
        fs::write(&pid_file, namespace.init.to_string()).cannot(|| format!("write {}", pid_file.display()))?;
        // A job that has ended by now shows no namespace any more.
        let mut members = Vec::new();
        let outcome =
            (self.furnish)(namespace.init).and_then(|()| self.attempt(&processes, Some(&namespace), &mut members));
        members.extend(namespace.members());
        let outside = |own_pid| members.iter().find(|(inside, _)| *inside == own_pid).map(|(_, outside)| *outside);
        let lost = || Err(io::Error::from(ErrorKind::NotFound)).cannot(|| "find the restored job".into());
        let launched = outcome.and_then(|it| outside(root).map_or_else(lost, |_| Ok(it))).inspect_err(|_| {
            namespace.kill();
            outside(root).into_iter().for_each(reap_failed);
        })?;
        namespace.release();
        Ok(Restored::new(self.tree, outside, true, Some(namespace), launched))
    }

    /// Runs CRIU. `restored` gets each process's own pid and the caller's for it.
    fn attempt(
        &self,
        processes: &Image,
        namespace: Option<&Namespace>,
        restored: &mut Vec<(Pid, Pid)>,
    ) -> Result<Launched> {
        let mut files = self.files.clone();
        let postponed = kernel_files::adapt(&mut files, self.tree, &ids(processes).collect(), namespace.is_some());
        files.write(self.overlay)?;
        processes.write(self.overlay)?;
        let mut arguments = vec![OsString::from("--skip-file-rwx-check")];
        if namespace.is_none() {
            let pid_file = self.work.join(RESTORE_PID_FILE);
            let _ = fs::remove_file(&pid_file);
            arguments.extend(["--pidfile".into(), pid_file.into()]);
        }
        let log = Log::of_restore(self.work.join(RESTORE_LOG))?;
        let clocks = is_rootless().then(|| rootless::clock_offsets(self.images, self.root())).transpose()?;
        let place = match (namespace, &clocks) {
            (Some(namespace), Some(clocks)) => Place::BesideWithClocks(namespace.init, clocks),
            (Some(namespace), None) => Place::Beside(namespace.init),
            (None, _) => Place::CallersGroup,
        };
        let mut worker = Worker::restore(self.criu, self.overlay, log, &arguments, self.held, place)?;

        let members = || match namespace {
            Some(namespace) => namespace.members(),
            None if is_child(self.root()) => proc::tree(self.root()).into_iter().map(|pid| (pid, pid)).collect(),
            None => Vec::new(),
        };
        let (criu, mut progress, mut stuck) = (worker.pid(), Progress::new(3 * self.criu.patience), None);
        let mut watch = || {
            let all: Vec<Pid> =
                criu.into_iter().flat_map(proc::tree).chain(members().into_iter().map(|(_, pid)| pid)).collect();
            match progress.look(&all) {
                Verdict::Fine => {}
                Verdict::Slow(news) => (self.notify)(&news),
                Verdict::Stuck(reason) => {
                    stuck.get_or_insert(reason);
                    all.iter().for_each(|&pid| drop(spawn::kill(pid, libc::SIGKILL)));
                }
            }
        };
        let outcome = worker.reach("post-restore", &mut watch).and_then(|()| {
            *restored = members();
            let launched = Launched::new(restored.iter().map(|(_, pid)| *pid), self.complete(restored, &postponed)?);
            let root = restored.iter().find(|(own_pid, _)| *own_pid == self.root()).map(|(_, pid)| *pid);
            let mut held = Vec::new();
            if self.holds_back {
                worker.reach("pre-resume", &mut watch)?;
                let outside = |process: &Process| restored.iter().find(|(own_pid, _)| *own_pid == process.own_pid);
                // A process that was stopped at the snapshot stays so.
                let running = self.tree.living().filter(|process| !self.was_stopped(process.own_pid));
                held.extend(running.filter_map(outside).map(|(_, pid)| *pid));
                held.iter().for_each(|&pid| drop(spawn::kill(pid, libc::SIGSTOP)));
            }
            let finished = worker.finish(&mut watch);
            // Children first, so that no parent finds one stopped.
            held.iter().rev().filter(|_| finished.is_ok()).for_each(|&pid| drop(spawn::kill(pid, libc::SIGCONT)));
            match finished {
                Err(Error::Failed { cause, .. }) if cause.contains(ENDED_EARLY) && root.is_some_and(has_exited) => {
                    Ok(launched)
                }
                finished => finished.map(|()| launched),
            }
        });
        match (outcome, stuck) {
            (Err(Error::Failed { action, log, .. }), Some(cause)) => Err(Error::Failed { action, cause, log }),
            (outcome, _) => outcome,
        }
    }

    fn was_stopped(&self, own_pid: Pid) -> bool {
        let image = Image::read_single(self.images, &format!("core-{own_pid}.img"));
        image.is_ok_and(|image| image.entries[0].nested(core::PROCESS).number(core::STATE) == core::STOPPED)
    }

    /// Gives the processes what CRIU does not. They have their memory, threads and descriptors, and do not run yet.
    fn complete(&self, members: &[(Pid, Pid)], postponed: &[Postponed]) -> Result<Vec<String>> {
        let view = members.first().map(|(_, pid)| proc::View::of(*pid)).unwrap_or_default();
        let (moved, mut notes) = (Moved::find(self.tree, &view), Vec::new());
        for &(own_pid, pid) in
            members.iter().filter(|(own_pid, _)| self.tree.processes.iter().any(|it| it.own_pid == *own_pid))
        {
            moved.tell(self.images, own_pid, pid)?;
            kernel_files::open_postponed(self.images, own_pid, pid, postponed, &mut notes)?;
            settings::restore(&self.tree.settings, pid, &mut notes);
        }
        Ok(notes)
    }
}

/// Whether a child that CRIU has just killed had exited by itself before. It is left to be collected.
fn has_exited(child: Pid) -> bool {
    let ended = rustix::process::Pid::from_raw(child).map(|child| {
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(child), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT))
    });
    matches!(ended, Some(Ok(Some(status))) if status.exited())
}

fn is_child(pid: Pid) -> bool {
    process::parent(pid as u32) == Some(std::process::id())
}

/// Moves the root, and the processes that are with it, to another session or process group.
fn move_root(processes: &mut Image, field: u32, to: Pid) {
    let from = processes.entries[0].number(field);
    for process in processes.entries.iter_mut().filter(|process| process.number(field) == from) {
        process.set(field, to as u64);
    }
}

/// Collects the root of a failed restore, which CRIU created as our child and has killed.
fn reap_failed(root: Pid) {
    if !is_child(root) {
        return;
    }
    // The pid may instead have gone to another child of ours, so this neither kills it nor waits for long.
    for _ in 0..200 {
        if !matches!(spawn::reap(root, libc::WNOHANG), Ok(None)) {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

//! Restores a tree from edited copies of a few of its images.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::images::{self, Files, Image, Kind, pstree, remap};
use crate::namespace::Namespace;
use crate::restored::Restored;
use crate::spawn::{self, Place};
use crate::tool::{self, Criu};
use crate::tree::Tree;
use crate::{Pid, files, occupied, procfs, sockets, streams, terminals};

/// CRIU's log in a restore's work directory.
pub const RESTORE_LOG: &str = "restore.log";

/// A file in a restore's work directory, written before the job runs. It names the root or its pid namespace's init, so
/// that another process can end the job if the caller dies.
pub const RESTORE_PID_FILE: &str = "restored.pid";

/// Words in CRIU's errors that mean a pid was taken after all.
const PID_TAKEN: [&str; 5] =
    ["Can't fork for", "Unable to create a thread", "do not match expected", "Thread pid mismatch", "intersects with"];

impl Criu {
    /// Restores a dumped tree, which runs on at once with this process's standard streams.
    ///
    /// `images` is only read and can be restored again. `work` receives CRIU's log. The root becomes a child of the
    /// calling thread, so a job that asked for a signal on its parent's death gets it when that thread ends.
    pub fn restore(&self, images: &Path, work: &Path, tree: &Tree) -> Result<Restored> {
        self.restore_with(images, work, tree, [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()])
    }

    /// Like [`restore`](Self::restore), with other standard input, output and error.
    pub fn restore_with(&self, images: &Path, work: &Path, tree: &Tree, streams: [BorrowedFd; 3]) -> Result<Restored> {
        let images = images.canonicalize().cannot(|| format!("open {}", images.display()))?;
        let work = tool::private_directory(work)?;
        let processes = Image::read(&images, pstree::FILE)?;
        let root = processes.entries.first().map(|root| root.number(pstree::PID) as Pid);
        let Some(root) = root.filter(|&root| tree.processes.first().is_some_and(|first| first.own_pid == root)) else {
            return Err(Error::Damaged(images.join(pstree::FILE)));
        };
        let mut files = Files::read(&images)?;
        let mut remaps = Image::read_optional(&images, remap::FILE)?;
        let mut tables = images::descriptor_tables(&images, &processes)?;

        let redirection = streams::redirect(tree, &mut files, &mut tables, streams)?;
        sockets::close_outside(&images, &mut files)?;
        rearm_timers(&mut files);
        let connections = sockets::tcp(&files);
        let queues = sockets::hold_unsent(&images, &connections)?;
        occupied::wait_until_free(&connections, &tree.locks, self.patience)?;
        let terminals = terminals::renumber(&images, &mut files)?;
        let overlay = Overlay::create(&images, &work)?;
        let mut put_back = files::put_back(tree, &images, &mut files, &mut remaps, &redirection)?;
        files.write(&overlay.0)?;
        tables.iter().chain(&queues).chain([&remaps, &terminals]).try_for_each(|image| image.write(&overlay.0))?;

        let attempt = Attempt { criu: self, images: &images, overlay: &overlay.0, work: &work, streams, root };
        let mut restored = match attempt.in_place(tree)? {
            Some(restored) => restored,
            None => attempt.in_namespace(tree)?,
        };
        restored.notes = std::mem::take(&mut put_back.notes);
        Ok(restored)
    }
}

struct Attempt<'a> {
    criu: &'a Criu,
    images: &'a Path,
    overlay: &'a Path,
    work: &'a Path,
    streams: [BorrowedFd<'a>; 3],
    root: Pid,
}

impl Attempt<'_> {
    /// Restores into the caller's pid namespace; `None` if a pid is taken.
    fn in_place(&self, tree: &Tree) -> Result<Option<Restored>> {
        let mut processes = Image::read(self.images, pstree::FILE)?;
        // SAFETY: neither call takes a pointer.
        let (session, group) = unsafe { (libc::getsid(0), libc::getpgrp()) };
        let exists = |target| !spawn::kill(target, 0).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH));
        if session == 0 || group == 0 || ids(&processes).any(|id| id == session || exists(id) || exists(-id)) {
            return Ok(None);
        }
        // The job joins the caller's session and group, and so its terminal, unless it led a session of its own.
        let detached = processes.entries[0].number(pstree::SESSION) == self.root as u64;
        if !detached {
            move_root(&mut processes, pstree::SESSION, session);
            move_root(&mut processes, pstree::GROUP, group);
        }
        match self.run(&processes, Place::CallersGroup) {
            Ok(()) => Ok(Some(Restored::new(tree, Some, detached, None))),
            Err(error) => {
                reap_failed(self.root);
                match &error {
                    Error::Failed { cause, .. } if PID_TAKEN.iter().any(|words| cause.contains(words)) => Ok(None),
                    _ => Err(error),
                }
            }
        }
    }

    fn in_namespace(&self, tree: &Tree) -> Result<Restored> {
        let mut processes = Image::read(self.images, pstree::FILE)?;
        // CRIU moves the job into its own new session, in which the root leads a group that signals can be sent to.
        move_root(&mut processes, pstree::GROUP, self.root);
        let leaders =
            processes.entries.iter().flat_map(|entry| [pstree::GROUP, pstree::SESSION].map(|f| entry.number(f)));
        let last_pid = ids(&processes).chain(leaders.map(|id| id as Pid)).max().unwrap_or(self.root);
        let mut namespace = Namespace::create(last_pid)?;
        let pid_file = self.work.join(RESTORE_PID_FILE);
        fs::write(&pid_file, namespace.init.to_string()).cannot(|| format!("write {}", pid_file.display()))?;
        let outcome = self.run(&processes, namespace.place());
        let members = namespace.members();
        let outside = |own_pid| members.iter().find(|(inside, _)| *inside == own_pid).map(|(_, outside)| *outside);
        let lost = || Err(io::Error::from(ErrorKind::NotFound)).cannot(|| "find the restored job".into());
        if let Err(error) = outcome.and_then(|()| outside(self.root).map_or_else(lost, |_| Ok(()))) {
            namespace.kill();
            outside(self.root).into_iter().for_each(reap_failed);
            return Err(error);
        }
        namespace.release();
        Ok(Restored::new(tree, outside, true, Some(namespace)))
    }

    fn run(&self, processes: &Image, place: Place) -> Result<()> {
        processes.write(self.overlay)?;
        let mut arguments: Vec<OsString> =
            ["restore", "--restore-detached", "--restore-sibling", "--skip-file-rwx-check"].map(Into::into).into();
        arguments.extend(["--images-dir".into(), self.overlay.into()]);
        if matches!(place, Place::CallersGroup) {
            let pid_file = self.work.join(RESTORE_PID_FILE);
            let _ = fs::remove_file(&pid_file);
            arguments.extend(["--pidfile".into(), pid_file.into()]);
        }
        let inherit = |stream| format!("--inherit-fd=fd[{}]:{}", 3 + stream, streams::inherited_name(stream)).into();
        arguments.extend([0, 1, 2].map(inherit));
        self.criu.start("restore", self.work, arguments, &self.streams, place)?.finish()
    }
}

/// A periodic timerfd with unread ticks reports no time left, which CRIU would restore as a timer that is off.
fn rearm_timers(files: &mut Files) {
    const TICKS: u32 = 5;
    /// The fields for seconds and nanoseconds.
    const LEFT: [u32; 2] = [7, 8];
    const INTERVAL: [u32; 2] = [9, 10];
    let expired = files
        .of(Kind::Timer)
        .filter(|(_, timer)| timer.number(TICKS) != 0 && LEFT.map(|field| timer.number(field)) == [0, 0]);
    let ids: Vec<u64> = expired.map(|(id, _)| id).collect();
    files.edit(Kind::Timer, &ids, |timer| {
        for (left, interval) in LEFT.into_iter().zip(INTERVAL) {
            timer.set(left, timer.number(interval));
        }
    });
}

/// Every pid and thread id in the tree.
fn ids(processes: &Image) -> impl Iterator<Item = Pid> {
    let ids =
        processes.entries.iter().flat_map(|entry| entry.numbers(pstree::PID).chain(entry.numbers(pstree::THREADS)));
    ids.map(|id| id as Pid)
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
    if procfs::parent_of(root) != Some(std::process::id() as Pid) {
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

/// A directory of links to the images, in which edited images take the place of their links.
struct Overlay(PathBuf);

impl Overlay {
    fn create(images: &Path, work: &Path) -> Result<Self> {
        let create = || {
            let entries: Vec<_> = fs::read_dir(images)?.collect::<io::Result<_>>()?;
            let mut number = 0;
            let overlay = loop {
                let path = work.join(format!("images-{number}"));
                match fs::create_dir(&path) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
                    created => break created.map(|()| Self(path))?,
                }
            };
            entries.iter().try_for_each(|entry| symlink(entry.path(), overlay.0.join(entry.file_name())))?;
            Ok(overlay)
        };
        create().cannot(|| format!("link the images in {} into {}", images.display(), work.display()))
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

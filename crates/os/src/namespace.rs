//! Making namespaces, and working in another process's.
//!
//! A process with threads cannot enter a user or mount namespace, and none can leave one. So gpunap's commands stay
//! where they were started, and a short-lived child does what has to be done inside.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{Mode, OFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::threads::{catch, without_signals};

/// Whether this process needs a user namespace for what root may do anywhere.
pub fn is_rootless() -> bool {
    !geteuid().is_root()
}

/// Some namespaces of another process. The default is none, and stands for the caller's own.
#[derive(Debug, Default)]
pub struct Namespaces {
    user: Option<File>,
    others: Vec<File>,
}

impl Namespaces {
    /// Those of `kinds`, such as `net`, in which `pid` is apart from this process. A rootless caller gets its user
    /// namespace too.
    pub fn of(pid: u32, kinds: &[&str]) -> io::Result<Self> {
        let apart = |kind: &str| {
            let (theirs, ours) = (format!("/proc/{pid}/ns/{kind}"), format!("/proc/thread-self/ns/{kind}"));
            if fs::read_link(&theirs)? == fs::read_link(ours)? { Ok(None) } else { File::open(theirs).map(Some) }
        };
        let others = kinds.iter().filter_map(|kind| apart(kind).transpose()).collect::<io::Result<Vec<_>>>()?;
        Ok(Self { user: if is_rootless() && !others.is_empty() { apart("user")? } else { None }, others })
    }

    /// Whether there is any to enter.
    pub fn is_apart(&self) -> bool {
        !self.others.is_empty()
    }

    /// Moves a process of one thread into them. It is safe in `pre_exec`.
    pub fn enter(&self) -> io::Result<()> {
        self.user.iter().chain(&self.others).try_for_each(|it| Ok(move_into_link_name_space(it.as_fd(), None)?))
    }

    /// Does `work` inside them, as [`in_child`] says.
    pub fn within<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if self.is_apart() { in_child(0, || self.enter().and_then(|()| work())) } else { work() }
    }
}

/// Does `work` in a child that shares this process's memory and descriptors, while this thread waits. The child may
/// change its namespaces and its working folder, and must start no thread. `flags` may ask for new namespaces.
pub fn in_child<T>(flags: c_int, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    extern "C" fn child(run: *mut c_void) -> c_int {
        // SAFETY: `in_child` passes its closure, and is suspended while this runs.
        unsafe { (*run.cast::<&mut dyn FnMut()>())() };
        0
    }
    let (mut work, mut outcome) = (Some(work), None);
    let mut run: &mut dyn FnMut() = &mut || outcome = work.take().map(catch);
    let mut stack = Vec::<u128>::with_capacity(32 << 10);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    // It has no exit signal, so a caller that waits for its own children never meets it.
    let flags = flags | libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES;
    // SAFETY: CLONE_VFORK suspends this thread until the child has exited, so the child has the thread's locals, the
    // stack and the closure to itself. No signal handler runs in it, and no panic leaves it.
    without_signals(|| unsafe {
        match libc::clone(child, top.cast(), flags, (&raw mut run).cast()) {
            -1 => Err(io::Error::last_os_error()),
            pid => Ok(libc::waitpid(pid, std::ptr::null_mut(), libc::__WALL)),
        }
    })?;
    outcome.unwrap_or_else(|| Err(io::Error::other("a helper process was killed")))
}

/// Returns what moves a process of one thread into new namespaces, which is safe in `pre_exec`. A rootless one also gets
/// a user namespace, in which it has its own user and group, and every capability until it executes a program.
pub fn creator(kinds: UnshareFlags) -> impl Fn() -> io::Result<()> + Send + Sync + use<> {
    let itself = |id| format!("{id} {id} 1");
    let maps = is_rootless().then(|| {
        [
            (c"/proc/self/setgroups", "deny".into()),
            (c"/proc/self/uid_map", itself(geteuid().as_raw())),
            (c"/proc/self/gid_map", itself(getegid().as_raw())),
        ]
    });
    move || {
        unshare(if maps.is_some() { kinds | UnshareFlags::NEWUSER } else { kinds })?;
        for (path, text) in maps.iter().flatten() {
            let file = rustix::fs::open(*path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, text.as_bytes())?;
        }
        Ok(())
    }
}

/// Moves the caller, or for pids and clocks its children, into new namespaces.
pub fn unshare(kinds: UnshareFlags) -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared, so each keeps its owner.
    Ok(unsafe { unshare_unsafe(kinds - UnshareFlags::FILES) }?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_child_hands_over_its_descriptors_and_keeps_its_folder() {
        let before = std::env::current_dir().unwrap();
        let (pid, (mut reader, mut writer)) = in_child(0, || {
            std::env::set_current_dir("/proc")?;
            Ok((rustix::process::getpid(), io::pipe()?))
        })
        .unwrap();
        assert!(pid != rustix::process::getpid() && std::env::current_dir().unwrap() == before);
        writer.write_all(b"x").and_then(|()| reader.read_exact(&mut [0])).unwrap();
    }
}

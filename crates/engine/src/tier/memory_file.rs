//! Memory files that outlive the process that made them.
//!
//! A memfd gets 4 KiB pages on most systems, which take ten times as long to fill and pin as huge ones. A tmpfs of
//! our own, mounted nowhere, has huge pages whatever the system's default. Root may make one, and others may in a
//! user namespace.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen};
use rustix::process::{Pid, WaitOptions, getegid, geteuid, waitpid};

fn mount() -> Option<&'static OwnedFd> {
    static MOUNT: OnceLock<Option<OwnedFd>> = OnceLock::new();
    MOUNT.get_or_init(|| huge_tmpfs().ok().or_else(in_user_namespace)).as_ref()
}

/// Whether this process may make a tmpfs with huge pages for a shared pool.
pub fn has_huge_tmpfs() -> bool {
    mount().is_some()
}

/// An empty file in memory, with huge pages where they can be had.
pub(super) fn huge() -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = mount().and_then(|mount| rustix::fs::openat(mount, c".", flags, Mode::RUSR | Mode::WUSR).ok());
    file.map_or_else(plain, |file| Ok(file.into()))
}

/// An empty file in memory for what may be much less than a huge page.
pub(super) fn plain() -> io::Result<File> {
    Ok(rustix::fs::memfd_create(c"gpunap", MemfdFlags::CLOEXEC)?.into())
}

/// A new tmpfs. Makes system calls only.
fn huge_tmpfs() -> rustix::io::Result<OwnedFd> {
    let context = fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, c"huge", c"always")?;
    fsconfig_set_string(&context, c"size", c"0")?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

/// Has a child in a user namespace make the tmpfs. It shares our descriptor table, and exits with the number.
fn in_user_namespace() -> Option<OwnedFd> {
    const FAILED: i32 = 255;
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let settings = [
        (c"/proc/self/setgroups", "deny".to_owned()),
        (c"/proc/self/uid_map", format!("{user} {user} 1")),
        (c"/proc/self/gid_map", format!("{group} {group} 1")),
    ];
    let make = || {
        for (path, text) in &settings {
            rustix::io::write(
                rustix::fs::open(*path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?,
                text.as_bytes(),
            )?;
        }
        huge_tmpfs()
    };
    let flags = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: without a stack or CLONE_VM, clone acts as fork. The child makes only system calls before it exits.
    let child = unsafe {
        match libc::syscall(libc::SYS_clone, flags as usize, 0usize, 0usize, 0usize, 0usize) as i32 {
            0 => libc::_exit(make().map_or(FAILED, |mount| mount.into_raw_fd().min(FAILED))),
            child => Pid::from_raw(child.max(0))?,
        }
    };
    let number =
        waitpid(Some(child), WaitOptions::empty()).ok()??.1.exit_status().filter(|&status| status != FAILED)?;
    // SAFETY: the child opened it in the table that we share, and nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(number) })
}

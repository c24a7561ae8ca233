//! Memory files that outlive the process that made them.
//!
//! A memfd gets 4 KiB pages on most systems, which take ten times as long to fill and pin as huge ones. A tmpfs of
//! our own, mounted nowhere, has huge pages whatever the system's default. Root may make one, and others may in a
//! user namespace.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

fn mount() -> Option<&'static OwnedFd> {
    static MOUNT: OnceLock<Option<OwnedFd>> = OnceLock::new();
    MOUNT.get_or_init(|| owned(huge_tmpfs()).or_else(in_user_namespace)).as_ref()
}

/// Whether this process may make a tmpfs with huge pages for a shared pool.
pub fn has_huge_tmpfs() -> bool {
    mount().is_some()
}

/// An empty file in memory, with huge pages where they can be had.
pub(crate) fn file() -> io::Result<File> {
    let flags = libc::O_TMPFILE | libc::O_RDWR | libc::O_CLOEXEC;
    let huge = mount();
    // SAFETY: the mount's descriptor is open, and the names are C strings.
    let file = unsafe {
        huge.and_then(|mount| owned(libc::openat(mount.as_raw_fd(), c".".as_ptr(), flags, 0o600)))
            .or_else(|| owned(libc::memfd_create(c"gpunap".as_ptr(), libc::MFD_CLOEXEC)))
    };
    file.map(File::from).ok_or_else(io::Error::last_os_error)
}

/// Takes over what a call that opens a descriptor has just returned.
fn owned(descriptor: i32) -> Option<OwnedFd> {
    // SAFETY: every caller passes a new descriptor that nobody else owns, or a negative number.
    (descriptor >= 0).then(|| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// A descriptor of a new tmpfs, or -1. Makes system calls only.
fn huge_tmpfs() -> i32 {
    const CLOEXEC: usize = 1;
    const SET_STRING: usize = 1;
    const CREATE: usize = 6;
    // SAFETY: the calls take C strings and the descriptor that the first one opened.
    unsafe {
        let context = libc::syscall(libc::SYS_fsopen, c"tmpfs".as_ptr(), CLOEXEC);
        if context < 0 {
            return -1;
        }
        let set = |key: &CStr, value: &CStr| {
            libc::syscall(libc::SYS_fsconfig, context, SET_STRING, key.as_ptr(), value.as_ptr(), 0) == 0
        };
        let made = set(c"huge", c"always")
            && set(c"size", c"0")
            && libc::syscall(libc::SYS_fsconfig, context, CREATE, 0usize, 0usize, 0) == 0;
        let mount = if made { libc::syscall(libc::SYS_fsmount, context, CLOEXEC, 0) } else { -1 };
        libc::close(context as i32);
        mount as i32
    }
}

/// Has a child in a user namespace make the tmpfs. It shares our descriptor table, and exits with the number.
fn in_user_namespace() -> Option<OwnedFd> {
    const FAILED: i32 = 255;
    // SAFETY: neither call can fail.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    let settings = [
        (c"/proc/self/setgroups", "deny".to_owned()),
        (c"/proc/self/uid_map", format!("{user} {user} 1")),
        (c"/proc/self/gid_map", format!("{group} {group} 1")),
    ];
    let flags = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_FILES | libc::SIGCHLD;
    let mut status = 0;
    // SAFETY: without a stack or CLONE_VM, clone acts as fork. The child makes only system calls before it exits.
    unsafe {
        let child = libc::syscall(libc::SYS_clone, flags as usize, 0usize, 0usize, 0usize, 0usize) as i32;
        if child == 0 {
            let mapped = settings.iter().all(|(path, text)| {
                let file = libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
                file >= 0 && (libc::write(file, text.as_ptr().cast(), text.len()) > 0) & (libc::close(file) == 0)
            });
            let mount = if mapped { huge_tmpfs() } else { -1 };
            libc::_exit(if (0..FAILED).contains(&mount) { mount } else { FAILED });
        }
        if child < 0 || libc::waitpid(child, &mut status, 0) != child {
            return None;
        }
    }
    (libc::WIFEXITED(status) && libc::WEXITSTATUS(status) != FAILED).then(|| owned(libc::WEXITSTATUS(status)))?
}

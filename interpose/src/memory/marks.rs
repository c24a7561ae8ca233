//! What can be told from a descriptor of exported GPU memory, in whichever process it has ended up.
//!
//! Its copies share one open file description. The exporter signs that with the owner and the signal for `O_ASYNC`,
//! which mean nothing while that flag is off.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use gpunap_os::descriptors::{self, Guarded};
use rustix::fs::{MemfdFlags, memfd_create};

use super::Origin;

const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
const CURRENT: i32 = 61;
const RETIRED: i32 = 62;
const STAND_IN: &str = "gpunap-export-";

fn control(number: RawFd, command: i32, value: i32) -> i32 {
    // SAFETY: every command used here takes an int or nothing, and fails on a number that is not open.
    unsafe { libc::fcntl(number, command, value) }
}

/// Signs a descriptor as this process's.
pub fn sign(descriptor: BorrowedFd) {
    control(descriptor.as_raw_fd(), libc::F_SETOWN, std::process::id() as i32);
    control(descriptor.as_raw_fd(), F_SETSIG, CURRENT);
}

/// Notes that the memory behind a descriptor is no longer the buffer's.
pub fn retire(descriptor: BorrowedFd) {
    control(descriptor.as_raw_fd(), F_SETSIG, RETIRED);
}

/// See [`retire`].
pub fn is_retired(number: RawFd) -> bool {
    control(number, F_GETSIG, 0) == RETIRED
}

/// The live process that has signed a descriptor.
pub fn exporter(number: RawFd) -> Option<u32> {
    let owner = (control(number, F_GETSIG, 0) == CURRENT).then(|| control(number, libc::F_GETOWN, 0))?;
    u32::try_from(owner).ok().filter(|&pid| pid > 0)
}

/// The candidate that is a copy of `number`. Containers forbid `kcmp`, so this looks where a status flag changes too.
/// Only the exporter does that, under its ledger.
pub fn copy_among<T>(number: RawFd, candidates: impl Iterator<Item = (T, RawFd)>) -> Option<T> {
    let flags = |number| control(number, libc::F_GETFL, 0);
    let own = flags(number);
    let alike: Vec<(T, RawFd)> = candidates.filter(|&(_, other)| own >= 0 && flags(other) == own).collect();
    control(number, libc::F_SETFL, own ^ libc::O_NONBLOCK);
    let found = alike.into_iter().find(|&(_, other)| flags(other) == own ^ libc::O_NONBLOCK);
    control(number, libc::F_SETFL, own);
    found.map(|(key, _)| key)
}

/// A descriptor of our own for whatever one of the application's numbers refers to now.
pub fn duplicate(number: RawFd) -> Option<Guarded<OwnedFd>> {
    let copy = control(number, libc::F_DUPFD_CLOEXEC, 0);
    // SAFETY: a duplicate is new and ours.
    (copy >= 0).then(|| Guarded::high(unsafe { OwnedFd::from_raw_fd(copy) }))
}

/// Whether `number` still refers to what `copy` does. Before Linux 6.10, and without `kcmp`, only the signatures tell.
pub fn is_same(number: RawFd, copy: RawFd) -> bool {
    const F_DUPFD_QUERY: i32 = 1027;
    const KCMP_FILE: i32 = 0;
    let pid = std::process::id();
    match control(number, F_DUPFD_QUERY, copy) {
        // SAFETY: it takes only integers.
        ..0 => match unsafe { libc::syscall(libc::SYS_kcmp, pid, pid, KCMP_FILE, number as u64, copy as u64) } {
            ..0 => exporter(number) == exporter(copy),
            order => order == 0,
        },
        answer => answer == 1,
    }
}

/// A descriptor that holds no GPU memory, and that names a buffer to any process under gpunap.
pub fn stand_in((pid, id): Origin) -> io::Result<OwnedFd> {
    Ok(memfd_create(format!("{STAND_IN}{pid}-{id}"), MemfdFlags::CLOEXEC)?)
}

/// The buffer that a [`stand_in`] names.
pub fn stands_for(number: RawFd) -> Option<Origin> {
    let target = std::fs::read_link(format!("/proc/thread-self/fd/{number}")).ok()?;
    let name = target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(STAND_IN)?.split(' ').next()?;
    name.split_once('-').and_then(|(pid, id)| pid.parse().ok().zip(id.parse().ok()))
}

/// Has one of the application's numbers refer to something else, and keeps what it does on exec.
pub fn replace(number: RawFd, with: BorrowedFd) -> io::Result<()> {
    let flags = if control(number, libc::F_GETFD, 0) & libc::FD_CLOEXEC == 0 { 0 } else { libc::O_CLOEXEC };
    // SAFETY: the number stays open, and its holder's.
    if unsafe { libc::dup3(with.as_raw_fd(), number, flags) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The open descriptors that are not gpunap's own.
pub fn of_application() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.filter(|&number| !descriptors::is_guarded(number)).collect()
}

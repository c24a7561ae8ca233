//! Descriptors that a suspended process keeps for its resume.
//!
//! A suspended server goes on accepting clients that it cannot answer, up to its limit on open files. gpunap then works
//! between the soft limit and the hard one. Where the hard one is low, it needs numbers of its own: for the command's
//! connection, and for all that the driver has closed.

use std::os::fd::OwnedFd;
use std::sync::Mutex;

use gpunap_os::descriptors::Guarded;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};

use crate::lock;

/// Beyond those that were open before the suspend.
const EXTRA: usize = 16;
/// No server fills a hard limit of this many while it is suspended.
const PLENTY: u64 = 1 << 14;

/// How many there should be, and those that there are.
static SPARES: Mutex<(usize, Vec<Guarded<OwnedFd>>)> = Mutex::new((0, Vec::new()));

/// The number of open descriptors, if the process may come to need spares.
pub fn count_open() -> Option<usize> {
    getrlimit(Resource::Nofile).maximum.filter(|&hard| hard < PLENTY)?;
    Some(std::fs::read_dir("/proc/thread-self/fd").ok()?.count())
}

/// Takes the place of the descriptors that have been closed since [`count_open`].
pub fn keep(before: Option<usize>) {
    if let Some((before, now)) = before.zip(count_open()) {
        lock(&SPARES).0 = before.saturating_sub(now) + EXTRA;
        top_up();
    }
}

/// Makes up for those that are missing, as far as the limit allows.
pub fn top_up() {
    let (wanted, spares) = &mut *lock(&SPARES);
    let make = || eventfd(0, EventfdFlags::CLOEXEC).ok().map(Guarded::high);
    spares.extend(std::iter::from_fn(make).take(wanted.saturating_sub(spares.len())));
}

/// Frees a few numbers, for a connection and a look into `/proc`.
pub fn release_some() {
    let spares = &mut lock(&SPARES).1;
    spares.truncate(spares.len().saturating_sub(3));
}

/// Frees all, for a resume.
pub fn release_all() {
    *lock(&SPARES) = (0, Vec::new());
}

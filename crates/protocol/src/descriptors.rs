//! Descriptors inside an application: out of its way, and out of its forked children.
//!
//! A child that kept a copy would hold GPU memory or a connection open for as long as it lives.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

static GUARDED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static ACROSS_FORK: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { RefCell::new(None) };
}

fn guarded() -> MutexGuard<'static, BTreeSet<RawFd>> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether a descriptor is in a [`Guarded`].
pub fn is_guarded(descriptor: RawFd) -> bool {
    guarded().contains(&descriptor)
}

/// A descriptor that forked children close, once [`close_in_children`] has been called.
#[derive(Debug)]
pub struct Guarded<T: AsRawFd>(ManuallyDrop<T>);

impl<T: AsRawFd> Guarded<T> {
    /// Guards `owner`'s descriptor.
    pub fn new(owner: T) -> Self {
        guarded().insert(owner.as_raw_fd());
        Self(ManuallyDrop::new(owner))
    }
}

impl Guarded<OwnedFd> {
    /// Guards a descriptor that is kept for long, moving it above the numbers that `select` can handle.
    pub fn high(descriptor: OwnedFd) -> Self {
        // SAFETY: duplicates an open descriptor.
        let duplicate = || unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_DUPFD_CLOEXEC, libc::FD_SETSIZE) };
        let mut moved = duplicate();
        if moved < 0 {
            // Under the usual soft limit there are no such numbers, and the application needs the others itself.
            let _limit = RaisedLimit::raise();
            moved = duplicate();
        }
        // SAFETY: a duplicate is new and ours.
        Self::new(if moved < 0 { descriptor } else { unsafe { OwnedFd::from_raw_fd(moved) } })
    }
}

impl<T: AsRawFd> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Guarded<T> {
    fn drop(&mut self) {
        let mut guarded = guarded();
        guarded.remove(&self.0.as_raw_fd());
        // SAFETY: dropped once, here. Under the lock, so that no fork sees it open and unlisted.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// Has every forked child close the guarded descriptors.
///
/// # Safety
/// Call it once. No child may use or drop a [`Guarded`] that it inherits.
pub unsafe fn close_in_children() {
    extern "C" fn before() {
        let _ = ACROSS_FORK.try_with(|held| held.replace(Some(guarded())));
    }
    extern "C" fn in_parent() {
        let _ = ACROSS_FORK.try_with(RefCell::take);
    }
    extern "C" fn in_child() {
        if let Ok(Some(mut inherited)) = ACROSS_FORK.try_with(RefCell::take) {
            while let Some(descriptor) = inherited.pop_first() {
                // SAFETY: the child never touches the descriptor's owner.
                unsafe { libc::close(descriptor) };
            }
        }
    }
    // SAFETY: the handlers are functions that live as long as the process.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// The soft limit on open files, raised to the hard one while any of these lives. A job may have thousands of buffers.
pub struct RaisedLimit(());

/// How many there are, and the limit to put back.
static RAISED: Mutex<(usize, Option<libc::rlimit>)> = Mutex::new((0, None));

impl RaisedLimit {
    /// Raises the limit, if it can be raised.
    pub fn raise() -> Self {
        let (count, old) = &mut *RAISED.lock().unwrap_or_else(PoisonError::into_inner);
        let raise = |old: &libc::rlimit| set_limit(libc::rlimit { rlim_cur: old.rlim_max, ..*old }).is_ok();
        *old = limit().ok().filter(|old| old.rlim_cur < old.rlim_max).filter(raise).or(*old);
        *count += 1;
        Self(())
    }
}

impl Drop for RaisedLimit {
    fn drop(&mut self) {
        let (count, old) = &mut *RAISED.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        let _ = old.take_if(|_| *count == 0).map(set_limit);
    }
}

fn limit() -> io::Result<libc::rlimit> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid place.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0 {
        Ok(limit)
    } else {
        Err(io::Error::last_os_error())
    }
}

fn set_limit(limit: libc::rlimit) -> io::Result<()> {
    // SAFETY: `limit` is readable.
    if unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

//! Descriptors inside an application: out of its way, and out of its forked children.
//!
//! A child that kept a copy would hold GPU memory or a connection open for as long as it lives.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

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
        let duplicate = || fcntl_dupfd_cloexec(&descriptor, libc::FD_SETSIZE as RawFd);
        let moved = duplicate().or_else(|_| {
            // Under the usual soft limit there are no such numbers, and the application needs the others itself.
            let _limit = RaisedLimit::raise();
            duplicate()
        });
        Self::new(moved.unwrap_or(descriptor))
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
static RAISED: Mutex<(usize, Option<Rlimit>)> = Mutex::new((0, None));

impl RaisedLimit {
    /// Raises the limit, if it can be raised.
    pub fn raise() -> Self {
        let (count, old) = &mut *RAISED.lock().unwrap_or_else(PoisonError::into_inner);
        let limit = getrlimit(Resource::Nofile);
        if limit.current != limit.maximum
            && setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).is_ok()
        {
            *old = Some(limit);
        }
        *count += 1;
        Self(())
    }
}

impl Drop for RaisedLimit {
    fn drop(&mut self) {
        let (count, old) = &mut *RAISED.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        let _ = old.take_if(|_| *count == 0).map(|old| setrlimit(Resource::Nofile, old));
    }
}

/// Grows this process's table of descriptors to `count` entries, as far as its limit allows. Each doubling otherwise
/// holds up the thread that needs it for several milliseconds.
pub fn make_room(count: usize) {
    let highest = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).saturating_sub(1).min(count as u64);
    let _ = fcntl_dupfd_cloexec(std::io::stderr(), RawFd::try_from(highest).unwrap_or(RawFd::MAX));
}

/// Waits up to `patience` for something to read, or for the other end to close. A signal ends the wait early.
pub fn is_readable(descriptor: impl AsFd, patience: Duration) -> bool {
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    poll(&mut watched, Timespec::try_from(patience).ok().as_ref()).is_ok_and(|ready| ready > 0)
}

/// Whether a small write would not have to wait.
pub fn is_writable(descriptor: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&descriptor, PollFlags::OUT)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_is_guarded_and_out_of_selects_way_until_it_is_dropped() {
        let guarded = Guarded::high(std::io::pipe().unwrap().0.into());
        let number = guarded.as_raw_fd();
        assert!(is_guarded(number) && number >= libc::FD_SETSIZE as RawFd);
        drop(guarded);
        assert!(!is_guarded(number));
    }

    #[test]
    fn room_is_made_for_descriptors_ahead_of_their_use() {
        let _limit = RaisedLimit::raise();
        make_room(2500);
        assert!(procfs::process::Process::myself().unwrap().status().unwrap().fdsize > 2500);
    }

    #[test]
    fn a_pipe_becomes_readable_when_its_writer_closes() {
        let (reader, writer) = std::io::pipe().unwrap();
        assert!(!is_readable(&reader, Duration::ZERO));
        drop(writer);
        assert!(is_readable(&reader, Duration::MAX));
    }
}

//! Waiting for a word that another process may change.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps while `word` is `expected`, for at most `limit`. May return early.
pub fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let _ = futex::wait(word, Flags::empty(), expected, Timespec::try_from(limit).ok().as_ref());
}

/// Wakes every [`futex_wait`] on `word`.
pub fn futex_wake(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}

//! The published status: a copy that can be read while a checkpoint holds everything else.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

use gpunap_protocol::job::{State, Status};

use crate::lock;

static PUBLISHED: LazyLock<Mutex<Status>> = LazyLock::new(Mutex::default);
static PROGRESS: AtomicU64 = AtomicU64::new(0);

/// The status as it was last noted. Never held for long.
pub fn published() -> MutexGuard<'static, Status> {
    lock(&PUBLISHED)
}

/// The process's state.
pub fn state() -> State {
    published().state
}

/// Notes a new state.
pub fn set_state(state: State) {
    PROGRESS.store(0, Ordering::Relaxed);
    published().state = state;
}

/// Notes that more bytes have been dealt with.
pub fn advance(bytes: u64) {
    PROGRESS.fetch_add(bytes, Ordering::Relaxed);
}

/// The bytes that have been dealt with since the state last changed.
pub fn progress() -> u64 {
    PROGRESS.load(Ordering::Relaxed)
}

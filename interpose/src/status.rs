//! The published status: a copy that can be read while a checkpoint holds everything else.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gpunap_protocol::job::{State, Status};

use crate::lock;

static PUBLISHED: LazyLock<Mutex<Status>> = LazyLock::new(Mutex::default);
static SUSPENDED_AT: Mutex<Option<Instant>> = Mutex::new(None);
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
    match state {
        State::Suspended => _ = lock(&SUSPENDED_AT).get_or_insert_with(Instant::now),
        State::Running => *lock(&SUSPENDED_AT) = None,
        _ => {}
    }
    published().state = state;
}

/// How long ago it was suspended, if it has not run since.
pub fn suspended_for() -> Option<Duration> {
    lock(&SUSPENDED_AT).map(|at| at.elapsed())
}

/// Notes that more bytes have been dealt with.
pub fn advance(bytes: u64) {
    PROGRESS.fetch_add(bytes, Ordering::Relaxed);
}

/// The bytes that have been dealt with since the state last changed.
pub fn progress() -> u64 {
    PROGRESS.load(Ordering::Relaxed)
}

//! The gate at which the application's CUDA calls wait while its memory is away.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use gpunap_os::threads::THREAD_NAME;
use gpunap_protocol::socket::LOCKED_THREAD;

use crate::local::local;
use crate::lock;

const CLOSED: u64 = 1 << 63;
/// The driver's error for a call that comes after its shutdown.
const DEINITIALIZED: i32 = 4;

/// [`CLOSED`], and the number of threads inside. One word, so that no thread slips in while the gate closes.
static STATE: AtomicU64 = AtomicU64::new(0);
static DOOR: Mutex<Door> = Mutex::new(Door { closers: 0, is_drained: false, is_refusing: false, waiters: 0 });
static CHANGED: Condvar = Condvar::new();

/// The slow side of the gate.
struct Door {
    /// How many [`Closed`] there are.
    closers: usize,
    /// Whether the GPU's work has ended since the gate closed.
    is_drained: bool,
    /// Whether calls fail in place of waiting.
    is_refusing: bool,
    waiters: usize,
}

/// A thread's stay inside the gate.
pub struct Inside(std::marker::PhantomData<*const ()>);

/// Waits until the gate is open, and goes in.
///
/// Returns `None` at once for a call that is made from within another one, by a profiler's callback or a later
/// preload. It is part of that call, which may be gpunap's own. After [`refuse`], it returns the error for the call.
#[inline]
pub fn enter_or_refuse() -> Result<Option<Inside>, i32> {
    if local().inside.replace(true) {
        return Ok(None);
    }
    while STATE.fetch_add(1, Ordering::Acquire) & CLOSED != 0 {
        STATE.fetch_sub(1, Ordering::Release);
        if let outcome @ (Ok(false) | Err(_)) = wait() {
            local().inside.set(false);
            return outcome.map(|_| None);
        }
    }
    Ok(Some(Inside(std::marker::PhantomData)))
}

/// The same for a call that is not the driver's, and so goes ahead outside the gate when it is refused.
pub fn enter() -> Option<Inside> {
    enter_or_refuse().ok().flatten()
}

/// Waits for the gate to open, unless this is a thread that has to open it. Returns whether it has waited.
#[cold]
fn wait() -> Result<bool, i32> {
    let name = rustix::thread::name().unwrap_or_default();
    if [THREAD_NAME, LOCKED_THREAD].iter().any(|ours| name.to_bytes() == ours.as_bytes()) {
        return Ok(false);
    }
    let mut door = lock(&DOOR);
    door.waiters += 1;
    door =
        CHANGED.wait_while(door, |door| door.closers > 0 && !door.is_refusing).unwrap_or_else(PoisonError::into_inner);
    door.waiters -= 1;
    if door.is_refusing { Err(DEINITIALIZED) } else { Ok(true) }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        STATE.fetch_sub(1, Ordering::Release);
        local().inside.set(false);
    }
}

/// One reason for the gate to be closed. Only [`Self::open`] ends it: a drop or a panic leaves the gate closed.
#[must_use]
pub struct Closed(());

/// Lets no more threads in.
pub fn close() -> Closed {
    let mut door = lock(&DOOR);
    door.closers += 1;
    STATE.fetch_or(CLOSED, Ordering::AcqRel);
    Closed(())
}

/// Keeps the gate closed if it is, and the GPU's work has ended.
pub fn join() -> Option<Closed> {
    let mut door = lock(&DOOR);
    door.closers += usize::from(door.is_drained);
    door.is_drained.then_some(Closed(()))
}

impl Closed {
    /// Notes that the GPU's work has ended.
    pub fn note_drained(&self) {
        lock(&DOOR).is_drained = true;
    }

    /// Lets threads in again, unless there is another reason not to.
    pub fn open(self) {
        let mut door = lock(&DOOR);
        door.closers -= 1;
        if door.closers == 0 {
            door.is_drained = false;
            STATE.fetch_and(!CLOSED, Ordering::AcqRel);
            CHANGED.notify_all();
        }
    }
}

/// Whether no thread is inside.
pub fn is_empty() -> bool {
    STATE.load(Ordering::Acquire) & !CLOSED == 0
}

/// Whether it is closed.
pub fn is_closed() -> bool {
    STATE.load(Ordering::Acquire) & CLOSED != 0
}

/// Whether a thread waits for it to open.
pub fn has_waiters() -> bool {
    lock(&DOOR).waiters > 0
}

/// Has calls fail at the closed gate in place of waiting, if `is_wanted` says so; or has them wait again.
pub fn refuse(is_wanted: impl FnOnce() -> bool) {
    let mut door = lock(&DOOR);
    door.is_refusing = is_wanted();
    CHANGED.notify_all();
}

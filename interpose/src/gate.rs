//! The gate at which the application's CUDA calls wait while its memory is away.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use gpunap_engine::host::THREAD_NAME;
use gpunap_protocol::socket::LOCKED_THREAD;

use crate::local::local;
use crate::lock;

const CLOSED: u64 = 1 << 63;

/// [`CLOSED`], and the number of threads inside. One word, so that no thread slips in while the gate closes.
static STATE: AtomicU64 = AtomicU64::new(0);
static WAITING_ROOM: Mutex<()> = Mutex::new(());
static OPENED: Condvar = Condvar::new();

/// A thread's stay inside the gate.
pub struct Inside(std::marker::PhantomData<*const ()>);

/// Waits until the gate is open, and goes in.
///
/// Returns `None` at once for a call that is made from within another one, by a profiler's callback or a later
/// preload. It is part of that call, which may be gpunap's own.
#[inline]
pub fn enter() -> Option<Inside> {
    if local().inside.replace(true) {
        return None;
    }
    while STATE.fetch_add(1, Ordering::Acquire) & CLOSED != 0 {
        STATE.fetch_sub(1, Ordering::Release);
        if !wait() {
            local().inside.set(false);
            return None;
        }
    }
    Some(Inside(std::marker::PhantomData))
}

/// Waits for the gate to open, unless this is a thread that has to open it.
#[cold]
fn wait() -> bool {
    let mut name = [0u8; 16];
    // SAFETY: a thread's name is at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    if [THREAD_NAME, LOCKED_THREAD].iter().any(|ours| name.split(|&byte| byte == 0).next() == Some(ours.as_bytes())) {
        return false;
    }
    let closed = |(): &mut ()| STATE.load(Ordering::Acquire) & CLOSED != 0;
    drop(OPENED.wait_while(lock(&WAITING_ROOM), closed).unwrap_or_else(PoisonError::into_inner));
    true
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        STATE.fetch_sub(1, Ordering::Release);
        local().inside.set(false);
    }
}

/// Lets no more threads in.
pub fn close() {
    STATE.fetch_or(CLOSED, Ordering::AcqRel);
}

/// Whether no thread is inside.
pub fn is_empty() -> bool {
    STATE.load(Ordering::Acquire) & !CLOSED == 0
}

/// Lets threads in again.
pub fn open() {
    let _room = lock(&WAITING_ROOM);
    STATE.fetch_and(!CLOSED, Ordering::AcqRel);
    OPENED.notify_all();
}

//! Graph captures. Synchronising a context would break one, so a checkpoint or a free has to wait for its end.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, RwLock};

use gpunap_driver::sys::{self, Handle};
use gpunap_driver::{Context, Result, code};

use crate::call::Call;
use crate::lock;
use crate::memory::memory;

const PER_THREAD_STREAM: Handle = 2;
const RELAXED: i32 = 2;

/// The streams on which a capture began, each with its thread if it is a per-thread stream, and their contexts.
static CAPTURING: Mutex<BTreeMap<(Handle, libc::pthread_t), Option<Context>>> = Mutex::new(BTreeMap::new());
/// The length of [`CAPTURING`].
static ACTIVE: AtomicUsize = AtomicUsize::new(0);
/// Read while a context is synchronised, and written while a capture begins.
static BEGINNING: RwLock<()> = RwLock::new(());
/// Allocations that were freed during a capture.
static POSTPONED: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Whether any stream is capturing.
pub fn is_active() -> bool {
    ACTIVE.load(Ordering::Acquire) > 0
}

/// The stream that a call's argument means.
pub fn stream_of(call: &Call, stream: u64) -> Handle {
    if stream == 0 && call.is_per_thread() { PER_THREAD_STREAM } else { stream as Handle }
}

fn key(call: &Call) -> (Handle, libc::pthread_t) {
    let stream = stream_of(call, call.args::<1>()[0]);
    // SAFETY: pthread_self cannot fail.
    (stream, if stream == PER_THREAD_STREAM { unsafe { libc::pthread_self() } } else { 0 })
}

/// Whether the driver might refuse an allocation by this thread because of a capture.
pub fn may_forbid_allocation() -> bool {
    is_active() && {
        let mut mode = RELAXED;
        // SAFETY: `mode` is a valid place. The second call puts back what the first took out.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode)
                .and_then(|()| sys::cuThreadExchangeStreamCaptureMode(&mut { mode }))
        }
        .is_err()
            || mode != RELAXED
    }
}

/// Runs calls that a capture's mode might forbid, as a thread that is exempt from that.
pub(super) fn relaxed<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    if !is_active() {
        return work();
    }
    let mut mode = RELAXED;
    // SAFETY: `mode` is a valid place.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange()?;
    let outcome = work();
    exchange().and(outcome)
}

/// Whether the application has freed the allocation at `address` during a capture that is still active.
pub(super) fn is_postponed(address: u64) -> bool {
    lock(&POSTPONED).contains(&address)
}

/// Runs `synchronize` and returns true, unless a capture is active: then the allocation at `address` is freed later.
pub(super) fn outside(address: u64, synchronize: impl FnOnce() -> Result<()>) -> Result<bool> {
    let _no_new_capture = BEGINNING.read().unwrap_or_else(PoisonError::into_inner);
    let mut postponed = lock(&POSTPONED);
    if is_active() {
        if !postponed.contains(&address) {
            postponed.push(address);
        }
        return Ok(false);
    }
    drop(postponed);
    synchronize().map(|()| true)
}

/// `cuStreamBeginCapture(stream, ...)`.
pub unsafe fn begin(call: &Call) -> i32 {
    let _no_free = BEGINNING.write().unwrap_or_else(PoisonError::into_inner);
    let result = call.forward();
    if result == code::SUCCESS {
        let owner = Context::current().map(|(context, _)| memory().owner(context));
        let mut capturing = lock(&CAPTURING);
        capturing.insert(key(call), owner);
        ACTIVE.store(capturing.len(), Ordering::Release);
    }
    result
}

/// `cuStreamBeginCaptureToCig(stream, parameters)`.
pub unsafe fn begin_for_graphics(call: &Call) -> i32 {
    crate::dirty::trust::lose("it has captured work for a graphics API, which starts it unseen");
    // SAFETY: the first argument is the stream.
    unsafe { begin(call) }
}

/// `cuStreamEndCapture(stream, graph)`. A call that fails may or may not have ended the capture.
pub unsafe fn end(call: &Call) -> i32 {
    let key = key(call);
    // Held across the call, so that the stream's next capture is not struck out in place of this one.
    let no_new_capture = BEGINNING.read().unwrap_or_else(PoisonError::into_inner);
    let result = call.forward();
    let mut status = 0;
    // SAFETY: the application's stream, and a valid place.
    if result == code::SUCCESS || unsafe { sys::cuStreamIsCapturing(key.0, &mut status) }.is_err() || status == 0 {
        strike(|stream, _| *stream == key);
    }
    drop(no_new_capture);
    free_postponed();
    result
}

/// `cuStreamDestroy(stream)`.
pub unsafe fn destroy_stream(call: &Call) -> i32 {
    let result = call.forward();
    if result == code::SUCCESS && is_active() {
        strike(|stream, _| *stream == key(call));
        free_postponed();
    }
    result
}

/// Forgets what belonged to a context that is gone, and whose allocations at `freed` are too.
pub(super) fn context_ended(context: Context, freed: &[u64]) {
    lock(&POSTPONED).retain(|address| !freed.contains(address));
    strike(|_, owner| owner == Some(context));
}

fn strike(ended: impl Fn(&(Handle, libc::pthread_t), Option<Context>) -> bool) {
    let mut capturing = lock(&CAPTURING);
    capturing.retain(|stream, context| !ended(stream, *context));
    ACTIVE.store(capturing.len(), Ordering::Release);
}

fn free_postponed() {
    let addresses = std::mem::take(&mut *lock(&POSTPONED));
    for address in addresses {
        let Some(owner) = memory().allocation_at(address).map(|(_, allocation)| allocation.context) else { continue };
        if outside(address, || owner.enter()?.synchronize()) == Ok(true) {
            let _ = memory().discard(address);
            crate::sharing::release_imports();
        }
    }
}

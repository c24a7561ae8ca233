//! Stream capture. A graph is its work in the order of capture, which respects every dependency.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::{Role, Stream};
use crate::error::{Error, ILLEGAL_STATE, Result, ensure, valid};
use crate::error::{STREAM_CAPTURE_IMPLICIT, STREAM_CAPTURE_INVALIDATED, STREAM_CAPTURE_UNMATCHED};
use crate::error::{STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_WRONG_THREAD};
use crate::process;
use crate::table::{lock, serial};
use crate::work::Work;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub struct Capture {
    pub id: u64,
    /// The id of the stream in which it began.
    pub origin: u64,
    mode: u32,
    thread: u64,
    spoiled: AtomicBool,
    closed: AtomicBool,
    work: Mutex<Vec<Work>>,
}

/// How many captures are open, so that calls need not look for one.
static OPEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

impl Capture {
    pub fn begin(stream: &Stream, mode: u32) -> Result {
        valid(mode <= RELAXED)?;
        ensure(stream.role != Role::Legacy, STREAM_CAPTURE_UNSUPPORTED)?;
        let mut slot = lock(&stream.capture);
        ensure(slot.is_none(), ILLEGAL_STATE)?;
        let (spoiled, closed, work) = Default::default();
        let thread = process::thread();
        *slot = Some(Arc::new(Self { id: serial(), origin: stream.id, mode, thread, spoiled, closed, work }));
        OPEN.fetch_add(1, SeqCst);
        Ok(())
    }

    pub fn end(stream: &Stream) -> Result<Vec<Work>> {
        let capture = stream.capturing().ok_or(ILLEGAL_STATE)?;
        ensure(capture.origin == stream.id, STREAM_CAPTURE_UNMATCHED)?;
        ensure(capture.mode == RELAXED || capture.thread == process::thread(), STREAM_CAPTURE_WRONG_THREAD)?;
        capture.close();
        ensure(!capture.is_spoiled(), STREAM_CAPTURE_INVALIDATED)?;
        Ok(std::mem::take(&mut lock(&capture.work)))
    }

    /// Takes every stream out of the capture.
    pub fn close(&self) {
        for stream in Stream::all(|_| true) {
            lock(&stream.capture).take_if(|capture| capture.id == self.id);
        }
        if !self.closed.swap(true, SeqCst) {
            OPEN.fetch_sub(1, SeqCst);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub fn is_spoiled(&self) -> bool {
        self.spoiled.load(SeqCst)
    }

    /// Invalidates the capture, and fails with `error`.
    pub fn spoil(&self, error: Error) -> Result {
        self.spoiled.store(true, SeqCst);
        Err(error)
    }

    pub fn record(&self, work: Work) -> Result {
        ensure(!self.is_spoiled(), STREAM_CAPTURE_INVALIDATED)?;
        lock(&self.work).push(work);
        Ok(())
    }
}

/// Sets the calling thread's capture mode, and returns the previous one.
pub fn exchange_mode(mode: u32) -> Result<u32> {
    valid(mode <= RELAXED).map(|()| MODE.replace(mode))
}

/// Fails with `error` if a capture is in `conflict` with the running call, and invalidates each that is.
fn check(error: Error, conflict: impl Fn(&Stream, &Capture) -> bool) -> Result {
    let mut outcome = Ok(());
    if OPEN.load(SeqCst) > 0 {
        for stream in Stream::all(|_| true) {
            if let Some(capture) = stream.capturing().filter(|capture| conflict(&stream, capture)) {
                outcome = capture.spoil(error);
            }
        }
    }
    outcome
}

/// For calls that CUDA names potentially unsafe, such as `cuMemAlloc`: the capture modes decide.
pub fn check_unsafe_call() -> Result {
    check(STREAM_CAPTURE_UNSUPPORTED, |_, capture| {
        let own = capture.thread == process::thread() && capture.mode != RELAXED && MODE.get() != RELAXED;
        own || (capture.mode == GLOBAL && MODE.get() == GLOBAL)
    })
}

/// For calls that wait for a whole context, which no mode allows.
pub fn check_context(id: u64) -> Result {
    check(STREAM_CAPTURE_UNSUPPORTED, |stream, _| stream.context.id == id)
}

/// For work in the legacy stream, which cannot wait for a blocking stream that is capturing.
pub fn check_implicit(target: &Stream) -> Result {
    check(STREAM_CAPTURE_IMPLICIT, |stream, _| target.follows(stream))
}

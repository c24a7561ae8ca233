//! Copies and fills that are synchronous by name, but may have returned early.

use std::sync::Arc;

use gpunap_driver::sys::{self, Handle};
use gpunap_driver::{Context, Result};

/// A default stream: its context, and its thread if it is a per-thread one.
pub type Queue = (Context, libc::pthread_t);

/// For one allocation, an event behind its last such operation in each default stream.
#[derive(Default)]
pub struct Unfinished(Vec<(Queue, Arc<Event>)>);

/// An event without timing, the cheapest kind to record.
pub struct Event(Handle);

impl Unfinished {
    /// The event for `queue`, whose context must be current.
    pub fn event(&mut self, queue: Queue) -> Result<Arc<Event>> {
        const NO_TIMING: u32 = 2;
        if let Some((_, event)) = self.0.iter().find(|(known, _)| *known == queue) {
            return Ok(event.clone());
        }
        let mut handle = 0;
        // SAFETY: a valid place.
        unsafe { sys::cuEventCreate(&mut handle, NO_TIMING) }?;
        let event = Arc::new(Event(handle));
        self.0.push((queue, event.clone()));
        Ok(event)
    }

    /// Waits for the operations, and for nothing that was queued after them.
    pub fn wait(self) -> Result<()> {
        // SAFETY: the events are alive.
        self.0.iter().try_for_each(|(_, event)| unsafe { sys::cuEventSynchronize(event.0) })
    }

    /// Destroys the events of a context that is about to end.
    pub fn release(&mut self, context: Context) {
        self.0.retain(|((owner, _), _)| *owner != context);
    }

    /// Forgets the events that have ended with their contexts.
    pub fn forget(&mut self, has_ended: impl Fn(Context) -> bool) {
        let ended = self.0.extract_if(.., |((context, _), _)| has_ended(*context));
        ended.for_each(|(_, event)| std::mem::forget(Arc::try_unwrap(event)));
    }
}

impl Event {
    /// Moves it to the end of the work that is queued in a default stream of the current context.
    pub fn record(&self, stream: Handle) -> Result<()> {
        // SAFETY: the event is alive, and the driver checks the stream.
        unsafe { sys::cuEventRecord(self.0, stream) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive and not used again.
        let _ = unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

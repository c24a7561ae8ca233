//! Holding back GPU work that passes no gate, while a context stays on the GPU without its memory.
//!
//! A library can start work through the driver's private tables. The driver's lock would stop that too, but only until
//! the unlock, which has to come before the memory can be mapped again; and a profiled process is refused it. So each
//! context is told to wait, on the device, for a word in host memory.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpunap_driver::{Context, Created, Device, Event, Flag, Stream};
use gpunap_os::threads;
use gpunap_protocol::{Kind, Result};

use crate::{log, poll, status};

/// How long work may take that came between the drain and the fence, and how long a load may stand still behind it.
const PATIENCE: Duration = Duration::from_secs(10);

/// See the module. Dropping it lets the work go. Until then, any call that synchronises would wait for ever.
pub struct Fence {
    /// Dropping one waits for its work, so each is here before it has any.
    streams: Vec<Stream>,
    events: Vec<Event>,
    /// Contexts of gpunap's own, for work that has to get past.
    side_contexts: BTreeMap<Device, Created>,
    /// The flag is this context's. It is `None` only while it is being freed.
    flag: (Context, Option<Flag>),
}

impl Fence {
    /// Returns once the earlier work of `contexts` has ended. `None` if there is no context.
    pub fn raise(contexts: &[(Context, Device)]) -> Result<Option<Self>> {
        let Some(&(first, _)) = contexts.first() else { return Ok(None) };
        let flag = first.enter().and_then(|_current| Flag::new())?;
        let address = flag.address();
        let mut fence =
            Self { streams: Vec::new(), events: Vec::new(), side_contexts: BTreeMap::new(), flag: (first, Some(flag)) };
        // All before the first wait, which a primary context shares with its green ones.
        let earlier =
            contexts.iter().map(|&(context, _)| Event::after(context)).collect::<gpunap_driver::Result<Vec<_>>>()?;
        for &(context, _) in contexts {
            let _current = context.enter()?;
            fence.streams.push(Stream::new()?);
            let stream = &fence.streams[fence.streams.len() - 1];
            stream.wait_for(address, 1)?;
            let reached = stream.mark()?;
            reached.hold_back(context)?;
            fence.events.push(reached);
        }
        let deadline = Instant::now() + PATIENCE;
        for event in earlier {
            let ended = poll(deadline, || Some(event.is_reached()).filter(|reached| *reached != Ok(false)));
            ended.ok_or_else(|| Kind::Timeout.because("work that passes no gate has not ended"))??;
        }
        Ok(Some(fence))
    }

    /// A context on `device` whose work is not held back. It lasts as long as the fence, since its end would wait.
    pub fn side_context(&mut self, device: Device) -> Result<Context> {
        if let Some(known) = self.side_contexts.get(&device) {
            return Ok(known.context());
        }
        let created = Created::new(device)?;
        let context = created.context();
        self.side_contexts.insert(device, created);
        // The engine's kernels use no stack, and the stacks are half of a context.
        let _ = self.unless_stuck(|| context.enter()?.set_stack_limit(0));
        Ok(context)
    }

    /// Runs work in a side context. If a driver should have that wait for the other contexts, they are let go.
    pub fn unless_stuck<T>(&self, work: impl FnOnce() -> T) -> T {
        let (working, finished) = mpsc::channel::<()>();
        let flag = self.flag.1.as_ref();
        std::thread::scope(|scope| {
            let _ = threads::worker().spawn_scoped(scope, move || {
                let mut done = status::progress();
                while finished.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                    if std::mem::replace(&mut done, status::progress()) == done {
                        log::note("the load stands still; lifting the fence");
                        flag.inspect(|flag| flag.set(1));
                    }
                }
            });
            let _working = working;
            work()
        })
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let (_current, flag) = (self.flag.0.enter(), self.flag.1.take());
        flag.iter().for_each(|flag| flag.set(1));
        // The GPU must have seen the flag before that is freed.
        self.streams.clear();
    }
}

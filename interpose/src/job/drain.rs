//! Bringing the application's GPU work to a standstill, within a time limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use gpunap_driver::{Context, Device, Primary};
use gpunap_engine::host;
use gpunap_protocol::{Channel, Kind, Result};

use crate::hooks::capture;
use crate::memory::memory;
use crate::{gate, poll};

/// Closes the gate and waits for the GPU.
#[derive(Default)]
pub struct Drain {
    /// A thread that still waits for work which outlasted an earlier attempt. The driver's wait has no time limit.
    straggler: Option<JoinHandle<Result<()>>>,
}

impl Drain {
    /// Returns the application's contexts, all idle, with the gate closed. After a failure the gate is open.
    /// It gives up early if `caller` goes away.
    pub fn run(&mut self, deadline: Instant, caller: &Channel) -> Result<Vec<(Context, Device)>> {
        self.attempt(deadline, caller).inspect_err(|_| gate::open())
    }

    fn attempt(&mut self, deadline: Instant, caller: &Channel) -> Result<Vec<(Context, Device)>> {
        let late = |what: &str| Kind::Timeout.because(what);
        let until = |done: &dyn Fn() -> bool| {
            let look = || done().then_some(Some(())).or_else(|| caller.has_hung_up().then_some(None));
            poll(deadline, look).flatten()
        };
        loop {
            until(&|| !capture::is_active()).ok_or_else(|| late("a CUDA graph capture has not ended"))?;
            gate::close();
            until(&gate::is_empty).ok_or_else(|| late("a CUDA call has not returned"))?;
            if !capture::is_active() {
                break;
            }
            gate::open();
        }
        let unfinished = || late("work on the GPU has not ended");
        until(&|| self.straggler.as_ref().is_none_or(JoinHandle::is_finished)).ok_or_else(unfinished)?;
        let contexts = contexts()?;
        let given_up = Arc::new(AtomicBool::new(false));
        let (list, stop) = (contexts.clone(), given_up.clone());
        let waiter = host::worker().spawn(move || {
            let mut wanted = list.into_iter().take_while(|_| !stop.load(Ordering::Acquire));
            Ok(wanted.try_for_each(|(context, _)| context.enter()?.synchronize())?)
        })?;
        if until(&|| waiter.is_finished()).is_none() {
            given_up.store(true, Ordering::Release);
            self.straggler = Some(waiter);
            return Err(unfinished());
        }
        self.straggler = None;
        waiter.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error while waiting for the GPU")))?;
        Ok(contexts)
    }
}

fn contexts() -> Result<Vec<(Context, Device)>> {
    let mut all = Vec::new();
    for device in Device::all()? {
        if Primary::is_active(device)? {
            all.push((Primary::retain(device)?.context(), device));
        }
    }
    all.extend(memory().contexts.iter().map(|(&context, &device)| (context, device)));
    Ok(all)
}

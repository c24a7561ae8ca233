//! Bringing the application's GPU work to a standstill, within a time limit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use gpunap_driver::{Context, Device, Primary};
use gpunap_os::threads;
use gpunap_protocol::{Channel, Kind, Result};

use crate::gate::{self, Closed};
use crate::hooks::capture;
use crate::memory::memory;
use crate::{poll, try_lock};

/// Held while the process drains. In it is a thread that still waits for work which outlasted an earlier attempt,
/// since the driver's wait has no time limit.
static STRAGGLER: Mutex<Option<JoinHandle<Result<()>>>> = Mutex::new(None);

/// How long to try, and for whom. It gives up early if the caller goes away.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    pub deadline: Instant,
    pub caller: &'a Channel,
}

impl Patience<'_> {
    fn until<T>(self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
        let look = || attempt().map(Some).or_else(|| self.caller.has_hung_up().then_some(None));
        poll(self.deadline, look).flatten().ok_or_else(|| Kind::Timeout.because(what))
    }
}

const UNFINISHED: &str = "work on the GPU has not ended";

/// Closes the gate, and returns the application's contexts once all are idle. After a failure the gate is as it was.
pub fn drain(patience: Patience) -> Result<(Closed, Vec<(Context, Device)>)> {
    let mut straggler = patience.until(UNFINISHED, || try_lock(&STRAGGLER))?;
    finish(&mut straggler, patience)
}

/// Keeps the process idle, beside whoever else does. One that is off the GPU is not asked anything.
pub fn hold(patience: Patience) -> Result<Closed> {
    let turn = patience.until(UNFINISHED, || gate::join().map(Err).or_else(|| try_lock(&STRAGGLER).map(Ok)))?;
    match turn {
        Err(joined) => Ok(joined),
        Ok(mut straggler) => {
            gate::join().map_or_else(|| finish(&mut straggler, patience).map(|(closed, _)| closed), Ok)
        }
    }
}

fn finish(
    straggler: &mut Option<JoinHandle<Result<()>>>,
    patience: Patience,
) -> Result<(Closed, Vec<(Context, Device)>)> {
    loop {
        patience.until("a CUDA graph capture has not ended", || (!capture::is_active()).then_some(()))?;
        let closed = gate::close();
        let idle = threads::catch(|| {
            patience.until("a CUDA call has not returned", || gate::is_empty().then_some(()))?;
            (!capture::is_active()).then(|| synchronize(straggler, patience)).transpose()
        });
        if let Ok(Some(contexts)) = idle {
            closed.note_drained();
            return Ok((closed, contexts));
        }
        closed.open();
        idle?;
    }
}

fn synchronize(straggler: &mut Option<JoinHandle<Result<()>>>, patience: Patience) -> Result<Vec<(Context, Device)>> {
    patience.until(UNFINISHED, || straggler.as_ref().is_none_or(JoinHandle::is_finished).then_some(()))?;
    let contexts = contexts()?;
    let given_up = Arc::new(AtomicBool::new(false));
    let (list, stop) = (contexts.clone(), given_up.clone());
    let waiter = threads::worker().spawn(move || {
        let mut wanted = list.into_iter().take_while(|_| !stop.load(Ordering::Acquire));
        Ok(wanted.try_for_each(|(context, _)| context.enter()?.synchronize())?)
    })?;
    if let Err(late) = patience.until(UNFINISHED, || waiter.is_finished().then_some(())) {
        given_up.store(true, Ordering::Release);
        *straggler = Some(waiter);
        return Err(late);
    }
    *straggler = None;
    waiter.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error while waiting for the GPU")))?;
    Ok(contexts)
}

/// The application's contexts.
pub fn contexts() -> Result<Vec<(Context, Device)>> {
    let mut all = Vec::new();
    for device in Device::all()? {
        if Primary::is_active(device)? {
            all.push((Primary::retain(device)?.context(), device));
        }
    }
    all.extend(memory().contexts.iter().map(|(&context, &device)| (context, device)));
    Ok(all)
}

//! Keeping restored jobs idle while gpunap works on their GPU.
//!
//! After a driver restore, a context's kernels cannot be preempted. If another process asks for the GPU during a long
//! one, the driver faults that context. gpunap must not be that other process.

use std::collections::BTreeSet;
use std::time::Duration;

use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{Driver, Request};
use gpunap_protocol::{Channel, Kind, Result, socket};

use crate::member::ANSWER;
use crate::pause::in_rounds;
use crate::recognise;

/// The neighbours launch nothing until this is dropped.
#[derive(Default)]
pub struct Held {
    _connections: Vec<Channel>,
}

/// Waits until the restored processes on `gpus` have drained, except those in `own`, and keeps them so.
pub fn hold(driver: &Driver, gpus: &BTreeSet<String>, own: &BTreeSet<u32>, timeout: Duration) -> Result<Held> {
    let held = in_rounds(timeout, |_, patience| {
        let (gpus, machine) = (gpus.iter().cloned().collect(), driver.machine().into());
        let request = Request::Hold { gpus, machine, timeout_ms: patience.as_millis() as u64 };
        let connect = |(_, name): (u32, String)| {
            let stream = socket::connect(&name).ok()?;
            let peer = socket::peer(&stream).ok().filter(|peer| [0, peer.uid].contains(&socket::user()))?;
            Some((peer.pid as u32, Channel::from(stream))).filter(|(pid, _)| !own.contains(pid))
        };
        let others = socket::job_names().into_iter().filter_map(connect).collect();
        let outcomes = in_parallel(others, usize::MAX, |(pid, channel)| hold_one(pid, channel, &request, patience));
        outcomes.into_iter().collect::<Result<Vec<_>>>()
    });
    Ok(Held { _connections: held?.into_iter().flatten().collect() })
}

fn hold_one(pid: u32, channel: Channel, request: &Request, patience: Duration) -> Result<Option<Channel>> {
    channel.set_timeout(Some(Duration::from_secs(1)))?;
    if recognise::is_frozen(pid) || channel.ask(request) != Ok(true) {
        return Ok(None);
    }
    channel.set_timeout(Some(patience + ANSWER))?;
    match channel.receive::<Result<()>>().and_then(|drained| drained) {
        Err(failure) if failure.kind == Kind::Timeout => Err(failure.during(format_args!(
            "process {pid} shares the GPU, and since its driver restore cannot bear work beside its own"
        ))),
        // Any other failure leaves it without work too.
        _ => {
            tracing::debug!(pid, "holding a restored neighbour");
            Ok(Some(channel))
        }
    }
}

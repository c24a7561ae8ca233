//! Keeping restored jobs idle while gpunap works on their GPU.
//!
//! After a driver restore, a context's kernels cannot be preempted. If another process asks for the GPU during a long
//! one, the driver faults that context. gpunap must not be that other process.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpunap_os::process;
use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{Driver, Request};
use gpunap_protocol::{Channel, Kind, Result, socket};

use crate::member::ANSWER;
use crate::notice::{Board, Notice, about_gpu};
use crate::pause::in_rounds;
use crate::recognise;

/// The neighbours launch nothing until this is dropped.
#[derive(Default)]
pub struct Held {
    _connections: Vec<Channel>,
    /// For those that are in the middle of a snapshot, and cannot be reached.
    notices: Vec<Notice>,
}

impl Held {
    /// Says that this operation's work on the GPUs is over, and waits up to `timeout` until that of all others is.
    pub(crate) fn await_others(&mut self, driver: &Driver, gpus: &BTreeSet<String>, timeout: Duration) {
        self.notices.clear();
        let started = Instant::now();
        let is_in_use = |board: Board| gpus.iter().any(|gpu| !board.under(&about_gpu("work", driver, gpu)).is_empty());
        while is_in_use(Board::read(&[])) && started.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Waits until the restored processes on `gpus` have drained, except those in `own`, and keeps them so.
pub fn hold(driver: &Driver, gpus: &BTreeSet<String>, own: &BTreeSet<u32>, timeout: Duration) -> Result<Held> {
    let notices = gpus.iter().map(|gpu| Notice::post(&about_gpu("work", driver, gpu), 0)).collect::<Result<_>>()?;
    let held = in_rounds(timeout, |_, patience| {
        let (gpus, machine) = (gpus.iter().cloned().collect(), driver.machine().into());
        let request = Request::Hold { gpus, machine, timeout_ms: patience.as_millis() as u64 };
        let connect = |(_, name): &(u32, String)| {
            let stream = socket::connect(name).ok()?;
            let peer = socket::peer(&stream).ok().filter(|peer| [0, peer.uid].contains(&socket::user()))?;
            Some((peer.pid as u32, Channel::from(stream))).filter(|(pid, _)| !own.contains(pid))
        };
        let names = socket::job_names();
        // A name has the pid that its process knows itself by, which one in another namespace may have too.
        let is_own = |pid: u32| {
            own.contains(&pid)
                && process::own_pid(pid) == Some(pid)
                && names.iter().filter(|it| it.0 == pid).count() == 1
        };
        let others = names.iter().filter(|(pid, _)| !is_own(*pid)).filter_map(connect).collect();
        let outcomes = in_parallel(others, usize::MAX, |(pid, channel)| hold_one(pid, channel, &request, patience));
        outcomes.into_iter().collect::<Result<Vec<_>>>()
    });
    Ok(Held { _connections: held?.into_iter().flatten().collect(), notices })
}

fn hold_one(pid: u32, channel: Channel, request: &Request, patience: Duration) -> Result<Option<Channel>> {
    channel.set_timeout(Some(ANSWER / 2))?;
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

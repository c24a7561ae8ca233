//! Keeping restored jobs idle while gpunap works on their GPU.
//!
//! After a driver restore, a context's kernels cannot be preempted. If another process asks for the GPU during a long
//! one, the driver faults that context. gpunap must not be that other process.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpunap_os::process;
use gpunap_protocol::job::{Driver, Request};
use gpunap_protocol::{Channel, Kind, Result, socket};

use crate::kept_open::{Keepers, KeptOpen};
use crate::member::{ANSWER, Connection};
use crate::notice::{Board, Notice, about_gpu};
use crate::pause::{in_rounds, stop_all};
use crate::recognise;

/// The neighbours launch nothing until this is dropped.
#[derive(Default)]
pub struct Held {
    connections: Vec<Connection>,
    kept_open: KeptOpen,
    /// For those that are in the middle of a snapshot, and cannot be reached.
    notices: Vec<Notice>,
}

impl Held {
    /// If this process dies, the neighbours stay held until the GPU work of `pids` has ended.
    pub(crate) fn kept_by(mut self, keepers: &Keepers, pids: &BTreeSet<u32>) -> Self {
        self.kept_open = KeptOpen::new(keepers, pids, self.connections.iter().map(|it| &it.0));
        self
    }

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
    let notices = announce(driver, gpus)?;
    let held = in_rounds(timeout, |round, patience| hold_all(driver, gpus, own, round, patience));
    Ok(Held { connections: held?, kept_open: KeptOpen::default(), notices })
}

/// One of the attempts of [`hold`]. If it times out, all run on.
pub(crate) fn try_hold(
    driver: &Driver,
    gpus: &BTreeSet<String>,
    own: &BTreeSet<u32>,
    round: u64,
    patience: Duration,
) -> Result<Held> {
    let notices = announce(driver, gpus)?;
    Ok(Held { connections: hold_all(driver, gpus, own, round, patience)?, kept_open: KeptOpen::default(), notices })
}

fn announce(driver: &Driver, gpus: &BTreeSet<String>) -> Result<Vec<Notice>> {
    gpus.iter().map(|gpu| Notice::post(&about_gpu("work", driver, gpu), 0)).collect()
}

fn hold_all(
    driver: &Driver,
    gpus: &BTreeSet<String>,
    own: &BTreeSet<u32>,
    round: u64,
    patience: Duration,
) -> Result<Vec<Connection>> {
    let (gpus, machine) = (gpus.iter().cloned().collect(), driver.machine().into());
    let request = Request::Hold { gpus, machine, timeout_ms: patience.as_millis() as u64 };
    let connect = |name: &str| {
        let stream = socket::connect(name).ok()?;
        let peer = socket::peer(&stream).ok().filter(|peer| [0, peer.uid].contains(&socket::user()))?;
        Some((peer.pid as u32, Channel::from(stream))).filter(|(pid, _)| !own.contains(pid))
    };
    let names = socket::job_names();
    // A name has the pid that its process knows itself by, which one in another namespace may have too.
    let is_own = |pid: u32| {
        own.contains(&pid) && process::own_pid(pid) == Some(pid) && names.iter().filter(|it| it.0 == pid).count() == 1
    };
    let others = names.iter().filter(|(pid, _)| !is_own(*pid)).map(|(_, name)| name).collect();
    let stop = |name: &&String| connect(name).map_or(Ok(None), |(pid, it)| hold_one(pid, it, &request, patience));
    let outcomes = stop_all(others, round, patience, stop, |_, connection| drop(connection));
    outcomes.into_iter().filter_map(Result::transpose).collect()
}

fn hold_one(pid: u32, channel: Channel, request: &Request, patience: Duration) -> Result<Option<Connection>> {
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
            Ok(Some(Connection(channel)))
        }
    }
}

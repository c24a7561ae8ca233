//! Finding out what the status says of a running process.

use std::collections::BTreeSet;
use std::time::Duration;

use gpunap_driver::{Device, MIN_DRIVER, Primary, attribute};
use gpunap_protocol::job::{Diagnosis, Sharing, State, Status, Stayed};
use gpunap_protocol::{Failure, Kind, Result};

use super::{contexts, drain};
use crate::memory::{MEMORY, Memory, is_alive, memory};
use crate::prediction;
use crate::{gate, lock_within, status};

/// What stands in the way of a checkpoint.
pub struct Blockers {
    /// Of any suspend.
    of_suspend: Option<Failure>,
    /// Of the driver's checkpoint.
    all: Vec<Failure>,
}

impl Blockers {
    /// Fails with the first that applies.
    pub fn refuse(self, may_keep_context: bool) -> Result<()> {
        self.of_suspend.or(self.all.into_iter().next().filter(|_| !may_keep_context)).map_or(Ok(()), Err)
    }
}

/// Publishes what the ledger says.
pub fn note(memory: &Memory) -> Blockers {
    let visible = Device::all().unwrap_or_default();
    let mut used: BTreeSet<Device> = visible.iter().copied().filter(|&it| Primary::is_active(it) == Ok(true)).collect();
    used.extend(memory.tracked().into_keys().chain(memory.contexts.values().copied()));
    let of_suspend = unsupported_machine(&if used.is_empty() { visible } else { used.iter().copied().collect() });
    let all: Vec<Failure> =
        of_suspend.clone().into_iter().chain(memory.blockers()).chain(contexts::profiler()).collect();
    let untied = memory.untracked.values().filter(|entry| entry.tie.is_none()).map(|entry| entry.size).sum();
    let staying = memory.staying().into_iter().map(|(tie, bytes)| (tie.reason(), bytes));
    let stays = staying.chain([("small allocations and pools, which only the driver can move", untied)]);
    let stays =
        stays.filter(|&(_, bytes)| bytes > 0).map(|(reason, bytes)| Stayed { reason: reason.into(), bytes }).collect();
    let gpus = used.iter().filter_map(|device| Some(device.uuid().ok()?.to_string())).collect();
    let sharing = Sharing { own_pid: std::process::id(), peers: memory.sharers().into_iter().collect() };

    let mut published = status::published();
    published.tracked_bytes = memory.own().map(|(_, buffer)| buffer.size).sum();
    published.buffers = memory.own().count() as u64;
    published.driver_bytes = memory.untracked.values().map(|entry| entry.size).sum();
    (published.sharing, published.gpus, published.stays) = (sharing, gpus, stays);
    (published.blockers, published.suspend_blocker) = (all.clone(), of_suspend.clone());
    Blockers { of_suspend, all }
}

fn unsupported_machine(devices: &[Device]) -> Option<Failure> {
    let version = status::published().driver.version;
    Some(Kind::Unsupported.because(if version < MIN_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        format!("its driver (CUDA {major}.{minor}) cannot checkpoint; install NVIDIA driver 570 or later")
    } else if devices.iter().any(|device| device.has(attribute::MPS)) {
        "it runs under MPS, which the driver cannot checkpoint".into()
    } else if devices.iter().any(|device| device.is_mig()) {
        "it runs on a MIG instance, which the driver cannot checkpoint".into()
    } else {
        return None;
    }))
}

/// [`note`] if the process runs. In every other state the ledger is as it was noted when the gate closed.
pub fn refresh() -> Option<Blockers> {
    prediction::catch_up();
    let is_running = || status::state() == State::Running;
    let memory = is_running().then(|| lock_within(&MEMORY, Duration::from_millis(50)))?.filter(|_| is_running())?;
    let (blockers, predicted) = (note(&memory), prediction::predicted_bytes(&memory));
    status::published().dirty.predicted_bytes = Some(predicted);
    Some(blockers)
}

/// The status now.
pub fn current() -> Status {
    refresh();
    let mut noted = status::published().clone();
    noted.sharing.peers.retain(is_alive);
    let dirty = prediction::summary(noted.dirty.predicted_bytes);
    let suspended_seconds =
        status::suspended_for().filter(|_| noted.state == State::Suspended).map(|it| it.as_secs_f64());
    Status { progress_bytes: status::progress(), dirty, suspended_seconds, ..noted }
}

/// Asks the driver about a running process. The caller has to keep checkpoints away meanwhile.
pub fn diagnose(try_lock: bool) -> Result<Diagnosis> {
    if status::state() != State::Running {
        return Err(Kind::WrongState.because(format_args!("it is {}", status::state())));
    }
    // A context that has failed answers even this with its error.
    let ask = |&(context, _): &(gpunap_driver::Context, Device)| context.enter().and_then(|it| it.free_memory()).err();
    let sticky_error = drain::contexts()?.iter().filter_map(ask).find(is_sticky).map(Failure::from);
    // The driver may refuse its lock for shared memory too, which a suspend unmaps first.
    if try_lock && sticky_error.is_none() && !gate::is_closed() && memory().sharers().is_empty() {
        contexts::look_for_profiler();
    }
    Ok(Diagnosis { sticky_error, blockers: current().blockers })
}

/// The application may be destroying a context while it is asked.
fn is_sticky(error: &gpunap_driver::Error) -> bool {
    const CONTEXT_IS_DESTROYED: i32 = 709;
    ![gpunap_driver::code::INVALID_CONTEXT, CONTEXT_IS_DESTROYED].contains(&error.code)
}

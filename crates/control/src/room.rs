//! Whether a GPU has room for a job to come back.
//!
//! A driver restore that lacks memory fails for good. So a command first posts a claim on what it needs, and then looks
//! at the free memory less the claims of others. Of two that want the same memory, at least one sees the other's claim.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_driver::{Device, Primary, Uuid, code, nvml};
use gpunap_protocol::job::{Driver, MemoryRequirement};
use gpunap_protocol::{Bytes, Failure, Kind, Result, socket};

use crate::host::{self, Host};
use crate::notice::{self, Board, Notice};

/// Loads and initialises the kind of driver that a job has, for good. The job's own word for its path is not trusted.
pub fn load_driver(host: &dyn Host, simulated: bool) -> Result<()> {
    gpunap_driver::load(simulated.then(|| host.simulator()).transpose()?.as_deref())
        .map_err(|reason| Kind::Unsupported.because(format_args!("no NVIDIA driver: {reason}")))?;
    Ok(gpunap_driver::init()?)
}

/// Has this process see the GPUs that a job sees, once it loads the driver.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn adopt_environment(driver: &Driver) {
    let is_valid = |(name, value): &&(String, String)| !name.contains(['=', '\0']) && !value.contains('\0');
    let wanted = driver.environment.iter().filter(|(name, _)| Driver::reads(name)).filter(is_valid);
    let _no_lookups = gpunap_s3::without_lookups();
    // SAFETY: the caller vouches for that.
    unsafe {
        Driver::own_environment().into_iter().for_each(|(name, _)| std::env::remove_var(name));
        wanted.for_each(|(name, value)| std::env::set_var(name, value));
    }
}

/// The device with this UUID.
pub fn device(gpu: &str) -> Result<Device> {
    Device::find(uuid(gpu)?)?.ok_or_else(|| Kind::Unsupported.because(format_args!("{gpu} is not visible here")))
}

fn uuid(gpu: &str) -> Result<Uuid> {
    gpu.parse().map_err(|reason: String| Kind::Failed.because(reason))
}

/// A GPU's free memory as a new context finds it. `None` if its compute mode admits no further process.
///
/// This is all that `gpunap free-memory` does, so that no caller of the library is left with a driver.
pub fn measure(host: &dyn Host, gpu: &str, simulated: bool) -> Result<Option<u64>> {
    load_driver(host, simulated)?;
    match Primary::retain(device(gpu)?) {
        Err(error) if error.code == code::OUT_OF_MEMORY => Ok(Some(0)),
        Err(error) if error.code == code::DEVICE_UNAVAILABLE => Ok(None),
        primary => Ok(Some(primary?.context().enter()?.free_memory()?)),
    }
}

/// The refusal for a GPU that lacks room.
pub fn too_full(gpu: &str, free: u64, needed: u64) -> Failure {
    Kind::NoGpuMemory.because(format_args!("{gpu} has {} free and the job needs {}", Bytes(free), Bytes(needed)))
}

/// What several processes need of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Demand {
    bytes: u64,
    /// The largest of their margins.
    margin: u64,
    /// Whether one has given up its context.
    has_left: bool,
}

fn sum<'a>(needs: impl IntoIterator<Item = &'a MemoryRequirement>) -> BTreeMap<String, Demand> {
    let mut sums: BTreeMap<String, Demand> = BTreeMap::new();
    for need in needs {
        let sum = sums.entry(need.gpu.clone()).or_default();
        sum.bytes += (need.tracked_bytes + need.driver_bytes + need.stack_bytes).saturating_sub(need.margin_bytes);
        sum.margin = sum.margin.max(need.margin_bytes);
        sum.has_left |= need.driver_bytes > 0;
    }
    sums
}

/// The GPUs as a job sees them.
#[derive(Clone)]
pub(crate) struct Gpus {
    pub host: Arc<dyn Host>,
    pub driver: Driver,
}

/// GPU memory that other commands leave alone until this is dropped.
#[derive(Default)]
pub(crate) struct Claim(Vec<Notice>);

/// Why there is no room.
pub(crate) enum Shortage {
    /// The GPU is too full, or cannot be asked.
    Full(Failure),
    /// The room is there, and another command is about to take it.
    Claimed(Failure),
}

impl Gpus {
    fn topic(&self, gpu: &str) -> String {
        notice::about_gpu("room", &self.driver, gpu)
    }

    /// Posts a claim, whether or not the memory is there.
    pub fn claim<'a>(&self, needs: impl IntoIterator<Item = &'a MemoryRequirement>) -> Result<Claim> {
        let post = |(gpu, demand): (String, Demand)| Notice::post(&self.topic(&gpu), demand.bytes + demand.margin);
        sum(needs).into_iter().map(post).collect::<Result<_>>().map(Claim)
    }

    /// Claims all that becomes free on some GPUs.
    pub fn claim_all(&self, gpus: impl IntoIterator<Item = String>) -> Result<Claim> {
        gpus.into_iter().map(|gpu| Notice::post(&self.topic(&gpu), u64::MAX)).collect::<Result<_>>().map(Claim)
    }

    /// Whether another command has a claim on one of the GPUs.
    pub fn has_rival<'a>(&self, needs: impl IntoIterator<Item = &'a MemoryRequirement>, own: &Claim) -> bool {
        let board = Board::read(&own.0);
        needs.into_iter().any(|need| !board.under(&self.topic(&need.gpu)).is_empty())
    }

    /// Looks whether the GPUs have room beside the claims other than `own`. Without `own`, claims do not count.
    pub fn check<'a>(
        &self,
        needs: impl IntoIterator<Item = &'a MemoryRequirement>,
        own: Option<&Claim>,
    ) -> std::result::Result<(), Shortage> {
        // Before the free memory, which a claim that has gone since has lowered.
        let board = own.map(|own| Board::read(&own.0));
        for (gpu, demand) in sum(needs) {
            let unknown = |failure: Failure| failure.during(format_args!("cannot tell how much of {gpu} is free"));
            let needed = demand.bytes + demand.margin;
            let free = match self.free_memory(&gpu).map_err(|failure| Shortage::Full(unknown(failure)))? {
                Some(free) if free < needed => return Err(Shortage::Full(too_full(&gpu, free, needed))),
                Some(free) => free,
                // A process that has not left is the one that has the GPU.
                None if !demand.has_left => continue,
                None => {
                    let reason = format!("{gpu} is in exclusive compute mode, and another process is using it");
                    return Err(Shortage::Full(Kind::NoGpuMemory.because(reason)));
                }
            };
            let rivals = board.iter().flat_map(|board| board.under(&self.topic(&gpu))).collect::<Vec<_>>();
            let claimed = rivals.iter().fold(0u64, |sum, (bytes, _)| sum.saturating_add(*bytes));
            tracing::debug!(gpu, free, needed, claimed, "room");
            if let Some((_, pid)) = rivals.first().filter(|_| free.saturating_sub(claimed) < needed) {
                let reason = format!("another gpunap command, process {pid}, is about to take the room on {gpu}");
                return Err(Shortage::Claimed(Kind::Busy.because(reason).and("try again when that is done")));
            }
        }
        Ok(())
    }

    /// Claims room that is there. It waits up to `timeout` for other commands, but not for the GPU to empty.
    pub fn secure(&self, needs: &[MemoryRequirement], timeout: Duration) -> Result<Claim> {
        let started = Instant::now();
        loop {
            let claim = self.claim(needs)?;
            match self.check(needs, Some(&claim)) {
                Ok(()) => return Ok(claim),
                Err(Shortage::Claimed(_)) if started.elapsed() < timeout => drop(claim),
                Err(Shortage::Claimed(failure) | Shortage::Full(failure)) => return Err(failure),
            }
            back_off();
        }
    }

    fn free_memory(&self, gpu: &str) -> Result<Option<u64>> {
        let shared = uuid(gpu).ok().filter(|&uuid| !self.driver.simulated && nvml::is_open_to_all(uuid));
        if let Some(free) = shared.and_then(nvml::free_memory) {
            return Ok(Some(free));
        }
        let mut helper = host::command_for(&*self.host, &self.driver)?;
        // The job's processes may each see other GPUs.
        helper.env("CUDA_VISIBLE_DEVICES", gpu);
        let answer = host::output(helper.args(["free-memory", gpu]).args(self.driver.simulated.then_some("--sim")))?;
        serde_json::from_str(&answer).map_err(|error| Kind::Failed.because(error))?
    }
}

/// Sleeps for a random moment, so that one of two rivals comes first the next time.
pub(crate) fn back_off() {
    let mut lot = [0];
    let _ = socket::random(&mut lot);
    std::thread::sleep(Duration::from_millis(5 + u64::from(lot[0] % 64)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_on_one_gpu_share_one_margin() {
        let need = |gpu: &str, margin_bytes| MemoryRequirement {
            gpu: gpu.into(),
            tracked_bytes: 100,
            driver_bytes: 10 + margin_bytes,
            margin_bytes,
            ..MemoryRequirement::default()
        };
        let sums = sum(&[need("a", 50), need("a", 70), need("b", 5)]);
        assert_eq!(sums["a"], Demand { bytes: 220, margin: 70, has_left: true });
        assert_eq!(sums["b"], Demand { bytes: 110, margin: 5, has_left: true });
    }
}

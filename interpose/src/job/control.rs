//! The control state: contexts, streams, modules and graphs, which the driver's own checkpoint keeps.

use std::time::Duration;

use gpunap_driver::{Context, Device, Process, ProcessState, Uuid, attribute, code};
use gpunap_protocol::{Failure, Kind, Result};

use super::staging;

/// The GPU is idle by then, so the driver's lock has nothing to wait for.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const LOST: &str = "the driver has lost the process's GPU state";
const PROFILED: &str = "the driver refuses a process that has ever been profiled, as by torch.profiler";

/// Where the driver has this process. Both directions pick up wherever an earlier attempt stopped.
pub struct Control {
    state: ProcessState,
    /// The stack limits to put back.
    limits: Vec<(Context, u64)>,
    /// The host memory that the driver took at the last checkpoint.
    pub staging_bytes: u64,
    /// GPUs to move between at the next restore.
    pub device_map: Vec<(Uuid, Uuid)>,
    /// Whether leaving ends with the lock, because the later steps are taken from outside.
    pub stop_at_lock: bool,
}

impl Default for Control {
    fn default() -> Self {
        Self {
            state: ProcessState::Running,
            limits: Vec::new(),
            staging_bytes: 0,
            device_map: Vec::new(),
            stop_at_lock: false,
        }
    }
}

impl Control {
    /// Whether CUDA calls work.
    pub fn is_running(&self) -> bool {
        self.state == ProcessState::Running
    }

    /// Whether coming back takes GPU memory.
    pub fn is_checkpointed(&self) -> bool {
        self.state == ProcessState::Checkpointed
    }

    /// Whether the driver has lost the state for good.
    pub fn has_failed(&self) -> bool {
        self.state == ProcessState::Failed
    }

    /// Frees a context's thread stacks, and returns their size. They hold nothing while the GPU is idle, yet make up
    /// half of what the driver would save. It is only a saving, so a failure is no error.
    ///
    /// On a GPU that `is_crowded` by a job that is allocating, the free memory does not tell their size.
    pub fn shrink_stacks(&mut self, context: Context, device: Device, is_crowded: bool) -> u64 {
        let mut shrink = || {
            let current = context.enter()?;
            let (limit, before) = (current.stack_limit()?, current.free_memory()?);
            let threads = device.attribute(attribute::MULTIPROCESSORS)?
                * device.attribute(attribute::MAX_THREADS_PER_MULTIPROCESSOR)?;
            if limit > 0 {
                current.set_stack_limit(0)?;
                self.limits.push((context, limit));
            }
            let freed = if is_crowded { u64::MAX } else { current.free_memory()?.saturating_sub(before) };
            Ok::<u64, gpunap_driver::Error>(freed.min(limit * threads as u64))
        };
        shrink().unwrap_or(0)
    }

    /// Undoes [`Self::shrink_stacks`]. With `force`, a context that has no room for its stacks goes without.
    pub fn restore_stacks(&mut self, force: bool) -> Result<()> {
        while let Some(&(context, limit)) = self.limits.last() {
            let tolerate = |error: gpunap_driver::Error| {
                if force && error.code == code::OUT_OF_MEMORY { Ok(()) } else { Err(error) }
            };
            context.enter()?.set_stack_limit(limit).or_else(tolerate)?;
            self.limits.pop();
        }
        Ok(())
    }

    /// Takes the process off the GPU.
    pub fn leave(&mut self) -> Result<()> {
        if self.state == ProcessState::Running {
            self.step(Process::this().lock(LOCK_TIMEOUT), ProcessState::Locked)
                .map_err(|failure| if self.blames_profiler(&failure) { failure.and(PROFILED) } else { failure })?;
        }
        if self.state == ProcessState::Locked && !self.stop_at_lock {
            let outcome;
            (outcome, self.staging_bytes) = staging::with_huge_pages(|| Process::this().checkpoint());
            self.step(outcome, ProcessState::Checkpointed)?;
        }
        Ok(())
    }

    /// Whether [`Self::leave`] has failed as it does for the rest of a process's life once CUPTI has traced it.
    /// Detaching CUPTI does not help.
    pub fn blames_profiler(&self, failure: &Failure) -> bool {
        let has_cupti = |maps: Vec<u8>| String::from_utf8_lossy(&maps).contains("/libcupti");
        failure.kind == Kind::Unsupported && self.is_running() && std::fs::read("/proc/self/maps").is_ok_and(has_cupti)
    }

    /// Notes that the process has been unlocked from outside.
    pub fn note_unlock(&mut self) {
        self.state = ProcessState::Running;
    }

    /// Brings the process back.
    pub fn come_back(&mut self) -> Result<()> {
        if self.state == ProcessState::Checkpointed {
            let restored = self.step(Process::this().restore(&self.device_map), ProcessState::Locked);
            // Not a shortage that can be waited out.
            restored
                .map_err(|failure| if self.has_failed() { Kind::Failed.because(failure.and(LOST)) } else { failure })?;
            self.device_map.clear();
        }
        if self.state == ProcessState::Locked {
            self.step(Process::this().unlock(), ProcessState::Running)?;
        }
        if self.has_failed() { Err(Kind::Failed.because(LOST)) } else { Ok(()) }
    }

    fn step(&mut self, outcome: gpunap_driver::Result<()>, next: ProcessState) -> Result<()> {
        self.state = if outcome.is_ok() { next } else { Process::this().state().unwrap_or(self.state) };
        Ok(outcome?)
    }
}

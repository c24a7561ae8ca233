//! What becomes of the contexts, with their streams, modules and graphs, while the buffers are away.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gpunap_driver::{Context, Device, Process, ProcessState, Uuid, attribute, code};
use gpunap_protocol::{Failure, Kind, Result};

use super::fence::Fence;
use super::staging;
use crate::{log, status};

/// The GPU is idle by then, so the driver's lock has nothing to wait for.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const LOST: &str = "the driver has lost the process's GPU state";
const PROFILED: &str = "the driver refuses a process that has ever been profiled, as by torch.profiler";

/// Once CUPTI has traced a process, the driver refuses its lock for the rest of its life. Detaching CUPTI does not help.
static IS_PROFILED: AtomicBool = AtomicBool::new(false);

/// The refusal of the driver's checkpoint for a process that is known to have been profiled.
pub fn profiler() -> Option<Failure> {
    IS_PROFILED.load(Ordering::Relaxed).then(|| Kind::Unsupported.because(PROFILED))
}

fn has_cupti() -> bool {
    std::fs::read("/proc/thread-self/maps").is_ok_and(|maps| String::from_utf8_lossy(&maps).contains("/libcupti"))
}

/// The driver's lock. A refusal that a profiler explains is noted.
fn lock(timeout: Duration) -> Result<()> {
    match Process::this().lock(timeout) {
        Err(error) if error.code == code::NOT_SUPPORTED && has_cupti() => {
            IS_PROFILED.store(true, Ordering::Relaxed);
            Err(Failure::from(error).and(PROFILED))
        }
        outcome => Ok(outcome?),
    }
}

/// Finds out whether a running process has been profiled, which only the driver's lock tells.
pub fn look_for_profiler() {
    if has_cupti() && lock(Duration::from_millis(100)).is_ok() {
        let _ = Process::this().unlock().or_else(|_| Process::this().unlock());
    }
}

/// Asking the driver whether it is the simulated one would take the loader's lock.
pub fn host_gpus() -> Vec<Uuid> {
    let simulated = status::published().driver.simulated;
    gpunap_driver::host_gpus(simulated)
}

/// How the contexts leave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// They stay on the GPU, behind a fence.
    Keep,
    /// The driver's checkpoint takes them, unless it refuses a profiled process. Then they stay.
    FreeOrKeep,
    /// The driver's checkpoint takes them.
    Free,
    /// The driver locks them, and its later steps are taken from outside.
    Lock,
}

/// Where the contexts are. Both directions pick up wherever an earlier attempt stopped.
pub struct Contexts {
    pub route: Route,
    state: ProcessState,
    pub fence: Option<Fence>,
    /// The stack limits to put back, and what the stacks took on each GPU.
    limits: Vec<(Context, u64)>,
    stack_bytes: BTreeMap<Device, u64>,
    /// The host memory that the driver took at its checkpoint.
    pub staging_bytes: u64,
    /// For a snapshot: the host's GPUs at that time, and those to move between at the restore.
    pub host_gpus: Vec<Uuid>,
    pub device_map: Vec<(Uuid, Uuid)>,
}

impl Contexts {
    pub fn new(route: Route) -> Self {
        Self {
            route,
            state: ProcessState::Running,
            fence: None,
            limits: Vec::new(),
            stack_bytes: BTreeMap::new(),
            staging_bytes: 0,
            host_gpus: Vec::new(),
            device_map: Vec::new(),
        }
    }

    /// Whether CUDA calls work.
    pub fn are_running(&self) -> bool {
        self.state == ProcessState::Running
    }

    /// Whether coming back takes GPU memory.
    pub fn are_checkpointed(&self) -> bool {
        self.state == ProcessState::Checkpointed
    }

    /// Whether the driver has lost them for good.
    pub fn have_failed(&self) -> bool {
        self.state == ProcessState::Failed
    }

    /// What [`Self::shrink_stacks`] has freed on a GPU.
    pub fn stack_bytes(&self, device: Device) -> u64 {
        self.stack_bytes.get(&device).copied().unwrap_or(0)
    }

    /// Frees the contexts' thread stacks. They hold nothing while the GPU is idle, yet make up half of a context. It is
    /// only a saving, so a failure is no error.
    ///
    /// On a GPU that `is_crowded` by a job that is allocating, the free memory does not tell their size.
    pub fn shrink_stacks(&mut self, contexts: &[(Context, Device)], is_crowded: bool) {
        if !self.limits.is_empty() || self.fence.is_some() || !self.are_running() {
            return;
        }
        self.stack_bytes.clear();
        for &(context, device) in contexts {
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
            let freed = shrink().unwrap_or(0);
            *self.stack_bytes.entry(device).or_default() += freed;
        }
    }

    /// Undoes [`Self::shrink_stacks`], unless that would wait at the fence. With `force`, a context that has no room
    /// for its stacks goes without.
    pub fn restore_stacks(&mut self, force: bool) -> Result<()> {
        while let Some(&(context, limit)) = self.limits.last().filter(|_| self.fence.is_none()) {
            let tolerate = |error: gpunap_driver::Error| {
                if force && error.code == code::OUT_OF_MEMORY { Ok(()) } else { Err(error) }
            };
            context.enter()?.set_stack_limit(limit).or_else(tolerate)?;
            self.limits.pop();
        }
        Ok(())
    }

    /// Fences the contexts if they are to stay.
    pub fn fence(&mut self, contexts: &[(Context, Device)]) -> Result<()> {
        if self.route == Route::Keep && self.fence.is_none() {
            self.fence = Fence::raise(contexts)?;
        }
        Ok(())
    }

    /// Takes them as far off the GPU as their route goes.
    pub fn leave(&mut self, contexts: &[(Context, Device)]) -> Result<()> {
        if self.route != Route::Keep && self.are_running() {
            match self.step(lock(LOCK_TIMEOUT), ProcessState::Locked) {
                Err(_) if self.route == Route::FreeOrKeep && self.are_running() && profiler().is_some() => {
                    self.route = Route::Keep;
                }
                locked => {
                    locked?;
                    // Already now, since the later steps may be another program's.
                    status::published().driver_restored = true;
                }
            }
        }
        if self.state == ProcessState::Locked && self.route != Route::Lock {
            let outcome;
            (outcome, self.staging_bytes) = staging::with_huge_pages(|| Process::this().checkpoint());
            self.step(outcome.map_err(Failure::from), ProcessState::Checkpointed)?;
        }
        self.fence(contexts)
    }

    /// Notes that the process has been unlocked from outside.
    pub fn note_unlock(&mut self) {
        self.state = ProcessState::Running;
    }

    /// Brings them back from the driver's checkpoint or lock.
    pub fn restore(&mut self) -> Result<()> {
        if self.are_checkpointed() {
            let is_moving = !self.device_map.is_empty();
            let now = if is_moving { host_gpus() } else { Vec::new() };
            let device_map = gpunap_driver::complete_device_map(&self.device_map, &self.host_gpus, &now);
            let restored = self.step(Process::this().restore(&device_map).map_err(Failure::from), ProcessState::Locked);
            // Not a shortage that can be waited out.
            restored.map_err(|it| if self.have_failed() { Kind::Failed.because(it.and(LOST)) } else { it })?;
            self.device_map.clear();
        }
        if self.state == ProcessState::Locked {
            self.step(Process::this().unlock().map_err(Failure::from), ProcessState::Running)?;
        }
        match self.state {
            ProcessState::Running => Ok(()),
            ProcessState::Failed => Err(Kind::Failed.because(LOST)),
            // The next attempt goes on from wherever the driver has got to by then.
            _ => self.step(Err(Kind::Busy.because("the driver is still at work on it; try again")), self.state),
        }
    }

    fn step(&mut self, outcome: Result<()>, next: ProcessState) -> Result<()> {
        self.state = if outcome.is_ok() { next } else { Process::this().state().unwrap_or(self.state) };
        log::note(format_args!("the driver has it {:?}", self.state));
        outcome
    }
}

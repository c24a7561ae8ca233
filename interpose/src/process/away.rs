//! What a process holds from when it begins to leave the GPU until it is about to run again.

use std::collections::BTreeMap;

use gpunap_driver::Device;
use gpunap_protocol::Channel;
use gpunap_protocol::job::{MemoryRequirement, Report};

use super::contexts::{Contexts, Route};
use super::drained::{Drained, Gpu};
use super::ending::Watch;
use super::host_copy::{Cache, HostCopies};
use crate::memory::Memory;
use crate::status;

/// What a resume wants free beyond the estimate of the driver's state, if the GPU had that much to spare before.
pub const MARGIN: u64 = 256 << 20;
/// How far that estimate may be too high. It never falls below what the driver has staged.
const SLACK: u64 = 32 << 20;

/// See the module.
///
/// At every moment a buffer's contents are in its physical memory, behind a descriptor, or whole in a host copy. So one
/// routine both resumes and undoes a failed suspend, from wherever that has got to, and can be tried again.
pub struct Away {
    pub copies: HostCopies,
    pub contexts: Contexts,
    /// Whether the next resume has to check the data.
    pub check_due: bool,
    /// Whether the host copies go once the process runs.
    pub drop_cache: bool,
    /// If the contexts have been restored ahead of the buffers: the loads that began beside them.
    pub loads: Option<BTreeMap<Device, Channel>>,
    /// For a suspend, which may last.
    pub watch: Option<Watch>,
}

impl Away {
    pub fn new(route: Route, cache: Cache) -> Self {
        let (copies, contexts) = (HostCopies::new(cache), Contexts::new(route));
        Self { copies, contexts, check_due: false, drop_cache: false, loads: None, watch: None }
    }

    /// Adds to the report of a suspend what is left on the GPU.
    pub fn with_what_stays(&self, report: Report) -> Report {
        let context_stays = self.contexts.route == Route::Keep;
        let stayed = if context_stays { status::published().stays.clone() } else { Vec::new() };
        Report { context_stays, stayed, ..report }
    }

    /// The memory that the process needs on each of its GPUs to come back.
    pub fn needs(&self, drained: &Drained, memory: &Memory) -> Vec<MemoryRequirement> {
        let absent = || memory.own().map(|(_, it)| it).filter(|it| it.is_absent());
        let left_on =
            |device| memory.untracked.values().filter(|it| it.device == Some(device)).map(|it| it.size).sum::<u64>();
        // Of the driver's state, only the allocations that were left to it can be put down to a GPU.
        let rest = self.contexts.staging_bytes.saturating_sub(drained.gpus.iter().map(|gpu| left_on(gpu.device)).sum());
        let need = |gpu: &Gpu| {
            let stack_bytes = self.contexts.stack_bytes(gpu.device);
            let of_gpu = MemoryRequirement {
                gpu: gpu.uuid.to_string(),
                model: gpu.model.clone(),
                tracked_bytes: absent().filter(|buffer| buffer.device == gpu.device).map(|buffer| buffer.size).sum(),
                kept: self.copies.is_kept(gpu.device, memory),
                ..MemoryRequirement::default()
            };
            if self.contexts.are_running() {
                return MemoryRequirement { stack_bytes, ..of_gpu };
            }
            let staged = left_on(gpu.device) + rest / drained.gpus.len() as u64;
            let with = |margin: u64| staged + (stack_bytes + margin).saturating_sub(SLACK);
            let driver_bytes = with(gpu.free_bytes.min(MARGIN));
            MemoryRequirement { driver_bytes, margin_bytes: driver_bytes - with(0), ..of_gpu }
        };
        drained.gpus.iter().map(need).collect()
    }
}

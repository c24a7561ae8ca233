//! What NVML says about a GPU. It answers without the cost of a context.

use std::sync::LazyLock;

use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

use crate::Uuid;

// The name without a version comes only with the development files.
static NVML: LazyLock<Option<Nvml>> =
    LazyLock::new(|| Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok());

/// Loads NVML ahead of the first question, which would otherwise wait for that.
pub fn load() {
    LazyLock::force(&NVML);
}

fn device(gpu: Uuid) -> Option<Device<'static>> {
    NVML.as_ref()?.device_by_uuid(gpu.to_string()).ok()
}

fn processes(gpu: Uuid) -> Vec<ProcessInfo> {
    device(gpu).and_then(|device| device.running_compute_processes().ok()).unwrap_or_default()
}

/// The free bytes of a GPU, or `None` where NVML is missing or does not know it.
pub fn free_memory(gpu: Uuid) -> Option<u64> {
    Some(device(gpu)?.memory_info().ok()?.free)
}

/// Whether a GPU's compute mode is known to let any number of processes use it.
pub fn is_open_to_all(gpu: Uuid) -> bool {
    device(gpu).is_some_and(|device| matches!(device.compute_mode(), Ok(ComputeMode::Default)))
}

/// The processes that `nvidia-smi` shows with a context on a GPU. In a container NVML may know them by other pids.
pub fn users(gpu: Uuid) -> Vec<u32> {
    processes(gpu).iter().map(|process| process.pid).collect()
}

/// What `nvidia-smi` shows for this process on a GPU. `None` also where NVML knows other pids.
pub fn used_by_this_process(gpu: Uuid) -> Option<u64> {
    match processes(gpu).into_iter().find(|process| process.pid == std::process::id())?.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    }
}

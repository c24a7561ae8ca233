//! Whether a GPU has room for a job to come back.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use gpunap_driver::{Device, Primary, Uuid, code, nvml};
use gpunap_protocol::job::{Driver, Need};
use gpunap_protocol::{Bytes, Failure, Kind, Result};

/// Has this process see the GPUs that a job sees, through the same driver.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn adopt_environment(driver: &Driver) {
    // SAFETY: the caller vouches for that.
    unsafe {
        Driver::own_environment().into_iter().for_each(|(name, _)| std::env::remove_var(name));
        let wanted = driver
            .environment
            .iter()
            .filter(|(name, value)| Driver::reads(name) && !name.contains(['=', '\0']) && !value.contains('\0'));
        wanted.for_each(|(name, value)| std::env::set_var(name, value));
    }
}

/// Loads and initialises the kind of driver that a job has. The job's own word for its path is not trusted.
pub fn load_driver(simulated: bool) -> Result<()> {
    let path = simulated.then(crate::libraries::simulated_driver).transpose()?;
    gpunap_driver::load(path.as_deref().map(Path::new))
        .map_err(|reason| Kind::Unsupported.because(format_args!("no NVIDIA driver: {reason}")))?;
    Ok(gpunap_driver::init()?)
}

/// The device with this UUID.
pub fn device(gpu: &str) -> Result<Device> {
    Device::find(uuid(gpu)?)?.ok_or_else(|| Kind::Unsupported.because(format_args!("{gpu} is not visible here")))
}

fn uuid(gpu: &str) -> Result<Uuid> {
    gpu.parse().map_err(|reason: String| Kind::Failed.because(reason))
}

/// `None` if the GPU's compute mode admits no further process.
fn free_memory(gpu: &str, simulated: bool) -> Result<Option<u64>> {
    let shared = uuid(gpu).ok().filter(|&uuid| !simulated && nvml::is_open_to_all(uuid));
    if let Some(free) = shared.and_then(nvml::free_memory) {
        return Ok(Some(free));
    }
    load_driver(simulated)?;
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

/// Fails if any GPU is known to have less free memory than `needs` add up to, or to be closed to a process that has left.
pub fn check<'a>(needs: impl Iterator<Item = &'a Need>, simulated: bool) -> Result<()> {
    let mut sums: BTreeMap<&str, (u64, bool)> = BTreeMap::new();
    for need in needs {
        let (bytes, has_left) = sums.entry(&need.gpu).or_default();
        *bytes += need.tracked_bytes + need.driver_bytes + need.stack_bytes;
        *has_left |= need.driver_bytes > 0;
    }
    sums.into_iter().try_for_each(|(gpu, (needed, has_left))| match free_memory(gpu, simulated) {
        Ok(Some(free)) if free < needed => Err(too_full(gpu, free, needed)),
        // A process that has not left is the one that has the GPU.
        Ok(None) if has_left => Err(Kind::NoGpuMemory
            .because(format_args!("{gpu} is in exclusive compute mode, and another process is using it"))),
        _ => Ok(()),
    })
}

/// Whether the other end of a pipe or socket has closed, or sent anything. Waits up to `patience` for that.
pub fn is_closed(pipe: BorrowedFd, patience: Duration) -> bool {
    let mut watched = libc::pollfd { fd: pipe.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it points to one entry.
    unsafe { libc::poll(&mut watched, 1, patience.as_millis() as i32) > 0 }
}

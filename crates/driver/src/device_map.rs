//! The device map of a restore, which has to list every GPU that the process could have used, and not only its own.

use std::fs::{self, File};
use std::path::Path;

use crate::Uuid;
use crate::sys::{self, out};

/// Every GPU that this process may open, also those that `CUDA_VISIBLE_DEVICES` hides. It needs no `cuInit`.
pub fn host_gpus(simulated: bool) -> Vec<Uuid> {
    if !simulated {
        return listed(Path::new("/proc/driver/nvidia/gpus"), Path::new("/dev"));
    }
    // SAFETY: `out` gives a valid place.
    (0..).map_while(|number| out(|uuid| unsafe { sys::gpunap_simulated_gpu(uuid, number) }).ok().map(Uuid)).collect()
}

/// The kernel module lists all GPUs. A container or a cgroup withholds some by their device files.
fn listed(gpus: &Path, devices: &Path) -> Vec<Uuid> {
    let describe = |gpu: fs::DirEntry| {
        let text = fs::read_to_string(gpu.path().join("information")).ok()?;
        let field = |name| text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        let minor: u32 = field("Device Minor:")?.parse().ok()?;
        File::open(devices.join(format!("nvidia{minor}"))).ok()?;
        Some((minor, field("GPU UUID:")?.parse().ok()?))
    };
    let mut found: Vec<(u32, Uuid)> = fs::read_dir(gpus).into_iter().flatten().flatten().filter_map(describe).collect();
    found.sort_unstable();
    found.into_iter().map(|(_, uuid)| uuid).collect()
}

/// Adds a pair for each GPU of `before` that `partial` leaves out: itself if that is among those of `now` and not
/// taken, and otherwise another that is not. Both lists are from [`host_gpus`], at the checkpoint and at the restore.
/// An empty map moves nothing, and stays empty.
pub fn complete_device_map(partial: &[(Uuid, Uuid)], before: &[Uuid], now: &[Uuid]) -> Vec<(Uuid, Uuid)> {
    let is_left_out = |gpu: &Uuid| !partial.is_empty() && partial.iter().all(|(old, _)| old != gpu);
    let free: Vec<Uuid> = now.iter().copied().filter(|gpu| partial.iter().all(|(_, new)| new != gpu)).collect();
    let (staying, displaced): (Vec<_>, Vec<_>) =
        before.iter().copied().filter(is_left_out).partition(|gpu| free.contains(gpu));
    let moved = displaced.into_iter().zip(free.into_iter().filter(|gpu| !staying.contains(gpu)));
    partial.iter().copied().chain(staying.iter().map(|&gpu| (gpu, gpu))).chain(moved).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complete(partial: &[(u8, u8)], before: &[u8], now: &[u8]) -> Vec<(u8, u8)> {
        let gpus = |list: &[u8]| list.iter().map(|&byte| Uuid([byte; 16])).collect::<Vec<_>>();
        let partial: Vec<_> = partial.iter().map(|&(old, new)| (Uuid([old; 16]), Uuid([new; 16]))).collect();
        complete_device_map(&partial, &gpus(before), &gpus(now)).iter().map(|(old, new)| (old.0[0], new.0[0])).collect()
    }

    #[test]
    fn a_partial_map_becomes_a_permutation() {
        let all = [0, 1, 2, 3];
        assert_eq!(complete(&[], &all, &all), []);
        assert_eq!(complete(&[(0, 2)], &all, &all), [(0, 2), (1, 1), (3, 3), (2, 0)]);
        assert_eq!(complete(&[(0, 1), (1, 2)], &all, &all), [(0, 1), (1, 2), (3, 3), (2, 0)]);
        assert_eq!(complete(&[(1, 7)], &[0, 1], &[7, 8, 9]), [(1, 7), (0, 8)]);
        assert_eq!(complete(&[(1, 7)], &[0, 1], &[7]), [(1, 7)]);
    }

    #[test]
    fn a_gpu_without_a_device_file_is_not_listed() {
        let root = tempfile::tempdir().unwrap();
        for (bus, minor) in [("0000:19:00.0", 2), ("0000:3b:00.0", 0), ("0000:4c:00.0", 1)] {
            let (folder, uuid) = (root.path().join("gpus").join(bus), Uuid([minor; 16]));
            fs::create_dir_all(&folder).unwrap();
            let text = format!("Model: \t\t NVIDIA H100\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n");
            fs::write(folder.join("information"), text).unwrap();
        }
        ["nvidia0", "nvidia2"].iter().for_each(|name| fs::write(root.path().join(name), "").unwrap());
        assert_eq!(listed(&root.path().join("gpus"), root.path()), [Uuid([0; 16]), Uuid([2; 16])]);
    }
}

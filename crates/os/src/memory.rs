//! How much host memory is free, and taking it.

use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

/// The size of a page.
pub const PAGE: usize = 4096;

/// The bytes that this process can still take without meeting the OOM killer, on the machine and in its cgroups.
pub fn available() -> u64 {
    available_to("self")
}

/// The same for the process that has this name in `/proc`.
pub fn available_to(process: impl std::fmt::Display) -> u64 {
    let machine = field(Path::new("/proc/meminfo"), "MemAvailable:").map_or(u64::MAX, |kib| kib << 10);
    let groups = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
    let in_groups = groups.lines().filter_map(|line| {
        let (root, names, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", ["memory.max", "memory.current", ""], path),
            [_, "memory", path] => {
                ("/sys/fs/cgroup/memory", ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"], path)
            }
            _ => return None,
        };
        let own = Path::new(root).join(path.trim_start_matches('/'));
        own.ancestors().take_while(|group| group.starts_with(root)).filter_map(|group| free_in(group, names)).min()
    });
    in_groups.fold(machine, u64::min)
}

fn free_in(group: &Path, [limit, usage, prefix]: [&str; 3]) -> Option<u64> {
    let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    let cache = |list| field(&group.join("memory.stat"), &format!("{prefix}{list}_file ")).unwrap_or(0);
    Some(number(limit)?.saturating_sub(number(usage)?.saturating_sub(cache("active") + cache("inactive"))))
}

/// This process's private resident memory.
pub fn resident() -> u64 {
    field(Path::new("/proc/self/status"), "RssAnon:").unwrap_or(0) << 10
}

fn field(file: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Gives every page of a range its memory, and keeps the contents.
///
/// # Safety
/// The range must be a writable mapping that nobody else is writing to.
pub unsafe fn populate(start: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: the caller vouches for the range.
    match unsafe { madvise(start.cast(), len, Advice::LinuxPopulateWrite) } {
        // Linux before 5.14 lacks the advice.
        Err(Errno::INVAL) => {}
        outcome => return Ok(outcome?),
    }
    for offset in (0..len).step_by(PAGE) {
        // SAFETY: inside the range, and it writes back what it read.
        unsafe { start.add(offset).write_volatile(start.add(offset).read_volatile()) };
    }
    Ok(())
}

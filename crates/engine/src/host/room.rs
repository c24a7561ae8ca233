//! How much host memory is free.

use std::fs;
use std::path::Path;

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
        own.ancestors().take_while(|group| group.starts_with(root)).filter_map(|group| room_in(group, names)).min()
    });
    in_groups.fold(machine, u64::min)
}

fn room_in(group: &Path, [limit, usage, prefix]: [&str; 3]) -> Option<u64> {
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

//! How much memory processes hold.

use std::process::Command;
use std::time::Duration;

use procfs::process::Process;

use crate::{MIB, command};

/// The anonymous and shared memory of these processes, with a page that several map counted once.
pub fn on_host(pids: &[u32]) -> u64 {
    let one = |&pid: &u32| {
        let rollup = Process::new(pid as i32).and_then(|process| process.smaps_rollup()).ok()?;
        let sizes = &rollup.memory_map_rollup.iter().next()?.extension.map;
        Some(["Pss_Anon", "Pss_Shmem", "Private_Hugetlb"].iter().filter_map(|&key| sizes.get(key)).sum::<u64>())
    };
    pids.iter().filter_map(one).sum()
}

/// Their GPU memory, as `nvidia-smi` has it. `None` if it lists none of them, as it does in some containers.
pub fn on_gpu(pids: &[u32], limit: Duration) -> Option<u64> {
    let options = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"];
    listed(&command::run(Command::new("nvidia-smi").args(options), limit).ok()?.stdout, pids)
}

fn listed(table: &str, pids: &[u32]) -> Option<u64> {
    let row = |line: &str| {
        let (pid, mebibytes) = line.split_once(", ")?;
        pids.contains(&pid.parse().ok()?).then_some(mebibytes.parse::<u64>().ok()? * MIB)
    };
    table.lines().filter_map(row).reduce(|sum, bytes| sum + bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn touched_memory_counts() {
        let held = std::hint::black_box(vec![1u8; 32 << 20]);
        assert!(on_host(&[std::process::id()]) >= held.len() as u64);
    }

    #[test]
    fn only_the_named_processes_count_on_the_gpu() {
        let table = "7, 500\n8, 20\n9, 3\n10, [N/A]\n";
        assert_eq!((listed(table, &[7, 9]), listed(table, &[10, 11])), (Some(503 * MIB), None));
    }
}

//! What `/proc` says about processes and the host.

use std::fs;

/// `root` and every process below it.
pub fn tree(root: u32) -> Vec<u32> {
    gpunap_criu::process_tree(root as i32).into_iter().map(|pid| pid as u32).collect()
}

/// The anonymous and shared memory of these processes, with a page that several map counted once.
pub fn memory(pids: &[u32]) -> u64 {
    let one = |pid: &u32| {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
        ["Pss_Anon:", "Pss_Shmem:", "Private_Hugetlb:"].iter().filter_map(|key| field(&rollup, key)).sum::<u64>()
    };
    pids.iter().map(one).sum()
}

/// A figure of `/proc/meminfo`, such as `MemTotal:`.
pub fn host_memory(key: &str) -> u64 {
    field(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), key).unwrap_or(0)
}

fn field(text: &str, key: &str) -> Option<u64> {
    let kibibytes = text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_tree_holds_children_and_no_parent() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        assert!(tree(std::process::id()).contains(&child.id()));
        assert_eq!(tree(child.id()), [child.id()]);
        child.wait().unwrap();
    }

    #[test]
    fn touched_memory_counts() {
        let held = std::hint::black_box(vec![1u8; 32 << 20]);
        assert!(memory(&[std::process::id()]) >= held.len() as u64);
    }
}

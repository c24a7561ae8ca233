//! Holding workloads to the same cores.

use std::collections::BTreeSet;
use std::{fs, io};

use crate::{Doing, Result, procfs};

/// Up to `count` of the CPUs that this process may use, from the last on, and no two on one core.
pub fn choose(count: usize) -> Result<Vec<usize>> {
    let mut seen = BTreeSet::new();
    let core = |cpu| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    let distinct = allowed(0)?.into_iter().rev().filter(|&cpu| core(cpu).map_or(true, |core| seen.insert(core)));
    Ok(distinct.take(count).collect())
}

/// The CPUs of a thread, or for 0 of this one.
fn allowed(thread: i32) -> Result<Vec<usize>> {
    // SAFETY: all zeros is an empty set, the call is given its size, and every index is inside it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        if libc::sched_getaffinity(thread, size_of_val(&set), &mut set) != 0 {
            return Err(io::Error::last_os_error()).doing("listing the cores");
        }
        Ok((0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect())
    }
}

/// Holds every thread of `root` and of the processes below it to CPUs from [`choose`].
pub fn pin(root: u32, cpus: &[usize]) -> Result<()> {
    let tasks = procfs::tree(root).into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    for thread in tasks.flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
        // SAFETY: all zeros is an empty set, `CPU_SET` checks its index, and the call is given the set's size.
        let failed = unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
            libc::sched_setaffinity(thread, size_of_val(&set), &set) != 0
        };
        let error = io::Error::last_os_error();
        if failed && error.raw_os_error() != Some(libc::ESRCH) {
            return Err(error).doing("holding a workload to its cores");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_is_held_to_the_chosen_core() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let cpus = choose(1).unwrap();
        pin(child.id(), &cpus).unwrap();
        assert_eq!((cpus.len(), allowed(child.id() as i32)), (1, Ok(cpus)));
        child.wait().unwrap();
    }
}

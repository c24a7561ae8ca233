//! Holding workloads to the same cores.

use std::collections::BTreeSet;
use std::fs;

use gpunap_os::process;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Doing, Result};

/// Up to `count` of the CPUs that this process may use, from the last on, and no two on one core.
pub fn choose(count: usize) -> Result<Vec<usize>> {
    let mut seen = BTreeSet::new();
    let core = |cpu| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    let distinct = allowed(None)?.into_iter().rev().filter(|&cpu| core(cpu).map_or(true, |core| seen.insert(core)));
    Ok(distinct.take(count).collect())
}

/// The CPUs of a thread, or of this one.
fn allowed(thread: Option<Pid>) -> Result<Vec<usize>> {
    let set = sched_getaffinity(thread).doing("listing the cores")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Holds every thread of `root` and of the processes below it to CPUs from [`choose`].
pub fn pin(root: u32, cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    process::tree(root).into_iter().flat_map(process::threads).try_for_each(|thread| {
        match sched_setaffinity(Pid::from_raw(thread.pid), &set) {
            Err(Errno::SRCH) => Ok(()),
            outcome => outcome.doing("holding a workload to its cores"),
        }
    })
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
        assert_eq!((cpus.len(), allowed(Some(Pid::from_child(&child)))), (1, Ok(cpus)));
        child.wait().unwrap();
    }
}

//! The settings of threads and processes that CRIU neither saves nor refuses.

use std::fs::{self, File};
use std::io::{self, Read};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::error::{Error, Result, checked};
use crate::tree::{Process, Settings};
use crate::{Pid, proc};

const DEFAULT_TIMER_SLACK: u64 = 50_000;
const DEFAULT_CORE_FILTER: u32 = 0x33;
/// Makes `ioprio_get` and `ioprio_set` mean one thread.
const ONE_THREAD: i32 = 1;

/// The settings of those threads of a frozen tree that have any.
pub(crate) fn save(processes: &[Process]) -> Result<Vec<Settings>> {
    // SAFETY: the call takes no pointer.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
    let mut all = Vec::new();
    for process in processes.iter().filter(|process| !process.zombie) {
        for thread in proc::threads(process.pid) {
            let of_process = |name| (thread == process.pid).then(|| proc::text(format!("/proc/{thread}/{name}")));
            // SAFETY: neither call takes a pointer. rustix has neither.
            let (policy, io_priority) =
                unsafe { (libc::sched_getscheduler(thread), libc::syscall(libc::SYS_ioprio_get, ONE_THREAD, thread)) };
            if policy & !libc::SCHED_RESET_ON_FORK == libc::SCHED_DEADLINE {
                let process = proc::describe(process.pid);
                return Err(Error::Unsupported(format!("{process} runs under SCHED_DEADLINE, which cannot be saved")));
            }
            let slack = proc::text(format!("/proc/{thread}/timerslack_ns")).trim().parse().ok();
            let filter = of_process("coredump_filter").and_then(|text| u32::from_str_radix(text.trim(), 16).ok());
            let settings = Settings {
                thread: 0,
                cpus: cpus(thread).filter(|cpus| cpus.len() < online),
                // A priority without a class follows from the nice value.
                io_priority: Some(io_priority).filter(|priority| *priority >> 13 > 0),
                timer_slack: slack.filter(|slack| ![0, DEFAULT_TIMER_SLACK].contains(slack)),
                policy: Some(policy).filter(|policy| *policy > 0 && policy & libc::SCHED_RESET_ON_FORK != 0),
                core_filter: filter.filter(|filter| *filter != DEFAULT_CORE_FILTER),
                memory_policy: (thread == process.pid).then(|| memory_policy(thread)).flatten(),
            };
            if settings != Settings::default() {
                let own_id = if process.pid == process.own_pid { Some(thread) } else { proc::own_id(thread) };
                all.extend(own_id.map(|thread| Settings { thread, ..settings }));
            }
        }
    }
    Ok(all)
}

/// The CPUs that a thread may run on; the caller's for 0.
fn cpus(thread: Pid) -> Option<Vec<usize>> {
    let set = sched_getaffinity(rustix::process::Pid::from_raw(thread)).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect())
}

/// A process's NUMA policy, unless it has the default. Only the first line is read, since each walks a mapping's pages.
fn memory_policy(pid: Pid) -> Option<String> {
    let mut line = [0; 64];
    let length = File::open(format!("/proc/{pid}/numa_maps")).ok()?.read(&mut line).ok()?;
    let policy = String::from_utf8_lossy(&line[..length]).split_whitespace().nth(1)?.to_owned();
    (policy != "default").then_some(policy)
}

/// Gives the threads of a restored process their settings, and notes each kind that it cannot have here.
pub(crate) fn restore(all: &[Settings], pid: Pid, notes: &mut Vec<String>) {
    for thread in proc::threads(pid).filter(|_| !all.is_empty()) {
        let own_id = proc::own_id(thread);
        let Some(settings) = all.iter().find(|settings| Some(settings.thread) == own_id) else { continue };
        let write = |name, text: String| fs::write(format!("/proc/{thread}/{name}"), text);
        // SAFETY: the call takes no pointer.
        let set_io_priority =
            |priority: i64| checked(unsafe { libc::syscall(libc::SYS_ioprio_set, ONE_THREAD, thread, priority) });
        let outcomes = [
            ("CPU affinity", settings.cpus.as_ref().map(|cpus| pin(thread, cpus))),
            ("I/O priority", settings.io_priority.map(|priority| set_io_priority(priority).map(drop))),
            ("scheduling policy", settings.policy.map(|policy| set_policy(thread, policy))),
            ("timer slack", settings.timer_slack.map(|slack| write("timerslack_ns", slack.to_string()))),
            ("core dump filter", settings.core_filter.map(|filter| write("coredump_filter", format!("{filter:#x}")))),
            ("NUMA policy", settings.memory_policy.as_ref().map(|policy| check_memory_policy(policy))),
        ];
        for (what, outcome) in outcomes {
            let start = format!("the job does not get its {what} back");
            if let Some(Err(error)) = outcome.filter(|_| !notes.iter().any(|note| note.starts_with(&start))) {
                notes.push(format!("{start} in {}: {error}", proc::describe(pid)));
            }
        }
    }
}

/// A scheduler may have given this command other CPUs than the job had, and the job must keep to those.
fn pin(thread: Pid, wanted: &[usize]) -> io::Result<()> {
    let ours = cpus(0).unwrap_or_default();
    if let Some(cpu) = wanted.iter().find(|cpu| !ours.contains(cpu)) {
        return Err(io::Error::other(format!(
            "this command may not use CPU {cpu}, so the job has this command's CPUs"
        )));
    }
    let mut set = CpuSet::new();
    wanted.iter().for_each(|cpu| set.set(*cpu));
    Ok(sched_setaffinity(rustix::process::Pid::from_raw(thread), &set)?)
}

fn set_policy(thread: Pid, policy: i32) -> io::Result<()> {
    let mut priority = libc::sched_param { sched_priority: 0 };
    // SAFETY: `priority` is a valid place for the first call to write and the second to read.
    unsafe {
        checked(libc::sched_getparam(thread, &mut priority))?;
        checked(libc::sched_setscheduler(thread, policy, &priority)).map(drop)
    }
}

/// A restored process inherits this command's policy, whose nodes may rightly be others than the job's were.
fn check_memory_policy(policy: &str) -> io::Result<()> {
    match memory_policy(std::process::id() as Pid) {
        Some(ours) if ours == policy => Ok(()),
        _ => Err(io::Error::other(format!("it had {policy}, and has this command's; restore it under numactl"))),
    }
}

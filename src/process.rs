//! What `/proc` says about processes.

use std::fs;
use std::path::Path;
use std::time::Duration;

use gpunap_engine::host::THREAD_NAME;
use gpunap_protocol::socket::{LOCKED_THREAD, PARKED_THREAD};

/// A process that is told apart from a later one with the same pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Life {
    pub pid: u32,
    started: u64,
}

impl Life {
    /// The process that has `pid` now, unless it has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let fields = stat(pid)?;
        // A process whose main thread has exited shows as a zombie while its other threads run.
        let ended = matches!(fields.first()?.as_str(), "Z" | "X") && fields.get(17)? == "1";
        (!ended).then_some(Self { pid, started: fields.get(19)?.parse().ok()? })
    }

    /// Whether it still runs.
    pub fn goes_on(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    /// Whether it started before `other`.
    pub fn is_older_than(self, other: Self) -> bool {
        self.started < other.started
    }

    /// How long ago it started.
    pub fn age(self) -> Option<Duration> {
        const TICKS_PER_SECOND: f64 = 100.0;
        let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split_whitespace().next()?.parse().ok()?;
        Some(Duration::from_secs_f64((uptime - self.started as f64 / TICKS_PER_SECOND).max(0.0)))
    }
}

/// The fields of `/proc/PID/stat` that follow the name.
fn stat(pid: u32) -> Option<Vec<String>> {
    let text = read(pid, "stat")?;
    Some(text.rsplit_once(')')?.1.split_whitespace().map(String::from).collect())
}

fn read(pid: u32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

/// Every pid.
pub fn all() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// `root` and every process below it, parents first.
pub fn tree(root: u32) -> Vec<u32> {
    let walk = || gpunap_criu::process_tree(root as i32).into_iter().map(|pid| pid as u32);
    // The kernel's list of children can skip one whose sibling ends while it is read.
    let mut found: Vec<u32> = walk().collect();
    let skipped: Vec<u32> = walk().filter(|pid| !found.contains(pid)).collect();
    found.extend(skipped);
    found
}

/// The processes above it, its parent first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |&pid: &u32| gpunap_criu::parent_of(pid as i32).map(|it| it as u32).filter(|&it| it != 0);
    std::iter::successors(parent(&pid), parent)
}

/// Its effective user.
pub fn user(pid: u32) -> Option<u32> {
    read(pid, "status")?.lines().find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().nth(1)?.parse().ok())
}

/// Its short name.
pub fn name(pid: u32) -> String {
    read(pid, "comm").unwrap_or_default().trim_end().to_owned()
}

/// The process that has this thread, which may be its main one.
pub fn of_thread(id: u32) -> Option<u32> {
    read(id, "status")?.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
}

/// The name and the state letter of each of its threads.
fn threads(pid: u32) -> impl Iterator<Item = (String, char)> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().filter_map(move |thread| {
        let text = read(pid, &format!("task/{}/stat", thread.file_name().display()))?;
        let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
        Some((name.to_owned(), rest.chars().next()?))
    })
}

/// Whether it has closed its control socket for CRIU.
pub fn is_parked(pid: u32) -> bool {
    threads(pid).any(|(name, _)| name == PARKED_THREAD)
}

/// Whether `cuda-checkpoint`'s lock has taken its buffers, and they are not back yet.
pub fn is_locked(pid: u32) -> bool {
    threads(pid).any(|(name, _)| name == LOCKED_THREAD)
}

/// Whether it has a control socket that cannot be reached from this network namespace.
pub fn listens_elsewhere(pid: u32) -> bool {
    let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let is_elsewhere = network(pid).zip(network(std::process::id())).is_some_and(|(its, ours)| its != ours);
    is_elsewhere && has_preload(pid) && threads(pid).any(|(name, _)| name == THREAD_NAME)
}

/// Whether a signal or a tracer has stopped gpunap's threads in it.
pub fn is_frozen(pid: u32) -> bool {
    let states: Vec<char> = threads(pid).filter(|(name, _)| name.starts_with("gpunap-")).map(|it| it.1).collect();
    !states.is_empty() && states.iter().all(|state| matches!(state, 't' | 'T'))
}

/// Its memory map, if that may be read.
pub fn maps(pid: u32) -> Option<String> {
    read(pid, "maps")
}

/// Whether it has called the simulated driver.
pub fn is_simulated(pid: u32) -> bool {
    maps(pid).is_some_and(|maps| maps.contains("/memfd:gpunap-sim-control"))
}

/// Its command line.
pub fn command(pid: u32) -> Vec<String> {
    read(pid, "cmdline").unwrap_or_default().split_terminator('\0').map(String::from).collect()
}

/// Whether it is a `gpunap restore` or `gpunap run --to`, which waits for a job and may have loaded the driver for it.
pub fn is_supervisor(pid: u32) -> bool {
    name(pid) == name(std::process::id()) && command(pid).get(1).is_some_and(|word| word == "restore" || word == "run")
}

/// The path of the `libgpunap.so` that it has loaded.
pub fn preload(pid: u32) -> Option<String> {
    let maps = read(pid, "maps")?;
    let line = maps.lines().find(|line| line.contains("/libgpunap"))?;
    Some(line[line.find('/')?..].to_owned())
}

/// Whether it has `libgpunap.so` loaded.
pub fn has_preload(pid: u32) -> bool {
    preload(pid).is_some()
}

/// Whether it has the driver loaded and, where there is a real GPU, a device open.
pub fn uses_cuda(pid: u32) -> bool {
    let has_device = || {
        let open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        open.flat_map(|entry| fs::read_link(entry.path())).any(|target| target == Path::new("/dev/nvidia-uvm"))
    };
    // The real driver's file is named by its version, and the simulated one's by its soname.
    let maps = read(pid, "maps").unwrap_or_default();
    maps.contains("/libcuda.so.1\n") || maps.contains("/libcuda.so") && has_device()
}

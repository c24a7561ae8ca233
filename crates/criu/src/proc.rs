//! The few questions to `/proc` that only this crate has, and `gpunap_os::process` in CRIU's type for pids.

use std::fs;
use std::path::{Path, PathBuf};

use gpunap_os::process;
use procfs::process::{Stat, Status};
use procfs::{FromBufRead, FromRead};

use crate::Pid;

/// `root` and every process below it, parents first and zombies included.
pub(crate) fn tree(root: Pid) -> Vec<Pid> {
    process::tree(root as u32).into_iter().map(|pid| pid as Pid).collect()
}

/// Every process.
pub(crate) fn all() -> impl Iterator<Item = Pid> {
    process::all().into_iter().map(|pid| pid as Pid)
}

/// What `gettid` returns in a thread, and so `getpid` in a main thread.
pub(crate) fn own_id(thread: Pid) -> Option<Pid> {
    process::own_pid(thread as u32).map(|id| id as Pid)
}

pub(crate) fn namespace(pid: Pid, kind: &str) -> Option<u64> {
    process::namespace(pid as u32, kind)
}

/// Whether a process is in another namespace of this kind than the caller.
pub(crate) fn is_apart(pid: Pid, kind: &str) -> bool {
    namespace(pid, kind) != namespace(std::process::id() as Pid, kind)
}

/// The file system as a process sees it, which may have mounts of its own, as a service with a private `/tmp` has.
#[derive(Default)]
pub(crate) struct View(Option<PathBuf>);

impl View {
    pub fn of(pid: Pid) -> Self {
        Self(is_apart(pid, "mnt").then(|| format!("/proc/{pid}/root/").into()))
    }

    /// The caller's path for one of the process's.
    pub fn at(&self, path: &Path) -> PathBuf {
        self.0.as_ref().map_or_else(|| path.into(), |root| root.join(path.strip_prefix("/").unwrap_or(path)))
    }
}

pub(crate) fn threads(pid: Pid) -> impl Iterator<Item = Pid> {
    numbered(&format!("/proc/{pid}/task"))
}

pub(crate) fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

pub(crate) fn status(pid: Pid) -> Option<Status> {
    Status::from_buf_read(text(format!("/proc/{pid}/status")).as_bytes()).ok()
}

pub(crate) fn boot() -> String {
    procfs::sys::kernel::random::boot_id().unwrap_or_default().trim().into()
}

/// `process 7 (python)`.
pub(crate) fn describe(pid: Pid) -> String {
    format!("process {pid} ({})", process::name(pid as u32))
}

/// The entries of a directory whose names are numbers.
pub(crate) fn numbered(directory: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(directory).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// The text of a file that may hold names in any encoding; empty if it cannot be read.
pub(crate) fn text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The value after `key:` in a text such as `fdinfo/N`.
pub(crate) fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

//! What a snapshot records besides CRIU's files and the GPU buffers.

use std::os::unix::fs::MetadataExt;

use gpunap_criu::{REPLICA_MARK, Tree};
use gpunap_os::process::ProcessId;
use gpunap_protocol::job::{Driver, MemoryRequirement};
use gpunap_protocol::{Hello, Kind, Result, SaveSpec};
use serde::{Deserialize, Serialize};

/// A process, and the boot in which it ran.
pub type Run = (ProcessId, String);

/// The live process with this pid.
pub fn run_of(pid: u32) -> Option<Run> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Some((ProcessId::of(pid)?, boot.trim().into()))
}

/// Whether a process sees a replica's mark that this one does not.
pub fn is_replica(pid: u32) -> bool {
    let identity = |root: &str| std::fs::metadata(format!("{root}{REPLICA_MARK}")).ok().map(|it| (it.dev(), it.ino()));
    identity(&format!("/proc/{pid}/root")).is_some_and(|mark| identity("") != Some(mark))
}

/// See the module. `docs/format.md` describes it.
#[derive(Serialize, Deserialize)]
pub struct Metadata {
    /// The root process's command line.
    pub command: Vec<String>,
    /// `None` if no process had begun to use CUDA.
    pub driver: Option<Driver>,
    /// The preloaded libraries.
    pub libraries: Vec<Library>,
    /// The CUDA processes.
    pub processes: Vec<Process>,
    /// What CRIU needs beside its images.
    pub tree: Tree,
    /// Whether the job was to be ended after this snapshot.
    #[serde(default)]
    pub stop: bool,
    /// The root process.
    #[serde(default)]
    pub root: Option<Run>,
    /// Whether the job was a replica, whose files have the paths of the original's.
    #[serde(default)]
    pub replica: bool,
}

/// A `libgpunap.so` that the job has loaded.
#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Library {
    pub path: String,
    /// XXH3-128 of its content.
    pub hash: String,
}

/// A CUDA process. Its place in the list is its number in the store.
#[derive(Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    #[serde(rename = "doorbell")]
    pub wake_pipe: i32,
    pub generation: u64,
    pub has_keeper: bool,
    #[serde(rename = "orders")]
    pub specs: Vec<SaveSpec>,
    pub needs: Vec<MemoryRequirement>,
    /// What its library understands.
    #[serde(default)]
    pub hello: Hello,
}

impl Metadata {
    /// Whether the snapshot holds every file that the job writes. If not, the job's next write may be its end.
    pub fn is_covered(&self) -> bool {
        !self.tree.uncovered().iter().any(|file| file.written)
    }

    /// Refuses to put a replica's files in the place of the original's.
    pub fn check_kind(&self, as_replica: bool) -> Result<()> {
        if self.replica && !as_replica {
            return Err(
                Kind::WrongState.because("it is of a replica, whose files would replace the original's; add --replica")
            );
        }
        Ok(())
    }

    /// Reads it from a snapshot's JSON.
    pub fn parse(value: &serde_json::Value) -> Result<Self> {
        Self::deserialize(value)
            .map_err(|error| Kind::Damaged.because(format_args!("its metadata cannot be read: {error}")))
    }
}

impl Library {
    pub(super) fn at(path: String) -> Result<Self> {
        let bytes = std::fs::read(&path).map_err(|error| {
            Kind::Unsupported.because(format_args!("cannot read the job's library {path}: {error}"))
        })?;
        Ok(Self { path, hash: format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&bytes)) })
    }
}

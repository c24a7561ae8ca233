//! What a restore needs to know besides CRIU's images. A field that version 1 of the store lacks has a default.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use gpunap_os::process::ProcessId;
use serde::{Deserialize, Serialize};

use crate::Pid;

/// A dumped process tree. Store it with the images, in a self-describing format such as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    /// The processes, the root first.
    pub processes: Vec<Process>,
    pub(crate) outside: Vec<Outside>,
    /// Parents come before their children.
    pub(crate) directories: Vec<Folder>,
    pub(crate) files: Vec<JobFile>,
    pub(crate) locks: Vec<Lock>,
    /// When the tree was frozen.
    #[serde(default)]
    pub(crate) frozen: Time,
    /// The kernel's `boot_id`.
    #[serde(default)]
    pub(crate) boot: String,
    #[serde(default)]
    pub(crate) settings: Vec<Settings>,
    /// What a restore must say that it cannot bring back.
    #[serde(default)]
    pub(crate) dropped: Vec<String>,
}

impl Tree {
    /// The processes that are no zombies. Version 1 of the store does not tell them apart.
    pub fn living(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| !process.zombie)
    }

    /// Whether it knows of all the job's files, which version 1 of the store does not.
    pub fn lists_all_files(&self) -> bool {
        self.frozen != 0
    }

    /// Whether the contents of the file at `path` were saved.
    pub fn holds(&self, path: &Path) -> bool {
        self.files.iter().any(|file| file.path() == path && file.saved.is_some())
    }

    /// The files whose contents were not saved, so that a restore needs them as they were.
    pub fn uncovered(&self) -> Vec<Uncovered> {
        let needed = |file: &&JobFile| {
            !file.is_saved() && !file.left && !matches!(file.role, Role::Fifo | Role::Log { append: true, .. })
        };
        let describe = |file: &JobFile| Uncovered {
            path: file.node.path.clone(),
            bytes: file.size,
            modified: file.identity.map(|identity| identity.modified / 1_000_000_000),
            inode: file.identity.map(|identity| identity.inode),
            written: file.role.is_written(),
            installed: file.installed,
        };
        self.files.iter().filter(needed).map(describe).collect()
    }

    /// `process 7 (python)`, for a pid as the caller of the dump saw it.
    pub(crate) fn describe(&self, pid: Pid) -> String {
        let process = self.processes.iter().find(|process| process.pid == pid);
        process.map_or_else(|| "the job".into(), |process| format!("process {pid} ({})", process.name))
    }
}

/// A file that the job uses and the snapshot does not hold.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Uncovered {
    /// Where it was.
    #[serde(with = "any_path")]
    pub path: PathBuf,
    /// Its size.
    pub bytes: u64,
    /// When it was last written, in seconds since 1970.
    pub modified: Option<i64>,
    /// Its inode's number.
    pub inode: Option<u64>,
    /// Whether the job writes it.
    pub written: bool,
    /// Whether it is a program or library of the system or of a Python package.
    pub installed: bool,
}

/// A dumped process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// Its pid as the caller of the dump saw it.
    pub pid: Pid,
    /// Its pid as it sees it itself, before and after a restore.
    pub own_pid: Pid,
    /// Its short name.
    pub name: String,
    /// Whether it had ended, and its parent had not collected it yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub zombie: bool,
    #[serde(default)]
    pub(crate) original: Option<ProcessId>,
    /// Where its stack begins. That is chosen at random when a program starts, and a restored copy has the same.
    #[serde(default)]
    pub(crate) stack: Option<u64>,
}

/// A pipe, socket or terminal that leads out of the tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outside {
    /// CRIU's id of the open file.
    pub id: u64,
    /// The standard stream that takes its place; `/dev/null` if none does.
    pub stream: Option<usize>,
}

/// Nanoseconds since 1970.
pub(crate) type Time = i64;

pub(crate) fn time(moment: SystemTime) -> Time {
    moment.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as Time
}

/// A directory entry that may have to be created again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Node {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Node {
    pub fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self { path, mode: metadata.mode() & 0o7777, uid: metadata.uid(), gid: metadata.gid() }
    }
}

/// Which file this is, and in which state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub device: u64,
    pub inode: u64,
    /// Tells it from a later file with its number, where the file system records it.
    pub born: Option<Time>,
    pub modified: Time,
    pub changed: Time,
    pub links: u64,
    /// The bytes that it takes on disk.
    pub allocated: u64,
}

impl Identity {
    pub fn of(file: &Metadata) -> Self {
        let nanoseconds = |seconds: i64, rest: i64| seconds.saturating_mul(1_000_000_000).saturating_add(rest);
        Self {
            device: file.dev(),
            inode: file.ino(),
            born: file.created().ok().map(time),
            modified: nanoseconds(file.mtime(), file.mtime_nsec()),
            changed: nanoseconds(file.ctime(), file.ctime_nsec()),
            links: file.nlink(),
            allocated: file.blocks() * 512,
        }
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        (self.device, self.inode, self.born) == (other.device, other.inode, other.born)
    }
}

/// A folder on the way to something that the job uses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Folder {
    #[serde(flatten)]
    pub node: Node,
    #[serde(default)]
    pub identity: Option<Identity>,
    /// A file system was mounted on it, and not one for temporary files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount: bool,
}

/// A file that the job has open or mapped, or a companion of a database that it has open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobFile {
    pub node: Node,
    /// CRIU's ids of the file's open descriptions and mappings.
    pub ids: Vec<u64>,
    pub role: Role,
    pub size: u64,
    /// In version 1, the number of its copy among the images.
    #[serde(default, skip_serializing_if = "is_default")]
    pub copy: Option<usize>,
    /// The name under which its contents are saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved: Option<String>,
    #[serde(default)]
    pub identity: Option<Identity>,
    /// A hash of its beginning and its end.
    #[serde(default)]
    pub sample: Option<u64>,
    /// Any later write changes its times.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settled: bool,
    /// A process that has it.
    #[serde(default)]
    pub holder: Pid,
    /// The other paths by which the job has it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub aliases: Vec<Node>,
    /// Its companions are listed too, or did not exist.
    #[serde(default, skip_serializing_if = "is_default")]
    pub database: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub installed: bool,
    /// A process outside the job that had it open for writing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared_with: Option<String>,
    /// The user has exempted it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub left: bool,
}

impl JobFile {
    pub fn path(&self) -> &Path {
        &self.node.path
    }

    pub fn is_saved(&self) -> bool {
        self.copy.is_some() || self.saved.is_some()
    }

    /// The hash of its beginning and its end, which version 1 has only for logs.
    pub fn sample(&self) -> Option<u64> {
        if let Role::Log { fingerprint, .. } = self.role { Some(fingerprint) } else { self.sample }
    }
}

/// What a file is to the job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// Mapped for writing.
    Memory,
    /// Only read: a library or data.
    Input,
    /// Written at any position.
    Data,
    /// Written from front to back, as far as its descriptors show.
    Log {
        append: bool,
        inode: u64,
        fingerprint: u64,
    },
    /// Opened by a name that is gone, and linked somewhere unknown.
    Nameless,
    /// In version 1: not saved, opened by a name that is gone, and present under this one.
    Renamed,
    Fifo,
}

impl Role {
    pub fn is_written(self) -> bool {
        matches!(self, Self::Memory | Self::Data | Self::Log { .. })
    }
}

/// A lock that the job holds on a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lock {
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub exclusive: bool,
    /// Start and length (0: to the end) of a record lock; `None` for `flock`.
    pub range: Option<(i64, i64)>,
}

/// What CRIU does not save of a thread. Each is `None` where the thread has the kernel's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    /// Its id as it sees it itself.
    pub thread: Pid,
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: Option<Vec<usize>>,
    #[serde(skip_serializing_if = "is_default")]
    pub io_priority: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub timer_slack: Option<u64>,
    /// The scheduling policy, if it has the flag `SCHED_RESET_ON_FORK`.
    #[serde(skip_serializing_if = "is_default")]
    pub policy: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    pub core_filter: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub memory_policy: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Paths as text where they are UTF-8, and as bytes otherwise.
mod any_path {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Text(String),
        Bytes(Vec<u8>),
    }

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        match path.to_str() {
            Some(text) => text.serialize(serializer),
            None => path.as_os_str().as_bytes().serialize(serializer),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(match Stored::deserialize(deserializer)? {
            Stored::Text(text) => text.into(),
            Stored::Bytes(bytes) => OsString::from_vec(bytes).into(),
        })
    }
}

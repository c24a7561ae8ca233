//! What a restore needs to know besides CRIU's images.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Pid;

/// A dumped process tree. Store it with the images, in a self-describing format such as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    /// The processes, the root first.
    pub processes: Vec<Process>,
    pub(crate) outside: Vec<Outside>,
    pub(crate) directories: Vec<Node>,
    pub(crate) files: Vec<KeptFile>,
    pub(crate) locks: Vec<Lock>,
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
}

/// A pipe, socket or terminal that leads out of the tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outside {
    /// CRIU's id of the open file.
    pub id: u64,
    /// The standard stream that takes its place; `/dev/null` if none does.
    pub stream: Option<usize>,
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

/// A file that may be gone or changed at the restore.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeptFile {
    pub node: Node,
    /// CRIU's ids of the file's open descriptions and mappings.
    pub ids: Vec<u64>,
    pub role: Role,
    pub size: u64,
    /// The number of its copy among the images.
    pub copy: Option<usize>,
}

/// The name of a file's copy among the images.
pub(crate) fn copy_name(number: usize) -> String {
    format!("saved-{number}.bin")
}

/// What a file is to the job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// Shared memory.
    Memory,
    /// Only read: a library or data.
    Input,
    /// Written at any position.
    Data,
    /// Written from front to back.
    Log {
        append: bool,
        inode: u64,
        fingerprint: u64,
    },
    /// Opened by a name that is gone, and linked somewhere unknown.
    Nameless,
    /// Outside the temporary directories and opened by a name that is gone, but present under this one.
    Renamed,
    Fifo,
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

//! What can go wrong, and how damage is described.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::FORMAT_VERSION;

/// The result of an operation on a store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a store failed. Each message is one line that includes its cause.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Error {
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The disk, a quota or the limit on a file's size is used up.
    #[error("out of disk space for {path}: {cause}")]
    Full { path: PathBuf, cause: io::Error },
    #[error("{path} is not a gpunap store: {reason}")]
    NotAStore { path: PathBuf, reason: String },
    #[error("another gpunap is writing to the store {0}; a store takes one writer at a time")]
    Locked(PathBuf),
    #[error("a snapshot or a prune is already under way in the store {0}")]
    Busy(PathBuf),
    #[error(
        "{path} has format version {version}, newer than version {FORMAT_VERSION} that this gpunap reads; \
         use a newer gpunap"
    )]
    NewerVersion { path: PathBuf, version: u32 },
    #[error("the store {store} has no snapshot {id}")]
    NoSuchSnapshot { store: PathBuf, id: u64 },
    #[error("{0}")]
    Damaged(Box<Damage>),
    #[error("others could have written the store {store}: {path} {reason}")]
    NotPrivate { store: PathBuf, path: PathBuf, reason: String },
    /// The place that chunks were to be taken from has failed.
    #[error("{0}")]
    Source(#[from] gpunap_chunk::Error),
    /// The server of a store in a bucket has failed or refused.
    #[error("{0}")]
    Remote(String),
    /// Another writer has such a store.
    #[error("{0}")]
    Leased(String),
    /// Such a store is not known to be this user's.
    #[error("{0}")]
    Untrusted(String),
    /// The caller asked for something that the store cannot do.
    #[error("{0}")]
    Invalid(String),
}

/// Names a buffer across the snapshots of a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BufferKey {
    /// The number of the process within the job.
    pub process: u32,
    /// The number of the buffer within the process.
    pub id: u64,
}

impl fmt::Display for BufferKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "buffer {} of process {}", self.id, self.process)
    }
}

/// One fault in the stored bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Damage {
    /// The snapshot that it affects, unless it is in a file of the store as a whole.
    pub snapshot: Option<u64>,
    /// The path of the damaged file.
    pub file: String,
    /// Where the damaged block starts in the file, if that is known.
    pub offset: Option<u64>,
    /// The buffer that the block belongs to, if it is a chunk.
    pub buffer: Option<BufferKey>,
    /// The index of that chunk in its buffer.
    pub chunk: Option<u32>,
    /// What is wrong, in words.
    pub problem: String,
}

impl Damage {
    pub(crate) fn new(file: &Path, problem: impl Into<String>) -> Self {
        let file = file.display().to_string();
        Self { snapshot: None, file, offset: None, buffer: None, chunk: None, problem: problem.into() }
    }

    pub(crate) fn at(self, offset: u64) -> Self {
        Self { offset: Some(offset), ..self }
    }

    pub(crate) fn in_saved_file(self, name: &str) -> Self {
        Self { problem: format!("{} (saved file {name})", self.problem), ..self }
    }

    pub(crate) fn in_snapshot(self, id: u64) -> Self {
        Self { snapshot: Some(id), ..self }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.snapshot {
            Some(id) => write!(f, "snapshot {id} is damaged: {}", self.file)?,
            None => write!(f, "the store is damaged: {}", self.file)?,
        }
        if let Some(offset) = self.offset {
            write!(f, " at byte {offset}")?;
        }
        if let (Some(buffer), Some(chunk)) = (self.buffer, self.chunk) {
            write!(f, " (chunk {chunk} of {buffer})")?;
        }
        write!(f, ": {}", self.problem)
    }
}

impl From<Damage> for Error {
    fn from(damage: Damage) -> Self {
        Self::Damaged(Box::new(damage))
    }
}

impl From<gpunap_os::threads::Panic> for Error {
    fn from(panic: gpunap_os::threads::Panic) -> Self {
        Self::Invalid(panic.to_string())
    }
}

impl From<Error> for gpunap_chunk::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Source(error) => error,
            Error::Damaged(damage) => Self::Damaged(damage.to_string()),
            other => Self::Failed(other.to_string()),
        }
    }
}

impl Error {
    fn of_doing(cause: io::Error, action: &'static str, path: &Path) -> Self {
        match Errno::from_io_error(&cause) {
            Some(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => Self::Full { path: path.into(), cause },
            _ => Self::Io { action, path: path.into(), cause },
        }
    }

    /// See [`Context::reading`].
    pub(crate) fn of_reading(cause: io::Error, path: &Path) -> Self {
        let problem = match Errno::from_io_error(&cause) {
            Some(Errno::NOENT | Errno::NOTDIR) => "the file is missing".into(),
            Some(Errno::LOOP | Errno::NXIO) => "it is not a regular file".into(),
            Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN) => format!("the disk cannot read it: {cause}"),
            None if cause.kind() == io::ErrorKind::UnexpectedEof => "the file is truncated".into(),
            _ => return Self::of_doing(cause, "read", path),
        };
        Damage::new(path, problem).into()
    }

    /// The damage that this error reports; any other error is passed on.
    pub(crate) fn into_damage(self) -> Result<Damage> {
        match self {
            Self::Damaged(damage) => Ok(*damage),
            other => Err(other),
        }
    }

    pub(crate) fn in_snapshot(self, id: u64) -> Self {
        self.into_damage().map_or_else(|other| other, |damage| damage.in_snapshot(id).into())
    }
}

/// Turns the system's errors into the store's.
pub(crate) trait Context<T> {
    /// Reports the failure as that of `action` on `path`.
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;

    /// For reading a file that has to be there: a fault of the file is damage. A fault of the reader, such as a lack of
    /// descriptors or permission, is not, since pruning acts on damage.
    fn reading(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::of_doing(cause.into(), action, path))
    }

    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::of_reading(cause.into(), path))
    }
}

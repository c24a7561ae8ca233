//! What can go wrong, and how damage is described.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde::Serialize;

use crate::{BufferKey, FORMAT_VERSION};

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
    NotAStore { path: PathBuf, reason: &'static str },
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
    /// The caller asked for something that the store cannot do.
    #[error("{0}")]
    Invalid(String),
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

impl Error {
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

impl<T> Context<T> for io::Result<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| match cause.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => Error::Full { path: path.into(), cause },
            _ => Error::Io { action, path: path.into(), cause },
        })
    }

    fn reading(self, path: &Path) -> Result<T> {
        self.or_else(|cause| {
            let problem = match cause.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR) => "the file is missing".into(),
                Some(libc::ELOOP | libc::ENXIO) => "it is not a regular file".into(),
                Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN) => format!("the disk cannot read it: {cause}"),
                None if cause.kind() == io::ErrorKind::UnexpectedEof => "the file is truncated".into(),
                _ => return Err(cause).doing("read", path),
            };
            Err(Damage::new(path, problem).into())
        })
    }
}

//! What can go wrong, in words for the user.

use std::io;
use std::path::PathBuf;

/// The result of this crate's operations.
pub type Result<T> = std::result::Result<T, Error>;

/// Why CRIU could not be used, or a dump or restore failed. Each message is one line and includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// CRIU is missing, too old, or cannot work here.
    #[error("{0}")]
    Unavailable(String),
    /// CRIU gave up.
    #[error("CRIU could not {action} the job: {cause}{}", log.as_ref().map(|log| format!(" (log: {})", log.display())).unwrap_or_default())]
    Failed {
        /// `dump` or `restore`.
        action: &'static str,
        /// What is wrong and what to do, if that is known, and the errors in CRIU's log.
        cause: String,
        /// CRIU's log, if it could be kept.
        log: Option<PathBuf>,
    },
    /// Every attempt met the job in a passing state that cannot be saved.
    #[error("{0}; try again")]
    Transient(String),
    /// The job is of a kind that cannot be saved.
    #[error("{0}")]
    Unsupported(String),
    /// Another process holds something that the job needs.
    #[error("{0}; stop the process that holds it (is the job still running?) and restore again")]
    Occupied(String),
    /// The job, or a restored copy of it, still runs and would share a file with this one.
    #[error("{0}")]
    StillRuns(String),
    /// The job's files cannot be made as the snapshot needs them.
    #[error("{0}")]
    Files(String),
    /// One of CRIU's files cannot be understood.
    #[error("CRIU's image {} is damaged", .0.display())]
    Damaged(PathBuf),
    /// A system call failed.
    #[error("cannot {what}: {error}")]
    Io {
        /// What was attempted.
        what: String,
        /// The system's answer.
        error: io::Error,
    },
}

/// Adds what was attempted to an I/O error.
pub(crate) trait Context<T> {
    fn cannot(self, what: impl FnOnce() -> String) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn cannot(self, what: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| Error::Io { what: what(), error })
    }
}

/// Turns a system call's -1 into its error.
pub(crate) fn checked<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

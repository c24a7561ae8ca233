//! Failures that cross a socket.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What sort of thing went wrong. Callers act on this; people read the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The process is gone, has no CUDA, lacks the preload or belongs to someone else.
    NoJob,
    /// The job is not in a state that allows the operation.
    WrongState,
    /// Another command is at work on the job.
    Busy,
    /// The job's GPU work did not end in time.
    Timeout,
    /// The GPU lacks free memory.
    NoGpuMemory,
    /// The host lacks free memory.
    NoHostMemory,
    /// The driver, the machine or something that the job does rules the operation out.
    Unsupported,
    /// Data is not what was saved.
    Damaged,
    /// Anything else.
    #[serde(other)]
    Failed,
}

/// A failure, with one line for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// Its sort.
    pub kind: Kind,
    /// The cause and, where there is one, the remedy.
    pub message: String,
}

/// The outcome of an operation.
pub type Result<T> = std::result::Result<T, Failure>;

impl Kind {
    /// A failure of this sort.
    pub fn because(self, message: impl fmt::Display) -> Failure {
        Failure { kind: self, message: message.to_string() }
    }
}

impl Failure {
    /// Puts what was being done before the cause.
    pub fn during(self, action: impl fmt::Display) -> Self {
        self.kind.because(format_args!("{action}: {}", self.message))
    }

    /// Puts the consequence after the cause.
    pub fn and(self, consequence: impl fmt::Display) -> Self {
        self.kind.because(format_args!("{}; {consequence}", self.message))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Kind::Failed.because(error)
    }
}

impl From<gpunap_driver::Error> for Failure {
    fn from(error: gpunap_driver::Error) -> Self {
        const DEINITIALIZED: i32 = 4;
        match error.code {
            DEINITIALIZED => return Kind::NoJob.because("it is exiting"),
            gpunap_driver::code::OUT_OF_MEMORY => Kind::NoGpuMemory,
            gpunap_driver::code::NOT_SUPPORTED => Kind::Unsupported,
            _ => Kind::Failed,
        }
        .because(error)
    }
}

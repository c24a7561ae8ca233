//! What can go wrong with chunks, wherever they live.

/// The result of an operation on chunks.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why chunks could not be read or written. Each holds one line for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Data or its index is not what was saved.
    #[error("{0}")]
    Damaged(String),
    /// The host lacks free memory.
    #[error("{0}")]
    NoHostMemory(String),
    /// Anything else.
    #[error("{0}")]
    Failed(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

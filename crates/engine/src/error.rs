//! Why a transfer failed.

use std::{fmt, io};

use gpunap_os::threads::Panic;

/// The result of a transfer.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure at one of the two ends of a transfer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// On the GPU.
    #[error(transparent)]
    Driver(#[from] gpunap_driver::Error),
    /// On the host.
    #[error(transparent)]
    Chunk(#[from] gpunap_chunk::Error),
}

impl Error {
    /// A failure of no particular kind.
    pub fn failed(message: impl fmt::Display) -> Self {
        gpunap_chunk::Error::Failed(message.to_string()).into()
    }

    /// The same as the caller's own error.
    pub fn cast<E: From<gpunap_driver::Error> + From<gpunap_chunk::Error>>(self) -> E {
        match self {
            Self::Driver(error) => error.into(),
            Self::Chunk(error) => error.into(),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::failed(error)
    }
}

impl From<Panic> for Error {
    fn from(panic: Panic) -> Self {
        Self::failed(panic)
    }
}

//! The chunk model's part in messages.

pub use gpunap_chunk::{BufferSpec, Bytes, Method, SaveSpec, Transfer};
use gpunap_os::threads::Panic;

use crate::{Failure, Kind};

impl From<Panic> for Failure {
    fn from(panic: Panic) -> Self {
        Kind::Failed.because(panic)
    }
}

impl From<gpunap_chunk::Error> for Failure {
    fn from(error: gpunap_chunk::Error) -> Self {
        match error {
            gpunap_chunk::Error::Damaged(_) => Kind::Damaged,
            gpunap_chunk::Error::NoHostMemory(_) => Kind::NoHostMemory,
            gpunap_chunk::Error::Failed(_) => Kind::Failed,
        }
        .because(error)
    }
}

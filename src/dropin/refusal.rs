//! Failures in the terms of the driver, which are the only ones that `cuda-checkpoint` has.

use gpunap_protocol::{Failure, Kind};

pub type Outcome<T> = Result<T, Refusal>;

pub struct Refusal {
    error: Result<Kind, gpunap_driver::Error>,
    /// What gpunap can add, on a line of its own.
    pub reason: Option<String>,
}

impl Refusal {
    /// One that `cuda-checkpoint` would give too, so that there is nothing to add.
    pub fn plain(kind: Kind) -> Self {
        Self { error: Ok(kind), reason: None }
    }

    /// The driver's words for it, or for its nearest error.
    pub fn text(&self) -> String {
        match self.error {
            Err(error) => return error.text(),
            Ok(Kind::NoJob) => "initialization error",
            Ok(Kind::WrongState | Kind::Busy) => "the operation cannot be performed in the present state",
            Ok(Kind::Timeout) => "device not ready",
            Ok(Kind::NoGpuMemory | Kind::NoHostMemory) => "out of memory",
            Ok(Kind::Unsupported) => "operation not supported",
            Ok(Kind::Damaged | Kind::Failed) => "unknown error",
        }
        .into()
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { error: Ok(failure.kind), reason: Some(failure.message) }
    }
}

impl From<gpunap_driver::Error> for Refusal {
    fn from(error: gpunap_driver::Error) -> Self {
        Self { error: Err(error), reason: None }
    }
}

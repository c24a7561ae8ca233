//! Failures in the terms of the driver, which are the only ones that `cuda-checkpoint` has.

use gpunap_control::Kind;
use gpunap_control::steps::Refusal;

/// The driver's words for it, or for its nearest error.
pub fn text(refusal: &Refusal) -> String {
    let kind = match refusal {
        Refusal::Driver(error) => return error.text(),
        Refusal::Plain(kind) => kind,
        Refusal::Own(failure) => &failure.kind,
    };
    match kind {
        Kind::NoJob => "initialization error",
        Kind::WrongState | Kind::Busy => "the operation cannot be performed in the present state",
        Kind::Timeout => "device not ready",
        Kind::NoGpuMemory | Kind::NoHostMemory => "out of memory",
        Kind::Unsupported => "operation not supported",
        Kind::Damaged | Kind::Failed => "unknown error",
    }
    .into()
}

/// What gpunap can add, on a line of its own.
pub fn reason(refusal: &Refusal) -> Option<&str> {
    if let Refusal::Own(failure) = refusal { Some(&failure.message) } else { None }
}

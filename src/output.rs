//! What commands print.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use gpunap_control::{Failure, Kind, Result};
use serde::Serialize;
use serde_json::json;

/// The choice between text and JSON.
#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints an outcome. As JSON, a failure is printed too, as `{"error": {"kind", "message"}}`.
    pub fn show<T: Serialize + Display>(self, outcome: Result<T>) -> Result<()> {
        self.show_as(outcome, T::to_string)
    }

    /// The same, with `text` in place of the outcome's own.
    pub fn show_as<T: Serialize>(self, outcome: Result<T>, text: impl FnOnce(&T) -> String) -> Result<()> {
        match (&outcome, self.json) {
            (Ok(value), true) => line(json!(value)),
            (Ok(value), false) => line(text(value)),
            (Err(failure), true) => line(json!({ "error": failure })),
            (Err(_), false) => {}
        }
        outcome.map(drop)
    }
}

static UNWRITTEN: OnceLock<std::io::Error> = OnceLock::new();

/// Prints a line. A failure to do so does not undo the work, so it is only noted for [`is_whole`].
pub fn line(text: impl Display) {
    if let Err(error) = writeln!(std::io::stdout(), "{text}")
        && error.kind() != ErrorKind::BrokenPipe
    {
        let _ = UNWRITTEN.set(error);
    }
}

/// Fails if a line could not be printed, unless its reader had gone away.
pub fn is_whole() -> Result<()> {
    UNWRITTEN.get().map_or(Ok(()), |error| Err(Kind::Failed.because(format_args!("cannot write the output: {error}"))))
}

/// Prints a line on standard error.
pub fn note(text: impl Display) {
    let _ = std::io::stderr().write_all(format!("gpunap: {text}\n").as_bytes());
}

/// The exit status for a failure. 2 is a usage error.
pub fn exit_code(kind: Kind) -> u8 {
    match kind {
        Kind::Failed => 1,
        Kind::NoJob => 3,
        Kind::WrongState => 4,
        Kind::Busy => 5,
        Kind::Timeout => 6,
        Kind::NoGpuMemory => 7,
        Kind::NoHostMemory => 8,
        Kind::Unsupported => 9,
        Kind::Damaged => 10,
    }
}

/// Adds to a timeout what to do about it.
pub fn advise_timeout(failure: Failure) -> Failure {
    if failure.kind == Kind::Timeout { failure.and("--timeout allows more time") } else { failure }
}

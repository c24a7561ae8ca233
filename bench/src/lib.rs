//! The benchmark, the demo and their built-in workload.
//!
//! The first two drive the product as a user does, by running the `gpunap` command that they are part of.

mod cases;
mod command;
mod cores;
mod cycle;
mod demo;
mod effects;
mod endpoint;
mod harness;
mod interrupt;
mod job;
mod launcher;
mod memory;
mod options;
mod pages;
mod progress;
mod report;
mod rig;
mod run;
mod stats;
mod storage;
pub mod workload;

pub use demo::{DemoArgs, demo};
pub use options::BenchArgs;
pub use run::bench;
pub use workload::{WorkloadArgs, workload};

type Result<T> = std::result::Result<T, String>;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Turns any error into a message that says what was being done.
trait Doing<T> {
    fn doing(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::fmt::Display> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| format!("{action}: {error}"))
    }
}

/// Prints a line. A reader that has gone away must not end a run whose results also go to a file.
fn say(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stdout(), "{line}");
}

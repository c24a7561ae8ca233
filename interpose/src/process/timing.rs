//! The phases of a report.

use std::time::Instant;

use gpunap_protocol::job::{Phase, Report};

use crate::log;

/// Runs one step, and notes its time in the report and the log.
pub fn timed<T>(report: &mut Report, name: &str, step: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = step();
    let seconds = started.elapsed().as_secs_f64();
    log::note(format_args!("{name}: {:.1} ms", seconds * 1e3));
    match report.phases.last_mut().filter(|last| last.name == name) {
        Some(last) => last.seconds += seconds,
        None => report.phases.push(Phase { name: name.into(), seconds }),
    }
    outcome
}

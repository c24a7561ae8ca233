//! What commands print.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;
use std::time::Instant;

use gpunap_protocol::job::{Phase, Report};
use gpunap_protocol::{Bytes, Kind, Result, Transfer};
use serde::Serialize;
use serde_json::{Value, json};

use crate::job::Job;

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
        match (&outcome, self.json) {
            (Ok(value), true) => line(json!(value)),
            (Ok(value), false) => line(value),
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

/// The account of a suspend or resume of a whole job.
pub struct Account {
    /// "suspended" or "resumed".
    pub done: &'static str,
    pub pid: u32,
    /// On the simulated driver no speed is quoted.
    pub simulated: bool,
    pub seconds: f64,
    /// The command's own steps, before the processes'.
    pub phases: Vec<Phase>,
    pub reports: Vec<(u32, Report)>,
}

/// A step that began at `started` and ends now.
pub fn phase(name: &str, started: Instant) -> Phase {
    Phase { name: name.into(), seconds: started.elapsed().as_secs_f64() }
}

impl Account {
    /// The account of something that began at `started` and ends now.
    pub fn new(done: &'static str, job: &Job, started: Instant, first: Phase, reports: Vec<(u32, Report)>) -> Self {
        let seconds = started.elapsed().as_secs_f64();
        Self { done, pid: job.root, simulated: job.is_simulated(), seconds, phases: vec![first], reports }
    }

    fn transfer(&self) -> Transfer {
        self.reports.iter().fold(Transfer::default(), |sum, (_, report)| sum.beside(report.transfer))
    }

    /// The rate while data was moving.
    fn gb_per_s(&self) -> Option<f64> {
        let transfer = self.transfer();
        (!self.simulated && transfer.moved_bytes > 0).then(|| transfer.moved_bytes as f64 / transfer.seconds / 1e9)
    }

    /// Every step, with the time of the process that took longest over it.
    fn all_phases(&self) -> Vec<Phase> {
        let mut all = self.phases.clone();
        for phase in self.reports.iter().flat_map(|(_, report)| &report.phases) {
            match all.iter_mut().find(|known| known.name == phase.name) {
                Some(known) => known.seconds = known.seconds.max(phase.seconds),
                None => all.push(phase.clone()),
            }
        }
        all
    }
}

impl Serialize for Account {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let reports = || self.reports.iter().map(|(_, report)| report);
        let with_pid = |(pid, report): &(u32, Report)| merged(json!(report), json!({ "pid": pid }));
        let transfer = self.transfer();
        let own = json!({
            "pid": self.pid,
            "simulated": self.simulated,
            "seconds": self.seconds,
            "copy_seconds": transfer.seconds,
            "gb_per_s": self.gb_per_s(),
            "keeper": reports().any(|report| report.keeper),
            "context_stays": reports().any(|report| report.context_stays),
            "driver_staging_bytes": reports().map(|report| report.driver_staging_bytes).sum::<u64>(),
            "phases": self.all_phases(),
            "processes": self.reports.iter().map(with_pid).collect::<Vec<_>>(),
        });
        merged(json!(transfer), own).serialize(serializer)
    }
}

/// Two JSON objects as one. The second's fields win.
pub fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}

impl Display for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let transfer = self.transfer();
        write!(f, "{} {}", self.done, self.pid)?;
        if self.reports.len() > 1 {
            write!(f, " ({} processes)", self.reports.len())?;
        }
        if self.simulated { write!(f, " on the simulated driver") } else { write!(f, " in {:.2} s", self.seconds) }?;
        write!(f, ": moved {} of {}", Bytes(transfer.moved_bytes), Bytes(transfer.tracked_bytes))?;
        if let Some(rate) = self.gb_per_s() {
            write!(f, " at {rate:.1} GB/s")?;
        }
        let parts = [
            (transfer.unchanged_bytes, "unchanged"),
            (transfer.zero_bytes, "zeros"),
            (transfer.checked_bytes, "checked"),
        ];
        for (bytes, what) in parts.into_iter().filter(|(bytes, _)| *bytes > 0) {
            write!(f, ", {} {what}", Bytes(bytes))?;
        }
        for (pid, _) in self.reports.iter().filter(|(_, report)| report.context_stays) {
            write!(
                f,
                "\n  process {pid} keeps its context on the GPU: the driver refused it, as it does after profiling"
            )?;
        }
        if self.simulated { Ok(()) } else { write!(f, "\n  {}", phases_line(&self.all_phases())) }
    }
}

/// Steps and their times, on one line.
pub fn phases_line(phases: &[Phase]) -> String {
    phases.iter().map(|phase| format!("{} {:.0} ms", phase.name, phase.seconds * 1e3)).collect::<Vec<_>>().join(", ")
}

//! The report of an operation on a whole job.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use gpunap_protocol::job::{self, Phase, Stayed};
use gpunap_protocol::{Bytes, Transfer};
use serde::Serialize;
use serde_json::{Value, json};

/// What a suspend, resume or snapshot has done. It displays as the command prints it, and serialises as its JSON.
#[derive(Clone, Debug)]
pub struct Report {
    /// "suspended", "resumed" or "snapshot of".
    pub done: &'static str,
    /// The job's root.
    pub pid: u32,
    /// On the simulated driver no speed is quoted.
    pub simulated: bool,
    /// The whole operation.
    pub seconds: f64,
    /// The command's own steps, before the processes'.
    pub phases: Vec<Phase>,
    /// Each CUDA process's pid and part.
    pub processes: Vec<(u32, job::Report)>,
    /// Why the contexts have stayed on the GPU, if that was not asked for.
    pub context_reason: Option<String>,
}

/// A step that began at `started` and ends now.
pub(crate) fn phase(name: &str, started: Instant) -> Phase {
    Phase { name: name.into(), seconds: started.elapsed().as_secs_f64() }
}

impl Report {
    fn parts(&self) -> impl Iterator<Item = &job::Report> {
        self.processes.iter().map(|(_, part)| part)
    }

    /// The bulk data of all processes.
    pub fn transfer(&self) -> Transfer {
        self.parts().fold(Transfer::default(), |sum, part| sum.beside(part.transfer))
    }

    /// Whether a process has kept its context on the GPU.
    pub fn context_stays(&self) -> bool {
        self.parts().any(|part| part.context_stays)
    }

    /// The memory that has stayed on the GPU beside the contexts, by cause.
    pub fn stayed(&self) -> Vec<Stayed> {
        let mut sums: BTreeMap<&str, u64> = BTreeMap::new();
        self.parts().flat_map(|part| &part.stayed).for_each(|it| *sums.entry(&it.reason).or_default() += it.bytes);
        sums.into_iter().map(|(reason, bytes)| Stayed { reason: reason.into(), bytes }).collect()
    }

    /// The rate while data was moving.
    fn gb_per_s(&self) -> Option<f64> {
        let transfer = self.transfer();
        (!self.simulated && transfer.moved_bytes > 0).then(|| transfer.moved_bytes as f64 / transfer.seconds / 1e9)
    }

    /// Every step, with the time of the process that took longest over it.
    fn all_phases(&self) -> Vec<Phase> {
        let mut all = self.phases.clone();
        for phase in self.parts().flat_map(|part| &part.phases) {
            match all.iter_mut().find(|known| known.name == phase.name) {
                Some(known) => known.seconds = known.seconds.max(phase.seconds),
                None => all.push(phase.clone()),
            }
        }
        all
    }
}

impl Serialize for Report {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let with_pid = |(pid, part): &(u32, job::Report)| merged(json!(part), json!({ "pid": pid }));
        let (transfer, stayed) = (self.transfer(), self.stayed());
        let own = json!({
            "pid": self.pid,
            "simulated": self.simulated,
            "seconds": self.seconds,
            "copy_seconds": transfer.seconds,
            "gb_per_s": self.gb_per_s(),
            "keeper": self.parts().any(|part| part.keeper),
            "context_stays": self.context_stays(),
            "context_reason": self.context_reason,
            "stayed_bytes": stayed.iter().map(|it| it.bytes).sum::<u64>(),
            "stayed": stayed,
            "driver_staging_bytes": self.parts().map(|part| part.driver_staging_bytes).sum::<u64>(),
            "phases": self.all_phases(),
            "processes": self.processes.iter().map(with_pid).collect::<Vec<_>>(),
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

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transfer = self.transfer();
        write!(f, "{} {}", self.done, self.pid)?;
        if self.processes.len() > 1 {
            write!(f, " ({} processes)", self.processes.len())?;
        }
        if self.simulated { write!(f, " on the simulated driver") } else { write!(f, " in {:.2} s", self.seconds) }?;
        write!(f, ": moved {} of {}", Bytes(transfer.moved_bytes), Bytes(transfer.tracked_bytes))?;
        if (1..transfer.moved_bytes).contains(&transfer.link_bytes) {
            write!(f, " as {}", Bytes(transfer.link_bytes))?;
        }
        if let Some(rate) = self.gb_per_s() {
            write!(f, " at {rate:.1} GB/s")?;
        }
        let parts = [
            (transfer.unchanged_bytes, "unchanged"),
            (transfer.shared_bytes, "shared"),
            (transfer.zero_bytes, "zeros"),
            (transfer.checked_bytes, "checked"),
        ];
        for (bytes, what) in parts.into_iter().filter(|(bytes, _)| *bytes > 0) {
            write!(f, ", {} {what}", Bytes(bytes))?;
        }
        if self.context_stays() {
            let each = if self.processes.len() > 1 { "each process" } else { "it" };
            write!(f, "\n  {each} keeps its context on the GPU")?;
            self.context_reason.iter().try_for_each(|reason| write!(f, ": {reason}"))?;
        }
        self.stayed().iter().try_for_each(|it| write!(f, "\n  {} stayed: {}", Bytes(it.bytes), it.reason))?;
        if self.simulated { Ok(()) } else { write!(f, "\n  {}", phases_line(&self.all_phases())) }
    }
}

/// Steps and their times, on one line.
pub fn phases_line(phases: &[Phase]) -> String {
    phases.iter().map(|phase| format!("{} {:.0} ms", phase.name, phase.seconds * 1e3)).collect::<Vec<_>>().join(", ")
}

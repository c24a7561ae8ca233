//! Results: rows, the table and the JSON file.

use std::path::{Path, PathBuf};

use gpunap_protocol::Bytes;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::stats::Spread;
use crate::{Doing, Result, say};

/// One trip off the GPU and back, or one snapshot.
#[derive(Default, Serialize)]
pub struct Cycle {
    /// What the caller waited for; of a snapshot, how long the job stood still.
    pub out_seconds: f64,
    pub back_seconds: Option<f64>,
    /// The commands' own JSON.
    pub out: Value,
    pub back: Value,
    /// While off the GPU: how much the job's memory has grown, plus its keeper's.
    pub extra_host_bytes: Option<u64>,
    /// While off the GPU: the GPU memory that the job still has, where a peer keeps its context.
    pub gpu_bytes: Option<u64>,
    /// Whether the job was in the middle of a round.
    pub mid_work: bool,
}

#[derive(Default, Serialize)]
pub struct Row {
    pub case: String,
    /// What tells this row from the peer's others in the case.
    pub variant: String,
    pub peer: String,
    /// The GPU memory in play.
    pub bytes: u64,
    /// Whether other rows' cycles came before, so that none here is a first.
    pub warm: bool,
    pub cycles: Vec<Cycle>,
    /// Measurements that only some cases have.
    pub facts: Map<String, Value>,
    /// Findings in words.
    pub notes: Vec<String>,
    /// Findings about speed, which a simulated run leaves out.
    pub speed_notes: Vec<String>,
    /// Why it failed. Further lines are the end of the workload's stderr.
    pub failure: Option<String>,
    /// Why it was not run.
    pub skipped: Option<String>,
}

impl Row {
    pub fn new(peer: &str, variant: &str) -> Self {
        Self { peer: peer.into(), variant: variant.into(), ..Self::default() }
    }

    pub fn fact(&mut self, name: &str, value: impl Serialize) {
        self.facts.insert(name.into(), json!(value));
    }

    fn first(&self) -> Option<&Cycle> {
        self.cycles.first().filter(|_| !self.warm)
    }

    /// The spread of a figure over the cycles after the first.
    pub fn later(&self, figure: impl Fn(&Cycle) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.cycles.iter().skip(usize::from(!self.warm)).filter_map(figure))
    }

    /// Notes how this build's row `own` compares with this one, the baseline's.
    pub fn compare_with(&mut self, own: &Self) {
        type Figure = fn(&Cycle) -> Option<f64>;
        let figures: [(&str, Figure); 2] = [("out", |cycle| Some(cycle.out_seconds)), ("back", |it| it.back_seconds)];
        for (way, figure) in figures {
            if let Some((own, other)) = own.later(figure).zip(self.later(figure)) {
                let (own, other) = (own.median, other.median);
                self.fact(&format!("{way}_time_ratio"), own / other);
                self.speed_notes.push(format!(
                    "later {way}: this build takes {:.3}x the baseline's time, {own:.3} s against {other:.3}",
                    own / other
                ));
            }
        }
    }

    fn extra_host_bytes(&self) -> Option<u64> {
        self.cycles.iter().filter_map(|cycle| cycle.extra_host_bytes).max()
    }

    fn moved_bytes(&self) -> Option<u64> {
        let moved = |cycle: &Cycle| cycle.out["moved_bytes"].as_f64();
        self.later(moved).map(|spread| spread.median).or_else(|| moved(self.first()?)).map(|bytes| bytes as u64)
    }

    fn status(&self) -> &'static str {
        match (&self.failure, &self.skipped) {
            (Some(_), _) => "FAILED",
            (None, Some(_)) => "skipped",
            (None, None) => "ok",
        }
    }

    fn json(&self) -> Value {
        let mut row = json!(self);
        row["status"] = json!(self.status().to_lowercase());
        row["first"] = json!(
            self.first().map(|first| json!({"out_seconds": first.out_seconds, "back_seconds": first.back_seconds}))
        );
        row["later"] = json!({
            "out_seconds": self.later(|cycle| Some(cycle.out_seconds)),
            "back_seconds": self.later(|cycle| cycle.back_seconds),
        });
        row["moved_bytes"] = json!(self.moved_bytes());
        row["extra_host_bytes"] = json!(self.extra_host_bytes());
        row
    }

    fn cells(&self) -> [String; 10] {
        let size = |bytes: Option<u64>| bytes.map(|bytes| Bytes(bytes).to_string()).unwrap_or_default();
        let once = |seconds: Option<f64>| seconds.map(|seconds| format!("{seconds:.2}")).unwrap_or_default();
        let often = |spread: Option<Spread>| match spread {
            Some(spread) if spread.count > 1 => format!("{:.2} ±{:.2}", spread.median, (spread.max - spread.min) / 2.0),
            spread => once(spread.map(|spread| spread.median)),
        };
        [
            format!("{} {}", self.case, self.variant),
            self.peer.clone(),
            size(Some(self.bytes).filter(|&bytes| bytes > 0)),
            size(self.moved_bytes()),
            once(self.first().map(|first| first.out_seconds)),
            once(self.first().and_then(|first| first.back_seconds)),
            often(self.later(|cycle| Some(cycle.out_seconds))),
            often(self.later(|cycle| cycle.back_seconds)),
            size(self.extra_host_bytes()),
            self.skipped.as_ref().map_or(self.status().into(), |reason| format!("skipped: {reason}")),
        ]
    }
}

/// Prints rows as they come, and keeps the JSON file up to date.
pub struct Report {
    machine: Value,
    simulated: bool,
    file: Option<PathBuf>,
    rows: Vec<Row>,
}

impl Report {
    pub fn begin(machine: Value, simulated: bool, file: Option<&Path>) -> Result<Self> {
        let report = Self { machine, simulated, file: file.map(Path::to_owned), rows: Vec::new() };
        report.save(Value::Null)?;
        let head = ["case", "peer", "size", "moved", "1st out", "1st back", "later out", "later back", "host", "check"];
        say(report.line(head.map(String::from)));
        Ok(report)
    }

    pub fn add(&mut self, row: Row) {
        say(self.line(row.cells()));
        let speed = row.speed_notes.iter().filter(|_| !self.simulated);
        for note in row.notes.iter().chain(speed) {
            say(format_args!("    {note}"));
        }
        let lines: Vec<&str> = row.failure.iter().flat_map(|text| text.lines()).collect();
        if let Some((cause, stderr)) = lines.split_first() {
            say(format_args!("    {cause}"));
            stderr[stderr.len().saturating_sub(12)..].iter().for_each(|line| say(format_args!("    | {line:.200}")));
        }
        self.rows.push(row);
        // The last save reports a failure; until then the table has the results.
        let _ = self.save(Value::Null);
    }

    /// The latest row of `peer` in the same case and variant as `row`.
    pub fn last_like(&self, row: &Row, peer: &str) -> Option<&Row> {
        self.rows.iter().rfind(|it| it.case == row.case && it.variant == row.variant && it.peer == peer)
    }

    /// Saves the results with the row that is being measured, so that a run that is killed says where it was.
    pub fn save_unfinished(&self, case: &str, row: &Row, step: &str) {
        if self.file.is_some() {
            let mut row = row.json();
            (row["case"], row["status"], row["step"]) = (case.into(), "unfinished".into(), step.into());
            let _ = self.save(row);
        }
    }

    /// Fails if any row did.
    pub fn end(self) -> Result<()> {
        self.save(Value::Null)?;
        match self.rows.iter().filter(|row| row.failure.is_some()).count() {
            0 => Ok(()),
            failed => Err(format!("{failed} of {} rows failed", self.rows.len())),
        }
    }

    fn line(&self, cells: [String; 10]) -> String {
        let [case, peer, size, moved, first_out, first_back, out, back, host, check] = cells;
        let times = format!(" {first_out:>7} {first_back:>8} {out:>11} {back:>11}");
        format!(
            "{case:<36} {peer:<22} {size:>9} {moved:>9}{} {host:>9}  {check}",
            if self.simulated { "" } else { &times }
        )
    }

    fn save(&self, unfinished: Value) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let rows: Vec<Value> = self.rows.iter().map(Row::json).collect();
        let mut all = json!({"format": 1, "simulated": self.simulated, "machine": self.machine, "rows": rows});
        all["unfinished"] = unfinished;
        if self.simulated {
            remove_speeds(&mut all);
        }
        let text = format!("{all:#}\n");
        // A device or a link is written through; a plain file is replaced whole, so that a kill never leaves half.
        if file.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            return std::fs::write(file, text).doing(format!("writing {}", file.display()));
        }
        let mut draft = file.clone().into_os_string();
        draft.push(".part");
        std::fs::write(&draft, text)
            .and_then(|()| std::fs::rename(&draft, file))
            .doing(format!("writing {}", file.display()))
    }
}

fn remove_speeds(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| !["seconds", "per_s", "speed", "time_ratio"].iter().any(|word| key.contains(word)));
            fields.values_mut().for_each(remove_speeds);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_speeds),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(warm: bool) -> Row {
        let cycle = |seconds| Cycle {
            out_seconds: seconds,
            out: json!({"moved_bytes": seconds, "gb_per_s": 1, "phases": [{"name": "copy", "seconds": 1}]}),
            ..Cycle::default()
        };
        Row { warm, cycles: [9.0, 1.0, 2.0].map(cycle).into(), ..Row::new("gpunap", "") }
    }

    #[test]
    fn the_first_cycle_stays_out_of_the_median() {
        let json = row(false).json();
        assert_eq!(
            (&json["first"]["out_seconds"], &json["later"]["out_seconds"]["median"]),
            (&json!(9.0), &json!(1.5))
        );
        let json = row(true).json();
        assert_eq!((&json["first"], &json["later"]["out_seconds"]["median"]), (&Value::Null, &json!(2.0)));
    }

    #[test]
    fn a_baseline_is_compared_by_its_later_cycles() {
        let mut baseline = row(false);
        baseline.cycles[2].out_seconds = 5.0;
        baseline.compare_with(&row(false));
        assert_eq!(json!(baseline.facts), json!({"out_time_ratio": 0.5}));
    }

    #[test]
    fn a_simulated_run_saves_no_speed_and_a_failed_row_fails_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("results.json");
        let mut report = Report::begin(json!({}), true, Some(&file)).unwrap();
        report.add(Row { failure: Some("broken".into()), ..row(false) });
        let text = std::fs::read_to_string(file).unwrap();
        assert!(text.contains("moved_bytes") && text.contains("broken"));
        assert!(!text.contains("seconds") && !text.contains("gb_per_s"));
        assert_eq!(report.end(), Err("1 of 1 rows failed".into()));
    }
}

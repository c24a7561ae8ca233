//! What a case works with: workloads, steps with time limits, and rows.

use std::fmt::Display;
use std::time::Duration;

use crate::launcher::{Launcher, Role, Subject};
use crate::options::{BenchArgs, Peer};
use crate::progress::Progress;
use crate::report::{Report, Row};
use crate::rig::Rig;
use crate::{GIB, MIB, Result, interrupt};

/// What a case works with.
pub struct Bench<'a> {
    pub args: &'a BenchArgs,
    pub rig: &'a Rig,
    pub launcher: Launcher<'a>,
    report: Report,
    progress: Progress,
    /// The number and name of the current case.
    pub case: (usize, &'static str),
}

impl<'a> Bench<'a> {
    pub fn new(args: &'a BenchArgs, rig: &'a Rig, report: Report) -> Self {
        let run_options = args.dirty.iter().map(|mode| format!("--dirty={mode}")).collect();
        let launcher = Launcher::new(rig, &args.python, run_options, args.early);
        Self { args, rig, launcher, report, progress: Progress::new(!rig.gpu.simulated), case: (0, "bench") }
    }

    /// Fails if any row did.
    pub fn end(self) -> Result<()> {
        drop(self.progress);
        self.report.end()
    }

    /// The size of the random data.
    pub fn size(&self) -> u64 {
        self.args.size.unwrap_or(if self.rig.gpu.simulated { 32 * MIB } else { 32 * GIB })
    }

    /// The peers to measure: `usual`, unless the user has chosen among `usual` and `also`. The baseline takes part if
    /// there is one.
    pub fn peers(&self, usual: &[Peer], also: &[Peer]) -> Vec<Peer> {
        let is_chosen = |peer: &Peer| match &self.args.peers[..] {
            _ if *peer == Peer::Baseline => self.args.baseline.is_some(),
            [] => usual.contains(peer),
            chosen => chosen.contains(peer),
        };
        usual.iter().chain(also).copied().filter(is_chosen).collect()
    }

    pub fn cycles(&self, peer: Peer) -> u32 {
        if Role::from(peer) == Role::Plain { self.args.peer_cycles } else { self.args.cycles }
    }

    /// Begins a step of `row`: names it on stderr, gives it a time limit and saves the results so far.
    pub fn step(&self, row: &Row, step: impl Display) {
        self.begin(row, &step.to_string(), 2 * self.rig.limit);
    }

    /// [`Self::step`] for one that starts workloads and waits for their keeper.
    pub fn start_step(&self, row: &Row, step: impl Display) {
        self.begin(row, &step.to_string(), 4 * self.rig.limit);
    }

    fn begin(&self, row: &Row, step: &str, limit: Duration) {
        if interrupt::has_come() {
            return;
        }
        let words: Vec<&str> = [self.case.1, &row.variant, &row.peer].into_iter().filter(|it| !it.is_empty()).collect();
        self.progress.begin(&words.join(", "), step, limit);
        self.report.save_unfinished(self.case.1, row, step);
    }

    /// A failure, with the name of the current step.
    pub fn blame(&self, cause: &str) -> String {
        self.progress.blame(cause)
    }

    /// The current case's next workload in this role.
    pub fn take(&mut self, role: Role) -> Result<Subject> {
        self.start_step(&Row::default(), "starting a workload");
        self.launcher.take(self.case.0, role).map_err(|cause| self.blame(&cause))
    }

    /// Reports a row, unless an interrupt may have made it fail.
    pub fn add(&mut self, row: Row) {
        if interrupt::has_come() {
            return;
        }
        let mut row = Row { case: self.case.1.into(), ..row };
        if row.peer == Peer::Baseline.label()
            && let Some(own) = self.report.last_like(&row, Peer::Gpunap.label())
        {
            row.compare_with(own);
        }
        self.report.add(row);
    }

    /// Reports a row that `measure` fills in. A failure ends the workload, whose state is then unknown, and so fails
    /// its remaining rows too.
    pub fn row(
        &mut self,
        mut row: Row,
        subject: &mut Result<Subject>,
        measure: impl FnOnce(&Self, &mut Subject, &mut Row) -> Result<()>,
    ) {
        match subject {
            Ok(ready) => {
                row.bytes = ready.spec.bytes;
                row.fact("ready", &ready.ready);
                self.progress.forget();
                if let Err(cause) = measure(self, ready, &mut row) {
                    row.failure = Some(format!("{}\n{}", self.blame(&cause), ready.job.stderr()));
                    *subject = Err("the workload failed in an earlier row".into());
                } else if ready.spec.role.has_keeper() && row.cycles.iter().any(|cycle| cycle.out["keeper"] == false) {
                    row.notes.push("no keeper took part: the data moved in the process".into());
                } else if ready.ready["prepared"] == false && !row.warm {
                    row.notes.push("the keeper had prepared no memory before the first cycle".into());
                }
            }
            Err(cause) => row.failure = Some(cause.clone()),
        }
        self.add(row);
    }
}

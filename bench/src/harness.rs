//! `gpunap bench`: chooses the cases, and gives each what it needs.

use std::fmt::Display;
use std::process::Command;
use std::time::Duration;

use gpunap_protocol::Bytes;
use serde_json::{Value, json};

use crate::cases::{self, Case};
use crate::launcher::{Launcher, Role, Subject};
use crate::options::{BenchArgs, Peer};
use crate::progress::Progress;
use crate::report::{Report, Row};
use crate::rig::Rig;
use crate::{GIB, MIB, Result, procfs, say};

/// What a case works with.
pub struct Bench<'a> {
    pub args: &'a BenchArgs,
    pub rig: &'a Rig,
    pub launcher: Launcher<'a>,
    report: Report,
    progress: Progress,
    case: (usize, &'static str),
}

impl Bench<'_> {
    /// The size of the random data.
    pub fn size(&self) -> u64 {
        self.args.size.unwrap_or(if self.rig.gpu.simulated { 32 * MIB } else { 32 * GIB })
    }

    /// The peers to measure: `usual`, unless the user has chosen among `usual` and `also`.
    pub fn peers(&self, usual: &[Peer], also: &[Peer]) -> Vec<Peer> {
        match &self.args.peers[..] {
            [] => usual.to_vec(),
            chosen => usual.iter().chain(also).copied().filter(|peer| chosen.contains(peer)).collect(),
        }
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

    pub fn add(&mut self, row: Row) {
        self.report.add(Row { case: self.case.1.into(), ..row });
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
                } else if ready.spec.role == Role::Keeper && row.cycles.iter().any(|cycle| cycle.out["keeper"] == false)
                {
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

/// Runs the benchmark.
pub fn bench(args: BenchArgs) -> Result<()> {
    let all = cases::all();
    if args.list {
        for case in &all {
            say(format_args!("{} {:<19} {}", if case.usual { '*' } else { ' ' }, case.name, case.about));
        }
        say("* runs unless --only says otherwise");
        return Ok(());
    }
    let chosen = choose(&all, &args.only)?;
    let rig = Rig::new(args.sim, Duration::from_secs(args.timeout.into()))
        .map_err(|cause| if args.sim { cause } else { format!("{cause}; --sim runs the checks without a GPU") })?;
    introduce(&rig);
    let run_options = args.dirty.iter().map(|method| format!("--dirty={method}")).collect();
    let mut bench = Bench {
        args: &args,
        rig: &rig,
        launcher: Launcher::new(&rig, &args.python, run_options, args.early),
        report: Report::begin(machine(&rig), rig.gpu.simulated, args.json.as_deref())?,
        progress: Progress::new(!rig.gpu.simulated),
        case: (0, "bench"),
    };
    bench.step(&Row::default(), "finding out what can run here");
    let mut obstacles = Vec::new();
    for (index, case) in chosen.iter().enumerate() {
        let planned = case.plan(&bench).map(|specs| match case.kind.is_alone() {
            true => bench.launcher.reserve(index),
            false => bench.launcher.plan(index, specs),
        });
        obstacles.push(planned.err());
    }
    for (index, (case, obstacle)) in chosen.iter().zip(obstacles).enumerate() {
        bench.case = (index, case.name);
        match obstacle {
            Some(reason) => bench.add(Row { skipped: Some(reason), ..Row::default() }),
            None => case.kind.run(&mut bench),
        }
        bench.launcher.finish(index);
    }
    drop(bench.progress);
    let outcome = bench.report.end();
    let Some((folder, json)) = args.charts.as_ref().zip(args.json.as_ref()) else { return outcome };
    let drawn = rig.run(Command::new(&args.python).arg(rig.path("charts.py")).arg(json).arg("--to").arg(folder));
    outcome.and(drawn.map(|charts| say(charts.stdout.trim_end())))
}

fn choose<'a>(all: &'a [Case], names: &[String]) -> Result<Vec<&'a Case>> {
    let find = |name: &String| {
        all.iter()
            .find(|case| case.name == name)
            .ok_or_else(|| format!("no case is called '{name}'; --list shows them"))
    };
    match names {
        [] => Ok(all.iter().filter(|case| case.usual).collect()),
        [name] if name == "all" => Ok(all.iter().collect()),
        names => names.iter().map(find).collect(),
    }
}

fn introduce(rig: &Rig) {
    let gpu = &rig.gpu;
    let [Some(out), Some(back), Some(both)] = [gpu.to_host_gb_per_s, gpu.to_gpu_gb_per_s, gpu.both_ways_gb_per_s]
    else {
        return say("Simulated driver: the data is checked after every cycle, and no speed is shown.\n");
    };
    say(format_args!(
        "{}, {}. Link: {out:.1} GB/s out, {back:.1} back, {both:.1} both ways at once.",
        gpu.name,
        Bytes(gpu.total_bytes)
    ));
    if rig.cuda_checkpoint.is_none() {
        say("cuda-checkpoint is not on PATH: its rows make the same driver calls from a helper process.");
    }
    say("Seconds that the caller waits. Later cycles: the median, ± half the range. Host: peak extra memory.\n");
}

fn machine(rig: &Rig) -> Value {
    let read = |path| std::fs::read_to_string(path).ok().map(|text| text.lines().next().unwrap_or("").to_owned());
    json!({
        "gpunap": env!("CARGO_PKG_VERSION"),
        "command": std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
        "gpu": rig.gpu,
        "driver": read("/proc/driver/nvidia/version"),
        "kernel": read("/proc/sys/kernel/osrelease"),
        "huge_pages": read("/sys/kernel/mm/transparent_hugepage/enabled"),
        "cores": std::thread::available_parallelism().map_or(0, usize::from),
        "host_bytes": procfs::host_memory("MemTotal:"),
        "cuda_checkpoint_binary": rig.cuda_checkpoint.is_some(),
    })
}

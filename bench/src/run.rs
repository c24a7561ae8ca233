//! `gpunap bench`: chooses the cases, and runs them in turn.

use std::process::Command;
use std::time::Duration;

use gpunap_protocol::Bytes;
use procfs::{Current, Meminfo};
use serde_json::{Value, json};

use crate::cases::{self, Case};
use crate::harness::Bench;
use crate::options::BenchArgs;
use crate::report::{Report, Row};
use crate::rig::Rig;
use crate::{Result, interrupt, say};

/// Runs the benchmark.
pub fn bench(args: BenchArgs) -> Result<()> {
    interrupt::deferring(|| run(args))
}

fn run(args: BenchArgs) -> Result<()> {
    let all = cases::all();
    if args.list {
        for case in &all {
            say(format_args!("{} {:<19} {}", if case.usual { '*' } else { ' ' }, case.name, case.about));
        }
        say("* runs unless --only says otherwise");
        return Ok(());
    }
    let chosen = choose(&all, &args.only)?;
    let mut rig = Rig::new(args.sim, Duration::from_secs(args.timeout.into()))
        .map_err(|cause| if args.sim { cause } else { format!("{cause}; --sim runs the checks without a GPU") })?;
    if let Some(binary) = &args.baseline {
        rig.add_baseline(binary)?;
    }
    introduce(&rig);
    let mut bench = Bench::new(&args, &rig, Report::begin(machine(&rig), rig.gpu.simulated, args.json.as_deref())?);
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
        interrupt::check()?;
        bench.case = (index, case.name);
        match obstacle {
            Some(reason) => bench.add(Row { skipped: Some(reason), ..Row::default() }),
            None => case.kind.run(&mut bench),
        }
        bench.launcher.finish(index);
    }
    interrupt::check()?;
    let outcome = bench.end();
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
        "host_bytes": Meminfo::current().ok().map(|host| host.mem_total),
        "cuda_checkpoint_binary": rig.cuda_checkpoint.is_some(),
    })
}

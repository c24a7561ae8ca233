//! How the time that coordination takes grows with a job's nodes.
//!
//! A node is an agent and a workload with simulated devices of its own, and pipes carry the lines. So it gives ratios,
//! and no speed.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde_json::{Map, Value, json};

use super::{Kind, spread};
use crate::cycle::verify;
use crate::harness::Bench;
use crate::launcher::{Launcher, Role, Spec};
use crate::options::Peer;
use crate::report::Row;
use crate::rig::Rig;
use crate::{Doing, MIB, Result};

const COUNTS: [usize; 4] = [2, 5, 10, 20];

/// Has what `start` starts share a network namespace of its own. Without that, every node's processes would be asked by
/// all other nodes whether they are neighbours. Returns whether this user may make one.
fn on_own_network(start: impl FnOnce() -> Result<()>) -> Result<bool> {
    let own = File::open("/proc/thread-self/ns/net").doing("opening the network namespace")?;
    // SAFETY: no table of descriptors is unshared.
    let is_apart = unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.is_ok();
    let started = start();
    if is_apart {
        move_into_link_name_space(own.as_fd(), None).doing("returning to the network namespace")?;
    }
    started.map(|()| is_apart)
}

/// Starts a command with pipes, and returns it with its input and its lines.
fn start(command: &mut Command) -> Result<(Child, ChildStdin, impl Iterator<Item = String> + use<>)> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().doing("starting gpunap")?;
    let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or("gpunap has no pipes")?;
    Ok((child, input, BufReader::new(output).lines().map_while(std::io::Result::ok).map(|line| line + "\n")))
}

/// One agent for each node. They end when this is dropped.
#[derive(Default)]
struct Agents {
    all: Vec<(Child, ChildStdin)>,
    coordinator: Arc<Mutex<Option<ChildStdin>>>,
}

impl Agents {
    fn add(&mut self, rig: &Rig) -> Result<()> {
        let (child, input, lines) = start(rig.gpunap().args(["agent", "--node", &self.all.len().to_string()]))?;
        let coordinator = self.coordinator.clone();
        let pass = move |line: String| _ = coordinator.lock().as_mut().map(|to| to.write_all(line.as_bytes()));
        std::thread::spawn(move || lines.for_each(pass));
        self.all.push((child, input));
        Ok(())
    }

    /// Runs an operation on one process of each node. Returns its time without the phase in which the data moves, and
    /// with it.
    fn operate(&mut self, rig: &Rig, verb: &str, side: &str, pids: &[u32]) -> Result<[f64; 2]> {
        let nodes: Map<_, _> =
            pids.iter().enumerate().map(|(n, pid)| (n.to_string(), json!({ side: [pid] }))).collect();
        let started = Instant::now();
        let (mut child, mut input, lines) = start(rig.gpunap().arg("coordinate"))?;
        writeln!(input, "{}", json!({ "do": verb, "nodes": nodes })).doing("giving the coordinator its plan")?;
        *self.coordinator.lock() = Some(input);
        let mut last = Value::Null;
        for line in lines {
            last = serde_json::from_str(&line).doing("reading the coordinator's line")?;
            for (_, agent) in self.all.iter_mut().take(pids.len()).filter(|_| last["step"].is_string()) {
                agent.write_all(line.as_bytes()).doing("passing a line to an agent")?;
            }
        }
        child.wait().doing("waiting for the coordinator")?;
        let whole = started.elapsed().as_secs_f64();
        let moving = last["result"]["phases"].as_array().into_iter().flatten().find(|phase| phase["name"] == "move");
        let moving = moving.and_then(|phase| phase["seconds"].as_f64()).ok_or_else(|| format!("{verb} gave {last}"))?;
        Ok([whole - moving, whole])
    }
}

impl Drop for Agents {
    fn drop(&mut self) {
        for (mut child, input) in self.all.drain(..) {
            drop(input);
            let _ = child.wait();
        }
    }
}

pub struct Nodes;

impl Nodes {
    fn spec() -> Spec {
        Spec::random(Role::InProcess, 2 * MIB, 1)
    }

    fn measure(bench: &Bench, row: &mut Row) -> Result<()> {
        let (mut agents, mut subjects, mut medians) = (Agents::default(), Vec::new(), Vec::new());
        let mut are_apart = true;
        // A smaller `--size` allows fewer.
        for count in COUNTS.into_iter().filter(|&count| count as u64 <= (bench.size() / MIB).max(5)) {
            bench.start_step(row, format_args!("starting {count} nodes"));
            while subjects.len() < count {
                let rig = bench.rig.with_own_simulator(&format!("node {}", subjects.len()), &[]);
                are_apart &= on_own_network(|| {
                    let mut launcher = Launcher::new(&rig, Path::new(""), Vec::new(), false);
                    subjects.extend(launcher.start_together(vec![Self::spec()])?);
                    agents.add(&rig)
                })?;
            }
            bench.step(row, format_args!("{count} nodes"));
            let (pids, mut cycles): (Vec<_>, _) = (subjects.iter().map(|it| it.job.pid()).collect(), Vec::new());
            for _ in 0..=bench.args.cycles {
                let out = agents.operate(bench.rig, "suspend", "out", &pids)?;
                cycles.push([out, agents.operate(bench.rig, "resume", "in", &pids)?].concat());
            }
            subjects.iter_mut().try_for_each(|subject| verify(&mut subject.job))?;
            let median = |figure| spread(cycles[1..].iter().map(|cycle: &Vec<f64>| cycle[figure])).map(|it| it.median);
            medians.push((0..4).map(median).collect::<Result<Vec<f64>>>()?);
        }
        let (mut growth, mut is_met) = (Vec::new(), true);
        for (count, median) in COUNTS.into_iter().zip(&medians).skip(1) {
            let job = count as f64 / COUNTS[0] as f64;
            let [out, whole_out, back, whole_back] = [0, 1, 2, 3].map(|figure| median[figure] / medians[0][figure]);
            growth.push(
                json!({ "nodes": count, "job": job, "suspend": out, "resume": back, "whole": [whole_out, whole_back] }),
            );
            row.notes.push(format!(
                "{count} nodes against {}, or {job:.1}x: coordinating a suspend {out:.1}x, a resume {back:.1}x \
                 ({whole_out:.1}x and {whole_back:.1}x with the move)",
                COUNTS[0]
            ));
            is_met &= out.max(back) <= job;
        }
        row.fact("growth", growth);
        row.notes.extend(
            (!are_apart)
                .then(|| "without root the nodes share a network namespace, and ask each other's processes".into()),
        );
        row.notes.push(format!("the target of no more than the nodes is {}", if is_met { "met" } else { "MISSED" }));
        subjects.iter_mut().try_for_each(|subject| subject.job.quit())
    }
}

impl Kind for Nodes {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        if bench.rig.gpu.simulated { Ok(vec![Self::spec()]) } else { Err("needs --sim".into()) }
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        let mut row = Row::new(Peer::InProcess.label(), "nodes");
        row.failure = Self::measure(bench, &mut row).err().map(|cause| bench.blame(&cause));
        bench.add(row);
    }
}

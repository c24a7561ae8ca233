//! How the cost of a cycle grows with a job's buffers and processes.
//!
//! It runs on the simulated driver, whose pages can be small enough for 20,000 buffers. So it gives ratios, and no speed.

use std::path::Path;

use gpunap_kernels::CHUNK;
use gpunap_protocol::Bytes;
use serde_json::json;

use super::{Kind, spread};
use crate::cycle::{host_bytes, verify};
use crate::harness::Bench;
use crate::launcher::{Launcher, Role, Spec};
use crate::options::Peer::{self, Gpunap, InProcess};
use crate::report::Row;
use crate::{GIB, MIB, Result};

/// How much faster than the job its cost may grow.
const ALLOWANCE: f64 = 1.2;

#[derive(Clone, Copy)]
enum Many {
    Buffers,
    Processes,
}

impl Many {
    fn name(self) -> &'static str {
        match self {
            Self::Buffers => "buffers",
            Self::Processes => "processes",
        }
    }

    /// The smaller job's number and the larger's, in proportion to `--size` if that is under its default.
    fn counts(self, bench: &Bench) -> [u64; 2] {
        let full = match self {
            Self::Buffers => [2_000, 20_000],
            Self::Processes => [6, 64],
        };
        full.map(|count: u64| (count * bench.size().min(32 * MIB)).div_ceil(32 * MIB))
    }

    fn spec(self, role: Role, count: u64) -> Spec {
        let (mut spec, option) = match self {
            Self::Buffers => (Spec::random(role, count * CHUNK as u64, count), "--mapped".into()),
            Self::Processes => (Spec::random(role, 2 * MIB, 1), format!("--processes={count}")),
        };
        spec.args.push(option);
        spec
    }
}

pub struct Scale;

impl Scale {
    fn peers(bench: &Bench) -> Vec<Peer> {
        bench.peers(&[Gpunap, InProcess], &[])
    }

    /// The medians of later suspends and resumes, and the most host memory while suspended.
    fn cost(bench: &Bench, many: Many, peer: Peer, count: u64, row: &mut Row) -> Result<[f64; 3]> {
        let job = format!("{count} {}", many.name());
        bench.start_step(row, format_args!("starting {job}"));
        // Devices of its own give it a keeper of its own, which holds nothing of earlier jobs.
        let devices = format!("devices {job} {}", peer.label());
        let [page, memory] = [CHUNK as u64, 80 * GIB].map(|bytes| bytes.to_string());
        let rig =
            bench.rig.with_own_simulator(&devices, &[("GPUNAP_SIM_GRANULE", &page), ("GPUNAP_SIM_MEMORY", &memory)]);
        let mut launcher = Launcher::new(&rig, Path::new(""), Vec::new(), false);
        let mut subject = launcher.start_together(vec![many.spec(peer.into(), count)])?.remove(0);
        let (pid, mut cycles) = (subject.job.pid(), Vec::new());
        for cycle in 1..=bench.args.cycles.max(2) {
            bench.step(row, format_args!("{job}, cycle {cycle}"));
            subject.job.ask("dirty 100")?;
            let (out, report) = rig.control("suspend", pid, &[])?;
            if cycle == 1 && peer == Gpunap && report["keeper"] == false {
                row.notes.push(format!("with {job}, no keeper took part: the data moved in the process"));
            }
            let host = host_bytes(&rig, &subject)?;
            cycles.push([out, rig.control("resume", pid, &[])?.0, host as f64]);
            verify(&mut subject.job)?;
        }
        subject.job.quit()?;
        let later = |way: usize| spread(cycles[1..].iter().map(|cycle| cycle[way])).map(|spread| spread.median);
        Ok([later(0)?, later(1)?, spread(cycles.iter().map(|cycle| cycle[2]))?.max])
    }

    fn measure(bench: &Bench, many: Many, peer: Peer, row: &mut Row) -> Result<()> {
        let [few, more] = many.counts(bench);
        let [small, large] = [Self::cost(bench, many, peer, few, row)?, Self::cost(bench, many, peer, more, row)?];
        let (job, [suspend, resume, memory]) = (more as f64 / few as f64, [0, 1, 2].map(|it| large[it] / small[it]));
        let most = ALLOWANCE * job;
        row.fact("counts", [few, more]);
        row.fact("host_bytes", [small[2] as u64, large[2] as u64]);
        row.fact("growth", json!({"job": job, "suspend": suspend, "resume": resume, "host_memory": memory}));
        row.notes.push(format!(
            "{more} against {few}, or {job:.1}x: suspend {suspend:.1}x, resume {resume:.1}x, host memory {memory:.1}x ({} against {})",
            Bytes(large[2] as u64),
            Bytes(small[2] as u64),
        ));
        let verdict = if suspend.max(resume).max(memory) <= most { "met" } else { "MISSED" };
        row.notes.push(format!("the target of {most:.1}x is {verdict}"));
        Ok(())
    }
}

impl Kind for Scale {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        if !bench.rig.gpu.simulated {
            return Err("needs --sim".into());
        }
        Ok(Self::peers(bench).into_iter().map(|peer| Many::Processes.spec(peer.into(), 1)).collect())
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        for many in [Many::Buffers, Many::Processes] {
            for peer in Self::peers(bench) {
                let mut row = Row::new(peer.label(), many.name());
                row.failure = Self::measure(bench, many, peer, &mut row).err().map(|cause| bench.blame(&cause));
                bench.add(row);
            }
        }
    }
}

//! An idle vLLM: how soon it leaves the GPU and answers again, and whether its own sleep mode still works.

use std::time::Instant;

use super::framework::{Reference, idle_cycle, note_moved};
use super::{Kind, SMALL_VLLM, VLLM, each_peer, roles, spread};
use crate::Result;
use crate::cycle::cycle;
use crate::harness::Bench;
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::{self, CudaCheckpoint, Framework, Gpunap, InProcess, Tuned};
use crate::report::Row;

/// With most of the GPU, under each way of parking it.
pub struct Server;

impl Server {
    fn peers(bench: &Bench) -> Vec<Peer> {
        let mut peers = bench.peers(&[Gpunap, Framework], &[InProcess, CudaCheckpoint, Tuned]);
        peers.sort_by_key(|&peer| Role::from(peer) == Role::Plain);
        peers
    }

    fn measure(bench: &Bench, subject: &mut Subject, peer: Peer, row: &mut Row) -> Result<()> {
        bench.step(row, "a token before any checkpoint");
        let token = subject.job.ask("first")?;
        let mut waits = Vec::new();
        for _ in 0..bench.cycles(peer) {
            bench.step(row, "five requests");
            subject.job.ask("work")?;
            idle_cycle(bench, subject, peer, row, |job| {
                let start = Instant::now();
                let same = job.ask("first")? == token;
                waits.push(start.elapsed().as_secs_f64());
                if same { Ok(()) } else { Err("the first token has changed".into()) }
            })?;
        }
        let totals: Vec<f64> =
            row.cycles.iter().zip(waits).filter_map(|(cycle, wait)| Some(cycle.back_seconds? + wait)).collect();
        let later = spread(totals.iter().copied().skip(usize::from(totals.len() > 1)))?;
        row.speed_notes.push(format!("from the start of a resume to the first token: {:.2} s", later.median));
        row.fact("first_token_seconds", totals);
        note_moved(row);
        row.notes.push(match peer {
            Framework => "keeps the weights, drops the KV and prefix caches, and leaves its context on the GPU".into(),
            _ => "keeps the weights and the KV and prefix caches, and leaves the GPU".into(),
        });
        Ok(())
    }
}

impl Kind for Server {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let peers = Self::peers(bench);
        let spec = |role| {
            let mut spec = VLLM.with_share(bench, role, bench.args.vllm_share.unwrap_or(0.9));
            spec.args.extend((role == Role::Plain && peers.contains(&Framework)).then(|| "--sleep-mode".into()));
            spec
        };
        Ok(roles(&peers).into_iter().map(spec).collect())
    }

    fn run(&self, bench: &mut Bench) {
        each_peer(bench, &Self::peers(bench), "", Self::measure);
    }
}

/// vLLM's sleep mode under the preload. Its allocator maps and unmaps GPU memory itself.
pub struct Sleeper;

impl Sleeper {
    fn measure(bench: &Bench, subject: &mut Subject, peer: Peer, row: &mut Row) -> Result<()> {
        bench.step(row, "the undisturbed run");
        let reference = Reference::take_and_rewind(&mut subject.job, &["work"])?;
        for steps in [&["sleep", "wake"][..], &["cycle"], &["sleep", "cycle", "wake"]] {
            bench.step(row, steps.join(", "));
            for &step in steps {
                match step {
                    "cycle" => cycle(bench.rig, subject, peer, &[], row)?,
                    command => _ = subject.job.ask(command)?,
                }
            }
            reference.check(0, &subject.job.ask("work")?)?;
            subject.job.ask("rewind")?;
        }
        Ok(())
    }
}

impl Kind for Sleeper {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let mut spec = SMALL_VLLM.spec(bench, Role::Keeper);
        spec.args.push("--sleep-mode".into());
        Ok(vec![spec])
    }

    fn run(&self, bench: &mut Bench) {
        each_peer(bench, &[Gpunap], "awake, then asleep", Self::measure);
    }
}

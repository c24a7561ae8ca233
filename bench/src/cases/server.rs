//! An idle vLLM: how soon it leaves the GPU and answers again, and whether its own sleep mode still works.

use super::idle::serving_cycles;
use super::reference::Reference;
use super::script::{SMALL_VLLM, VLLM};
use super::{Kind, each_peer, roles};
use crate::Result;
use crate::cycle::cycle;
use crate::harness::Bench;
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::{self, CudaCheckpoint, Framework, Gpunap, InProcess, KeepContext, Tuned};
use crate::report::Row;

/// With most of the GPU, under each way of suspending it.
pub struct Server;

impl Server {
    fn peers(bench: &Bench) -> Vec<Peer> {
        let mut peers = bench.peers(&[KeepContext, Gpunap, Framework], &[InProcess, CudaCheckpoint, Tuned]);
        peers.sort_by_key(|&peer| Role::from(peer) == Role::Plain);
        peers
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
        each_peer(bench, &Self::peers(bench), "", serving_cycles);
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

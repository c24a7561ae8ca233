//! A framework that is suspended in mid-work, and must give the results of an undisturbed run.

use std::time::{Duration, Instant};

use super::Kind;
use super::idle::{idle_cycle, note_moved, serving_cycles};
use super::random::note_compression;
use super::reference::Reference;
use super::script::Script;
use crate::Result;
use crate::cycle::cycle;
use crate::harness::Bench;
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::{self, Baseline, CudaCheckpoint, Gpunap, InProcess, KeepContext, Tuned};
use crate::report::Row;

pub struct Framework(pub Script);

impl Framework {
    fn peers(&self, bench: &Bench) -> Vec<Peer> {
        // A third vLLM would not fit beside the others, and starts slowly.
        if self.0.is_vllm() {
            bench.peers(&[Gpunap, Baseline, CudaCheckpoint], &[InProcess, KeepContext, Peer::Framework, Tuned])
        } else {
            bench.peers(&[Gpunap, Baseline, InProcess, CudaCheckpoint], &[Tuned])
        }
    }

    /// The roles under the preload, each once, and whether a peer takes cycles in mid-work in each.
    fn preloaded(peers: &[Peer]) -> impl Iterator<Item = (Peer, bool)> {
        let is_wanted = |peer: &Peer| peers.iter().any(|&other| Role::from(other) == Role::from(*peer));
        [Gpunap, Baseline, InProcess].into_iter().filter(is_wanted).map(|peer| (peer, peers.contains(&peer)))
    }

    /// Keep-context cycles come first, on the idle server. Others serve the same requests without cycles, since those
    /// fill the KV cache that later cycles have to move.
    fn serve_first(bench: &mut Bench, subject: &mut Result<Subject>, peer: Peer) {
        if peer == Gpunap {
            bench.row(Row::new(KeepContext.label(), "idle"), subject, |bench, subject, row| {
                serving_cycles(bench, subject, KeepContext, row)
            });
        }
        let Ok(Subject { job, .. }) = subject else { return };
        bench.step(&Row::new(peer.label(), ""), "starting over");
        let rounds = vec!["work"; if peer == Gpunap { 0 } else { bench.args.cycles as usize }];
        if let Err(cause) = rounds.into_iter().chain(["rewind"]).try_for_each(|command| job.ask(command).map(drop)) {
            *subject = Err(bench.blame(&cause));
        }
    }

    /// One round undisturbed, a cycle in each of the next, and one more to show what the last cycle has left.
    fn commands(bench: &Bench) -> Vec<&'static str> {
        vec!["work"; bench.args.cycles as usize + 2]
    }

    fn disturb(
        &self,
        bench: &Bench,
        subject: &mut Subject,
        peer: Peer,
        common: Reference,
        row: &mut Row,
    ) -> Result<()> {
        bench.step(row, "a round before any checkpoint");
        let mut reference = common.clone();
        let mut verdict = reference.check(0, &subject.job.ask("work")?);
        if verdict.is_err() && self.0.is_vllm() {
            // torch.compile tunes by timing, so two processes may have kernels that round differently.
            row.notes.push(
                "two processes gave other tokens before any checkpoint, so this one's own are the reference".into(),
            );
            reference = Reference::take_and_rewind(&mut subject.job, &Self::commands(bench))?;
            verdict = reference.check(0, &subject.job.ask("work")?);
        }
        let last = bench.args.cycles as usize + 1;
        for round in 1..last {
            bench.step(row, format_args!("cycle {round}"));
            // At the same moment for every peer, since the work that is queued then decides how long the drain takes.
            common.start_round(&mut subject.job, round)?;
            cycle(bench.rig, subject, peer, &[], row)?;
            let resumed = Instant::now();
            let answer = subject.job.expect("work")?;
            if let Some(cycle) = row.cycles.last_mut() {
                cycle.mid_work = answer.at + Duration::from_secs_f64(cycle.back_seconds.unwrap_or(0.0)) > resumed;
            }
            // The cycles go on after a difference: their times are still worth having.
            verdict = verdict.and(reference.check(round, &answer.fields));
        }
        note_moved(row);
        note_compression(row);
        bench.step(row, "a round after the last cycle");
        if row.cycles.iter().any(|cycle| !cycle.mid_work) {
            row.notes.push("a round had ended before its suspend took hold".into());
        }
        let ask = |verb| subject.spec.role.rig(bench.rig).control(verb, subject.job.pid(), &[]).map(|it| it.1).ok();
        // Where tracking has stood down, `explain` would sample an idle job.
        if ask("status").is_some_and(|status| status["processes"][0]["dirty"]["mode"] != "scan") {
            row.fact("explain", ask("explain"));
        }
        let answer = subject.job.ask("work")?;
        bench.step(row, "comparing with the undisturbed run");
        verdict.and(reference.check(last, &answer))
    }

    /// Measures the peers that need no gpunap on the undisturbed job, and ends that.
    fn plain_rows(bench: &mut Bench, peers: &[Peer], mut plain: Result<Subject>, tracked: Option<u64>) {
        for &peer in peers.iter().filter(|&&peer| Role::from(peer) == Role::Plain) {
            let sleeps = peer == Peer::Framework;
            bench.row(Row::new(peer.label(), if sleeps { "idle" } else { "" }), &mut plain, |bench, subject, row| {
                row.bytes = tracked.unwrap_or(row.bytes);
                if sleeps {
                    return serving_cycles(bench, subject, peer, row);
                }
                (0..bench.cycles(peer)).try_for_each(|_| idle_cycle(bench, subject, peer, row, |_| Ok(())))
            });
        }
    }
}

impl Kind for Framework {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let peers = self.peers(bench);
        let mut plain = self.0.spec(bench, Role::Plain);
        plain.args.extend(peers.contains(&Peer::Framework).then(|| "--sleep-mode".into()));
        let preloaded = Self::preloaded(&peers).map(|(peer, _)| self.0.spec(bench, peer.into()));
        Ok((!peers.is_empty()).then_some(plain).into_iter().chain(preloaded).collect())
    }

    fn run(&self, bench: &mut Bench) {
        let peers = self.peers(bench);
        let mut plain = bench.take(Role::Plain);
        let reference = Reference::of_plain(bench, &mut plain, &Self::commands(bench));
        let mut plain = Some(plain);
        let mut tracked = None;
        let spec = self.0.spec(bench, Role::Plain);
        let side_by_side = bench.launcher.holds(&[spec.clone(), spec]);
        for (peer, in_mid_work) in Self::preloaded(&peers) {
            if let Some(plain) = plain.take_if(|_| !side_by_side) {
                Self::plain_rows(bench, &peers, plain, None);
            }
            let mut subject = bench.take(peer.into());
            if peers.contains(&KeepContext) {
                Self::serve_first(bench, &mut subject, peer);
            }
            if !in_mid_work {
                continue;
            }
            bench.row(Row::new(peer.label(), ""), &mut subject, |bench, subject, row| {
                let outcome = self.disturb(bench, subject, peer, reference.clone()?, row);
                tracked = Some(row.bytes);
                outcome
            });
        }
        if let Some(plain) = plain {
            Self::plain_rows(bench, &peers, plain, tracked);
        }
    }
}

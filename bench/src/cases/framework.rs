//! A framework that is suspended in mid-work, and must give the results of an undisturbed run.

use std::time::{Duration, Instant};

use gpunap_protocol::Bytes;
use serde_json::Value;

use super::{Kind, VLLM, partner};
use crate::Result;
use crate::cycle::cycle;
use crate::harness::Bench;
use crate::job::{Job, number};
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::{self, CudaCheckpoint, Gpunap, InProcess, Tuned};
use crate::report::Row;

/// A Python workload.
#[derive(Clone, Copy)]
pub struct Script {
    pub file: &'static str,
    pub args: &'static [&'static str],
    /// The GPU memory that it takes, about.
    pub bytes: u64,
}

impl Script {
    pub fn is_vllm(self) -> bool {
        self.file == VLLM.file
    }

    pub fn spec(self, bench: &Bench, role: Role) -> Spec {
        let args = self.args.iter().map(|&arg| arg.into()).collect();
        let bytes = if bench.rig.gpu.simulated { 8 << 20 } else { self.bytes };
        let spec = Spec { role, script: Some(self.file), args, bytes, snapshots: false };
        match bench.args.vllm_share {
            _ if !self.is_vllm() || !self.args.is_empty() => spec,
            Some(share) => self.with_share(bench, role, share),
            None => Spec { args: vec![format!("--bytes={bytes}")], ..spec },
        }
    }

    /// vLLM on this share of the GPU.
    pub fn with_share(self, bench: &Bench, role: Role, share: f64) -> Spec {
        let bytes = (bench.rig.gpu.total_bytes as f64 * share) as u64;
        Spec { role, script: Some(self.file), args: vec![format!("--bytes={bytes}")], bytes, snapshots: false }
    }
}

/// What an undisturbed job answered to a list of commands.
#[derive(Clone)]
pub struct Reference(Vec<Value>);

impl Reference {
    pub fn take(job: &mut Job, commands: &[&str]) -> Result<Self> {
        commands.iter().map(|command| job.ask(command)).collect::<Result<_>>().map(Self)
    }

    /// Takes it from the workload without gpunap, as a step of its own. A failure ends that workload.
    pub fn of_plain(bench: &Bench, plain: &mut Result<Subject>, commands: &[&str]) -> Result<Self> {
        let job = &mut partner(plain)?.job;
        bench.step(&Row::default(), "the undisturbed run");
        let taken = Self::take(job, commands).map_err(|cause| format!("{}\n{}", bench.blame(&cause), job.stderr()));
        taken.inspect_err(|cause| *plain = Err(cause.clone()))
    }

    /// Takes it from vLLM itself, which then starts over.
    pub fn take_and_rewind(job: &mut Job, commands: &[&str]) -> Result<Self> {
        job.ask("rewind")?;
        let reference = Self::take(job, commands)?;
        job.ask("rewind").map(|_| reference)
    }

    /// Fails unless `answer` has the result of the command at `index`.
    pub fn check(&self, index: usize, answer: &Value) -> Result<()> {
        let (expected, found) = (leaves(&self.0[index]["result"]), leaves(&answer["result"]));
        if expected.is_empty() || expected.len() != found.len() {
            return Err(format!(
                "round {index} has {} results, and the undisturbed run {}",
                found.len(),
                expected.len()
            ));
        }
        match expected.iter().zip(&found).position(|(expected, found)| expected != found) {
            None => Ok(()),
            Some(at) => Err(format!(
                "result {at} of round {index}{} is {}, and {} in the undisturbed run",
                if index == 0 { ", before any checkpoint," } else { "" },
                found[at],
                expected[at]
            )),
        }
    }

    /// How long the round at `index` takes.
    pub fn seconds(&self, index: usize) -> Result<f64> {
        number(&self.0[index], "seconds")
    }

    /// Starts the round at `index`, and returns when about a third of it is done.
    fn start_round(&self, job: &mut Job, index: usize) -> Result<()> {
        job.send("work")?;
        job.expect("busy")?;
        std::thread::sleep(Duration::from_secs_f64(self.seconds(index)? / 3.0));
        Ok(())
    }
}

fn leaves(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Null => Vec::new(),
        leaf => vec![leaf],
    }
}

/// A cycle on an idle job, whose model must have the same checksum afterwards. `then` runs straight after the resume.
pub fn idle_cycle(
    bench: &Bench,
    subject: &mut Subject,
    peer: Peer,
    row: &mut Row,
    then: impl FnOnce(&mut Job) -> Result<()>,
) -> Result<()> {
    bench.step(row, format_args!("cycle {}", row.cycles.len() + 1));
    let before = subject.job.ask("digest")?;
    cycle(bench.rig, subject, peer, &[], row)?;
    then(&mut subject.job)?;
    if subject.job.ask("digest")? == before { Ok(()) } else { Err("the model's checksum has changed".into()) }
}

/// Notes how much of the job later suspends move.
pub fn note_moved(row: &mut Row) {
    let median = |key: &str| row.later(|cycle| cycle.out[key].as_f64()).map(|spread| spread.median);
    if let [Some(moved), Some(tracked), Some(zero)] = ["moved_bytes", "tracked_bytes", "zero_bytes"].map(median)
        && tracked > zero
    {
        row.fact("moved_share_of_tracked", moved / tracked);
        row.fact("moved_share_of_non_zero", moved / (tracked - zero));
        row.notes.push(format!(
            "a later suspend moves {:.1}% of the tracked bytes, {:.1}% of the {} that are not zero",
            100.0 * moved / tracked,
            100.0 * moved / (tracked - zero),
            Bytes((tracked - zero) as u64)
        ));
    }
}

pub struct Framework(pub Script);

impl Framework {
    fn peers(&self, bench: &Bench) -> Vec<Peer> {
        // A third vLLM would not fit beside the others, and starts slowly.
        if self.0.is_vllm() {
            bench.peers(&[Gpunap, CudaCheckpoint], &[InProcess, Tuned])
        } else {
            bench.peers(&[Gpunap, InProcess, CudaCheckpoint], &[Tuned])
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
        mut reference: Reference,
        row: &mut Row,
    ) -> Result<()> {
        bench.step(row, "a round before any checkpoint");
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
            reference.start_round(&mut subject.job, round)?;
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
        bench.step(row, "a round after the last cycle");
        if row.cycles.iter().any(|cycle| !cycle.mid_work) {
            row.notes.push("a round had ended before its suspend took hold".into());
        }
        if let Ok((_, explanation)) = bench.rig.control("explain", subject.job.pid(), &[]) {
            row.fact("explain", explanation);
        }
        let answer = subject.job.ask("work")?;
        bench.step(row, "comparing with the undisturbed run");
        verdict.and(reference.check(last, &answer))
    }

    /// Measures the driver alone on the undisturbed job, and ends that.
    fn driver_rows(bench: &mut Bench, peers: &[Peer], mut plain: Result<Subject>, tracked: Option<u64>) {
        for &peer in peers.iter().filter(|&&peer| Role::from(peer) == Role::Plain) {
            bench.row(Row::new(peer.label(), ""), &mut plain, |bench, subject, row| {
                row.bytes = tracked.unwrap_or(row.bytes);
                (0..bench.cycles(peer)).try_for_each(|_| idle_cycle(bench, subject, peer, row, |_| Ok(())))
            });
        }
    }
}

impl Kind for Framework {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let peers = self.peers(bench);
        let preloaded = peers.iter().map(|&peer| Role::from(peer)).filter(|&role| role != Role::Plain);
        let plain = (!peers.is_empty()).then_some(Role::Plain);
        Ok(plain.into_iter().chain(preloaded).map(|role| self.0.spec(bench, role)).collect())
    }

    fn run(&self, bench: &mut Bench) {
        let peers = self.peers(bench);
        let mut plain = bench.take(Role::Plain);
        let reference = Reference::of_plain(bench, &mut plain, &Self::commands(bench));
        let mut plain = Some(plain);
        let mut tracked = None;
        let spec = self.0.spec(bench, Role::Plain);
        let side_by_side = bench.launcher.holds(&[spec.clone(), spec]);
        for &peer in peers.iter().filter(|&&peer| Role::from(peer) != Role::Plain) {
            if let Some(plain) = plain.take_if(|_| !side_by_side) {
                Self::driver_rows(bench, &peers, plain, None);
            }
            let mut subject = bench.take(peer.into());
            bench.row(Row::new(peer.label(), ""), &mut subject, |bench, subject, row| {
                let outcome = self.disturb(bench, subject, peer, reference.clone()?, row);
                tracked = Some(row.bytes);
                outcome
            });
        }
        if let Some(plain) = plain {
            Self::driver_rows(bench, &peers, plain, tracked);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_difference_from_the_reference_is_named() {
        let answer = |result| json!({"result": result});
        let reference = Reference(vec![answer(json!([])), answer(json!([[1, 2], [3]]))]);
        assert_eq!(reference.check(1, &answer(json!([[1, 2], [3]]))), Ok(()));
        let wrong = reference.check(1, &answer(json!([[1, 2], [4]])));
        assert_eq!(wrong, Err("result 2 of round 1 is 4, and 3 in the undisturbed run".into()));
        assert!(reference.check(1, &answer(json!([[1, 2]]))).is_err());
        assert!(reference.check(0, &answer(json!([]))).is_err(), "an empty result proves nothing");
    }
}

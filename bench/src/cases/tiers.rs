//! Where a suspended job's bytes go: into memory that is not ready, into another job's, or to disk.

use gpunap_protocol::Bytes;

use super::script::VLLM;
use super::{Kind, each_peer, partner};
use crate::cycle::{cycle, verify};
use crate::harness::Bench;
use crate::job::number;
use crate::launcher::{Role, Spec, Subject, await_keeper, keeper_of};
use crate::options::Peer::{Gpunap, InProcess};
use crate::report::Row;
use crate::storage::{direct_rates, folder_in, is_tmpfs};
use crate::{Doing, GIB, Result, memory};

fn weights(bench: &Bench) -> Spec {
    let mut spec = Spec::random(Role::Keeper, bench.size(), 1);
    spec.args.push("--bf16".into());
    spec
}

/// A first suspend straight after the allocation, and a second before the keeper can pin its pool.
pub struct First;

impl Kind for First {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let spec = |peer| Spec { awaits_keeper: false, ..Spec::random(Role::from(peer), bench.size(), 1) };
        Ok([InProcess, Gpunap].map(spec).into())
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        let mut without_keeper = None;
        for (peer, spec) in [InProcess, Gpunap].into_iter().zip(self.specs(bench).unwrap_or_default()) {
            bench.start_step(&Row::default(), "starting a workload");
            let mut subject = bench.launcher.start_together(vec![spec]).map(|mut started| started.remove(0));
            bench.row(Row::new(peer.label(), ""), &mut subject, |bench, subject, row| {
                bench.step(row, "the first cycle");
                cycle(bench.rig, subject, peer, &[], row)?;
                let seconds = row.cycles[0].out_seconds;
                if let Some(link) = bench.rig.gpu.to_host_gb_per_s {
                    let ratio = seconds / (row.bytes as f64 / 1e9 / link);
                    row.fact("out_time_over_link", ratio);
                    row.speed_notes.push(format!("the first suspend takes {ratio:.2}x the link's time"));
                }
                if let Some(other) = without_keeper.replace(seconds) {
                    row.speed_notes.push(format!("that is {:.2}x the time without a keeper", seconds / other));
                }
                verify(&mut subject.job)?;
                bench.step(row, "a second cycle at once");
                subject.job.ask("dirty 100")?;
                cycle(bench.rig, subject, peer, &[], row)?;
                verify(&mut subject.job)
            });
        }
    }
}

/// The host memory of two suspended jobs that have the same weights.
pub enum Shared {
    Weights,
    Servers,
}

impl Shared {
    /// What proves a job's data to be as it was.
    fn digest(&self, subject: &mut Subject) -> Result<serde_json::Value> {
        match self {
            Self::Weights => verify(&mut subject.job).map(|()| serde_json::Value::Null),
            Self::Servers => subject.job.ask("digest"),
        }
    }

    /// Suspends a job, and returns its non-zero bytes and then all of its keeper's memory.
    fn park(bench: &Bench, subject: &Subject) -> Result<(f64, f64)> {
        let pid = subject.job.pid();
        let (_, report) = bench.rig.control("suspend", pid, &[])?;
        await_keeper(bench.rig, pid)?;
        let keeper = keeper_of(bench.rig, pid)?.ok_or("the job has no keeper")?;
        Ok((number(&report, "tracked_bytes")? - number(&report, "zero_bytes")?, memory::on_host(&[keeper.pid]) as f64))
    }
}

impl Kind for Shared {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let mut spec = match self {
            Self::Weights => weights(bench),
            Self::Servers => VLLM.spec(bench, Role::Keeper),
        };
        spec.args.extend(matches!(self, Self::Weights).then(|| "--seed=1".into()));
        Ok(vec![spec; 2])
    }

    fn run(&self, bench: &mut Bench) {
        let (mut first, mut second) = (bench.take(Role::Keeper), bench.take(Role::Keeper));
        bench.row(Row::new(Gpunap.label(), ""), &mut first, |bench, first, row| {
            let mut both = [first, partner(&mut second)?];
            bench.step(row, "a cycle each, after which the keeper holds nothing for either");
            let mut before = Vec::new();
            for subject in &mut both {
                if let Self::Servers = self {
                    subject.job.ask("work")?;
                }
                before.push(self.digest(subject)?);
                bench.rig.control("suspend", subject.job.pid(), &[])?;
                bench.rig.control("resume", subject.job.pid(), &["--drop-cache".as_ref()])?;
            }
            let keeper = keeper_of(bench.rig, both[0].job.pid())?.ok_or("the job has no keeper")?;
            let empty = memory::on_host(&[keeper.pid]) as f64;
            bench.step(row, "suspending both");
            let ((data, one), (_, two)) = (Self::park(bench, both[0])?, Self::park(bench, both[1])?);
            let (of_data, added) = ((one - empty) / data, (two - one) / (one - empty));
            row.fact("first_share_of_non_zero", of_data);
            row.fact("second_share_of_first", added);
            row.notes.push(format!(
                "the first holds {}, or {of_data:.2}x its bytes that are not zero; the second adds {:.1}%",
                Bytes((one - empty) as u64),
                100.0 * added
            ));
            bench.step(row, "resuming both");
            both.into_iter().zip(before).try_for_each(|(subject, before)| {
                bench.rig.control("resume", subject.job.pid(), &["--check".as_ref()])?;
                if self.digest(subject)? == before { Ok(()) } else { Err("the model's checksum has changed".into()) }
            })
        });
    }
}

/// Weights that go to the last of `--stores` and back.
pub struct Disk;

impl Kind for Disk {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        match bench.args.stores.last().filter(|folder| !is_tmpfs(folder)) {
            Some(_) => Ok(vec![weights(bench)]),
            None => Err("the last of --stores is not on a disk".into()),
        }
    }

    fn run(&self, bench: &mut Bench) {
        each_peer(bench, &[Gpunap], "", |bench, subject, peer, row| {
            let folder = folder_in(bench.args.stores.last().ok_or("no --stores")?)?;
            bench.step(row, "measuring the disk");
            let [_, disk] = direct_rates(folder.path(), bench.size().min(8 * GIB)).doing("measuring the disk")?;
            for _ in 0..bench.args.peer_cycles.max(2) {
                bench.step(row, format_args!("cycle {}", row.cycles.len() + 1));
                cycle(bench.rig, subject, peer, &["--to".as_ref(), folder.path().as_ref()], row)?;
                verify(&mut subject.job)?;
            }
            let rate = row.later(|cycle| Some(cycle.back["link_bytes"].as_f64()? / 1e9 / cycle.back_seconds?));
            let rate = rate.ok_or("nothing was measured")?.median;
            row.fact("share_of_disk", (!bench.rig.gpu.simulated).then_some(rate / disk));
            row.speed_notes.push(format!(
                "a resume reads {rate:.2} GB/s of stored bytes, end to end: {:.0}% of the disk's {disk:.2}",
                100.0 * rate / disk
            ));
            Ok(())
        });
    }
}

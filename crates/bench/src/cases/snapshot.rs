//! Snapshots: how long they stall a job, and whether a killed job comes back as if nothing had happened.

use std::path::Path;
use std::time::Instant;

use gpunap_criu::Criu;
use gpunap_protocol::Bytes;
use serde_json::Value;

use super::framework::{Reference, Script};
use super::{Kind, TRAINER, VLLM, partner};
use crate::harness::Bench;
use crate::job::{Job, number};
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::{CudaCheckpoint, Framework, Gpunap};
use crate::report::{Cycle, Row};
use crate::storage::{direct_rates, folder_in, is_tmpfs};
use crate::{Doing, GIB, Result};

/// What a restored job is asked, after the rounds before its last snapshot.
const AFTERWARDS: [&str; 2] = ["first", "work"];

fn commands(rounds: usize) -> Vec<&'static str> {
    [&vec!["work"; rounds][..], &AFTERWARDS].concat()
}

/// `specs`, if CRIU works here.
fn with_criu(specs: Vec<Spec>) -> Result<Vec<Spec>> {
    Criu::find().and_then(|criu| criu.check()).doing("needs CRIU").map(|()| specs)
}

fn reference(plain: &mut Result<Subject>, rounds: usize) -> Result<Reference> {
    let job = &mut partner(plain)?.job;
    Reference::take(job, &commands(rounds)).map_err(|cause| format!("{cause}\n{}", job.stderr()))
}

fn snapshot(bench: &Bench, job: &Job, folder: &Path, mid_work: bool, row: &mut Row) -> Result<()> {
    let (seconds, mut out) =
        bench.rig.control("snapshot", job.pid(), &["--to".as_ref(), folder.join("store").as_ref()])?;
    out["caller_seconds"] = seconds.into();
    row.bytes = out["tracked_bytes"].as_u64().unwrap_or(row.bytes);
    row.cycles.push(Cycle { out_seconds: number(&out, "stall_seconds")?, out, mid_work, ..Cycle::default() });
    Ok(())
}

/// Kills the job, and puts `gpunap restore` in its place.
fn crash(bench: &Bench, subject: &mut Subject, folder: &Path) -> Result<()> {
    subject.job.kill();
    let mut command = bench.rig.gpunap();
    command.arg("restore").arg(folder.join("store"));
    subject.job = Job::restore(command, &bench.rig.path("restored.log"), bench.rig.limit)?;
    Ok(())
}

/// Notes that a restored job has just finished its first piece of work.
fn note_restore(job: &Job, work: &str, row: &mut Row) {
    let seconds = job.started.elapsed().as_secs_f64();
    row.fact("restore_seconds", seconds);
    row.speed_notes.push(format!("from the start of the restore to the first {work}: {seconds:.2} s"));
    if let Some(last) = row.cycles.last_mut() {
        last.back_seconds = Some(seconds);
    }
}

/// Checks [`AFTERWARDS`] against the reference from `index` on, and lets the job end. `work` names what `first` does,
/// if that is the first thing that the job does.
fn go_on(job: &mut Job, reference: &Reference, index: usize, work: Option<&str>, row: &mut Row) -> Result<()> {
    let first = job.ask(AFTERWARDS[0])?;
    if let Some(work) = work {
        note_restore(job, work, row);
    }
    reference.check(index, &first)?;
    reference.check(index + 1, &job.ask(AFTERWARDS[1])?)?;
    job.quit()
}

fn note_writing(row: &mut Row) {
    let last = row.cycles.last().map_or(Value::Null, |cycle| cycle.out.clone());
    if let [Ok(bytes), Ok(rate), Ok(whole)] =
        ["written_bytes", "write_gb_per_s", "caller_seconds"].map(|key| number(&last, key))
    {
        let bytes = Bytes(bytes as u64);
        row.speed_notes.push(format!(
            "out is the stall; the last snapshot wrote {bytes} at {rate:.1} GB/s, and took {whole:.2} s in all"
        ));
    }
}

fn medium(store: &Path) -> &'static str {
    if is_tmpfs(store) { "tmpfs" } else { "disk" }
}

/// The trainer, between two steps, under each way of saving it.
pub struct Stall;

impl Stall {
    fn gpunap(bench: &Bench, subject: &mut Subject, store: &Path, reference: &Reference, row: &mut Row) -> Result<()> {
        let folder = folder_in(store)?;
        let (rounds, on_disk) = (bench.args.cycles, !is_tmpfs(store));
        if on_disk && !bench.rig.gpu.simulated {
            row.speed_notes.push(match direct_rates(folder.path(), 2 * GIB) {
                Ok([write, read]) => {
                    row.facts.extend([
                        ("disk_write_gb_per_s".into(), write.into()),
                        ("disk_read_gb_per_s".into(), read.into()),
                    ]);
                    format!("the disk's direct I/O: {write:.1} GB/s to write, {read:.1} GB/s to read")
                }
                Err(error) => format!("the disk's direct I/O could not be measured: {error}"),
            });
        }
        for round in 0..rounds {
            reference.check(round as usize, &subject.job.ask("work")?)?;
            if !on_disk || rounds - round <= bench.args.peer_cycles {
                snapshot(bench, &subject.job, folder.path(), false, row)?;
            }
        }
        note_writing(row);
        crash(bench, subject, folder.path())?;
        go_on(&mut subject.job, reference, rounds as usize, Some("finished step"), row)
    }

    /// PyTorch's own ways, by the workload's `command`.
    fn pytorch(bench: &Bench, subject: &mut Subject, command: &str, row: &mut Row) -> Result<()> {
        for _ in 0..bench.args.peer_cycles {
            let folder = folder_in(&bench.args.stores[0])?;
            let out = subject.job.ask(&format!("{command} {}", folder.path().join("state").display()))?;
            row.cycles.push(Cycle { out_seconds: number(&out, "seconds")?, out, ..Cycle::default() });
        }
        row.bytes = 0;
        row.notes.push("saves the model and the optimizer only, and is not loaded back".into());
        Ok(())
    }

    /// The driver moves the GPU's state into the process, and CRIU dumps that.
    fn criu(bench: &Bench, subject: &mut Subject, row: &mut Row) -> Result<()> {
        let (rig, pid, criu) = (bench.rig, subject.job.pid(), Criu::find().doing("finding CRIU")?);
        let folder = folder_in(&bench.args.stores[0])?;
        let (images, work) = (folder.path().join("images"), folder.path());
        rig.huge_pages(false)?;
        let dump = |row: &mut Row| {
            let _ = std::fs::remove_dir_all(&images);
            let prepared = criu.prepare_dump(pid as i32, &images, work).doing("starting CRIU")?;
            let start = Instant::now();
            let driver_out = rig.driver_alone(pid, false)?;
            let tree = prepared.run().doing("dumping");
            let driver_back = rig.driver_alone(pid, true)?;
            let out = serde_json::json!({"driver_out_seconds": driver_out, "driver_back_seconds": driver_back});
            let out_seconds = start.elapsed().as_secs_f64();
            tree.inspect(|_| row.cycles.push(Cycle { out_seconds, out, ..Cycle::default() }))
        };
        let mut tree = dump(row)?;
        for _ in 1..bench.args.peer_cycles {
            tree = dump(row)?;
        }
        let reference = Reference::take(&mut subject.job, &AFTERWARDS)?;
        subject.job.kill();
        let restore =
            |streams: [std::os::fd::BorrowedFd; 3]| criu.restore_with(&images, work, &tree, streams).doing("restoring");
        subject.job = Job::adopt(&rig.path("restored.log"), rig.limit, restore)?;
        rig.driver_alone(subject.job.pid(), true)?;
        go_on(&mut subject.job, &reference, 0, Some("finished step"), row)
    }

    fn stores<'a>(bench: &Bench<'a>) -> &'a [std::path::PathBuf] {
        if bench.peers(&[Gpunap], &[]).is_empty() { &[] } else { &bench.args.stores }
    }
}

impl Kind for Stall {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let roles = [Role::Plain].into_iter().chain(Self::stores(bench).iter().map(|_| Role::Keeper));
        with_criu(roles.map(|role| TRAINER.spec(bench, role)).collect())
    }

    fn run(&self, bench: &mut Bench) {
        let mut plain = bench.take(Role::Plain);
        let reference = reference(&mut plain, bench.args.cycles as usize);
        for store in Self::stores(bench) {
            let mut subject = bench.take(Role::Keeper);
            bench.row(Row::new(Gpunap.label(), medium(store)), &mut subject, |bench, subject, row| {
                Self::gpunap(bench, subject, store, &reference.clone()?, row)
            });
        }
        let medium = medium(&bench.args.stores[0]);
        let peers = bench.peers(&[Framework, CudaCheckpoint], &[]);
        if peers.contains(&Framework) {
            for (peer, command) in [("torch.save", "save"), ("PyTorch async", "save-async")] {
                bench.row(Row::new(peer, medium), &mut plain, |bench, subject, row| {
                    Self::pytorch(bench, subject, command, row)
                });
            }
        }
        if peers.contains(&CudaCheckpoint) {
            bench.row(Row::new("cuda-checkpoint + CRIU", medium), &mut plain, Self::criu);
        }
    }
}

/// A trainer that is snapshotted in mid-work, killed after the third time, and restored.
pub struct Crash(pub Script);

impl Kind for Crash {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        with_criu([Role::Plain, Role::Keeper].map(|role| self.0.spec(bench, role)).into())
    }

    fn run(&self, bench: &mut Bench) {
        const SNAPSHOTS: usize = 3;
        let reference = reference(&mut bench.take(Role::Plain), SNAPSHOTS + 1);
        let (mut subject, store) = (bench.take(Role::Keeper), &bench.args.stores[0]);
        bench.row(Row::new(Gpunap.label(), medium(store)), &mut subject, |bench, subject, row| {
            let (reference, folder) = (reference?, folder_in(store)?);
            reference.check(0, &subject.job.ask("work")?)?;
            for round in 1..=SNAPSHOTS {
                reference.start_round(&mut subject.job, round)?;
                snapshot(bench, &subject.job, folder.path(), true, row)?;
                reference.check(round, &subject.job.expect("work")?.fields)?;
            }
            note_writing(row);
            // The job has finished the last round since, and its restored copy does so again.
            crash(bench, subject, folder.path())?;
            let again = subject.job.expect("work")?;
            note_restore(&subject.job, "finished round", row);
            reference.check(SNAPSHOTS, &again.fields)?;
            go_on(&mut subject.job, &reference, SNAPSHOTS + 1, None, row)
        });
    }
}

/// An idle vLLM that has served a round, restored from a snapshot. The reference is its own output before that.
pub struct WarmStart;

impl Kind for WarmStart {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        with_criu(vec![VLLM.spec(bench, Role::Keeper)])
    }

    fn run(&self, bench: &mut Bench) {
        let (mut subject, store) = (bench.take(Role::Keeper), &bench.args.stores[0]);
        bench.row(Row::new(Gpunap.label(), medium(store)), &mut subject, |bench, subject, row| {
            let folder = folder_in(store)?;
            let cache = subject.ready["versions"]["compile cache"].as_str().unwrap_or("unknown");
            let cold = number(&subject.ready, "start_seconds")?;
            row.speed_notes
                .push(format!("its cold start took {cold:.1} s, with no weights to read (compile cache: {cache})"));
            let reference = Reference::take_and_rewind(&mut subject.job, &commands(1))?;
            reference.check(0, &subject.job.ask("work")?)?;
            snapshot(bench, &subject.job, folder.path(), false, row)?;
            note_writing(row);
            crash(bench, subject, folder.path())?;
            go_on(&mut subject.job, &reference, 1, Some("token"), row)
        });
    }
}

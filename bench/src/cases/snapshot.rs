//! Snapshots: how long they stall a job, and whether a killed job comes back as if nothing had happened.

use std::path::Path;
use std::time::Instant;

use gpunap_criu::Criu;
use gpunap_protocol::Bytes;
use serde_json::Value;

use super::reference::Reference;
use super::script::{Script, TRAINER, VLLM};
use super::{Kind, check_criu};
use crate::harness::Bench;
use crate::job::{Job, number};
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::{self, Baseline, CudaCheckpoint, Framework, Gpunap, Tuned};
use crate::report::{Cycle, Row};
use crate::storage::{direct_rates, files, folder_in, is_tmpfs};
use crate::{Doing, GIB, Result};

/// What a restored job is asked, after the rounds before its last snapshot.
const AFTERWARDS: [&str; 2] = ["first", "work"];

/// `specs`, if CRIU works here.
fn with_criu(specs: Vec<Spec>) -> Result<Vec<Spec>> {
    check_criu()?;
    Ok(specs.into_iter().map(|spec| Spec { snapshots: true, ..spec }).collect())
}

fn reference(bench: &Bench, plain: &mut Result<Subject>, rounds: &[&str]) -> Result<Reference> {
    Reference::of_plain(bench, plain, &[rounds, &AFTERWARDS].concat())
}

/// Takes a snapshot into a store in `folder`, and adds it to `row`.
pub fn snapshot<'a>(bench: &Bench, subject: &Subject, folder: &Path, row: &'a mut Row) -> Result<&'a mut Cycle> {
    let rig = subject.spec.role.rig(bench.rig);
    let (seconds, mut out) =
        rig.control("snapshot", subject.job.pid(), &["--to".as_ref(), folder.join("store").as_ref()])?;
    out["caller_seconds"] = seconds.into();
    row.bytes = out["tracked_bytes"].as_u64().unwrap_or(row.bytes);
    row.cycles.push(Cycle { out_seconds: number(&out, "stall_seconds")?, out, ..Cycle::default() });
    let last = row.cycles.len() - 1;
    Ok(&mut row.cycles[last])
}

/// Kills the job, and puts `gpunap restore` in its place.
pub fn crash(bench: &Bench, subject: &mut Subject, folder: &Path, row: &Row) -> Result<()> {
    bench.step(row, "the restore");
    subject.job.kill();
    let mut command = subject.spec.role.rig(bench.rig).gpunap();
    command.arg("restore").arg(folder.join("store"));
    subject.job = Job::restore(command, &bench.rig.path("restored.log"), bench.rig.limit)?;
    Ok(())
}

/// Times a job that was restored while idle up to its first `unit` of work, and checks it from `index` on.
fn time_restore(job: &mut Job, unit: &str, reference: &Reference, index: usize, row: &mut Row) -> Result<()> {
    let first = job.ask(AFTERWARDS[0])?;
    let seconds = job.started.elapsed().as_secs_f64();
    row.fact("restore_seconds", seconds);
    row.speed_notes.push(format!("from the start of the restore to the first {unit}: {seconds:.2} s"));
    if let Some(last) = row.cycles.last_mut() {
        last.back_seconds = Some(seconds);
    }
    go_on(job, &first, reference, index)
}

/// Checks a restored job's `first` answer and one more round against the reference from `index` on, and lets it end.
fn go_on(job: &mut Job, first: &Value, reference: &Reference, index: usize) -> Result<()> {
    reference.check(index, first)?;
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

/// Notes how fast `gpunap restore` has read the GPU's data, from its `stderr`. On the simulated driver it gives no rate.
fn note_reading(stderr: &str, row: &mut Row) {
    let account = stderr.lines().find_map(|line| Some(line.split_once("restored snapshot")?.1.rsplit_once(" s: ")?.1));
    let rate = account.and_then(|account| account.split_once(" at ")?.1.split_once(" GB/s")?.0.parse::<f64>().ok());
    if let Some((account, rate)) = account.zip(rate) {
        row.fact("read_gb_per_s", rate);
        row.speed_notes.push(format!("the restore {account}"));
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
            bench.step(row, "measuring the disk");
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
            bench.step(row, format_args!("round {} of {rounds}", round + 1));
            reference.check(round as usize, &subject.job.ask("work")?)?;
            if !on_disk || rounds - round <= bench.args.peer_cycles {
                snapshot(bench, subject, folder.path(), row)?;
            }
        }
        note_writing(row);
        row.notes.push("saves the whole job: all GPU memory, and every process with its memory and open files".into());
        crash(bench, subject, folder.path(), row)?;
        time_restore(&mut subject.job, "finished step", reference, rounds as usize, row)?;
        note_reading(&subject.job.stderr(), row);
        Ok(())
    }

    /// PyTorch's own ways, by the workload's `command`.
    fn pytorch(bench: &Bench, subject: &mut Subject, command: &str, calls: u32, row: &mut Row) -> Result<()> {
        let folder = folder_in(&bench.args.stores[0])?;
        for call in 1..=calls {
            bench.step(row, format_args!("call {call} of {calls}"));
            let saved = files(folder.path()).doing("listing what was saved")?;
            saved.iter().try_for_each(std::fs::remove_file).doing("removing what was saved")?;
            let out = subject.job.ask(&format!("{command} {}", folder.path().join("state").display()))?;
            row.cycles.push(Cycle { out_seconds: number(&out, "seconds")?, out, ..Cycle::default() });
        }
        let saved = files(folder.path()).doing("listing what was saved")?;
        row.bytes = saved.iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum();
        row.notes.push("saves the state dicts of the model and the optimizer only, and is not loaded back".into());
        Ok(())
    }

    /// The driver moves the GPU's state into the process, and CRIU dumps that.
    fn criu(bench: &Bench, subject: &mut Subject, row: &mut Row) -> Result<()> {
        let (rig, pid, criu) = (bench.rig, subject.job.pid(), Criu::find().doing("finding CRIU")?);
        let folder = folder_in(&bench.args.stores[0])?;
        let (images, work) = (folder.path().join("images"), folder.path());
        rig.huge_pages(false)?;
        let dump = |row: &mut Row| {
            bench.step(row, format_args!("dump {}", row.cycles.len() + 1));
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
        bench.step(row, "the restore");
        let reference = Reference::take(&mut subject.job, &AFTERWARDS)?;
        subject.job.kill();
        let restore =
            |streams: [std::os::fd::BorrowedFd; 3]| criu.restore_with(&images, work, &tree, streams).doing("restoring");
        subject.job = Job::adopt(&rig.path("restored.log"), rig.limit, restore)?;
        rig.driver_alone(subject.job.pid(), true)?;
        time_restore(&mut subject.job, "finished step", &reference, 0, row)
    }

    /// Each build of gpunap that takes part, with each store.
    fn stores<'a>(bench: &Bench<'a>) -> Vec<(Peer, &'a Path)> {
        let peers = bench.peers(&[Gpunap, Baseline], &[]);
        bench.args.stores.iter().flat_map(|store| peers.iter().map(|&peer| (peer, store.as_path()))).collect()
    }
}

impl Kind for Stall {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let roles = [Role::Plain].into_iter().chain(Self::stores(bench).into_iter().map(|(peer, _)| peer.into()));
        with_criu(roles.map(|role| TRAINER.spec(bench, role)).collect())
    }

    fn run(&self, bench: &mut Bench) {
        let mut plain = bench.take(Role::Plain);
        let reference = reference(bench, &mut plain, &vec!["work"; bench.args.cycles as usize]);
        for (peer, store) in Self::stores(bench) {
            let mut subject = bench.take(peer.into());
            bench.row(Row::new(peer.label(), medium(store)), &mut subject, |bench, subject, row| {
                Self::gpunap(bench, subject, store, &reference.clone()?, row)
            });
        }
        let medium = medium(&bench.args.stores[0]);
        let peers = bench.peers(&[Framework, Tuned, CudaCheckpoint], &[]);
        // The async checkpoint's first call is several times as slow as those that a job goes on to make.
        let (few, several) = (bench.args.peer_cycles, bench.args.cycles.max(2));
        let ways = [
            (Framework, "torch.save", "save", few),
            (Framework, "PyTorch async", "save-async", several),
            (Tuned, "PyTorch async tuned", "save-tuned", several),
        ];
        for (_, label, command, calls) in ways.into_iter().filter(|(peer, ..)| peers.contains(peer)) {
            bench.row(Row::new(label, medium), &mut plain, |bench, subject, row| {
                Self::pytorch(bench, subject, command, calls, row)
            });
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
        let rounds = [&["work"][..], &[Self::ROUND; Self::SNAPSHOTS]].concat();
        let mut plain = bench.take(Role::Plain);
        let reference = reference(bench, &mut plain, &rounds);
        drop(plain);
        let (mut subject, store) = (bench.take(Role::Keeper), &bench.args.stores[0]);
        bench.row(Row::new(Gpunap.label(), medium(store)), &mut subject, |bench, subject, row| {
            Self::measure(bench, subject, store, &reference?, row)
        });
    }
}

impl Crash {
    const SNAPSHOTS: usize = 3;
    /// Long, because a snapshot makes its preparations while the job still runs.
    const ROUND: &str = "work 3";

    fn measure(bench: &Bench, subject: &mut Subject, store: &Path, reference: &Reference, row: &mut Row) -> Result<()> {
        let folder = folder_in(store)?;
        bench.step(row, "a round before any snapshot");
        reference.check(0, &subject.job.ask("work")?)?;
        for round in 1..=Self::SNAPSHOTS {
            bench.step(row, format_args!("snapshot {round}"));
            subject.job.send(Self::ROUND)?;
            subject.job.expect("busy")?;
            let cycle = snapshot(bench, subject, folder.path(), row)?;
            let answer = subject.job.expect("work")?.fields;
            cycle.mid_work = number(&answer, "seconds")? > reference.seconds(round)? + cycle.out_seconds / 2.0;
            reference.check(round, &answer)?;
        }
        note_writing(row);
        crash(bench, subject, folder.path(), row)?;
        // The job has finished its last round since the snapshot, and the restored copy does so again.
        let job = &mut subject.job;
        job.send(AFTERWARDS[0])?;
        let mut answer = job.expect_until(&["work", AFTERWARDS[0]], Instant::now() + bench.rig.limit)?.fields;
        if answer["answer"] == "work" {
            reference.check(Self::SNAPSHOTS, &answer)?;
            answer = job.expect(AFTERWARDS[0])?.fields;
        } else {
            row.notes.push("the last round had ended before its snapshot took hold".into());
        }
        go_on(job, &answer, reference, Self::SNAPSHOTS + 1)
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
            bench.step(row, "the undisturbed run");
            let folder = folder_in(store)?;
            let cache = subject.ready["versions"]["compile cache"].as_str().unwrap_or("unknown");
            let cold = number(&subject.ready, "start_seconds")?;
            row.speed_notes
                .push(format!("its cold start took {cold:.1} s, with no weights to read (compile cache: {cache})"));
            let reference = Reference::take_and_rewind(&mut subject.job, &[&["work"][..], &AFTERWARDS].concat())?;
            reference.check(0, &subject.job.ask("work")?)?;
            bench.step(row, "the snapshot");
            snapshot(bench, subject, folder.path(), row)?;
            note_writing(row);
            crash(bench, subject, folder.path(), row)?;
            time_restore(&mut subject.job, "token", &reference, 1, row)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_read_rate_is_taken_from_the_restore_and_not_from_the_job() {
        let rate = |stderr: &str| {
            let mut row = Row::default();
            note_reading(stderr, &mut row);
            row.facts.get("read_gb_per_s").and_then(Value::as_f64)
        };
        let line = "gpunap: restored snapshot 3 from /a at b as process 7";
        let job = "step in 1 s: read 1 GiB at 9.9 GB/s";
        assert_eq!(rate(&format!("{job}\n{line} in 6.10 s: read 11.9 GiB at 2.8 GB/s (check 0.4)")), Some(2.8));
        assert_eq!(rate(&format!("{line}\n{job}")), None);
    }
}

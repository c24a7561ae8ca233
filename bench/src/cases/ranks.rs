//! Jobs of two ranks on one GPU, which must go on with the losses of an undisturbed run.
//!
//! NCCL's kernels wait for each other. After a driver restore a context cannot be preempted, so they would wait for
//! ever, and the driver would fault the GPU. Nothing is therefore done to such a job that gpunap has not promised to do
//! without the driver's checkpoint, and a job that went through it all the same is killed where it lies.

use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use super::snapshot::{crash, snapshot};
use super::{Kind, check_criu, partner};
use crate::harness::Bench;
use crate::job::Job;
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::Gpunap;
use crate::report::{Cycle, Row};
use crate::storage::folder_in;
use crate::{GIB, MIB, Result};

const RANKS: u32 = 2;
/// The jobs' ways to train and to communicate. Those over NCCL come first, while no context has been restored.
const JOBS: [[&str; 2]; 4] = [["ddp", "nccl"], ["fsdp", "nccl"], ["zero3", "nccl"], ["ddp", "gloo"]];
/// How long a job trains before a cycle, and after it.
const RUN_UP: Duration = Duration::from_millis(150);
/// The exit status of a command that the job rules out.
const UNSUPPORTED: i32 = 9;

pub struct Ranks;

/// Has the job train, does something to it meanwhile, and returns all its losses so far.
fn in_mid_work(subject: &mut Subject, disturb: impl FnOnce(&Subject) -> Result<()>) -> Result<Value> {
    subject.job.send("train")?;
    subject.job.expect("busy")?;
    sleep(RUN_UP);
    disturb(subject)?;
    sleep(RUN_UP);
    stop_training(&mut subject.job)
}

fn stop_training(job: &mut Job) -> Result<Value> {
    job.send("stop")?;
    Ok(job.expect("train")?.fields["result"].take())
}

fn check_promise(doctor: &Value) -> Result<()> {
    if doctor["keeps_context"] == true && doctor["can_snapshot"] == false {
        return Ok(());
    }
    Err(format!("stopped, since `gpunap doctor` does not rule out a driver restore: {doctor}"))
}

fn check_contexts(suspended: &Value) -> Result<()> {
    let processes = suspended["processes"].as_array().map_or(&[][..], Vec::as_slice);
    if processes.len() >= RANKS as usize && processes.iter().all(|process| process["context_stays"] == true) {
        return Ok(());
    }
    Err(format!("killed without a resume, since not every rank has kept its context: {suspended}"))
}

/// Fails unless a job's `losses` are the first of the `expected`, and returns their number.
fn compare(losses: &Value, expected: &Value) -> Result<usize> {
    let steps = losses.as_array().filter(|steps| !steps.is_empty()).ok_or("the job has no losses")?;
    match (0..steps.len()).find(|&step| steps[step] != expected[step]) {
        None => Ok(steps.len()),
        Some(at) => Err(format!("step {at} has the losses {}, and {} in the undisturbed run", steps[at], expected[at])),
    }
}

impl Ranks {
    fn spec(bench: &Bench, role: Role, job: [&str; 2]) -> Spec {
        let bytes = if bench.rig.gpu.simulated { 16 * MIB } else { 2 * GIB };
        let spec = Spec::script(role, "ranks.py", job.map(String::from).into(), bytes);
        Spec { ranks: Some(RANKS), snapshots: job[1] == "gloo", ..spec }
    }

    fn ask_doctor(bench: &Bench, pid: u32) -> Result<()> {
        check_promise(&bench.rig.attempt("doctor", pid, &[])?.json()?)
    }

    fn cycle(bench: &Bench, pid: u32, row: &mut Row) -> Result<()> {
        Self::ask_doctor(bench, pid)?;
        let (out_seconds, out) = bench.rig.control("suspend", pid, &[])?;
        check_contexts(&out)?;
        let (seconds, back) = bench.rig.control("resume", pid, &[])?;
        row.bytes = out["tracked_bytes"].as_u64().unwrap_or(row.bytes);
        row.cycles.push(Cycle {
            out_seconds,
            out,
            back_seconds: Some(seconds),
            back,
            mid_work: true,
            ..Cycle::default()
        });
        Ok(())
    }

    /// Asks for a snapshot between two steps, where even one that went ahead would leave no kernel waiting.
    fn refused_snapshot(bench: &Bench, pid: u32, row: &mut Row) -> Result<()> {
        bench.step(row, "a snapshot, which must be refused");
        Self::ask_doctor(bench, pid)?;
        let folder = folder_in(&bench.args.stores[0])?;
        let outcome = bench.rig.attempt("snapshot", pid, &["--to".as_ref(), folder.path().join("store").as_ref()])?;
        let answer = outcome.json()?;
        match answer["error"]["message"].as_str() {
            Some(reason) if outcome.status.code() == Some(UNSUPPORTED) => {
                row.fact("refusal", reason);
                row.notes.push(format!("its snapshot is refused: {reason}"));
                Ok(())
            }
            _ => {
                Err(format!("killed, since its snapshot was not refused as unsupported ({}): {answer}", outcome.status))
            }
        }
    }

    /// Returns the losses of a job that has been suspended, resumed and refused a snapshot.
    fn suspend(bench: &Bench, subject: &mut Subject, row: &mut Row) -> Result<Vec<Value>> {
        for count in 1..=bench.args.cycles {
            bench.step(row, format_args!("cycle {count}"));
            in_mid_work(subject, |subject| Self::cycle(bench, subject.job.pid(), row))?;
        }
        if check_criu().is_ok() {
            Self::refused_snapshot(bench, subject.job.pid(), row)?;
        } else {
            row.notes.push("no snapshot was tried, for want of CRIU".into());
        }
        bench.step(row, "training on");
        let losses = in_mid_work(subject, |_| Ok(()))?;
        subject.job.quit().map(|()| vec![losses])
    }

    /// Returns the losses of a job that has run on after a snapshot, and of its restored copy.
    fn restore(bench: &Bench, subject: &mut Subject, row: &mut Row) -> Result<Vec<Value>> {
        let folder = folder_in(&bench.args.stores[0])?;
        bench.step(row, "the snapshot");
        let first = in_mid_work(subject, |subject| {
            snapshot(bench, subject, folder.path(), row).map(|cycle| cycle.mid_work = true)
        })?;
        crash(bench, subject, folder.path(), row)?;
        stop_training(&mut subject.job)?;
        let second = in_mid_work(subject, |_| Ok(()))?;
        subject.job.quit().map(|()| vec![first, second])
    }

    fn judge(bench: &Bench, plain: &mut Result<Subject>, lives: &[Value], row: &mut Row) -> Result<()> {
        bench.step(row, "the undisturbed run");
        let most = lives.iter().filter_map(|losses| losses.as_array().map(Vec::len)).max().unwrap_or(0);
        let job = &mut partner(plain)?.job;
        let expected = job.ask(&format!("reach {most}")).map_err(|cause| format!("{cause}\n{}", job.stderr()))?;
        let steps = lives.iter().map(|losses| compare(losses, &expected["result"])).collect::<Result<Vec<_>>>()?;
        row.fact("steps", steps);
        row.notes.push(format!("both ranks have the undisturbed run's losses, over {most} steps"));
        match row.facts.get("refusal").and_then(Value::as_str) {
            Some(reason) if !reason.contains("NCCL") => {
                Err("the refusal does not name NCCL's ranks as its reason".into())
            }
            _ => Ok(()),
        }
    }
}

impl Kind for Ranks {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let jobs = JOBS.into_iter().filter(|job| job[1] == "nccl" || check_criu().is_ok());
        Ok(jobs.flat_map(|job| [Role::Bare, Role::Keeper].map(|role| Self::spec(bench, role, job))).collect())
    }

    fn run(&self, bench: &mut Bench) {
        let mut obstacle = None;
        for [training, backend] in JOBS {
            let row = Row::new(Gpunap.label(), &format!("{training}, {backend}"));
            let is_nccl = backend == "nccl";
            if let (false, Err(reason)) = (is_nccl, check_criu()) {
                bench.add(Row { skipped: Some(reason), ..row });
                continue;
            }
            let (mut plain, mut subject) = (bench.take(Role::Bare), bench.take(Role::Keeper));
            if is_nccl && obstacle.is_some() {
                bench.add(Row { skipped: obstacle.clone(), ..row });
                continue;
            }
            bench.row(row, &mut subject, |bench, subject, row| {
                let lives =
                    if is_nccl { Self::suspend(bench, subject, row) } else { Self::restore(bench, subject, row) };
                // Whatever has ended one job after a resume may have faulted the GPU, and would do so again.
                let is_dead = lives.is_err() && subject.job.wait(Duration::from_secs(1)).is_some();
                if is_dead && !row.cycles.is_empty() {
                    obstacle = Some(format!("the {training} job has died after a resume"));
                }
                Self::judge(bench, &mut plain, &lives?, row)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_whole_promise_lets_a_cycle_begin() {
        assert_eq!(check_promise(&json!({"keeps_context": true, "can_snapshot": false})), Ok(()));
        for doctor in [
            json!({"can_suspend": true}),
            json!({"keeps_context": true}),
            json!({"keeps_context": true, "can_snapshot": true}),
            json!({"keeps_context": false, "can_snapshot": false}),
        ] {
            assert!(check_promise(&doctor).is_err(), "{doctor}");
        }
    }

    #[test]
    fn every_rank_must_have_kept_its_context() {
        let check = |stays: &[bool]| {
            let processes: Vec<Value> = stays.iter().map(|stays| json!({"context_stays": stays})).collect();
            check_contexts(&json!({"context_stays": true, "processes": processes})).is_ok()
        };
        assert_eq!([&[true, true][..], &[true, false], &[true], &[]].map(check), [true, false, false, false]);
    }

    #[test]
    fn losses_must_begin_the_undisturbed_runs() {
        let expected = json!([["a", "b"], ["c", "d"]]);
        assert_eq!(compare(&json!([["a", "b"]]), &expected), Ok(1));
        assert!(compare(&json!([["a", "b"], ["c", "e"]]), &expected).unwrap_err().starts_with("step 1 "));
        assert!(compare(&json!([["a", "b"], ["c", "d"], ["e", "f"]]), &expected).is_err());
        assert!(compare(&json!([]), &expected).is_err());
    }
}

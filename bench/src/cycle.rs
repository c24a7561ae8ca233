//! One trip off the GPU and back, by any peer.

use std::ffi::OsStr;
use std::time::Instant;

use gpunap_os::process;
use serde_json::Value;

use crate::job::{Job, number};
use crate::launcher::{Subject, keeper_of};
use crate::options::Peer;
use crate::report::{Cycle, Row};
use crate::rig::Rig;
use crate::{Result, memory};

/// Suspends and resumes `subject`, and adds the cycle to `row`. `options` are for `gpunap suspend`.
pub fn cycle(rig: &Rig, subject: &mut Subject, peer: Peer, options: &[&OsStr], row: &mut Row) -> Result<()> {
    let rig = subject.spec.role.rig(rig);
    let keep: &[&OsStr] = if peer == Peer::KeepContext { &["--keep-context".as_ref()] } else { &[] };
    let (out_seconds, out) = step(rig, &mut subject.job, peer, false, &[options, keep].concat())?;
    row.bytes = out["tracked_bytes"].as_u64().unwrap_or(row.bytes);
    let mut cycle = Cycle { out_seconds, out, ..Cycle::default() };
    // Counting pages takes a while, and rows that go on from another's cycles would only find the same.
    if !row.warm {
        let held = host_bytes(rig, subject).ok();
        cycle.extra_host_bytes = held.map(|held| held.saturating_sub(subject.baseline_bytes));
    }
    if matches!(peer, Peer::KeepContext | Peer::Framework) {
        cycle.gpu_bytes = memory::on_gpu(&process::tree(subject.job.pid()), rig.limit);
    }
    let back = step(rig, &mut subject.job, peer, true, &[]);
    row.cycles.push(match back.clone() {
        Ok((seconds, back)) => Cycle { back_seconds: Some(seconds), back, ..cycle },
        Err(_) => cycle,
    });
    back.map(drop)
}

fn step(rig: &Rig, job: &mut Job, peer: Peer, back: bool, options: &[&OsStr]) -> Result<(f64, Value)> {
    match peer {
        Peer::Gpunap | Peer::KeepContext | Peer::Baseline | Peer::InProcess => {
            rig.control(if back { "resume" } else { "suspend" }, job.pid(), options)
        }
        Peer::CudaCheckpoint | Peer::Tuned => {
            rig.huge_pages(peer == Peer::Tuned)?;
            Ok((rig.driver_alone(job.pid(), back)?, Value::Null))
        }
        Peer::Framework => {
            let start = Instant::now();
            let answer = job.ask(if back { "wake" } else { "sleep" })?;
            Ok((start.elapsed().as_secs_f64(), answer))
        }
    }
}

/// The host memory of a job, and all of its keeper's except what that holds for other jobs.
pub fn host_bytes(rig: &Rig, subject: &Subject) -> Result<u64> {
    let pid = subject.job.pid();
    let mut pids = process::tree(pid);
    let mut others = 0;
    if subject.spec.role.has_keeper()
        && let Some(keeper) = keeper_of(rig, pid)?
    {
        others = keeper.host_bytes.iter().filter(|(owner, _)| !pids.contains(owner)).map(|(_, bytes)| bytes).sum();
        pids.retain(|&pid| pid != keeper.pid);
        pids.push(keeper.pid);
    }
    Ok(memory::on_host(&pids).saturating_sub(others))
}

/// Has the built-in workload check every word.
pub fn verify(job: &mut Job) -> Result<()> {
    match number(&job.ask("verify")?, "wrong_words")? as u64 {
        0 => Ok(()),
        wrong => Err(format!("{wrong} words came back wrong")),
    }
}

//! Two jobs take turns on the GPU: by `gpunap switch`, and by a suspend followed by a resume.

use std::time::Instant;

use gpunap_os::memory;
use gpunap_protocol::Bytes;
use serde_json::Value;

use super::script::VLLM;
use super::{Kind, partner, spread};
use crate::cycle::verify;
use crate::harness::Bench;
use crate::job::{Job, number};
use crate::launcher::{Role, Spec, Subject, await_keeper, keeper_of};
use crate::options::Peer::Gpunap;
use crate::report::{Cycle, Row};
use crate::{GIB, MIB, Result};

/// The share of the GPU that each of two jobs has when they are not to fit together.
const SHARE: f64 = 0.9;
/// Host memory that two servers' copies leave to the driver's staging, their other buffers and the system.
const HOST_MARGIN: u64 = 14 * GIB;

#[derive(Clone, Copy, PartialEq)]
pub enum Switch {
    /// Random data, on a GPU with room for both.
    Roomy,
    /// Random data, on a GPU that a third process has filled until one job has [`SHARE`] of the rest.
    Tight,
    /// vLLM.
    Servers,
}

/// What a job does while it has the GPU.
#[derive(Clone, Copy)]
enum Work {
    Rewrite,
    Serve,
    /// A server changes this much of its weights and KV cache.
    Change(u64),
}

/// A job, and what it answered before it last left the GPU.
struct Side<'a> {
    job: &'a mut Job,
    left_with: &'a mut Option<[Value; 2]>,
}

impl Work {
    fn carry_out(self, side: &mut Side) -> Result<()> {
        match self {
            Self::Rewrite => return side.job.ask("dirty 100").map(drop),
            Self::Serve => side.job.ask("work"),
            Self::Change(bytes) => side.job.ask(&format!("change {bytes}")),
        }?;
        // A request writes to the KV cache, so it comes before the checksum here, and after it in `check`.
        *side.left_with = Some([side.job.ask("first")?, side.job.ask("digest-all")?]);
        Ok(())
    }
}

impl Side<'_> {
    /// Fails unless the job has come back as it left.
    fn check(&mut self) -> Result<()> {
        let Some([token, digest]) = self.left_with.take() else { return verify(self.job) };
        if self.job.ask("digest-all")? != digest {
            return Err("the checksum of the weights and the KV cache has changed".into());
        }
        if self.job.ask("first")? == token { Ok(()) } else { Err("the first token has changed".into()) }
    }
}

/// Has the first of `pair` work and hand the GPU to the second, which then takes its place.
fn turn(bench: &Bench, pair: &mut [Side; 2], work: Work, at_once: bool) -> Result<Cycle> {
    let (rig, out, back) = (bench.rig, pair[0].job.pid(), pair[1].job.pid());
    work.carry_out(&mut pair[0])?;
    await_keeper(rig, out)?;
    let cycle = if at_once {
        let (out_seconds, mut both) = rig.control("switch", out, &[back.to_string().as_ref()])?;
        let mut out = both["out"].take();
        (out["overlapped"], out["switch_seconds"]) = (both["overlapped"].take(), both["seconds"].take());
        Cycle { out_seconds, out, back: both["in"].take(), ..Cycle::default() }
    } else {
        let (out_seconds, out) = rig.control("suspend", out, &[])?;
        let (seconds, back) = rig.control("resume", back, &[])?;
        Cycle { out_seconds, out, back_seconds: Some(seconds), back, ..Cycle::default() }
    };
    pair.swap(0, 1);
    pair[0].check().map(|()| cycle)
}

/// Times turns in one way, and returns their median. Their number is even, so that the same job has the GPU afterwards.
fn time_turns(bench: &Bench, pair: &mut [Side; 2], work: Work, at_once: bool, row: &mut Row) -> Result<f64> {
    let turns = (bench.args.cycles - 1).max(1).next_multiple_of(2);
    for count in 1..=turns {
        bench.step(row, format_args!("turn {count} of {turns}"));
        let cycle = turn(bench, pair, work, at_once)?;
        row.bytes = cycle.out["tracked_bytes"].as_u64().unwrap_or(row.bytes);
        row.cycles.push(cycle);
    }
    if at_once {
        let overlapped = row.cycles.iter().filter(|turn| turn.out["overlapped"] == true).count();
        row.notes.push(format!("out is the whole switch; {overlapped} of {turns} overlapped"));
    }
    Ok(spread(row.cycles.iter().map(|turn| turn.out_seconds + turn.back_seconds.unwrap_or(0.0)))?.median)
}

impl Switch {
    fn spec(self, bench: &Bench) -> Spec {
        match self {
            Self::Servers => VLLM.with_share(bench, Role::Keeper, bench.args.vllm_share.unwrap_or(SHARE)),
            Self::Roomy => Spec::random(Role::Keeper, bench.size(), 1),
            // The room is handed over buffer by buffer, so a job of one buffer could only wait for all of it.
            Self::Tight => Spec::random(Role::Keeper, bench.size(), (bench.size() / (2 * MIB)).clamp(1, 64)),
        }
    }

    /// The GPU memory that stays free beside one job in [`Self::Tight`].
    fn spare(bench: &Bench) -> u64 {
        let least = if bench.rig.gpu.simulated { 16 * MIB } else { GIB };
        ((bench.size() as f64 * (1.0 / SHARE - 1.0)) as u64).max(least)
    }

    fn start(self, bench: &mut Bench, which: &str) -> Result<Subject> {
        bench.start_step(&Row::default(), format_args!("starting the {which} job"));
        let spec = self.spec(bench);
        Ok(bench.launcher.start_together(vec![spec])?.remove(0))
    }

    /// Starts a process that takes what the first job has left of the GPU, and returns it with what is then free.
    fn ballast(bench: &Bench) -> Result<(Job, u64)> {
        let rig = bench.rig;
        bench.step(&Row::default(), "filling the rest of the GPU");
        let mut command = rig.bare(rig.executable());
        command.args(["workload", &format!("--leave={}B", Self::spare(bench))]);
        let mut job = Job::start(command, &rig.path("ballast.log"), rig.limit)?;
        let ready = job.expect_until(&["ready"], Instant::now() + rig.limit);
        let free = number(&ready.map_err(|cause| format!("{cause}\n{}", job.stderr()))?.fields, "free_bytes")?;
        Ok((job, free as u64))
    }

    /// How much each of two servers can change, if the host is to hold both copies.
    fn changeable(bench: &Bench, pid: u32) -> Result<u64> {
        await_keeper(bench.rig, pid)?;
        let held: u64 = keeper_of(bench.rig, pid)?.iter().flat_map(|keeper| &keeper.host_bytes).map(|it| it.1).sum();
        Ok((memory::available() + held).saturating_sub(HOST_MARGIN) / 2)
    }

    fn measure(self, bench: &mut Bench) -> Result<()> {
        let mut waiting = self.start(bench, "first")?;
        let ballast = (self == Self::Tight).then(|| Self::ballast(bench)).transpose()?;
        let (usual, mut left_with) = (if self == Self::Servers { Work::Serve } else { Work::Rewrite }, [None, None]);
        bench.step(&Row::default(), "suspending the first job");
        let leave = usual.carry_out(&mut Side { job: &mut waiting.job, left_with: &mut left_with[1] });
        leave.map_err(|cause| format!("{cause}\n{}", waiting.job.stderr()))?;
        bench.rig.control("suspend", waiting.job.pid(), &[])?;
        let (mut running, mut waiting) = (Ok(self.start(bench, "second")?), Ok(waiting));

        let labels: &[&str] = if self == Self::Servers { &["serving, ", "changed, "] } else { &[""] };
        for (index, label) in labels.iter().enumerate() {
            let (mut work, mut apart) = (usual, None);
            for (at_once, way) in [(false, "suspend, resume"), (true, "at once")] {
                let mut row = Row { warm: true, ..Row::new(Gpunap.label(), &format!("{label}{way}")) };
                if let Some((_, free)) = &ballast {
                    row.fact("free_beside_one_job_bytes", free);
                }
                bench.row(row, &mut running, |bench, running, row| {
                    let ([own, other], waiting) = (&mut left_with, partner(&mut waiting)?);
                    let mut pair = [
                        Side { job: &mut running.job, left_with: own },
                        Side { job: &mut waiting.job, left_with: other },
                    ];
                    let mut measure = || {
                        if !at_once {
                            bench.step(row, "two turns to bring the host copies to their size");
                            if index == 1 {
                                work = Work::Change(Self::changeable(bench, pair[0].job.pid())?);
                            }
                            (0..2).try_for_each(|_| turn(bench, &mut pair, work, false).map(drop))?;
                        }
                        time_turns(bench, &mut pair, work, at_once, row)
                    };
                    let median = measure().map_err(|cause| format!("{cause}\n{}", waiting.job.stderr()))?;
                    if let Work::Change(bytes) = work
                        && bytes < running.spec.bytes
                    {
                        row.fact("change_limit_bytes", bytes);
                        row.notes.push(format!(
                            "the host holds {} of each server: that much changes, and the rest of the KV cache is zero",
                            Bytes(bytes)
                        ));
                    }
                    if let Some(ratio) = apart.replace(median).map(|apart| median / apart) {
                        row.fact("switch_time_ratio", ratio);
                        row.speed_notes.push(format!("a switch takes {:.0}% of a suspend and a resume", 100.0 * ratio));
                    }
                    Ok(())
                });
            }
        }
        Ok(())
    }
}

impl Kind for Switch {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let specs = vec![self.spec(bench); 2];
        let (copies, available) = (2 * specs[0].bytes, memory::available());
        match self {
            Self::Roomy if !bench.launcher.holds(&specs) => Err("two jobs of --size do not fit on the GPU".into()),
            Self::Tight if bench.size() < 2 * Self::spare(bench) => {
                Err(format!("needs a --size of {} or more", Bytes(2 * Self::spare(bench))))
            }
            Self::Roomy | Self::Tight if copies + copies / 8 > available => {
                Err(format!("needs {} of host memory, and {} is free", Bytes(copies + copies / 8), Bytes(available)))
            }
            _ => Ok(specs),
        }
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        if let Err(cause) = self.measure(bench) {
            bench.add(Row { failure: Some(bench.blame(&cause)), ..Row::new(Gpunap.label(), "") });
        }
    }
}

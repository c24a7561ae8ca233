//! Cycles on a job that has nothing to do.

use std::time::Instant;

use gpunap_protocol::Bytes;

use super::spread;
use crate::Result;
use crate::cycle::cycle;
use crate::harness::Bench;
use crate::job::Job;
use crate::launcher::Subject;
use crate::options::Peer::{self, Framework, KeepContext};
use crate::report::Row;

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
    if peer == KeepContext && row.cycles.iter().any(|cycle| cycle.out["context_stays"] != true) {
        return Err("the context has left the GPU".into());
    }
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

/// Cycles on vLLM, each after five requests and timed to the first token.
pub fn serving_cycles(bench: &Bench, subject: &mut Subject, peer: Peer, row: &mut Row) -> Result<()> {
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
    note_kept_context(bench, peer, row);
    row.notes.push(match peer {
        Framework => "keeps the weights, drops the KV and prefix caches, and leaves its context on the GPU".into(),
        KeepContext => "keeps the weights and the KV and prefix caches, and leaves its context on the GPU".into(),
        _ => "keeps the weights and the KV and prefix caches, and leaves the GPU".into(),
    });
    Ok(())
}

/// Notes the GPU memory that has stayed with the context, and how close a resume comes to the link.
fn note_kept_context(bench: &Bench, peer: Peer, row: &mut Row) {
    if let Some(bytes) = row.cycles.last().and_then(|cycle| cycle.gpu_bytes) {
        row.fact("staying_gpu_bytes", bytes);
        row.notes.push(format!("{} of GPU memory stay", Bytes(bytes)));
    }
    let over_link = row.later(|cycle| {
        let not_zero = cycle.back["tracked_bytes"].as_f64()? - cycle.back["zero_bytes"].as_f64()?;
        Some(cycle.back_seconds? / (not_zero / 1e9 / bench.rig.gpu.to_gpu_gb_per_s?))
    });
    if let Some((ratio, out)) =
        over_link.zip(row.later(|cycle| Some(cycle.out_seconds))).filter(|_| peer == KeepContext)
    {
        row.fact("link_time_ratio", ratio.median);
        row.speed_notes.push(format!(
            "a later suspend takes {:.3} s, and a resume {:.2}x the link's time for the bytes that are not zero",
            out.median, ratio.median
        ));
    }
}

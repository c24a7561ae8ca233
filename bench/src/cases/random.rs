//! Cases on the built-in workload.

use std::ffi::OsStr;

use super::{Kind, each_peer, roles};
use crate::cycle::{cycle, verify};
use crate::harness::Bench;
use crate::launcher::{Role, Spec, Subject, await_keeper};
use crate::options::Peer::{self, Baseline, CudaCheckpoint, Gpunap, InProcess, Tuned};
use crate::report::{Cycle, Row};
use crate::{MIB, Result};

/// Changes data as `dirty` says, makes a cycle and checks every word.
fn changed_cycle(
    bench: &Bench,
    subject: &mut Subject,
    peer: Peer,
    dirty: &str,
    full: bool,
    row: &mut Row,
) -> Result<()> {
    bench.step(row, format_args!("cycle {}", row.cycles.len() + 1));
    if subject.spec.role.has_keeper() {
        await_keeper(subject.spec.role.rig(bench.rig), subject.job.pid())?;
    }
    row.fact("dirty_bytes", &subject.job.ask(&format!("dirty {dirty}"))?["bytes"]);
    let options: &[&OsStr] = if full { &["--full".as_ref()] } else { &[] };
    cycle(bench.rig, subject, peer, options, row)?;
    verify(&mut subject.job)
}

fn all_changed(bench: &Bench, subject: &mut Subject, peer: Peer, row: &mut Row) -> Result<()> {
    (0..bench.cycles(peer)).try_for_each(|_| changed_cycle(bench, subject, peer, "100", false, row))?;
    note_compression(row);
    let gpu = &bench.rig.gpu;
    let share = |seconds: fn(&Cycle) -> Option<f64>, link: Option<f64>| {
        Some(100.0 * row.bytes as f64 / 1e9 / row.later(seconds)?.median / link?)
    };
    let out = share(|cycle| Some(cycle.out_seconds), gpu.to_host_gb_per_s);
    if let Some((out, back)) = out.zip(share(|cycle| cycle.back_seconds, gpu.to_gpu_gb_per_s))
        && Role::from(peer) != Role::Plain
    {
        row.speed_notes.push(format!("later cycles, end to end: {out:.0}% of the link out, {back:.0}% back"));
        row.fact("out_time_over_link", 100.0 / out);
        row.fact("back_time_over_link", 100.0 / back);
    }
    Ok(())
}

/// Notes what compression has made of the data at the last resume, which moves all that is not zeros.
pub fn note_compression(row: &mut Row) {
    let Some(Cycle { out, back, .. }) = row.cycles.last() else { return };
    let figures = [&back["link_bytes"], &back["moved_bytes"], &out["host_bytes"]].map(serde_json::Value::as_f64);
    if let [Some(link), Some(moved), Some(host)] = figures
        && moved > 0.0
    {
        row.fact("link_share_of_non_zero", link / moved);
        row.fact("host_share_of_non_zero", host / moved);
        let (link, host) = (100.0 * link / moved, 100.0 * host / moved);
        row.notes
            .push(format!("data that is not zero takes {link:.1}% of its size on the link, {host:.1}% on the host"));
    }
}

/// All data changes between cycles.
pub struct Random {
    pub buffers: u64,
    /// The sizes, in 32nds of `--size`.
    pub parts: &'static [u64],
    /// Whether the data is bf16 weights, which can be compressed.
    pub bf16: bool,
}

impl Random {
    fn peers(&self, bench: &Bench) -> Vec<Peer> {
        match (self.buffers, self.parts) {
            // The baseline binary's workload may have no weights.
            _ if self.bf16 => bench.peers(&[Gpunap, InProcess], &[CudaCheckpoint, Tuned]),
            (1, [32]) => bench.peers(&[Gpunap, Baseline, InProcess, CudaCheckpoint, Tuned], &[]),
            (_, [64]) => bench.peers(&[Gpunap], &[InProcess, CudaCheckpoint, Tuned]),
            _ => bench.peers(&[Gpunap, Baseline, InProcess, CudaCheckpoint], &[Tuned]),
        }
    }
}

impl Kind for Random {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let roles = roles(&self.peers(bench));
        let sizes = self.parts.iter().map(|parts| (bench.size() * parts / 32).max(8));
        // Smaller buffers would be left to the driver.
        let spec = |role, size: u64| {
            let mut spec = Spec::random(role, size, self.buffers.min(size / (2 * MIB)).max(1));
            spec.args.extend(self.bf16.then(|| "--bf16".into()));
            spec
        };
        Ok(sizes.flat_map(|size| roles.iter().map(move |&role| spec(role, size))).collect())
    }

    fn run(&self, bench: &mut Bench) {
        let peers = self.peers(bench);
        self.parts.iter().for_each(|_| each_peer(bench, &peers, "", all_changed));
    }
}

/// Later cycles by the share of data that has changed.
pub struct Sweep;

impl Sweep {
    fn peers(bench: &Bench) -> Vec<Peer> {
        bench.peers(&[Gpunap], &[InProcess])
    }

    fn one_peer(bench: &mut Bench, peer: Peer) {
        let mut subject = bench.take(peer.into());
        let later = (bench.args.cycles - 1).max(1);
        bench.row(Row::new(peer.label(), "first"), &mut subject, |bench, subject, row| {
            changed_cycle(bench, subject, peer, "0", false, row)
        });
        let mut measure = |bench: &mut Bench, percent: u32, layout: &str, scanning: Option<f64>| {
            let full = layout == "--full";
            let mut row = Row { warm: true, ..Row::new(peer.label(), format!("{percent}% {layout}").trim_end()) };
            row.fact("dirty_percent", percent);
            row.fact("layout", layout);
            let dirty = format!("{percent} {}", if full { "" } else { layout });
            let mut median = None;
            bench.row(row, &mut subject, |bench, subject, row| {
                (0..later).try_for_each(|_| changed_cycle(bench, subject, peer, &dirty, full, row))?;
                median = row.later(|cycle| Some(cycle.out_seconds)).map(|spread| spread.median);
                if let Some(ratio) = scanning.zip(median).map(|(scanning, copying)| scanning / copying) {
                    row.fact("fingerprint_time_ratio", ratio);
                    row.speed_notes
                        .push(format!("fingerprints change a suspend's time by {:+.1}%", 100.0 * (ratio - 1.0)));
                }
                Ok(())
            });
            median
        };
        measure(bench, 0, "", None);
        for percent in [1, 10, 50] {
            measure(bench, percent, "contiguous", None);
            measure(bench, percent, "scattered", None);
        }
        // Last, because `--full` leaves no fingerprints for the next cycle to compare with.
        let scanning = measure(bench, 100, "", None);
        measure(bench, 100, "--full", scanning);
    }
}

impl Kind for Sweep {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        Ok(roles(&Self::peers(bench)).into_iter().map(|role| Spec::random(role, bench.size(), 1)).collect())
    }

    fn run(&self, bench: &mut Bench) {
        Self::peers(bench).into_iter().for_each(|peer| Self::one_peer(bench, peer));
    }
}

//! Cases on the built-in workload.

use std::ffi::OsStr;

use super::{Kind, each_peer, interleave, partner, roles, spread};
use crate::cycle::{cycle, verify};
use crate::harness::Bench;
use crate::job::number;
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::{self, CudaCheckpoint, Gpunap, InProcess, Tuned};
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
    row.fact("dirty_bytes", &subject.job.ask(&format!("dirty {dirty}"))?["bytes"]);
    let options: &[&OsStr] = if full { &["--full".as_ref()] } else { &[] };
    cycle(bench.rig, subject, peer, options, row)?;
    verify(&mut subject.job)
}

fn all_changed(bench: &Bench, subject: &mut Subject, peer: Peer, row: &mut Row) -> Result<()> {
    (0..bench.cycles(peer)).try_for_each(|_| changed_cycle(bench, subject, peer, "100", false, row))?;
    let gpu = &bench.rig.gpu;
    let share = |seconds: fn(&Cycle) -> Option<f64>, link: Option<f64>| {
        Some(100.0 * row.bytes as f64 / 1e9 / row.later(seconds)?.median / link?)
    };
    let out = share(|cycle| Some(cycle.out_seconds), gpu.to_host_gb_per_s);
    if let Some((out, back)) = out.zip(share(|cycle| cycle.back_seconds, gpu.to_gpu_gb_per_s))
        && Role::from(peer) != Role::Plain
    {
        row.speed_notes.push(format!("later cycles, end to end: {out:.0}% of the link out, {back:.0}% back"));
    }
    Ok(())
}

/// All data changes between cycles.
pub struct Random {
    pub buffers: u64,
    /// The sizes, in 32nds of `--size`.
    pub parts: &'static [u64],
}

impl Random {
    fn peers(&self, bench: &Bench) -> Vec<Peer> {
        match (self.buffers, self.parts) {
            (1, [32]) => bench.peers(&[Gpunap, InProcess, CudaCheckpoint, Tuned], &[]),
            (_, [64]) => bench.peers(&[Gpunap], &[InProcess, CudaCheckpoint, Tuned]),
            _ => bench.peers(&[Gpunap, InProcess, CudaCheckpoint], &[Tuned]),
        }
    }
}

impl Kind for Random {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let roles = roles(&self.peers(bench));
        let sizes = self.parts.iter().map(|parts| (bench.size() * parts / 32).max(8));
        // Smaller buffers would be left to the driver.
        let spec = |role, size: u64| Spec::random(role, size, self.buffers.min(size / (2 * MIB)).max(1));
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

/// Launches of an empty kernel, with the preload and without.
pub struct Launch;

impl Kind for Launch {
    fn specs(&self, _: &Bench) -> Result<Vec<Spec>> {
        Ok([Role::Keeper, Role::Plain].map(|role| Spec::random(role, 8 * MIB, 1)).into())
    }

    fn run(&self, bench: &mut Bench) {
        let (mut with, mut without) = (bench.take(Role::Keeper), bench.take(Role::Plain));
        bench.row(Row { warm: true, ..Row::new(Gpunap.label(), "") }, &mut with, |bench, with, row| {
            // What the preload does at a launch may depend on there being a checkpoint to compare with.
            changed_cycle(bench, with, Gpunap, "0", false, &mut Row { warm: true, ..Row::default() })?;
            let command = if bench.rig.gpu.simulated { "launch 100" } else { "launch 5000" };
            let pairs =
                interleave(30, [with, partner(&mut without)?], |one| number(&one.job.ask(command)?, "nanoseconds"))?;
            let added = spread(pairs.iter().map(|[with, without]| with - without))?;
            let bare = spread(pairs.iter().map(|pair| pair[1]))?;
            row.speed_notes.push(format!(
                "the preload adds {:.0} ns (quartiles {:.0} to {:.0}) to a launch of {:.0} ns",
                added.median, added.lower_quartile, added.upper_quartile, bare.median
            ));
            row.fact("added_nanoseconds", added);
            row.fact("bare_nanoseconds", bare);
            verify(&mut with.job)
        });
    }
}

/// Two jobs take turns on the GPU, each changing all its data in its turn.
pub struct Switch;

impl Switch {
    /// Hands the GPU from the first of `pair` to the second, which then takes its place.
    fn turn(bench: &Bench, pair: &mut [&mut Subject; 2], at_once: bool, row: &mut Row) -> Result<()> {
        let (rig, out, back) = (bench.rig, pair[0].job.pid(), pair[1].job.pid());
        pair[0].job.ask("dirty 100")?;
        row.cycles.push(if at_once {
            let (out_seconds, out) = rig.control("switch", out, &[back.to_string().as_ref()])?;
            Cycle { out_seconds, out, ..Cycle::default() }
        } else {
            let ((out_seconds, out), (seconds, back)) =
                (rig.control("suspend", out, &[])?, rig.control("resume", back, &[])?);
            Cycle { out_seconds, out, back_seconds: Some(seconds), back, ..Cycle::default() }
        });
        pair.swap(0, 1);
        verify(&mut pair[0].job)
    }
}

impl Kind for Switch {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let specs = vec![Spec::random(Role::Keeper, bench.size(), 1); 2];
        if bench.launcher.holds(&specs) { Ok(specs) } else { Err("two jobs of --size do not fit on the GPU".into()) }
    }

    fn run(&self, bench: &mut Bench) {
        let (mut first, mut second) = (bench.take(Role::Keeper), bench.take(Role::Keeper));
        let mut apart = None;
        for (at_once, variant) in [(false, "suspend, resume"), (true, "at once")] {
            bench.row(Row { warm: true, ..Row::new(Gpunap.label(), variant) }, &mut first, |bench, first, row| {
                let mut pair = [first, partner(&mut second)?];
                if !at_once {
                    changed_cycle(bench, pair[0], Gpunap, "0", false, &mut Row { warm: true, ..Row::default() })?;
                    bench.rig.control("suspend", pair[1].job.pid(), &[])?;
                }
                // An even number, so that the first job has the GPU again afterwards.
                let turns = (bench.args.cycles - 1).max(1).next_multiple_of(2);
                (0..turns).try_for_each(|_| Self::turn(bench, &mut pair, at_once, row))?;
                let whole = spread(row.cycles.iter().map(|turn| turn.out_seconds + turn.back_seconds.unwrap_or(0.0)))?;
                if let Some(ratio) = apart.replace(whole.median).map(|apart| whole.median / apart) {
                    row.fact("switch_time_ratio", ratio);
                    row.speed_notes.push(format!("a switch takes {:.0}% of a suspend and a resume", 100.0 * ratio));
                }
                Ok(())
            });
        }
    }
}

//! What running under the preload costs: fresh processes of each kind take turns on the same cores.
//!
//! Processes differ by more than tracking costs, so one of them then takes turns with its tracking on and muted.

use gpunap_kernels::pattern;
use gpunap_protocol::dirty::Mode;
use gpunap_protocol::job::Request;
use gpunap_protocol::socket;
use serde_json::{Map, Value, json};

use super::script::Script;
use super::{Kind, spread};
use crate::effects::{Effects, KINDS, Ratio, Turns};
use crate::harness::Bench;
use crate::job::number;
use crate::launcher::{Role, Spec, Subject};
use crate::options::Peer::Gpunap;
use crate::report::Row;
use crate::{Doing, MIB, Result, cores};

const PLAIN: usize = 0;
/// Under the preload, in the mode that is measured.
const MEASURED: usize = 1;
/// Plain too. It goes through everything that the others do, and so shows what no cost looks like.
const CONTROL: usize = 2;
const SCAN: usize = 3;
/// Enough for a workload's main thread, its autograd thread and gpunap's background thread.
const CORES: usize = 4;
const WARM_ROUNDS: u32 = 2;
/// The half-width of an interval that is narrow enough.
const WANTED: f64 = 0.01;

/// The cost to a script's `time`, or without one to launches of an empty kernel.
pub struct Cost(pub Option<Script>);

impl Cost {
    /// The name and role of a kind of process.
    fn kind(&self, bench: &Bench, kind: usize) -> (String, Role) {
        // An empty kernel is tracked by default too, but muting would have the default stand down.
        let usual = if self.0.is_some() { Mode::default() } else { Mode::Verified };
        let preloaded = |mode: Mode| (mode.to_string(), Role::Preload(mode));
        match kind {
            PLAIN => ("plain".into(), Role::Bare),
            CONTROL => ("control".into(), Role::Bare),
            SCAN => preloaded(Mode::Scan),
            _ => preloaded(bench.args.dirty.filter(|&mode| mode != Mode::Scan).unwrap_or(usual)),
        }
    }

    fn spec(&self, bench: &Bench, kind: usize) -> Spec {
        let role = self.kind(bench, kind).1;
        self.0.map_or_else(|| Spec::random(role, 8 * MIB, 1), |script| script.spec(bench, role))
    }

    /// Has a workload take a turn, and returns its seconds.
    fn turn(&self, bench: &Bench, subject: &mut Subject) -> Result<f64> {
        let job = &mut subject.job;
        let seconds = match (self.0, bench.rig.gpu.simulated) {
            (Some(_), _) => job.ask("time").and_then(|answer| number(&answer, "seconds")),
            (None, few) => job
                .ask(if few { "launch 100" } else { "launch 5000" })
                .and_then(|answer| Ok(number(&answer, "nanoseconds")? / 1e9)),
        };
        seconds.map_err(|cause| format!("{cause}\n{}", job.stderr()))
    }

    fn measure(&self, bench: &mut Bench, row: &mut Row) -> Result<()> {
        let cpus = cores::choose(CORES)?;
        row.fact("cpus", &cpus);
        let plan = waves(bench.args.copies as usize, bench.launcher.capacity(&self.spec(bench, PLAIN)));
        let (mut done, mut processes, mut pairs) = (Vec::<Vec<Turns>>::new(), Vec::new(), Vec::new());
        for (index, kinds) in plan.iter().enumerate() {
            let wave = format!("wave {} of {}", index + 1, plan.len());
            bench.start_step(row, format_args!("{wave}, starting {} workloads", kinds.len()));
            let specs = kinds.iter().map(|&kind| self.spec(bench, kind)).collect();
            let mut subjects = bench.launcher.start_together(specs)?;
            subjects.iter().try_for_each(|subject| cores::pin(subject.job.pid(), &cpus))?;
            let mut turns: Vec<Turns> = kinds.iter().map(|&kind| (kind, Vec::new())).collect();
            let rounds = WARM_ROUNDS + bench.args.rounds;
            for round in 0..rounds {
                bench.step(row, format_args!("{wave}, round {} of {rounds}", round + 1));
                let mut order: Vec<usize> = (0..subjects.len()).collect();
                order.sort_by_key(|&place| pattern(pattern(index as u64, round.into()), place as u64));
                for place in order {
                    let seconds = self.turn(bench, &mut subjects[place])?;
                    turns[place].1.extend((round >= WARM_ROUNDS).then_some(seconds));
                }
            }
            if let Some(place) = kinds.iter().position(|&kind| kind == MEASURED).filter(|_| index + 1 == plan.len()) {
                pairs = self.take_pairs(bench, &mut subjects[place], row)?;
            }
            for (subject, (kind, seconds)) in subjects.iter_mut().zip(&turns) {
                let dirty = tracking(bench, subject)?;
                if let Some(reason) = dirty["stood_down"].as_str() {
                    row.notes = vec![format!("tracking has stood down: {reason}")];
                }
                processes.push(
                    json!({"kind": self.kind(bench, *kind).0, "wave": index, "dirty": dirty, "seconds": seconds}),
                );
                // All end side by side; dropping them would take one at a time.
                subject.job.send("quit")?;
            }
            done.push(turns);
            row.fact("ready", &subjects[0].ready);
            row.fact("processes", &processes);
            self.conclude(bench, &done, &pairs, row)?;
        }
        Ok(())
    }

    /// Pairs of turns, in shuffled order: the seconds with tracking on, and with it muted.
    fn take_pairs(&self, bench: &Bench, subject: &mut Subject, row: &mut Row) -> Result<Vec<[f64; 2]>> {
        let channel = socket::connect_to_job(subject.job.pid()).doing("reaching the workload")?;
        channel.set_timeout(Some(bench.rig.limit)).doing("reaching the workload")?;
        let mut pairs = vec![[0.0; 2]; bench.args.pairs as usize];
        for (index, pair) in pairs.iter_mut().enumerate() {
            bench.step(row, format_args!("tracking on and muted, pair {} of {}", index + 1, bench.args.pairs));
            let first = pattern(0, index as u64) % 2 == 1;
            for muted in [first, !first] {
                channel.ask::<()>(&Request::DisableTracking(muted)).doing("muting the workload's tracking")?;
                pair[usize::from(muted)] = self.turn(bench, subject)?;
            }
        }
        row.fact("tracked_and_muted_seconds", &pairs);
        Ok(pairs)
    }

    /// Writes down what the waves so far show.
    fn conclude(&self, bench: &Bench, waves: &[Vec<Turns>], pairs: &[[f64; 2]], row: &mut Row) -> Result<()> {
        let Some(effects) = Effects::fit(waves) else { return Ok(()) };
        let plain = waves.iter().flatten().filter(|(kind, _)| [PLAIN, CONTROL].contains(kind));
        let seconds = spread(plain.flat_map(|(_, turns)| turns.iter().copied()))?.median;
        let between = [MEASURED, SCAN, CONTROL].map(|kind| match self.kind(bench, kind).0 {
            name if kind == CONTROL => (name, "noise floor, plain against plain".into(), effects.ratio(kind, &[PLAIN])),
            name => (name.clone(), format!("--dirty={name}"), effects.ratio(kind, &[PLAIN, CONTROL])),
        });
        let within = Ratio::of_pairs(pairs)
            .map(|ratio| ("tracking".into(), "tracking, as it is against muted in one process".into(), ratio));
        let mut ratios = Map::new();
        row.speed_notes.clear();
        for (key, label, ratio) in within.into_iter().chain(between) {
            let [estimate, low, high] = [ratio.estimate, ratio.low, ratio.high].map(|ratio| match self.0 {
                Some(_) => format!("{:+.2}%", 100.0 * (ratio - 1.0)),
                None => format!("{:+.0} ns", 1e9 * seconds * (ratio - 1.0)),
            });
            row.speed_notes.push(format!("{label}: {estimate} (95%: {low} to {high})"));
            ratios.insert(key, json!(ratio));
        }
        let unit = match self.0 {
            Some(_) => format!("turn takes {:.0} ms", 1e3 * seconds),
            None => format!("launch takes {:.0} ns", 1e9 * seconds),
        };
        let (count, deviation) = (waves.iter().flatten().count(), 100.0 * effects.deviation);
        row.speed_notes
            .push(format!("a plain {unit}; {count} processes, with a standard deviation of {deviation:.2}%"));
        let Ratio { estimate, high, .. } = effects.ratio(MEASURED, &[PLAIN, CONTROL]);
        if high - estimate > WANTED && self.0.is_some() {
            let copies = (count / KINDS) as f64 * ((high - estimate) / WANTED).powi(2);
            row.speed_notes.push(format!("to resolve 1% between processes, take about --copies {:.0}", copies.ceil()));
        }
        row.fact("time_ratios", ratios);
        row.fact("time_ratio_deviation", effects.deviation);
        row.fact("plain_seconds", seconds);
        Ok(())
    }
}

/// What a workload under the preload says about its tracking.
fn tracking(bench: &Bench, subject: &Subject) -> Result<Value> {
    if subject.spec.role == Role::Bare {
        return Ok(Value::Null);
    }
    Ok(bench.rig.control("status", subject.job.pid(), &[])?.1["processes"][0]["dirty"].take())
}

/// The kinds of each wave: as few waves as `capacity` allows, of like size, and each starting with another kind.
fn waves(copies: usize, capacity: usize) -> Vec<Vec<usize>> {
    let total = copies * KINDS;
    let count = total.div_ceil(capacity);
    let wave = |index: usize| {
        let mut kinds: Vec<usize> = (index * total / count..(index + 1) * total / count).map(|it| it % KINDS).collect();
        let shift = (index % KINDS + KINDS - kinds[0]) % KINDS;
        kinds.rotate_left(shift);
        kinds
    };
    (0..count).map(wave).collect()
}

impl Kind for Cost {
    fn specs(&self, bench: &Bench) -> Result<Vec<Spec>> {
        let specs: Vec<Spec> = (0..KINDS).map(|kind| self.spec(bench, kind)).collect();
        if bench.launcher.capacity(&specs[0]) < KINDS {
            return Err(format!("needs memory for {KINDS} workloads at once"));
        }
        Ok(specs)
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn run(&self, bench: &mut Bench) {
        let mut row = Row { warm: true, ..Row::new(Gpunap.label(), "") };
        row.failure = self.measure(bench, &mut row).err().map(|cause| bench.blame(&cause));
        bench.add(row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waves_fit_and_each_has_every_kind() {
        for (copies, capacity) in (2..9).flat_map(|copies| (KINDS..26).map(move |capacity| (copies, capacity))) {
            let waves = waves(copies, capacity);
            for (index, wave) in waves.iter().enumerate() {
                assert!(wave.len() <= capacity && (0..KINDS).all(|kind| wave.contains(&kind)), "{waves:?}");
                assert_eq!(wave[0], index % KINDS);
            }
            assert!((0..KINDS).all(|kind| waves.iter().flatten().filter(|&&it| it == kind).count() == copies));
        }
    }
}

//! How much slower one kind of process or turn is than another, and how surely.
//!
//! Two processes of one program differ for all their lives, so more turns of the same pair prove nothing. A process
//! is therefore one sample: the logarithm of its time is taken to be its wave's level, plus its kind's effect, plus
//! noise. Least squares give the effects, and what they leave unexplained gives the intervals.

use serde::Serialize;

/// Kinds are numbered from 0.
pub const KINDS: usize = 4;
/// Kind 0 has no effect, by definition.
const FREE: usize = KINDS - 1;

type Vector = [f64; FREE];

/// A process: its kind, and its time in each round.
pub type Turns = (usize, Vec<f64>);

/// A ratio of times, with its 95% confidence interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ratio {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

impl Ratio {
    /// The ratio within pairs of times: the mean of the middle half of its logarithms, with the interval of Tukey and
    /// McLaughlin. `None` with too few pairs.
    pub fn of_pairs(pairs: &[[f64; 2]]) -> Option<Self> {
        let mut sorted: Vec<f64> = pairs.iter().map(|[over, under]| (over / under).ln()).collect();
        sorted.sort_by(f64::total_cmp);
        let middle = Some(middle_half(&sorted)).filter(|middle| middle.len() > 3)?;
        let freedom = middle.len() - 1;
        let clamped = || sorted.iter().map(|sample| sample.clamp(middle[0], middle[freedom]));
        let centre = mean(clamped());
        let squares: f64 = clamped().map(|sample| (sample - centre).powi(2)).sum();
        let error = (squares / (middle.len() * freedom) as f64).sqrt();
        Some(Self::around(mean(middle.iter().copied()), student(freedom) * error))
    }

    fn around(logarithm: f64, margin: f64) -> Self {
        Self { estimate: logarithm.exp(), low: (logarithm - margin).exp(), high: (logarithm + margin).exp() }
    }
}

pub struct Effects {
    effects: Vector,
    /// Their covariance, in units of a process's variance.
    covariance: [Vector; FREE],
    /// The standard deviation of a process among those of its kind and wave, as a share of its time.
    pub deviation: f64,
    freedom: usize,
}

impl Effects {
    /// A wave is processes that took turns together, and must have every kind. `None` with too few processes.
    pub fn fit(waves: &[Vec<Turns>]) -> Option<Self> {
        let samples: Vec<(Vector, f64)> = waves.iter().flat_map(|wave| centred(wave)).collect();
        let freedom = samples.len().checked_sub(waves.len() + FREE).filter(|&freedom| freedom >= 3)?;
        let sum = |term: &dyn Fn(&Vector, f64) -> f64| samples.iter().map(|(x, y)| term(x, *y)).sum::<f64>();
        let covariance = inverse([0, 1, 2].map(|i| [0, 1, 2].map(|j| sum(&|x, _| x[i] * x[j]))));
        let moments = [0, 1, 2].map(|i| sum(&|x, y| x[i] * y));
        let effects = covariance.map(|row| dot(&row, &moments));
        let deviation = (sum(&|x, y| (y - dot(x, &effects)).powi(2)) / freedom as f64).sqrt();
        Some(Self { effects, covariance, deviation, freedom })
    }

    /// The time of `kind` over that of the kinds in `against`.
    pub fn ratio(&self, kind: usize, against: &[usize]) -> Ratio {
        let weights =
            [1, 2, 3].map(|it| f64::from(it == kind) - f64::from(against.contains(&it)) / against.len() as f64);
        let error = self.deviation * dot(&weights, &self.covariance.map(|row| dot(&row, &weights))).sqrt();
        Ratio::around(dot(&weights, &self.effects), student(self.freedom) * error)
    }
}

/// For each process, which kind it is and its level, both less their mean in the wave.
fn centred(wave: &[Turns]) -> Vec<(Vector, f64)> {
    // What slows a whole round down is no process's doing, and neither is a hiccup in a few turns.
    let round = |index: usize| mean(wave.iter().map(|(_, turns)| turns[index].ln()));
    let level = |turns: &[f64]| middle_mean(turns.iter().enumerate().map(|(index, turn)| turn.ln() - round(index)));
    let levels: Vec<f64> = wave.iter().map(|(_, turns)| level(turns)).collect();
    let share = |kind| mean(wave.iter().map(|(other, _)| f64::from(*other == kind)));
    let centre = mean(levels.iter().copied());
    let sample = |(own, level): (usize, f64)| ([1, 2, 3].map(|it| f64::from(it == own) - share(it)), level - centre);
    wave.iter().map(|(kind, _)| *kind).zip(levels).map(sample).collect()
}

fn mean(samples: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = samples.len();
    samples.sum::<f64>() / count as f64
}

/// The mean of the middle half.
fn middle_mean(samples: impl Iterator<Item = f64>) -> f64 {
    let mut sorted: Vec<f64> = samples.collect();
    sorted.sort_by(f64::total_cmp);
    mean(middle_half(&sorted).iter().copied())
}

fn middle_half(sorted: &[f64]) -> &[f64] {
    let quarter = sorted.len() / 4;
    &sorted[quarter..sorted.len() - quarter]
}

fn dot(a: &Vector, b: &Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Of a symmetric matrix.
fn inverse([a, b, c]: [Vector; FREE]) -> [Vector; FREE] {
    let cross = |u: Vector, v: Vector| [(1, 2), (2, 0), (0, 1)].map(|(i, j)| u[i] * v[j] - u[j] * v[i]);
    let determinant = dot(&a, &cross(b, c));
    [cross(b, c), cross(c, a), cross(a, b)].map(|row| row.map(|cofactor| cofactor / determinant))
}

/// The 97.5th percentile of Student's t, by its series in 1/freedom. Good to 0.004 from 3 degrees on.
fn student(freedom: usize) -> f64 {
    [1.5895, 2.5558, 2.8225, 2.3723, 1.95996].into_iter().fold(0.0, |sum, term| sum / freedom as f64 + term)
}

#[cfg(test)]
mod tests {
    use gpunap_kernels::pattern;

    use super::*;

    #[test]
    fn percentiles_are_those_of_the_tables() {
        for (freedom, t) in [(3, 3.182), (5, 2.571), (10, 2.228), (30, 2.042)] {
            assert!((student(freedom) - t).abs() < 0.004, "{freedom}");
        }
    }

    #[test]
    fn drift_and_a_hiccup_do_not_count() {
        let slower = [1.0, 1.03, 1.0, 1.01];
        let wave = |count: usize, level: f64| -> Vec<Turns> {
            let turns = |kind: usize| (0..8).map(|round| level * f64::from(10 + round) * slower[kind]).collect();
            (0..count).map(|index| (index % KINDS, turns(index % KINDS))).collect()
        };
        let mut waves = [wave(7, 1.0), wave(5, 3.0)];
        waves[0][1].1[3] *= 5.0;
        let effects = Effects::fit(&waves).unwrap();
        for (kind, expected) in slower.into_iter().enumerate() {
            let Ratio { low, high, .. } = effects.ratio(kind, &[0, 2]);
            assert!((low - expected).abs() < 1e-9 && (high - expected).abs() < 1e-9, "{kind}: {low} to {high}");
        }
        assert!(Effects::fit(&waves[1..]).is_none(), "five processes leave one degree of freedom");
    }

    /// Draws factors whose logarithms are nearly normal, with the deviation that is asked for.
    fn noise() -> impl FnMut(f64) -> f64 {
        let mut drawn = 0;
        move |deviation| {
            drawn += 12;
            let sum: f64 = (drawn..drawn + 12).map(|index| pattern(1, index) as f64 / u64::MAX as f64).sum();
            (deviation * (sum - 6.0)).exp()
        }
    }

    #[test]
    fn pairs_hold_the_truth_as_often_despite_drift_and_hiccups() {
        let mut noise = noise();
        let mut trial = |_: &u32| {
            let pair = |index: u32| {
                let (level, hiccup) = (f64::from(10 + index), if index == 7 { 5.0 } else { 1.0 });
                [level * 1.01 * noise(0.02) * hiccup, level * noise(0.02)]
            };
            let Ratio { low, high, .. } = Ratio::of_pairs(&(0..48).map(pair).collect::<Vec<_>>()).unwrap();
            (low..high).contains(&1.01)
        };
        let held = (0..1000).filter(&mut trial).count();
        assert!((930..=970).contains(&held), "{held}");
        assert!(Ratio::of_pairs(&[[1.0; 2]; 3]).is_none());
    }

    #[test]
    fn nineteen_intervals_in_twenty_hold_the_truth() {
        let mut noise = noise();
        let mut held = [0; 2];
        for _ in 0..1000 {
            let mut process = |index: usize| {
                let own = noise(0.02) * if index % KINDS == 1 { 1.05 } else { 1.0 };
                (index % KINDS, (0..4).map(|_| own * noise(0.01)).collect())
            };
            let effects = Effects::fit(&[(0..6).map(&mut process).collect(), (6..12).map(process).collect()]).unwrap();
            let truths = [(effects.ratio(1, &[0, 2]), 1.05), (effects.ratio(2, &[0]), 1.0)];
            for (count, (ratio, truth)) in held.iter_mut().zip(truths) {
                *count += u32::from((ratio.low..ratio.high).contains(&truth));
            }
        }
        assert!(held.iter().all(|count| (930..=970).contains(count)), "{held:?}");
    }
}

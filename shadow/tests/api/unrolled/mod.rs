//! Unrolled loops, with each element in a chunk of its own, so that one iteration too many shows.

use std::collections::BTreeSet;

use gpunap_shadow::{Module, Tier};

use crate::{OUT, Random, Recorder};

const PITCH: u32 = 1 << 15;

#[test]
fn unrolled_loops_are_bounded_exactly() {
    for text in [include_str!("sm90.ptx"), include_str!("sm100.ptx")] {
        let ptx = Module::capture(text.as_bytes(), None).unwrap().open(None).unwrap();
        for oracle in gpunap_ptxrun::Module::parse(text).unwrap().kernels() {
            let template = ptx.template(oracle.name()).unwrap();
            for seed in 0..40 {
                let mut random = Random::new(seed);
                let [grid, block, n, m] = [4, 64, 300, 9].map(|limit| random.below(limit) as u32);
                let (grid, block) = ([grid + 1, 1, 1], [block + 1, 1, 1]);
                let params = [&OUT.to_le_bytes()[..], [n, m, PITCH].map(u32::to_le_bytes).as_flattened()].concat();
                let (mut predicted, mut recorder) =
                    (BTreeSet::new(), Recorder { writes: Vec::new(), limit: usize::MAX });
                let tier = template.fill(grid, block, &params, &mut |write| {
                    predicted.extend(write.ranges().map(|range| (range.start, range.end)));
                });
                oracle.launch(grid, block, 0, &params, &mut recorder).unwrap();
                let is_exact = tier == Tier::Proved && predicted == recorder.writes.into_iter().collect();
                assert!(is_exact, "{} is {tier} for {grid:?} {block:?} n={n} m={m}", oracle.name());
            }
        }
    }
}

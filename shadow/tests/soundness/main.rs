//! Shadow execution against two oracles that know nothing of it: an interpreter, and a GPU.
//!
//! Every kernel of `../corpus` is launched with seeded random arguments and dimensions. A proved prediction must
//! contain every byte written. On affine kernels it must exist, and touch at most 1.1 times the chunks written.
//! `SOUNDNESS_CASES` sets the number of launches for each kernel.

mod case;
mod containers;
mod corpus;
mod cuda;
mod gpu;
mod interpret;
mod irregular;
mod predict;
mod ranges;
mod triton;
mod values;
mod verdict;

use gpu::Gpu;
use interpret::Outcome;
use predict::Predictor;
use verdict::Verdict;

fn cases(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("SOUNDNESS_CASES").map_or(default, |text| text.parse().expect("SOUNDNESS_CASES is a number"))
}

#[test]
fn predictions_hold_in_the_interpreter() {
    let mut verdict = Verdict::default();
    for source in corpus::sources() {
        for subject in &source.subjects {
            let predictor = Predictor::new(source.ptx, &subject.kernel);
            for seed in cases(24) {
                let case = subject.case(seed, interpret::BASE);
                let written = Outcome::of(&subject.kernel, &case).written();
                verdict.judge(subject, &case, &written, predictor.proved(&case));
            }
        }
    }
    println!("soundness in the interpreter: {verdict}");
    verdict.conclude();
}

#[test]
#[ignore = "needs a GPU"]
fn predictions_hold_on_a_gpu() {
    /// The first cases of each kernel also test the interpreter against the GPU.
    const INTERPRETED: u64 = 3;
    let (mut gpu, mut verdict) = (Gpu::open().unwrap(), Verdict::default());
    for source in corpus::sources() {
        gpu.load(source.ptx).unwrap();
        for subject in &source.subjects {
            let (kernel, predictor) = (&subject.kernel, Predictor::new(source.ptx, &subject.kernel));
            for seed in cases(10) {
                let case = subject.case(seed, gpu.base());
                let changed =
                    gpu.changed(kernel, &case).unwrap_or_else(|error| panic!("{} {case}: {error}", kernel.name()));
                verdict.judge(subject, &case, &changed, predictor.proved(&case));
                if seed < INTERPRETED
                    && let Some(address) = changed.first_outside(&Outcome::of(kernel, &case).written())
                {
                    verdict.fail(subject, &case, "interpreter differs", format!("only the GPU wrote {address:#x}"));
                }
            }
        }
    }
    println!("soundness on {}: {verdict}", gpu.name);
    verdict.conclude();
}

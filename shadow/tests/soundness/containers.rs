//! Containers as the real tools write them. PTX that is not what the GPU runs proves nothing.

use gpunap_shadow::{Module, Tier};

use crate::ranges::Ranges;

const OUT: u64 = 0x7f00_0000_0000;
const COUNT: u64 = 1008;

fn predict(image: &[u8], sm: u32, kernel: &str, params: &[u64]) -> (Tier, Ranges) {
    let template = Module::capture(image, Some(sm)).unwrap().open(Some(sm)).unwrap().template(kernel).unwrap();
    let params: Vec<_> = params.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut ranges = Vec::new();
    let tier = template.fill([9, 1, 1], [128, 1, 1], &params, &mut |write| ranges.extend(write.ranges()));
    (tier, ranges.into_iter().collect())
}

fn scale(image: &[u8], sm: u32) -> (Tier, Ranges) {
    predict(image, sm, "scale", &[OUT, OUT + (1 << 20), COUNT << 32])
}

fn exactly_the_output() -> (Tier, Ranges) {
    (Tier::Proved, std::iter::once(OUT..OUT + 4 * COUNT).collect())
}

#[test]
fn compression_changes_nothing() {
    assert_eq!(scale(include_bytes!("../corpus/containers/plain.fatbin"), 90), exactly_the_output());
    assert_eq!(scale(include_bytes!("../corpus/containers/lz4.fatbin"), 90), exactly_the_output());
    assert_eq!(scale(include_bytes!("../corpus/containers/zstd.fatbin"), 90), exactly_the_output());
}

#[test]
fn older_ptx_is_a_guess_where_a_cubin_runs_instead() {
    let image = include_bytes!("../corpus/containers/older-ptx.fatbin");
    assert_eq!(scale(image, 90).0, Tier::Guessed);
    assert_eq!(scale(image, 80), exactly_the_output());
}

#[test]
fn a_triton_cubin_carries_its_ptx() {
    let params = [OUT, OUT + (1 << 20), OUT + (2 << 20), COUNT, 0, 0];
    let (tier, predicted) = predict(include_bytes!("../corpus/containers/triton-add.cubin"), 90, "add", &params);
    assert_eq!((tier, exactly_the_output().1.first_outside(&predicted), predicted.chunks()), (Tier::Proved, None, 1));
}

//! Made-up chunks, for checking the codec and its kernels against each other and for whatever carries them.

use super::head::{HEADER, MOST_ESCAPES};
use super::{Format, GRAIN, LANES};
use crate::CHUNK;

/// A chunk's bytes.
pub type Sample = Box<[u8; CHUNK]>;

/// Pseudo-random word number `index` of the row that `seed` names.
pub fn pattern(seed: u64, index: u64) -> u64 {
    let mix = |x: u64| (x ^ (x >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    let x = mix(mix(seed.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15))));
    x ^ (x >> 32)
}

/// The bits of a weight: nearly normal, with a deviation of 0.018. It is rounded towards zero.
pub fn weight(format: Format, seed: u64, index: u64) -> u32 {
    let random = pattern(seed, index);
    let sum: i32 = (0..4).map(|part| i32::from((random >> (16 * part)) as u16)).sum();
    let single = ((sum - 2 * 0xFFFF) as f32 / (1 << 21) as f32).to_bits();
    match format {
        Format::Bf16 => single >> 16,
        Format::Fp16 => single >> 31 << 15 | (single << 1 >> 14).saturating_sub(112 << 10),
        Format::Fp32 => single | (random >> 9) as u32 & 0xFF,
    }
}

/// A chunk of the numbers that `bits` gives for their indexes.
pub fn numbers(format: Format, bits: impl Fn(u64) -> u32) -> Sample {
    let (mut chunk, size) = (Box::new([0; CHUNK]), if format == Format::Fp32 { 4 } else { 2 });
    chunk.chunks_mut(size).zip(0..).for_each(|(out, index)| out.copy_from_slice(&bits(index).to_le_bytes()[..size]));
    chunk
}

/// A chunk of weights.
pub fn weights(format: Format, seed: u64) -> Sample {
    numbers(format, |index| weight(format, seed, index))
}

/// A chunk that cannot be compressed.
pub fn noise(seed: u64) -> Sample {
    numbers(Format::Fp32, |index| pattern(seed, index) as u32)
}

/// A chunk whose format, window, share of outliers and fixed bits all follow from `seed`.
pub fn mixture(seed: u64) -> Sample {
    let [format, base, spread, outliers, thinned, fixed, ones] =
        [1, 2, 3, 4, 5, 6, 7].map(|n| pattern(seed, !n) as u32);
    let format = Format::ALL[format as usize % 3];
    let (shift, fixed) = (format.shifts().last().unwrap_or_default(), if thinned % 2 == 0 { 0 } else { fixed });
    numbers(format, |index| {
        let random = pattern(seed, index);
        let exponent = base.wrapping_add((random >> 32) as u32 % (1 + spread % 9)) & format.mask();
        let usual = (random as u32 & !fixed | ones & fixed) & !(format.mask() << shift) | exponent << shift;
        if random >> 48 < 1 << (outliers % 17) { random as u32 } else { usual }
    })
}

/// A chunk with exactly so many exponents outside its window, none of them where the codec takes its sample. Of the
/// other bits of a number, only those in `varying` do.
pub fn with_escapes(format: Format, escapes: usize, varying: u32) -> Sample {
    let fields = format.shifts().count() as u64;
    let shift = format.shifts().last().unwrap_or_default();
    let is_sampled = |index: &u64| index / fields % 32 == index / fields / 32 % 32;
    let end = (0..32 * LANES as u64 * fields).filter(|index| !is_sampled(index)).nth(escapes).unwrap_or(u64::MAX);
    numbers(format, |index| {
        let random = pattern(1, index);
        let exponent = if index < end && !is_sampled(&index) { 20 + index % 11 } else { 8 + (random >> 32) % 7 };
        random as u32 & varying & !(format.mask() << shift) | (exponent as u32) << shift
    })
}

/// The chunks at the codec's edges: each with a name, and whether it can be compressed.
pub fn edges() -> Vec<(String, Sample, bool)> {
    let mut all = Vec::new();
    for format in Format::ALL {
        let mut add = |name: &str, chunk, fits| all.push((format!("{format:?}: {name}"), chunk, fits));
        let exponent = format.mask() << format.shifts().last().unwrap_or_default();
        let random = |index| pattern(2, index) as u32;
        let odd = |index: u64| match index % 640 {
            0..4 => Some(random(index) | exponent),
            100..104 => Some(random(index) & !exponent),
            200 => Some(exponent),
            300 => Some(0),
            400 => Some(0x8000_0000 >> (16 * (format.shifts().count() - 1))),
            _ => None,
        };
        let seasoned = numbers(format, |index| odd(index).unwrap_or_else(|| weight(format, 3, index)));
        add("weights with NaNs, denormals, infinities and both zeros", seasoned, true);
        add("only NaNs", numbers(format, |index| random(index) | exponent), true);
        add("only denormals", numbers(format, |index| random(index) & !exponent), true);
        // With every other bit varying, the planes leave so much room for the list.
        let room = match format {
            Format::Bf16 => MOST_ESCAPES,
            Format::Fp16 => 2 * 2048 - HEADER,
            Format::Fp32 => 3 * 2048 - HEADER,
        };
        add("as long as may be", with_escapes(format, room, u32::MAX), true);
        add("one escape too long", with_escapes(format, room + 1, u32::MAX), false);
    }
    let mut add = |name: &str, chunk, fits| all.push((name.to_owned(), chunk, fits));
    add("a full list and few planes", with_escapes(Format::Bf16, MOST_ESCAPES, 0x8040), true);
    add("one escape more than a list holds", with_escapes(Format::Bf16, MOST_ESCAPES + 1, 0x8040), false);
    add("escapes everywhere but in the sample", with_escapes(Format::Bf16, CHUNK, u32::MAX), false);
    add("a list that ends with the first grain", with_escapes(Format::Bf16, GRAIN - HEADER, u32::MAX), true);
    add("a list just beyond the first grain", with_escapes(Format::Bf16, GRAIN - HEADER + 1, u32::MAX), true);
    add("bf16 widened to fp32", numbers(Format::Fp32, |index| weight(Format::Bf16, 4, index) << 16), true);
    add("small integers", numbers(Format::Fp32, |index| index as u32), true);
    add("zeros", Box::new([0; CHUNK]), true);
    add("ones", Box::new([0xFF; CHUNK]), true);
    add("noise", noise(5), false);
    all
}

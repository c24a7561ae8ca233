//! The codec on the CPU.

mod laws;

use gpunap_chunk::CHUNK;
use gpunap_chunk::codec::{self, Format, LONGEST, samples};
use laws::{decoded, round_trip};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500) })]

    #[test]
    fn any_chunk_comes_back_and_no_damage_gives_another(input in prop::collection::vec(any::<u8>(), 8..40)) {
        laws::exercise(&input);
    }

    #[test]
    fn any_header_of_the_right_length_is_survived(mut header: [u8; 20], format in 0..3u8, escapes in 0..17000u16, seed: u64) {
        header[16] = format;
        header[18..].copy_from_slice(&escapes.to_le_bytes());
        let planes: u32 = header[8..12].iter().map(|byte| byte.count_ones()).sum();
        let len = (20 + usize::from(escapes)).next_multiple_of(256) + 2048 * planes as usize;
        let stored: Vec<u8> = header.into_iter().chain(samples::noise(seed).iter().copied().cycle()).take(len).collect();
        prop_assert!(decoded(&stored).is_none());
    }
}

#[test]
fn mixtures_reach_every_format_and_the_fallback() {
    let formats: Vec<_> =
        (0..60).map(|seed| round_trip(&samples::mixture(seed)).map(|it| codec::format(&it))).collect();
    assert!(formats.contains(&None) && Format::ALL.iter().all(|&format| formats.contains(&Some(Ok(format)))));
}

#[test]
fn chunks_at_the_edges_fit_or_stay_raw() {
    for (name, chunk, fits) in samples::edges() {
        let stored = round_trip(&chunk);
        assert_eq!(stored.is_some(), fits, "{name}");
        assert!(!name.ends_with("as long as may be") || stored.unwrap().len() == LONGEST, "{name}");
    }
}

#[test]
fn every_pattern_of_16_bits_comes_back_from_among_weights() {
    for format in Format::ALL {
        for first in (0..1 << 16).step_by(256) {
            let shift = if format == Format::Fp32 { 16 } else { 0 };
            let bits =
                |index| if index < 256 { (first + index as u32) << shift } else { samples::weight(format, 1, index) };
            assert!(round_trip(&samples::numbers(format, bits)).is_some());
        }
    }
}

#[test]
fn weights_are_recognised_and_shrink() {
    for (format, percent) in Format::ALL.into_iter().zip([70, 89, 86]) {
        let stored = round_trip(&samples::weights(format, 1)).unwrap();
        assert_eq!((codec::format(&stored), (100 * stored.len()).div_ceil(CHUNK)), (Ok(format), percent));
    }
}

#[test]
fn a_flip_of_any_byte_that_matters_is_found() {
    let chunk = samples::weights(Format::Bf16, 2);
    let mut stored = round_trip(&chunk).unwrap();
    let end_of_list = 20 + usize::from(u16::from_le_bytes([stored[18], stored[19]]));
    for at in (0..64).chain((64..stored.len()).step_by(53)) {
        stored[at] ^= 1 << (at % 8);
        match decoded(&stored) {
            // The padding, and the value given for a bit that has a plane.
            Some(back) => assert!(
                back == chunk
                    && ((end_of_list..end_of_list.next_multiple_of(256)).contains(&at) || (12..16).contains(&at))
            ),
            None => assert!(!(end_of_list..end_of_list.next_multiple_of(256)).contains(&at)),
        }
        stored[at] ^= 1 << (at % 8);
    }
}

#[test]
fn flipped_signs_do_not_undo_each_other() {
    let mut stored = round_trip(&samples::weights(Format::Fp32, 2)).unwrap();
    let signs = stored.len() - 2048;
    // Any change to one byte of a lane, and the same flip in two lanes.
    let in_one_lane = (1..=255).map(|bits| [(signs + 3, bits), (signs, 0)]);
    for flips in in_one_lane.chain((1..256).map(|lane| [(signs + 3, 128), (signs + 4 * lane + 3, 128)])) {
        flips.iter().for_each(|&(at, bits)| stored[at] ^= bits);
        assert!(decoded(&stored).is_none(), "{flips:?}");
        flips.iter().for_each(|&(at, bits)| stored[at] ^= bits);
    }
}

/// Stores hold these bytes, so they are taken from the words of `docs/format.md`, bit by bit.
#[test]
fn the_form_is_as_documented() {
    const K: u64 = 0xD6E8_FEB8_6659_FD93;
    for (format, number, shifts, mask) in
        [(Format::Bf16, 0, &[23, 7][..], 255), (Format::Fp16, 1, &[26, 10], 31), (Format::Fp32, 2, &[23], 255)]
    {
        let chunk = samples::weights(format, 3);
        let stored = round_trip(&chunk).unwrap();
        let word = |lane: usize, j: usize| u32::from_le_bytes(chunk.as_chunks().0[2048 * (j / 4) + 4 * lane + j % 4]);
        let mut lanes: Vec<Vec<u32>> = (0..512).map(|lane| (0..32).map(|j| word(lane, j)).collect()).collect();
        let (base, mut checksum, mut list) = (u32::from(stored[17]), 0u64, Vec::new());
        let mix = |h| (0..2).fold(h, |h: u64, _| h.wrapping_mul(K) ^ (h.wrapping_mul(K) >> 32));
        for (lane, mut h) in lanes.iter().zip(1u64..) {
            lane.chunks(2).for_each(|pair| h = mix(h ^ (u64::from(pair[0]) + (u64::from(pair[1]) << 32))));
            checksum = checksum.wrapping_add(mix(h));
        }
        for shift in shifts {
            for word in lanes.iter_mut().flatten() {
                let exponent = *word >> shift & mask;
                let code = if (base..base + 7).contains(&exponent) { exponent - base } else { 7 };
                list.extend((code == 7).then_some(exponent as u8));
                *word = *word & !(mask << shift) | code << shift;
            }
        }
        let set_in = |bit: u32| lanes.iter().flatten().filter(|&&word| word >> bit & 1 == 1).count();
        let planes: Vec<u32> = (0..32).filter(|&bit| (1..16384).contains(&set_in(bit))).collect();
        let ones: u32 = (0..32).filter(|&bit| set_in(bit) == 16384).map(|bit| 1 << bit).sum();
        let mut expected = checksum.to_le_bytes().to_vec();
        expected.extend([planes.iter().map(|bit| 1 << bit).sum(), ones].map(u32::to_le_bytes).as_flattened());
        expected.extend([[number, base as u8], (list.len() as u16).to_le_bytes()].as_flattened());
        expected.extend(list);
        expected.resize(expected.len().next_multiple_of(256), 0);
        for bit in planes {
            let plane = |lane: &Vec<u32>| (0..32).map(|j| (lane[j] >> bit & 1) << j).sum::<u32>().to_le_bytes();
            expected.extend(lanes.iter().flat_map(plane));
        }
        assert!(stored == expected, "{format:?}");
    }
}

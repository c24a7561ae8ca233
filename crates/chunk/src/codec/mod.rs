//! The codec for floating-point data, on the CPU. It gives the same bytes as the GPU's, `crates/kernels/cuda/codec.cuh`.
//!
//! Each exponent becomes a 3-bit code within a window that is chosen for the chunk, and those outside the window are
//! listed. Bit positions that are then the same in every word are left out. Nothing is computed in floating point, so
//! every bit pattern comes back. `docs/format.md` gives the form.

mod head;
pub mod samples;

use std::array;

use head::{HEADER, Head, MOST_ESCAPES};

pub use self::head::Format;
use crate::CHUNK;

/// A compressed chunk's length is a multiple of this.
pub const GRAIN: usize = 256;
/// The longest compressed chunk. One that would be longer stays raw.
pub const LONGEST: usize = 60 << 10;

/// A chunk is dealt to so many lanes of 32 words. On the GPU each is a thread.
const LANES: usize = 512;
/// The bytes that hold one bit of every word.
const PLANE: usize = 4 * LANES;
/// The code of an exponent that is in the list. Lower ones count from the base.
const ESCAPE: u32 = 7;

type Lane = [u32; 32];

/// The bytes are not what [`compress`] has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the compressed chunk is damaged")]
pub struct Damaged;

/// The compressed form of a chunk, unless it has to stay raw. Equal chunks give equal bytes.
pub fn compress(chunk: &[u8; CHUNK]) -> Option<Vec<u8>> {
    let words = chunk.as_chunks().0;
    let word = |index: usize| u32::from_le_bytes(words[index]);
    let (format, base) = choose(array::from_fn(|lane| word(32 * lane + lane % 32)))?;
    let mut lanes: Vec<Lane> = (0..LANES).map(|lane| array::from_fn(|j| word(place(lane, j)))).collect();
    let (checksum, mut list) = (checksum(&lanes), Vec::new());
    for shift in format.shifts() {
        for word in lanes.as_flattened_mut() {
            let exponent = *word >> shift & format.mask();
            let code = exponent.wrapping_sub(base.into()).min(ESCAPE);
            if code == ESCAPE {
                list.push(exponent as u8);
            }
            *word ^= (exponent ^ code) << shift;
        }
    }
    let (any, ones) = lanes.as_flattened().iter().fold((0, u32::MAX), |(any, all), word| (any | word, all & word));
    let head = Head { checksum, varying: any & !ones, ones, format, base, escapes: list.len() };
    if head.escapes > MOST_ESCAPES || head.chunk_len() > LONGEST {
        return None;
    }
    let mut stored = Vec::with_capacity(head.chunk_len());
    head.write(&mut stored);
    stored.extend(list);
    stored.resize(head.len(), 0);
    lanes.iter_mut().for_each(transpose);
    for bit in head.planes() {
        lanes.iter().for_each(|lane| stored.extend_from_slice(&lane[bit].to_le_bytes()));
    }
    Some(stored)
}

/// The inverse of [`compress`], for any bytes. `chunk` is written only if they are whole.
pub fn decompress(stored: &[u8], chunk: &mut [u8; CHUNK]) -> Result<(), Damaged> {
    let head = Head::read(stored).ok_or(Damaged)?;
    let mut lanes: Vec<Lane> = vec![array::from_fn(|bit| (head.ones >> bit & 1).wrapping_neg()); LANES];
    for (bit, plane) in head.planes().zip(stored[head.len()..].chunks(PLANE)) {
        lanes.iter_mut().zip(plane.as_chunks().0).for_each(|(lane, bytes)| lane[bit] = u32::from_le_bytes(*bytes));
    }
    lanes.iter_mut().for_each(transpose);
    let (mut list, mask) = (stored[HEADER..][..head.escapes].iter(), head.format.mask());
    for shift in head.format.shifts() {
        for word in lanes.as_flattened_mut() {
            let code = *word >> shift & mask;
            let exponent =
                if code < ESCAPE { u32::from(head.base) + code } else { (*list.next().ok_or(Damaged)?).into() };
            *word ^= ((exponent ^ code) & mask) << shift;
        }
    }
    if list.next().is_some() || checksum(&lanes) != head.checksum {
        return Err(Damaged);
    }
    let words = chunk.as_chunks_mut().0;
    for (number, lane) in lanes.iter().enumerate() {
        lane.iter().enumerate().for_each(|(j, word)| words[place(number, j)] = word.to_le_bytes());
    }
    Ok(())
}

/// The format that a compressed chunk was taken for.
pub fn format(stored: &[u8]) -> Result<Format, Damaged> {
    Head::read(stored).map(|head| head.format).ok_or(Damaged)
}

/// Where a lane's word `j` lies among the chunk's. The lanes take 16 bytes each in turn.
fn place(lane: usize, j: usize) -> usize {
    4 * (j / 4 * LANES + lane) + j % 4
}

/// The format and the base that save most bits in a sample, if any saves some.
fn choose(sample: [u32; LANES]) -> Option<(Format, u8)> {
    let mut best = None;
    for format in Format::ALL {
        let (mut counts, mut all) = ([0; 256], 0);
        for shift in format.shifts() {
            sample.iter().for_each(|word| counts[(word >> shift & format.mask()) as usize] += 1);
            all += LANES as u32;
        }
        for (window, base) in counts[..=format.mask() as usize].windows(ESCAPE as usize).zip(0..=u8::MAX) {
            // Each exponent gives way to 3 bits, and one outside the window takes a byte besides.
            let outside = all - window.iter().sum::<u32>();
            let saved = (all * (format.width() - 3)).saturating_sub(8 * outside);
            best = best.max((saved > 0).then_some((saved, format, base)));
        }
    }
    best.map(|(_, format, base)| (format, base))
}

/// Finds accidents, not forgery. Each step can be undone, so no change to a single word escapes it.
fn checksum(lanes: &[Lane]) -> u64 {
    let round = |x: u64| {
        let x = x.wrapping_mul(0xD6E8_FEB8_6659_FD93);
        x ^ x >> 32
    };
    // One round would pass a flipped sign on as two flipped signs, which the next two words could undo.
    let mix = |x| round(round(x));
    let step = |hash: u64, &[low, high]: &[u32; 2]| mix(hash ^ (u64::from(high) << 32 | u64::from(low)));
    lanes
        .iter()
        .zip(1..)
        .map(|(lane, start)| mix(lane.as_chunks().0.iter().fold(start, step)))
        .fold(0, u64::wrapping_add)
}

/// Swaps bit `b` of word `j` with bit `j` of word `b`, for all `b` and `j`.
fn transpose(lane: &mut Lane) {
    for step in [1, 2, 4, 8, 16] {
        let low = u32::MAX / ((1 << step) + 1);
        for pair in lane.chunks_exact_mut(2 * step) {
            let (first, second) = pair.split_at_mut(step);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a & low | *b << step & !low, *a >> step & low | *b & !low);
            }
        }
    }
}

//! What holds for any bytes. The fuzz target uses this file too.

use gpunap_chunk::codec::{compress, decompress, samples};
use gpunap_chunk::{CHUNK, Extent};

/// A chunk stays raw or comes back exactly. Gives its compressed form.
pub fn round_trip(chunk: &[u8; CHUNK]) -> Option<Vec<u8>> {
    let stored = compress(chunk)?;
    assert!(stored.len() < CHUNK && Extent::is_possible(stored.len() as u32));
    assert!(decoded(&stored).is_some_and(|back| *back == *chunk));
    Some(stored)
}

/// What the bytes decompress to. If they are refused, nothing is written.
pub fn decoded(stored: &[u8]) -> Option<Box<[u8; CHUNK]>> {
    let mut chunk = Box::new([0xA5; CHUNK]);
    let is_whole = decompress(stored, &mut chunk).is_ok();
    assert!(is_whole || *chunk == [0xA5; CHUNK]);
    is_whole.then_some(chunk)
}

/// Flips bits at places that `edits` gives in three bytes each. Half of them are near the start.
fn edit(bytes: &mut [u8], edits: &[u8]) {
    for &[low, high, bits] in edits.as_chunks().0 {
        let at = if high % 2 == 0 { usize::from(low % 32) } else { usize::from(u16::from_le_bytes([low, high])) };
        bytes[at % bytes.len()] ^= bits;
    }
}

/// Uses the input in every way: repeated to a chunk, as a compressed chunk, and as a seed with edits.
pub fn exercise(input: &[u8]) {
    let Some((seed, edits)) = input.split_first_chunk() else { return };
    round_trip(input.repeat(CHUNK.div_ceil(input.len())).first_chunk().unwrap());
    decoded(input);
    let mut chunk = samples::mixture(u64::from_le_bytes(*seed));
    edit(&mut *chunk, edits);
    if let Some(mut stored) = round_trip(&chunk) {
        edit(&mut stored, edits);
        // A change to the padding, say, does no harm. None gives other data.
        assert!(decoded(&stored).is_none_or(|back| back == chunk));
    }
}

//! The index of a shared pool, in the form that the library of a version-1 store reads. That form cannot change.
//!
//! For each buffer, in little-endian: its id and its number of chunks as `u64`s, a `u32` slot for each chunk, and then
//! their fingerprints. Slot `n` is the raw chunk at `n` times 64 KiB in the pool's file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use gpunap_chunk::{ChunkIndex, ChunkRef, Error, Extent, Fingerprint, Result};
use gpunap_os::threads::try_in_parallel;

use super::slots::{SLOTS, file_offset};
use crate::CHUNK;

/// The slot of a chunk of zeros.
const NO_SLOT: u32 = u32::MAX;

/// The chunks that one thread writes at a time. With few changes, writing the index is much of a save.
const PART: usize = 32 * 1024;

pub(super) fn write(file: &File, index: &ChunkIndex) -> io::Result<()> {
    let (mut parts, mut end) = (Vec::new(), 0);
    for (&id, chunks) in &index.buffers {
        parts.extend((0..chunks.len().max(1)).step_by(PART).map(|first| (end, id, &chunks[..], first)));
        end += 16 + 36 * chunks.len();
    }
    file.set_len(end as u64)?;
    let slot = |at: Extent| (file_offset(&at) / CHUNK) as u32;
    let write_part = |bytes: &mut Vec<u8>, (start, id, all, first): (usize, u64, &[ChunkRef], usize)| {
        let part = &all[first..all.len().min(first + PART)];
        bytes.clear();
        if first == 0 {
            bytes.extend_from_slice([id, all.len() as u64].map(u64::to_le_bytes).as_flattened());
        }
        part.iter().for_each(|chunk| bytes.extend_from_slice(&chunk.at.map_or(NO_SLOT, slot).to_le_bytes()));
        let (slots_at, split) = (start + 16 + 4 * (first + part.len()) - bytes.len(), bytes.len());
        part.iter().for_each(|chunk| bytes.extend_from_slice(&chunk.fingerprint.to_bytes()));
        if part.len() == all.len() {
            return file.write_all_at(bytes, start as u64);
        }
        file.write_all_at(&bytes[..split], slots_at as u64)?;
        file.write_all_at(&bytes[split..], (start + 16 + 4 * all.len() + 32 * first) as u64)
    };
    try_in_parallel(parts, (end / (4 << 20)).clamp(1, 4), write_part).map(drop)
}

/// Reads the index of a pool of so many slabs.
pub(super) fn read(file: &File, slabs: u16) -> Result<ChunkIndex> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    let (mut rest, mut index) = (&bytes[..], ChunkIndex::default());
    while !rest.is_empty() {
        let (id, chunks) = parse_buffer(&mut rest, u32::from(slabs) * SLOTS as u32).ok_or_else(damaged)?;
        index.buffers.insert(id, chunks);
    }
    Ok(index)
}

pub(super) fn damaged() -> Error {
    Error::Damaged("the index of the host copy is damaged".into())
}

fn parse_buffer(rest: &mut &[u8], slots_in_pool: u32) -> Option<(u64, Vec<ChunkRef>)> {
    let mut word = || Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?));
    let (id, len) = (word()?, usize::try_from(word()?).ok()?);
    let slots = rest.split_off(..len.checked_mul(4)?)?.as_chunks().0.iter().map(|slot| u32::from_le_bytes(*slot));
    let fingerprints = rest.split_off(..len.checked_mul(32)?)?.as_chunks().0.iter().map(Fingerprint::from_bytes);
    let chunk = |(slot, fingerprint)| {
        let at = (slot != NO_SLOT).then(|| Extent::raw((slot / SLOTS as u32) as u16, slot % SLOTS as u32));
        ChunkRef { fingerprint, at }
    };
    slots
        .clone()
        .all(|slot| slot == NO_SLOT || slot < slots_in_pool)
        .then(|| (id, slots.zip(fingerprints).map(chunk).collect()))
}

#[cfg(test)]
mod tests {
    use super::super::memory_file;
    use super::*;

    #[test]
    fn buffers_of_several_parts_read_back() {
        let chunk = |n: usize| ChunkRef {
            fingerprint: Fingerprint([n as u64, 1, 2, 3]),
            at: (n % 3 != 1).then(|| Extent::raw(0, (n % SLOTS) as u32)),
        };
        let buffer = |(id, len): (u64, usize)| (id, (0..len).map(chunk).collect());
        let index = ChunkIndex { buffers: [(1, 5), (2, 7 * PART + 9), (3, PART), (4, 1)].map(buffer).into() };
        let file = memory_file::plain().unwrap();
        write(&file, &index).unwrap();
        assert!(read(&file, 1) == Ok(index));
    }

    #[test]
    fn the_form_is_that_of_version_1_and_damage_is_refused() {
        let stored = ChunkRef { fingerprint: Fingerprint([1, 2, 3, 4]), at: Some(Extent::raw(2, 5)) };
        let (index, file) =
            (ChunkIndex { buffers: [(9, vec![ChunkRef::ZERO, stored])].into() }, memory_file::plain().unwrap());
        file.write_all_at(&[0xEE; 500], 0).unwrap();
        write(&file, &index).unwrap();
        let words = [9, 2, 2053 << 32 | 0xFFFF_FFFF, 0, 0, 0, 0, 1, 2, 3, 4u64];
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(bytes, words.map(u64::to_le_bytes).as_flattened());
        assert_eq!((read(&file, 3), read(&file, 2)), (Ok(index), Err(damaged())));
        file.set_len(bytes.len() as u64 - 1).unwrap();
        assert_eq!(read(&file, 3), Err(damaged()));
    }
}

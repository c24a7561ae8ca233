//! The index of a host copy that goes from one process to another, beside the file that has its slabs in a row.
//!
//! All is little-endian. For each buffer: its id and its number of chunks as `u64`s, each chunk's place, and then their
//! fingerprints. Writing the same buffers again changes only whole places, so a writer's death leaves each old or new.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use gpunap_chunk::{ChunkIndex, ChunkRef, Error, Extent, Fingerprint, Result};
use gpunap_os::threads::try_in_parallel;

use super::space::{SLAB, file_offset};
use crate::CHUNK;

/// The chunks that one thread writes at a time. With few changes, writing the index is much of a save.
const PART: usize = 32 * 1024;
/// The length of a chunk takes this many of a place's lowest bits.
const LENGTH_BITS: u32 = 17;

/// How an index begins and gives places. A place of all ones is a chunk of zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    /// What the library of a version-1 store reads, so it cannot change. It has no head, and a place is a `u32`: the
    /// raw chunk at so many times 64 KiB.
    Version1,
    /// A place is a `u64`: the offset in the file, and below that the length.
    Packed,
    /// The same for a file that is not to be mapped.
    OnDisk,
}

impl Form {
    /// No buffer has such an id.
    fn head(self) -> &'static [u8] {
        match self {
            Self::Version1 => b"",
            Self::Packed => b"inmemory",
            Self::OnDisk => b"on disk.",
        }
    }

    fn width(self) -> usize {
        if self == Self::Version1 { 4 } else { 8 }
    }

    fn encode(self, at: Extent) -> u64 {
        match self {
            Self::Version1 => file_offset(&at) / CHUNK,
            _ => file_offset(&at) << LENGTH_BITS | u64::from(at.len),
        }
    }

    /// `None` unless it is a chunk within one slab of a file of `size` bytes.
    fn decode(self, bytes: &[u8], size: u64) -> Option<Option<Extent>> {
        if bytes.iter().all(|&byte| byte == u8::MAX) {
            return Some(None);
        }
        let place = bytes.iter().rfold(0, |place, &byte| place << 8 | u64::from(byte));
        let (offset, len) = match self {
            Self::Version1 => (place * CHUNK, CHUNK),
            _ => (place >> LENGTH_BITS, place % (1 << LENGTH_BITS)),
        };
        let at = Extent::new((offset / SLAB).try_into().ok()?, offset % SLAB, len as u32);
        (Extent::is_possible(at.len) && at.end() <= SLAB && offset + len <= size).then_some(Some(at))
    }
}

pub(super) fn write(file: &File, index: &ChunkIndex, form: Form) -> io::Result<()> {
    let (mut parts, mut end, width) = (Vec::new(), form.head().len(), form.width());
    for (&id, chunks) in &index.buffers {
        parts.extend((0..chunks.len().max(1)).step_by(PART).map(|first| (end, id, &chunks[..], first)));
        end += 16 + (width + 32) * chunks.len();
    }
    file.set_len(end as u64)?;
    file.write_all_at(form.head(), 0)?;
    let place = |chunk: &ChunkRef| chunk.at.map_or(u64::MAX, |at| form.encode(at)).to_le_bytes();
    let write_part = |bytes: &mut Vec<u8>, (start, id, all, first): (usize, u64, &[ChunkRef], usize)| {
        let part = &all[first..all.len().min(first + PART)];
        bytes.clear();
        if first == 0 {
            bytes.extend_from_slice([id, all.len() as u64].map(u64::to_le_bytes).as_flattened());
        }
        part.iter().for_each(|chunk| bytes.extend_from_slice(&place(chunk)[..width]));
        let (places_at, split) = (start + 16 + width * (first + part.len()) - bytes.len(), bytes.len());
        part.iter().for_each(|chunk| bytes.extend_from_slice(&chunk.fingerprint.to_bytes()));
        if part.len() == all.len() {
            return file.write_all_at(bytes, start as u64);
        }
        file.write_all_at(&bytes[..split], places_at as u64)?;
        file.write_all_at(&bytes[split..], (start + 16 + width * all.len() + 32 * first) as u64)
    };
    try_in_parallel(parts, (end / (4 << 20)).clamp(1, 4), write_part).map(drop)
}

/// A host copy as another process has handed it over.
pub(super) struct Received {
    pub(super) slabs: File,
    pub(super) index: File,
    pub(super) form: Form,
    pub(super) chunks: ChunkIndex,
}

/// Reads a host copy from the descriptors of its slabs and its index.
pub(super) fn receive(descriptors: &[impl AsFd]) -> Result<Received> {
    let [slabs, index] = descriptors else { return Err(damaged()) };
    let [slabs, index] = [slabs.as_fd().try_clone_to_owned()?, index.as_fd().try_clone_to_owned()?].map(File::from);
    let (form, chunks) = read(&index, slabs.metadata()?.len())?;
    Ok(Received { slabs, index, form, chunks })
}

/// Reads the index of a file of `size` bytes.
fn read(file: &File, size: u64) -> Result<(Form, ChunkIndex)> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    let form = [Form::Packed, Form::OnDisk].into_iter().find(|form| bytes.starts_with(form.head()));
    let (form, mut index) = (form.unwrap_or(Form::Version1), ChunkIndex::default());
    let mut rest = &bytes[form.head().len()..];
    while !rest.is_empty() {
        let (id, chunks) = parse_buffer(&mut rest, form, size).ok_or_else(damaged)?;
        index.buffers.insert(id, chunks);
    }
    Ok((form, index))
}

fn damaged() -> Error {
    Error::Damaged("the index of the host copy is damaged".into())
}

fn parse_buffer(rest: &mut &[u8], form: Form, size: u64) -> Option<(u64, Vec<ChunkRef>)> {
    let mut word = || Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?));
    let (id, len) = (word()?, usize::try_from(word()?).ok()?);
    let places = rest.split_off(..len.checked_mul(form.width())?)?.chunks(form.width());
    let fingerprints = rest.split_off(..len.checked_mul(32)?)?.as_chunks().0.iter().map(Fingerprint::from_bytes);
    let chunk = |(place, fingerprint)| Some(ChunkRef { fingerprint, at: form.decode(place, size)? });
    Some((id, places.zip(fingerprints).map(chunk).collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::super::memory_file;
    use super::*;

    #[test]
    fn buffers_of_several_parts_read_back() {
        for (form, stored) in [(Form::Version1, CHUNK as u32), (Form::Packed, 46080), (Form::OnDisk, 256)] {
            let chunk = |n: usize| ChunkRef {
                fingerprint: Fingerprint([n as u64, 1, 2, 3]),
                at: (n % 3 != 1).then(|| Extent::new(n as u16, n as u64 % 1024 * u64::from(stored), stored)),
            };
            let buffer = |(id, len): (u64, usize)| (id, (0..len).map(chunk).collect());
            let index = ChunkIndex { buffers: [(1, 5), (2, 7 * PART + 9), (3, PART), (4, 1)].map(buffer).into() };
            let file = memory_file::plain().unwrap();
            write(&file, &index, form).unwrap();
            assert!(read(&file, SLAB << 16) == Ok((form, index)));
        }
    }

    #[test]
    fn the_form_is_that_of_version_1_and_damage_is_refused() {
        let stored = ChunkRef { fingerprint: Fingerprint([1, 2, 3, 4]), at: Some(Extent::raw(2, 5)) };
        let (index, file) =
            (ChunkIndex { buffers: [(9, vec![ChunkRef::ZERO, stored])].into() }, memory_file::plain().unwrap());
        file.write_all_at(&[0xEE; 500], 0).unwrap();
        write(&file, &index, Form::Version1).unwrap();
        let words = [9, 2, 2053 << 32 | 0xFFFF_FFFF, 0, 0, 0, 0, 1, 2, 3, 4u64];
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(bytes, words.map(u64::to_le_bytes).as_flattened());
        assert_eq!((read(&file, 3 * SLAB), read(&file, 2 * SLAB)), (Ok((Form::Version1, index)), Err(damaged())));
        file.set_len(bytes.len() as u64 - 1).unwrap();
        assert_eq!(read(&file, 3 * SLAB), Err(damaged()));
    }
}

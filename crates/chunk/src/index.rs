//! Which chunk lies where.

use std::collections::BTreeMap;

use crate::codec::{GRAIN, LONGEST};
use crate::{BufferSpec, CHUNK, Error, Fingerprint, Result};

/// How a chunk's bytes are encoded where they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Codec {
    /// As they are on the GPU.
    Raw,
    /// By the [`codec`](crate::codec).
    Compressed,
}

/// The stored bytes of one chunk. It has a meaning only to the source or sink that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// A piece of storage that is contiguous, such as a slab of a pool or a pack of a store.
    pub segment: u16,
    /// Where the bytes start in it.
    pub offset: u64,
    /// How many they are.
    pub len: u32,
    /// How they are encoded.
    pub codec: Codec,
    /// Their checksum, if the source checks what it reads, and else 0.
    pub checksum: u64,
}

impl Extent {
    /// The bytes of one chunk, which are raw if they are as many as the chunk's own.
    #[inline]
    pub fn new(segment: u16, offset: u64, len: u32) -> Self {
        let codec = if len as usize == CHUNK { Codec::Raw } else { Codec::Compressed };
        Self { segment, offset, len, codec, checksum: 0 }
    }

    /// Whether a chunk can be stored in so many bytes.
    #[inline]
    pub fn is_possible(len: u32) -> bool {
        len as usize == CHUNK || (GRAIN..=LONGEST).contains(&(len as usize)) && (len as usize).is_multiple_of(GRAIN)
    }

    /// The raw chunk in this slot of a segment that is cut into slots of [`CHUNK`] bytes.
    #[inline]
    pub fn raw(segment: u16, slot: u32) -> Self {
        Self::new(segment, u64::from(slot) * CHUNK as u64, CHUNK as u32)
    }

    /// The offset after its last byte.
    #[inline]
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }

    /// Whether one copy can cover this and then `next`.
    #[inline]
    pub fn precedes(&self, next: &Self) -> bool {
        self.segment == next.segment && self.end() == next.offset
    }
}

/// One chunk of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkRef {
    /// Its fingerprint.
    pub fingerprint: Fingerprint,
    /// Its bytes. A chunk without any is zeros.
    pub at: Option<Extent>,
}

impl ChunkRef {
    /// A chunk of zeros.
    pub const ZERO: Self = Self { fingerprint: Fingerprint::ZERO, at: None };
}

/// The chunks of one process's buffers, by buffer id. Ids are never used twice, so a buffer cannot inherit another's
/// chunks, whatever its address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChunkIndex {
    /// Each buffer's chunks, in the order of their addresses.
    pub buffers: BTreeMap<u64, Vec<ChunkRef>>,
}

impl ChunkIndex {
    /// The chunks of a buffer, if it is there in its size.
    pub fn get(&self, buffer: &BufferSpec) -> Option<&[ChunkRef]> {
        self.buffers.get(&buffer.id).map(Vec::as_slice).filter(|chunks| (chunks.len() * CHUNK) as u64 == buffer.size)
    }

    /// The same for a buffer that has to be there.
    pub fn chunks(&self, buffer: &BufferSpec) -> Result<&[ChunkRef]> {
        let missing = || Error::Damaged(format!("the saved data lacks buffer {} of {} bytes", buffer.id, buffer.size));
        self.get(buffer).ok_or_else(missing)
    }

    /// The extents of all chunks that are not zeros.
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.buffers.values().flatten().filter_map(|chunk| chunk.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_join_only_within_a_segment() {
        assert!(Extent::raw(1, 4).precedes(&Extent::raw(1, 5)));
        assert!(!Extent::raw(1, 4).precedes(&Extent::raw(2, 5)));
        assert!(!Extent { len: 100, ..Extent::raw(1, 4) }.precedes(&Extent::raw(1, 5)));
    }

    #[test]
    fn a_buffer_of_another_size_is_missing() {
        let index = ChunkIndex { buffers: [(7, vec![ChunkRef::ZERO; 2])].into() };
        let chunks = |id, count| index.chunks(&BufferSpec::new(id, count * CHUNK as u64)).map(<[_]>::len);
        assert_eq!(chunks(7, 2), Ok(2));
        assert!(matches!((chunks(7, 3), chunks(8, 2)), (Err(Error::Damaged(_)), Err(Error::Damaged(_)))));
    }

    #[test]
    fn the_index_is_less_than_a_thousandth_of_the_data() {
        assert!(size_of::<ChunkRef>() * 1000 < CHUNK);
    }
}

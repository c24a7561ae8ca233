//! The interface by tags, until its callers have moved.
#![allow(missing_docs)]

use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSource, Extent, Fingerprint};

use crate::{BufferKey, Buffers, Error, Pending, Result, Snapshot};

pub type Tag = [u8; 32];
pub const ZERO_TAG: Tag = [0; 32];
pub const UNKNOWN_TAG: Tag = [0xFF; 32];

struct Fetch<'a, 'b>(BufferKey, &'b (dyn Fn(BufferKey, u32) -> &'a [u8] + Sync));

impl ChunkSource for Fetch<'_, '_> {
    fn read(&self, _: &[Extent], _: &mut [u8]) -> gpunap_chunk::Result<()> {
        Err(gpunap_chunk::Error::Failed("the chunks are only mapped".into()))
    }

    fn mapped(&self, at: Extent) -> Option<&[u8]> {
        Some(self.1(self.0, at.slot()))
    }
}

impl Pending {
    pub fn add_buffer(&mut self, key: BufferKey, tags: Vec<Tag>) -> Result<Vec<u32>> {
        let chunk =
            |(slot, tag)| ChunkRef { fingerprint: Fingerprint::from_bytes(tag), at: Some(Extent::raw(0, slot)) };
        self.declared.push((key, ChunkIndex { buffers: [(key.id, (0..).zip(&tags).map(chunk).collect())].into() }));
        Ok(Vec::new())
    }

    pub fn write_from_memory<'a>(&self, source: impl Fn(BufferKey, u32) -> &'a [u8] + Sync) -> Result<()> {
        let sources: Vec<_> = self.declared.iter().map(|(key, _)| Fetch(*key, &source)).collect();
        let all = self.declared.iter().zip(&sources);
        self.write_buffers(
            &all.map(|((key, index), source)| Buffers { process: key.process, index, source }).collect::<Vec<_>>(),
        )
    }
}

impl Snapshot {
    fn legacy_buffer(&self, key: BufferKey) -> Result<&[ChunkRef]> {
        self.manifest.buffer(key).ok_or_else(|| Error::Invalid(format!("snapshot {} has no {key}", self.id())))
    }

    pub fn tags(&self, key: BufferKey) -> Result<Vec<Tag>> {
        Ok(self.legacy_buffer(key)?.iter().map(|chunk| chunk.fingerprint.to_bytes()).collect())
    }

    pub fn read_chunks(&self, key: BufferKey, chunks: impl Iterator<Item = u32>, out: &mut [u8]) -> Result<()> {
        let buffer = self.legacy_buffer(key)?;
        self.read_extents(&chunks.filter_map(|chunk| buffer[chunk as usize].at).collect::<Vec<_>>(), out)
    }
}

//! Checking stored chunks against their fingerprints, without a GPU.

use std::collections::HashMap;
use std::sync::OnceLock;

use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSource, Codec, Error, Extent, Fingerprint, PageBuffer, Result, codec};
use gpunap_kernels::Key;

use crate::CHUNK;

/// A source whose chunks are checked as they are read. Those that lie in memory are taken as they are.
pub struct Checked<'a> {
    index: &'a ChunkIndex,
    source: &'a dyn ChunkSource,
    key: Key,
    /// The buffer and the number of the chunk at each segment and offset.
    places: OnceLock<HashMap<(u16, u64), (u64, usize)>>,
}

impl<'a> Checked<'a> {
    pub(crate) fn new(index: &'a ChunkIndex, source: &'a dyn ChunkSource, key: Key) -> Self {
        Self { index, source, key, places: OnceLock::new() }
    }

    fn check(&self, at: &Extent, stored: &[u8]) -> Result<()> {
        let places = self.places.get_or_init(|| {
            let all =
                self.index.buffers.iter().flat_map(|(&id, chunks)| chunks.iter().zip(0..).map(move |it| (id, it)));
            all.filter_map(|(id, (chunk, number))| chunk.at.map(|at| ((at.segment, at.offset), (id, number)))).collect()
        });
        let Some(&(id, number)) = places.get(&(at.segment, at.offset)) else {
            return Err(Error::Failed("internal error: a chunk that is not in the index was read".into()));
        };
        let expected = self.index.buffers[&id][number].fingerprint;
        if expected == Fingerprint::UNKNOWN || expected == fingerprint(at.codec, stored, &self.key) {
            return Ok(());
        }
        let offset = number as u64 * CHUNK;
        Err(Error::Damaged(format!("the copy on disk differs from what was saved, in buffer {id} at offset {offset}")))
    }
}

impl ChunkSource for Checked<'_> {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> Result<()> {
        self.source.read(at, out)?;
        let mut rest = &*out;
        at.iter().try_for_each(|at| self.check(at, rest.split_off(..at.len as usize).unwrap_or_default()))
    }

    fn mapped(&self, at: Extent) -> Option<&[u8]> {
        self.source.mapped(at)
    }
}

/// The fingerprint of a chunk as `source` has it.
pub(crate) fn on_the_host(chunk: &ChunkRef, source: &dyn ChunkSource, key: &Key) -> Result<Fingerprint> {
    let Some(at) = chunk.at else { return Ok(Fingerprint::ZERO) };
    let mut stored = PageBuffer::new(at.len as usize);
    source.read(&[at], &mut stored)?;
    Ok(fingerprint(at.codec, &stored, key))
}

/// It is unknown if the bytes cannot be decoded.
fn fingerprint(codec: Codec, stored: &[u8], key: &Key) -> Fingerprint {
    if codec == Codec::Raw {
        return key.fingerprint(stored);
    }
    let mut data = Box::new([0; _]);
    codec::decompress(stored, &mut data).map_or(Fingerprint::UNKNOWN, |()| key.fingerprint(&data[..]))
}

//! Writing the buffers of a pending snapshot.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSink, ChunkSource, Extent, Fingerprint};

use crate::manifest::{MAX_BUFFERS, MAX_CHUNKS};
use crate::new_packs::starts_a_page;
use crate::{BufferKey, Error, Pending, Result, parallel};

/// About so many chunks go in one write: 4 MiB if they are raw.
const WRITE_CHUNKS: usize = 64;

/// Buffers of one process, and where their chunks are now.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    /// The number of the process within the job.
    pub process: u32,
    /// The buffers.
    pub index: &'a ChunkIndex,
    /// What the index refers to. Nothing is copied if it is mapped and the chunks are whole pages.
    pub source: &'a dyn ChunkSource,
}

/// The chunks that go to one pack, in the order of their offsets, as a row for each source.
type Rows = BTreeMap<usize, (Vec<Extent>, Vec<Extent>)>;

impl Pending {
    /// Adds buffers, and writes in parallel the chunks whose fingerprints differ from the base's. Unchanged ones are
    /// written too if their pack is damaged or is being given up.
    pub fn write_buffers(&self, all: &[Buffers]) -> Result<()> {
        let packs: Vec<_> = self.add_buffers(all)?.into_iter().collect();
        let failed = AtomicBool::new(false);
        let write_pack = |segment: u16, rows: &Rows| {
            self.buffer_packs.allocate(segment)?;
            let mut scratch = Vec::new();
            for (&number, (from, to)) in rows {
                let mut start = 0;
                while start < to.len() && !failed.load(Relaxed) {
                    let end = (start + WRITE_CHUNKS..to.len()).find(|&end| starts_a_page(&to[end])).unwrap_or(to.len());
                    let (from, to) = (&from[start..end], &to[start..end]);
                    start = end;
                    // SAFETY: the extents have just been reserved, and each is in one batch.
                    unsafe { gpunap_chunk::copy((all[number].source, from), (&self.buffer_packs, to), &mut scratch) }?;
                }
            }
            Ok(())
        };
        parallel::for_each(&packs, |(segment, rows)| {
            write_pack(*segment, rows).inspect_err(|_| failed.store(true, Relaxed))
        })
    }

    /// Enters the buffers into the index, and gives what has to be written to each pack. This does no I/O.
    fn add_buffers(&self, all: &[Buffers]) -> Result<BTreeMap<u16, Rows>> {
        let mut added = self.buffers.lock();
        let indexes = added.values().chain(all.iter().map(|buffers| buffers.index));
        let lengths = indexes.flat_map(|index| index.buffers.values().map(Vec::len));
        if lengths.clone().count() > MAX_BUFFERS || lengths.sum::<usize>() > MAX_CHUNKS {
            return Err(Error::Invalid(format!("a snapshot holds at most {MAX_BUFFERS} buffers and 1 TiB in them")));
        }
        let mut packs = BTreeMap::<u16, Rows>::new();
        for (number, &Buffers { process, index, .. }) in all.iter().enumerate() {
            for (&id, given) in &index.buffers {
                let (key, buffers) = (BufferKey { process, id }, &mut added.entry(process).or_default().buffers);
                if buffers.contains_key(&id) {
                    return Err(Error::Invalid(format!("{key} was added twice")));
                }
                if given.iter().any(|chunk| chunk.at.is_none() && chunk.fingerprint != Fingerprint::ZERO) {
                    return Err(gpunap_chunk::Error::Damaged(format!("the host copy of {key} is incomplete")).into());
                }
                let (mut chunks, needed) = self.compare(key, given);
                let lens: Vec<u32> = needed.iter().map(|(_, from)| from.len).collect();
                for ((chunk, from), to) in needed.into_iter().zip(self.buffer_packs.reserve(&lens)?) {
                    chunks[chunk] = ChunkRef { at: Some(to), ..given[chunk] };
                    let row = packs.entry(to.segment).or_default().entry(number).or_default();
                    row.0.push(from);
                    row.1.push(to);
                }
                buffers.insert(id, chunks);
            }
        }
        Ok(packs)
    }

    /// A buffer's chunks as far as they are zeros or in the base, and the number and source of each of the others.
    fn compare(&self, key: BufferKey, given: &[ChunkRef]) -> (Vec<ChunkRef>, Vec<(usize, Extent)>) {
        let before = self.base.as_ref().and_then(|base| base.manifest.buffer(key)).unwrap_or_default();
        let (mut chunks, mut needed) = (vec![ChunkRef::ZERO; given.len()], Vec::new());
        for (number, chunk) in given.iter().enumerate() {
            let Some(from) = chunk.at.filter(|_| chunk.fingerprint != Fingerprint::ZERO) else { continue };
            let same = before.get(number).filter(|old| old.fingerprint.matches(chunk.fingerprint));
            match same.and_then(|old| self.base.as_ref()?.inherit(old.at?)) {
                Some(at) => chunks[number] = ChunkRef { at: Some(at), ..*chunk },
                None => needed.push((number, from)),
            }
        }
        (chunks, needed)
    }
}

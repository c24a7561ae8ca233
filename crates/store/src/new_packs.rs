//! The packs that a pending snapshot writes.

use gpunap_chunk::{ChunkSink, Extent};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::layout::{Layout, PackId};
use crate::pack::{Caching, Pack};
use crate::{BATCH, CHUNK, Error, Result, parallel};

/// Writers to one file wait for each other on tmpfs, so batches of buffers go to this many packs in turn.
const BUFFER_PACKS: u16 = parallel::THREADS as u16;
/// The same for saved files, whose packs are numbered after those.
const FILE_PACKS: u16 = 4;
/// Until the commit, a segment below this is the number of a new pack. The base's packs follow.
pub const NEW_PACKS: u16 = BUFFER_PACKS + FILE_PACKS;
/// So many chunks go to the first pack before the turns start, which keeps a small snapshot in one file.
const SMALL: usize = 256;

#[derive(Debug)]
pub struct NewPacks {
    first: u16,
    packs: Vec<Pack>,
    slots: Mutex<Slots>,
}

#[derive(Debug)]
struct Slots {
    /// For each slot of each pack, its checksum once it is written.
    checksums: Vec<Vec<Option<u64>>>,
    current: usize,
}

impl NewPacks {
    /// Packs that are written past the page cache, after the job's stall.
    pub fn for_buffers(layout: &Layout, snapshot: u64) -> Self {
        Self::new(layout, snapshot, 0..BUFFER_PACKS, Caching::Direct)
    }

    /// Packs that are written to the page cache, since the job waits for that.
    pub fn for_files(layout: &Layout, snapshot: u64) -> Self {
        Self::new(layout, snapshot, BUFFER_PACKS..NEW_PACKS, Caching::Buffered)
    }

    fn new(layout: &Layout, snapshot: u64, numbers: std::ops::Range<u16>, caching: Caching) -> Self {
        let pack = |number: u16| Pack::new(layout.pack(PackId { snapshot, number: number.into() }), caching);
        let slots = Slots { checksums: vec![Vec::new(); numbers.len()], current: 0 };
        Self { first: numbers.start, packs: numbers.map(pack).collect(), slots: Mutex::new(slots) }
    }

    /// Takes the disk space of one pack's slots at once.
    pub fn allocate(&self, segment: u16) -> Result<()> {
        let index = usize::from(segment - self.first);
        // Held throughout, or a stale count could cut what another thread has written since.
        let slots = self.slots.lock();
        self.packs[index].allocate(slots.checksums[index].len() as u32)
    }

    /// Makes the packs durable in their full sizes, and gives each one's checksums.
    pub fn finish(&self) -> Result<Vec<Vec<Option<u64>>>> {
        let checksums = std::mem::take(&mut self.slots.lock().checksums);
        let used: Vec<_> = self.packs.iter().zip(&checksums).filter(|(_, slots)| !slots.is_empty()).collect();
        parallel::for_each(&used, |(pack, slots)| pack.finish(slots.len() as u32))?;
        Ok(checksums)
    }
}

impl ChunkSink<Error> for NewPacks {
    fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>> {
        if lens.iter().any(|&len| len as usize != CHUNK) {
            return Err(Error::Invalid("a pack holds only whole chunks".into()));
        }
        let Slots { checksums, current } = &mut *self.slots.lock();
        let mut extents = Vec::with_capacity(lens.len());
        for batch in lens.chunks(BATCH) {
            if checksums[0].len() >= SMALL {
                *current = (*current + 1) % checksums.len();
            }
            let (start, end) = (checksums[*current].len(), checksums[*current].len() + batch.len());
            checksums[*current].resize(end, None);
            extents.extend((start..end).map(|slot| Extent::raw(self.first + *current as u16, slot as u32)));
        }
        Ok(extents)
    }

    unsafe fn write(&self, at: &[Extent], data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the extents.
        unsafe { self.write_gathered(at, &data.chunks(CHUNK).collect::<Vec<_>>()) }
    }

    unsafe fn write_gathered(&self, at: &[Extent], mut data: &[&[u8]]) -> Result<()> {
        for run in at.chunk_by(Extent::precedes) {
            let parts = data.split_off(..run.len()).filter(|parts| parts.iter().all(|part| part.len() == CHUNK));
            let parts = parts.ok_or_else(|| Error::Invalid("the data is not in whole chunks".into()))?;
            let index = usize::from(run[0].segment - self.first);
            let checksums: Vec<_> = parts.iter().map(|part| Some(xxh3_64(part))).collect();
            self.packs[index].write(run[0].offset, parts)?;
            self.slots.lock().checksums[index][run[0].slot() as usize..][..run.len()].copy_from_slice(&checksums);
        }
        Ok(())
    }
}

//! The packs that a pending snapshot writes.

use gpunap_chunk::{ChunkSink, Extent, PAGE};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::layout::{Layout, PackId};
use crate::pack::{Caching, Pack};
use crate::{BATCH, Error, Result, parallel};

/// Writers to one file wait for each other on tmpfs, so batches of buffers go to this many packs in turn.
const BUFFER_PACKS: u16 = parallel::THREADS as u16;
/// The same for saved files, whose packs are numbered after those.
const FILE_PACKS: u16 = 4;
/// Until the commit, a segment below this is the number of a new pack. The base's packs follow.
pub const NEW_PACKS: u16 = BUFFER_PACKS + FILE_PACKS;
/// So many bytes go to the first pack before the turns start, which keeps a small snapshot in one file.
const SMALL: u64 = 16 << 20;

#[derive(Debug)]
pub struct NewPacks {
    first: u16,
    packs: Vec<Pack>,
    fill: Mutex<Fill>,
}

#[derive(Debug)]
struct Fill {
    packs: Vec<Filled>,
    current: usize,
}

/// What one pack has been given.
#[derive(Clone, Debug, Default)]
pub struct Filled {
    pub size: u64,
    /// The offset and the checksum of each chunk that is written; in order once the pack is finished.
    checksums: Vec<(u64, u64)>,
}

impl Filled {
    pub fn checksum(&self, at: &Extent) -> Option<u64> {
        Some(self.checksums[self.checksums.binary_search_by_key(&at.offset, |(offset, _)| *offset).ok()?].1)
    }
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
        let fill = Fill { packs: vec![Filled::default(); numbers.len()], current: 0 };
        Self { first: numbers.start, packs: numbers.map(pack).collect(), fill: Mutex::new(fill) }
    }

    /// Takes the disk space of all that is reserved in one pack at once.
    pub fn allocate(&self, segment: u16) -> Result<()> {
        let index = usize::from(segment - self.first);
        // Held throughout, or a stale size could cut what another thread has written since.
        let fill = self.fill.lock();
        self.packs[index].allocate(fill.packs[index].size)
    }

    /// Makes the packs durable in their full sizes.
    pub fn finish(&self) -> Result<Vec<Filled>> {
        let mut all = std::mem::take(&mut self.fill.lock().packs);
        all.iter_mut().for_each(|filled| filled.checksums.sort_unstable());
        let used: Vec<_> = self.packs.iter().zip(&all).filter(|(_, filled)| filled.size > 0).collect();
        parallel::for_each(&used, |(pack, filled)| pack.finish(filled.size))?;
        Ok(all)
    }
}

/// Whether a write may begin with this chunk. Chunks that share a page have to be written in one call.
pub fn starts_a_page(at: &Extent) -> bool {
    at.offset.is_multiple_of(PAGE as u64)
}

impl ChunkSink<Error> for NewPacks {
    fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>> {
        if let Some(len) = lens.iter().find(|&&len| !Extent::is_possible(len)) {
            return Err(Error::Invalid(format!("a chunk cannot be stored in {len} bytes")));
        }
        let Fill { packs, current } = &mut *self.fill.lock();
        let mut extents = Vec::with_capacity(lens.len());
        for batch in lens.chunks(BATCH) {
            if packs[0].size >= SMALL {
                *current = (*current + 1) % packs.len();
            }
            let size = &mut packs[*current].size;
            for &len in batch {
                extents.push(Extent::new(self.first + *current as u16, *size, len));
                *size += u64::from(len);
            }
            *size = size.next_multiple_of(PAGE as u64);
        }
        Ok(extents)
    }

    unsafe fn write(&self, at: &[Extent], mut data: &[u8]) -> Result<()> {
        let parts: Vec<_> = at.iter().map_while(|at| data.split_off(..at.len as usize)).collect();
        // SAFETY: the caller vouches for the extents.
        unsafe { self.write_gathered(at, &parts) }
    }

    unsafe fn write_gathered(&self, at: &[Extent], mut data: &[&[u8]]) -> Result<()> {
        for run in at.chunk_by(Extent::precedes) {
            let fits = |parts: &&[&[u8]]| parts.iter().zip(run).all(|(part, at)| part.len() == at.len as usize);
            let parts = data.split_off(..run.len()).filter(fits).filter(|_| starts_a_page(&run[0]));
            let parts = parts.ok_or_else(|| Error::Invalid("the data is not in whole chunks and pages".into()))?;
            let index = usize::from(run[0].segment - self.first);
            let checksums: Vec<_> = run.iter().zip(parts).map(|(at, part)| (at.offset, xxh3_64(part))).collect();
            self.packs[index].write(run[0].offset, parts)?;
            self.fill.lock().packs[index].checksums.extend(checksums);
        }
        Ok(())
    }
}

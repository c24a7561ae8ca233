//! One process's copy on the host of its buffers on one GPU.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Instant;

use gpunap_chunk::{ChunkIndex, ChunkRef, Extent, Fingerprint, SaveSpec, Seed, Transfer};
use gpunap_kernels::Key;
use gpunap_os::threads::{try_in_parallel, workers};

use crate::checked::{self, Checked};
use crate::moves::Progress;
use crate::tier::{self, Adopted};
use crate::{CHUNK, Error, GpuCopier, Pool, Result, Tier, Window, load, save};

/// Chunks that go from one tier to another in one call: 4 MiB.
const BATCH: usize = 64;

/// The chunks in a tier, and which is which.
pub struct HostCopy<T: ?Sized = dyn Tier> {
    index: ChunkIndex,
    seed: Seed,
    /// The save that it holds. 0 is none.
    generation: u64,
    /// Whether any chunk may have been copied without a fingerprint.
    has_unscanned: bool,
    /// Chunks that have left the index, and that whoever was given its files may still read.
    retired: Vec<ChunkRef>,
    /// Whether it has offered the chunks of its last save to other pools.
    is_offered: bool,
    /// Where the chunks lie.
    pub tier: T,
}

impl<T: Tier> HostCopy<T> {
    /// An empty copy.
    pub fn new(tier: T) -> Self {
        let (index, seed, retired) = Default::default();
        Self { index, seed, generation: 0, has_unscanned: false, retired, is_offered: false, tier }
    }
}

impl<T: Tier + ?Sized> HostCopy<T> {
    /// Its chunks, with the tier as their source.
    pub fn index(&self) -> &ChunkIndex {
        &self.index
    }

    /// Whether it holds this save of the process with this seed.
    pub fn holds(&self, seed: &Seed, generation: u64) -> bool {
        (&self.seed, self.generation) == (seed, generation)
    }

    /// What [`HostCopy::adopt`] opens in another process, unless it lies in private memory.
    pub fn files(&self) -> Result<Option<[File; 2]>> {
        Ok(self.tier.files(&self.index)?)
    }

    /// Forgets every chunk, but leaves its files as they are until the next save or [`Self::clear`].
    pub fn retire(&mut self) {
        self.generation = 0;
        self.retired.extend(std::mem::take(&mut self.index).buffers.into_values().flatten());
    }

    /// Forgets every chunk. The tier keeps its size.
    pub fn clear(&mut self) {
        self.retire();
        self.release_retired();
    }

    /// Frees the chunks that have left the index. Nobody may be reading its files.
    pub fn release_retired(&mut self) {
        self.tier.release(&std::mem::take(&mut self.retired));
    }
}

impl HostCopy<Pool> {
    /// Whether its heap has other pools.
    pub fn has_neighbours(&self) -> bool {
        self.tier.heap.ledger().has_others()
    }

    /// Lets the other pools in its heap find its chunks. Their bytes must be what their fingerprints say.
    pub fn offer(&mut self) {
        if !self.is_offered && self.generation != 0 {
            self.list();
        }
    }

    /// Takes equal chunks that other pools have offered in place of its own, which it retires, and publishes that. If
    /// `confirm` then succeeds, it offers the rest. Pools take turns at this, so those that were saved at the same time
    /// end up sharing too.
    pub fn share<E: From<gpunap_chunk::Error>>(
        &mut self,
        since: Listings,
        confirm: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let heap = self.tier.heap.clone();
        if !self.has_neighbours() {
            self.is_offered = false;
            return confirm();
        }
        let _turn = heap.turn();
        // The save has looked for the chunks that it copied, and earlier turns for those that were offered.
        if !self.is_offered || self.listings() != since {
            self.merge()?;
        }
        confirm()?;
        self.list();
        Ok(())
    }

    /// A value that changes whenever a pool in its heap offers a chunk.
    pub fn listings(&self) -> Listings {
        Listings(self.tier.heap.listing().added())
    }

    fn merge(&mut self) -> gpunap_chunk::Result<()> {
        let before = self.retired.len();
        for chunks in self.index.buffers.values_mut().flat_map(|chunks| chunks.chunks_mut(crate::GROUP)) {
            let listing = self.tier.heap.listing();
            let twins: Vec<&mut ChunkRef> = chunks.iter_mut().filter(|chunk| listing.has_twin(chunk)).collect();
            drop(listing);
            let found = self.tier.find(&twins.iter().map(|chunk| chunk.fingerprint).collect::<Vec<_>>());
            for (chunk, at) in twins.into_iter().zip(found).filter(|(_, at)| at.is_some()) {
                self.retired.push(std::mem::replace(chunk, ChunkRef { at, ..*chunk }));
            }
        }
        if self.retired.len() > before { self.tier.publish(&self.index) } else { Ok(()) }
    }

    fn list(&mut self) {
        let groups = self.index.buffers.values().flat_map(|chunks| chunks.chunks(crate::GROUP));
        groups.for_each(|chunks| self.tier.heap.listing().add(chunks));
        self.is_offered = true;
    }
}

/// See [`HostCopy::listings`].
#[derive(Clone, Copy, PartialEq)]
pub struct Listings(u64);

impl HostCopy {
    /// Opens another process's copy from its [`files`](Self::files). Nothing can be saved into it.
    pub fn adopt(descriptors: &[impl AsFd], seed: Seed) -> Result<Box<Self>> {
        Ok(match tier::adopt(descriptors)? {
            (Adopted::Pool(pool), index) => Box::new(HostCopy { index, seed, ..HostCopy::new(pool) }),
            (Adopted::Disk(file), index) => Box::new(HostCopy { index, seed, ..HostCopy::new(file) }),
        })
    }

    /// Its tier, for a reader that has no GPU to check the chunks with.
    pub fn checked(&self) -> Checked<'_> {
        Checked::new(&self.index, &self.tier, Key::new(&self.seed))
    }

    /// The size of its chunks as they are stored.
    pub fn stored_bytes(&self) -> u64 {
        self.index.extents().map(|at| u64::from(at.len)).sum()
    }

    /// Brings the copy up to date with the buffers of `spec`, which `window` shows. After a failure it is
    /// [retired](Self::retire).
    pub fn save(
        &mut self,
        copier: &GpuCopier,
        spec: &SaveSpec,
        window: &mut Window,
        progress: Progress,
    ) -> Result<Transfer> {
        let started = Instant::now();
        let _current = copier.enter()?;
        let has_baseline = self.holds(&spec.seed, spec.generation.wrapping_sub(1));
        if self.seed != spec.seed {
            self.retire();
            self.seed = spec.seed;
        }
        self.release_retired();
        self.generation = 0;
        self.has_unscanned |= spec.method.skips_scans();
        self.tier.expect(window.bytes());
        let saved = save::save(copier, (&mut self.index, &self.tier), spec, has_baseline, window, progress);
        let saved = saved.and_then(|report| Ok(self.tier.flush().map(|()| report)?));
        let report = saved.inspect_err(|_| self.retire())?;
        self.generation = spec.generation;
        Ok(Transfer { host_bytes: self.tier.host_bytes(), seconds: started.elapsed().as_secs_f64(), ..report })
    }

    /// The same save in another tier, which must be empty. This one stays as it is, and the GPU is not needed.
    pub fn copy_to<T: Tier>(&self, mut tier: T, progress: Progress) -> Result<(HostCopy<T>, Transfer)> {
        let started = Instant::now();
        let from: Vec<Extent> = self.index.extents().collect();
        let tracked_bytes = self.index.buffers.values().map(|chunks| chunks.len() as u64 * CHUNK).sum();
        let (moved_bytes, link_bytes) = (from.len() as u64 * CHUNK, self.stored_bytes());
        tier.expect(link_bytes);
        let to = tier.reserve(&from.iter().map(|at| at.len).collect::<Vec<_>>())?;
        try_in_parallel(from.chunks(BATCH).zip(to.chunks(BATCH)).collect(), workers(), |scratch, (from, to)| {
            // SAFETY: the extents have just been reserved, and each is in one batch.
            unsafe { gpunap_chunk::copy((&self.tier, from), (&tier, to), scratch) }?;
            progress(from.len() as u64 * CHUNK);
            Ok::<(), Error>(())
        })?;
        tier.flush()?;
        let mut index = self.index.clone();
        self.fingerprint_unscanned(&mut index)?;
        let stored = index.buffers.values_mut().flatten().filter_map(|chunk| chunk.at.as_mut());
        stored.zip(to).for_each(|(at, to)| *at = to);
        tier.publish(&index)?;
        tier.shrink();
        let (zero_bytes, host_bytes, seconds) =
            (tracked_bytes - moved_bytes, tier.host_bytes(), started.elapsed().as_secs_f64());
        progress(zero_bytes);
        let Self { seed, generation, .. } = *self;
        let sizes = Transfer { tracked_bytes, moved_bytes, link_bytes, zero_bytes, ..Transfer::default() };
        let copy = HostCopy { index, seed, generation, ..HostCopy::new(tier) };
        Ok((copy, Transfer { host_bytes, seconds, ..sizes }))
    }

    /// Completes a copy of its index, so that damage in another tier will show.
    fn fingerprint_unscanned(&self, index: &mut ChunkIndex) -> Result<()> {
        let all = index.buffers.values_mut().flatten();
        let mut unscanned: Vec<_> = all.filter(|chunk| chunk.fingerprint == Fingerprint::UNKNOWN).collect();
        let key = Key::new(&self.seed);
        let fill_in = |(): &mut (), batch: &mut [&mut ChunkRef]| {
            for chunk in batch {
                chunk.fingerprint = checked::on_the_host(chunk, &self.tier, &key)?;
            }
            Ok::<(), Error>(())
        };
        try_in_parallel(unscanned.chunks_mut(BATCH).collect(), workers(), fill_in).map(drop)
    }

    /// Fills the buffers that `window` shows. With `check`, every chunk's fingerprint must then be as saved.
    pub fn load(
        &mut self,
        copier: &GpuCopier,
        window: &mut Window,
        check: bool,
        progress: Progress,
    ) -> Result<Transfer> {
        let started = Instant::now();
        let _current = copier.enter()?;
        let will_rescan = check || self.has_unscanned;
        window.stay_open = will_rescan;
        let mut report = load(copier, &self.index, &self.tier, window, progress)?;
        if will_rescan {
            load::rescan(copier, (&mut self.index, &self.tier), &Key::new(&self.seed), window, check, &mut report)?;
            self.is_offered &= !std::mem::take(&mut self.has_unscanned);
        }
        Ok(Transfer { host_bytes: self.tier.host_bytes(), seconds: started.elapsed().as_secs_f64(), ..report })
    }
}

//! One process's copy on the host of its buffers on one GPU.

use std::os::fd::AsFd;
use std::time::Instant;

use gpunap_chunk::{ChunkIndex, Extent, SaveSpec, Seed, Transfer};
use gpunap_kernels::Key;
use gpunap_os::threads::{try_in_parallel, workers};

use crate::moves::Progress;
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
    /// Where the chunks lie.
    pub tier: T,
}

impl<T: Tier> HostCopy<T> {
    /// An empty copy.
    pub fn new(tier: T) -> Self {
        Self { index: ChunkIndex::default(), seed: Seed::default(), generation: 0, has_unscanned: false, tier }
    }
}

impl HostCopy<Pool> {
    /// Opens another process's copy for reading, from its pool's [`descriptors`](Pool::descriptors).
    pub fn adopt(descriptors: &[impl AsFd], seed: Seed) -> Result<Self> {
        let (pool, index) = Pool::adopt(descriptors)?;
        Ok(Self { index, seed, ..Self::new(pool) })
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

    /// Forgets every chunk. The tier keeps its size.
    pub fn clear(&mut self) {
        self.generation = 0;
        std::mem::take(&mut self.index).extents().for_each(|at| self.tier.release(at));
    }
}

impl HostCopy {
    /// Brings the copy up to date with the buffers of `spec`, which `window` shows. After a failure it is empty.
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
            self.clear();
            self.seed = spec.seed;
        }
        self.generation = 0;
        self.has_unscanned |= spec.method.skips_scans();
        self.tier.expect(window.bytes());
        let saved = save::save(copier, (&mut self.index, &self.tier), spec, has_baseline, window, progress);
        let report = saved.inspect_err(|_| self.clear())?;
        self.generation = spec.generation;
        Ok(Transfer { host_bytes: self.tier.host_bytes(), seconds: started.elapsed().as_secs_f64(), ..report })
    }

    /// The same save in another tier, which must be empty. This one stays as it is, and the GPU is not needed.
    pub fn copy_to<T: Tier>(&self, mut tier: T, progress: Progress) -> Result<(HostCopy<T>, Transfer)> {
        let started = Instant::now();
        let from: Vec<Extent> = self.index.extents().collect();
        let tracked_bytes = self.index.buffers.values().map(|chunks| chunks.len() as u64 * CHUNK).sum();
        let moved_bytes = from.len() as u64 * CHUNK;
        tier.expect(moved_bytes);
        let to = tier.reserve(&from.iter().map(|at| at.len).collect::<Vec<_>>())?;
        try_in_parallel(from.chunks(BATCH).zip(to.chunks(BATCH)).collect(), workers(), |scratch, (from, to)| {
            // SAFETY: the extents have just been reserved, and each is in one batch.
            unsafe { gpunap_chunk::copy((&self.tier, from), (&tier, to), scratch) }?;
            progress(from.len() as u64 * CHUNK);
            Ok::<(), Error>(())
        })?;
        let mut index = self.index.clone();
        let stored = index.buffers.values_mut().flatten().filter_map(|chunk| chunk.at.as_mut());
        stored.zip(to).for_each(|(at, to)| *at = Extent { codec: at.codec, ..to });
        tier.publish(&index)?;
        let (zero_bytes, host_bytes, seconds) =
            (tracked_bytes - moved_bytes, tier.host_bytes(), started.elapsed().as_secs_f64());
        progress(zero_bytes);
        let Self { seed, generation, has_unscanned, .. } = *self;
        let report = Transfer { tracked_bytes, moved_bytes, zero_bytes, host_bytes, seconds, ..Transfer::default() };
        Ok((HostCopy { index, seed, generation, has_unscanned, tier }, report))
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
            self.has_unscanned = false;
        }
        Ok(Transfer { host_bytes: self.tier.host_bytes(), seconds: started.elapsed().as_secs_f64(), ..report })
    }
}

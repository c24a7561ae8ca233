//! Looking at chunks on the GPU: their fingerprints, and their lengths when compressed.

use std::time::Instant;

use gpunap_chunk::{Extent, Fingerprint, Transfer};
use gpunap_driver::{DeviceBuffer, Stream};
use gpunap_kernels::{Key, THREADS, Task};

use crate::coded::{self, Tasks};
use crate::copier::Staging;
use crate::moves::saving_blocks;
use crate::{CHUNK, GROUP, GpuCopier, Result};

/// Fingerprints chunks under one key. Only the key lies on the GPU: the kernel reads its list from host memory and
/// writes its results there, so they never queue behind bulk copies. Needs the copier's context current.
pub(crate) struct Scanner<'a> {
    stream: Stream,
    copier: &'a GpuCopier,
    key: &'a Key,
    key_words: DeviceBuffer,
    /// The most chunks in a group.
    capacity: usize,
    /// A group's addresses, then its results; or its tasks.
    memory: Staging,
}

impl<'a> Scanner<'a> {
    /// A scanner for buffers of `size` bytes in all.
    pub(crate) fn new(copier: &'a GpuCopier, key: &'a Key, size: u64) -> Result<Self> {
        let capacity = GROUP.min((size / CHUNK) as usize).next_multiple_of(64);
        let bytes: Vec<u8> = key.words().iter().flat_map(|word| word.to_le_bytes()).collect();
        let spare = copier.spares().keys.pop();
        let key_words = spare.map_or_else(|| DeviceBuffer::new(bytes.len() as u64), Ok)?;
        key_words.write(0, &bytes)?;
        Ok(Self {
            stream: Stream::new()?,
            copier,
            key,
            key_words,
            capacity,
            memory: copier.scratch(capacity * (8 + 32))?,
        })
    }

    /// Leaves its memory to the copier's next scanner. Only if no scan has failed, since that might still be running.
    pub(crate) fn put_by(self) {
        self.copier.put_by(self.memory);
        self.copier.spares().keys.push(self.key_words);
    }

    /// The fingerprints of the chunks at up to a group of addresses.
    pub(crate) fn scan(
        &mut self,
        addresses: impl Iterator<Item = u64>,
        report: &mut Transfer,
    ) -> Result<Vec<Fingerprint>> {
        let started = Instant::now();
        let list = self.memory.start().cast::<u64>();
        let mut count = 0;
        for address in addresses.take(self.capacity) {
            // SAFETY: the list holds a group, and no launch is reading it.
            unsafe { list.add(count).write(address) };
            count += 1;
        }
        if count == 0 {
            return Ok(Vec::new());
        }
        // SAFETY: the results follow the list in the same pinned memory, and are read only after the launch has ended.
        // If the wait fails, the caller drops the scanner, whose stream goes before its memory.
        let sums = unsafe {
            let results = list.add(self.capacity).cast::<[u64; 4]>();
            let args = [list as u64, count as u64, self.key_words.address(), results as u64];
            self.stream.launch(self.copier.fingerprint, count.min(self.blocks()) as u32, THREADS, args)?;
            self.stream.synchronize()?;
            std::slice::from_raw_parts(results, count)
        };
        let fingerprints = sums.iter().map(|&sums| self.key.finish(sums)).collect();
        report.scanned_bytes += count as u64 * CHUNK;
        report.scan_seconds += started.elapsed().as_secs_f64();
        Ok(fingerprints)
    }

    /// The lengths in which the chunks at up to a group of addresses cross the link and are stored.
    pub(crate) fn measure(&mut self, addresses: impl Iterator<Item = u64>, compress: bool) -> Result<Vec<u32>> {
        let Some(kernel) = self.copier.compress.filter(|_| compress && coded::is_trusted()) else {
            return Ok(addresses.map(|_| CHUNK as u32).collect());
        };
        let tasks = addresses.take(self.capacity).map(|from| Task { from, to: 0, len: 0, result: 0 });
        // A block that waited for a multiprocessor would take it from the next moves, and leave the link idle.
        let kernel = (kernel, (self.copier.multiprocessors - saving_blocks(self.copier)).max(1));
        // SAFETY: the memory holds a group's tasks, and no launch is reading it. They write nothing but their results.
        let tasks = unsafe { Tasks::start(kernel, &self.stream, tasks, self.memory.start().cast()) }?;
        self.stream.synchronize()?;
        // SAFETY: the kernel has ended.
        let results = unsafe { tasks.done() }.iter().map(|task| task.result);
        Ok(results.map(|len| if Extent::is_possible(len) { len } else { CHUNK as u32 }).collect())
    }

    /// As many blocks of the fingerprint kernel as the GPU runs at once.
    fn blocks(&self) -> usize {
        2 * self.copier.multiprocessors
    }
}

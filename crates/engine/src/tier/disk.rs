//! Chunks in a file that is read and written, and never mapped.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpunap_chunk::{ChunkSink, ChunkSource, Error, Extent, Result, runs};
use gpunap_os::files::write_all_at;

use super::Tier;
use super::slots::{SLAB, Slots, file_offset, punch};

/// A tier on disk.
pub struct DiskFile {
    file: File,
    slots: Mutex<Slots>,
}

impl DiskFile {
    /// Uses an empty file, which may be open for direct I/O.
    pub fn new(file: File) -> Self {
        Self { file, slots: Mutex::default() }
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ChunkSource for DiskFile {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> Result<()> {
        runs(at)
            .try_for_each(|(run, bytes)| self.file.read_exact_at(&mut out[bytes], file_offset(&run[0])))
            .map_err(|error| Error::Failed(format!("cannot read from the disk: {error}")))
    }
}

impl ChunkSink for DiskFile {
    fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>> {
        let mut slots = self.slots();
        for number in slots.vacancies(slots.shortage(lens).div_ceil(SLAB) as usize)? {
            slots.add(number, SLAB);
        }
        Ok(slots.take(lens))
    }

    unsafe fn write(&self, at: &[Extent], data: &[u8]) -> Result<()> {
        runs(at)
            .try_for_each(|(run, bytes)| self.file.write_all_at(&data[bytes], file_offset(&run[0])))
            .map_err(unwritable)
    }

    unsafe fn write_gathered(&self, at: &[Extent], mut data: &[&[u8]]) -> Result<()> {
        runs(at)
            .try_for_each(|(run, _)| {
                write_all_at(&self.file, data.split_off(..run.len()).unwrap_or_default(), file_offset(&run[0]))
            })
            .map_err(unwritable)
    }
}

fn unwritable(error: std::io::Error) -> Error {
    Error::Failed(format!("cannot write to the disk: {error}"))
}

impl Tier for DiskFile {
    fn host_bytes(&self) -> u64 {
        0
    }

    fn release(&self, at: Extent) {
        self.slots().give(at);
    }

    fn shrink(&mut self) {
        self.slots().trim(0, usize::MAX).into_iter().for_each(|number| punch(&self.file, number));
    }
}

//! Chunks in a file that is read and written, and never mapped. Each starts on a page, for direct I/O.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSink, ChunkSource, Error, Extent, PAGE, PageBuffer, Result};
use gpunap_os::files::write_all_at;

use super::heap::lock;
use super::shared_index::{self, Form};
use super::space::{SLAB, Space, file_offset, punch, vacancies};
use super::{Tier, memory_file};

/// A tier on disk.
pub struct DiskFile {
    file: File,
    space: Mutex<Space>,
    /// For chunks that are not whole pages in memory. There is one for each thread that has needed one.
    buffers: Mutex<Vec<PageBuffer>>,
}

impl DiskFile {
    /// Uses a file, which may be open for direct I/O. What it holds already can only be read.
    pub fn new(file: File) -> Self {
        Self { file, space: Mutex::new(Space::new(PAGE)), buffers: Mutex::default() }
    }

    fn with_buffer<T>(&self, run: &[Extent], work: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut buffer = lock(&self.buffers).pop().unwrap_or_default();
        let outcome = work(buffer.first(run.iter().map(padded).sum()));
        lock(&self.buffers).push(buffer);
        outcome
    }
}

fn unwritable(error: std::io::Error) -> Error {
    Error::Failed(format!("cannot write to the disk: {error}"))
}

fn padded(at: &Extent) -> usize {
    (at.len as usize).next_multiple_of(PAGE)
}

/// Cuts extents into runs that one call can read or write.
fn runs(at: &[Extent]) -> impl Iterator<Item = &[Extent]> {
    at.chunk_by(|at, next| at.segment == next.segment && at.offset + padded(at) as u64 == next.offset)
}

fn is_whole_pages(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(PAGE) && bytes.len().is_multiple_of(PAGE)
}

impl ChunkSource for DiskFile {
    fn read(&self, at: &[Extent], mut out: &mut [u8]) -> Result<()> {
        let mut read_run = |run: &[Extent]| {
            let len = run.iter().map(|at| at.len as usize).sum();
            let (mut out, offset) = (out.split_off_mut(..len).unwrap_or_default(), file_offset(&run[0]));
            if is_whole_pages(out) && run.iter().all(|at| at.len as usize == padded(at)) {
                return self.file.read_exact_at(out, offset);
            }
            self.with_buffer(run, |pages| {
                self.file.read_exact_at(pages, offset)?;
                for at in run {
                    let chunk = out.split_off_mut(..at.len as usize).unwrap_or_default();
                    chunk.copy_from_slice(&pages[(at.offset - run[0].offset) as usize..][..chunk.len()]);
                }
                Ok(())
            })
        };
        runs(at)
            .try_for_each(&mut read_run)
            .map_err(|error| Error::Failed(format!("cannot read from the disk: {error}")))
    }
}

impl ChunkSink for DiskFile {
    fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>> {
        let (mut space, mut taken) = (lock(&self.space), Vec::with_capacity(lens.len()));
        loop {
            space.take(lens, &mut taken);
            match space.needed(&lens[taken.len()..]).div_ceil(SLAB) as usize {
                0 => return Ok(taken),
                count => vacancies(count, |it| !space.has(it))?.into_iter().for_each(|it| space.add(it, SLAB)),
            }
        }
    }

    unsafe fn write(&self, at: &[Extent], mut data: &[u8]) -> Result<()> {
        let chunks: Vec<&[u8]> = at.iter().map(|at| data.split_off(..at.len as usize).unwrap_or_default()).collect();
        // SAFETY: the caller vouches for the extents.
        unsafe { self.write_gathered(at, &chunks) }
    }

    unsafe fn write_gathered(&self, at: &[Extent], mut data: &[&[u8]]) -> Result<()> {
        let mut write_run = |run: &[Extent]| {
            let (chunks, offset) = (data.split_off(..run.len()).unwrap_or_default(), file_offset(&run[0]));
            if chunks.iter().all(|chunk| is_whole_pages(chunk)) {
                return write_all_at(&self.file, chunks, offset);
            }
            self.with_buffer(run, |pages| {
                for (at, chunk) in run.iter().zip(chunks) {
                    pages[(at.offset - run[0].offset) as usize..][..chunk.len()].copy_from_slice(chunk);
                }
                self.file.write_all_at(pages, offset)
            })
        };
        runs(at).try_for_each(&mut write_run).map_err(unwritable)
    }
}

impl Tier for DiskFile {
    fn host_bytes(&self) -> u64 {
        0
    }

    fn takes_compressed(&self) -> bool {
        true
    }

    fn release(&self, chunks: &[ChunkRef]) {
        lock(&self.space).give(&chunks.iter().filter_map(|chunk| chunk.at).collect::<Vec<_>>());
    }

    fn flush(&self) -> Result<()> {
        self.file.sync_data().map_err(unwritable)
    }

    fn files(&self, chunks: &ChunkIndex) -> Result<Option<[File; 2]>> {
        let index = memory_file::plain()?;
        shared_index::write(&index, chunks, Form::OnDisk)?;
        Ok(Some([self.file.try_clone()?, index]))
    }

    fn shrink(&mut self) {
        lock(&self.buffers).clear();
        lock(&self.space).trim(0, usize::MAX).into_iter().for_each(|number| punch(&self.file, number));
    }
}

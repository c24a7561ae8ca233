//! The places that hold a host copy's chunks.

mod disk;
mod heap;
mod ledger;
mod limit;
mod listing;
mod memory_file;
mod pool;
mod shared_index;
mod space;

use std::fs::File;
use std::os::fd::AsFd;

pub use disk::DiskFile;
use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSink, ChunkSource, Extent, Fingerprint, Result};
pub use heap::{Heap, Pinner};
pub use memory_file::has_huge_tmpfs;
pub use pool::Pool;
use shared_index::{Form, Received};
pub use space::SLAB;

/// A place whose chunks are replaced from one save to the next.
pub trait Tier: ChunkSource + ChunkSink + Send {
    /// The host memory that it holds.
    fn host_bytes(&self) -> u64;

    /// Whether it and all its readers can deal with compressed chunks.
    fn takes_compressed(&self) -> bool {
        false
    }

    /// Gets ready for a save of buffers that have so many bytes.
    fn expect(&mut self, _bytes: u64) {}

    /// Those of these chunks that it has already. Each counts as reserved, and must not be written.
    fn find(&self, wanted: &[Fingerprint]) -> Vec<Option<Extent>> {
        vec![None; wanted.len()]
    }

    /// Which of these chunks may be overwritten where they lie, since nobody else has them or will find them.
    fn own(&self, chunks: &[ChunkRef]) -> Vec<bool> {
        vec![true; chunks.len()]
    }

    /// Takes back chunks' extents. Each comes with the fingerprint of what it holds.
    fn release(&self, chunks: &[ChunkRef]);

    /// Is told what a save will have put where, as soon as that is known.
    fn publish(&self, _index: &ChunkIndex) -> Result<()> {
        Ok(())
    }

    /// Fails unless all that has been written is safe there.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// The two files in which another process finds its chunks and their index, unless it is private memory.
    fn files(&self, _index: &ChunkIndex) -> Result<Option<[File; 2]>> {
        Ok(None)
    }

    /// Gives all space that holds no chunk back to the system.
    fn shrink(&mut self);
}

/// A tier of another process's, which can only be read.
pub(crate) enum Adopted {
    Pool(Pool),
    Disk(DiskFile),
}

/// Opens the descriptors of [`Tier::files`].
pub(crate) fn adopt(descriptors: &[impl AsFd]) -> crate::Result<(Adopted, ChunkIndex)> {
    let Received { slabs, index, form, chunks } = shared_index::receive(descriptors)?;
    let tier = match form {
        Form::OnDisk => Adopted::Disk(DiskFile::new(slabs)),
        _ => Adopted::Pool(Pool::adopt(slabs, index, &chunks)?),
    };
    Ok((tier, chunks))
}

//! The places that hold a host copy's chunks.

mod disk;
mod memory_file;
mod pool;
mod shared_index;
mod slots;

pub use disk::DiskFile;
use gpunap_chunk::{ChunkIndex, ChunkSink, ChunkSource, Extent, Result};
pub use memory_file::has_huge_tmpfs;
pub use pool::Pool;
pub use slots::SLAB;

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

    /// Takes back an extent that it has reserved.
    fn release(&self, at: Extent);

    /// Is told what a save will have put where, as soon as that is known.
    fn publish(&self, _index: &ChunkIndex) -> Result<()> {
        Ok(())
    }

    /// Gives all space that holds no chunk back to the system.
    fn shrink(&mut self);
}

//! The on-disk store: a folder of incremental, checksummed snapshots. `docs/format.md` gives the format.
//!
//! A snapshot holds the caller's metadata, a folder of files, and buffers cut into [`CHUNK`]-sized chunks. The caller
//! tags each chunk with a fingerprint, and a chunk whose tag is the same as in the base snapshot is not written again.
//!
//! ```
//! use gpunap_store::{BufferKey, CHUNK, Store, ZERO_TAG};
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let dir = folder.path().join("store");
//! let key = BufferKey { process: 0, id: 7 };
//! let data = vec![42; CHUNK];
//!
//! let writer = Store::open_for_writing(&dir)?;
//! let mut pending = writer.begin()?;
//! let needed = pending.add_buffer(key, vec![ZERO_TAG, [1; 32]])?;
//! assert_eq!(needed, [1]);
//! pending.write_chunks(key, &needed, &data)?;
//! std::fs::write(pending.files_dir().join("core.img"), "registers")?;
//! let id = pending.commit(serde_json::json!({ "step": 100 }))?.id;
//!
//! let snapshot = Store::open(&dir)?.snapshot(id)?;
//! let mut out = vec![0; 2 * CHUNK];
//! snapshot.read_chunks(key, 0..2, &mut out)?;
//! assert_eq!(out[CHUNK..], data);
//! assert!(snapshot.verified_files_dir()?.join("core.img").exists());
//! # Ok(())
//! # }
//! ```

mod base;
mod envelope;
mod error;
mod files;
mod fsutil;
mod layout;
mod manifest;
mod pack;
mod parallel;
mod pending;
mod private;
mod prune;
mod snapshot;
mod store;
mod verify;
mod writer;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use base::Base;
pub use error::{Damage, Error, Result};
pub use manifest::{Sizes, Summary};
pub use pack::PageBuffer;
pub use pending::{Committed, Pending};
pub use prune::Pruned;
pub use snapshot::Snapshot;
pub use store::{SnapshotInfo, Store};
pub use verify::{ChunkCheck, StoredChunk};
pub use writer::Writer;

/// The version of the format that this library writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

/// Bytes in a chunk.
pub const CHUNK: usize = 64 << 10;

/// Chunks that lie side by side on disk: the best size for one call of [`Pending::write_chunks`] or
/// [`Snapshot::read_chunks`].
pub const BATCH: usize = 32;

/// The caller's fingerprint of a chunk. Chunks with equal tags are taken to hold equal bytes.
pub type Tag = [u8; 32];

/// The tag of a chunk of zeros, which is not stored.
pub const ZERO_TAG: Tag = [0; 32];

/// The tag of a chunk without a fingerprint. It matches nothing, so the chunk is always written.
pub const UNKNOWN_TAG: Tag = [0xFF; 32];

/// Names a buffer across the snapshots of a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BufferKey {
    /// The number of the process within the job.
    pub process: u32,
    /// The number of the buffer within the process.
    pub id: u64,
}

impl fmt::Display for BufferKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "buffer {} of process {}", self.id, self.process)
    }
}

/// The bytes in so many chunks.
fn chunk_bytes(chunks: u32) -> u64 {
    u64::from(chunks) * CHUNK as u64
}

//! The on-disk store: a folder of incremental, checksummed snapshots. `docs/format.md` gives the format.
//!
//! A snapshot holds the caller's metadata, a folder of files such as CRIU's images, GPU buffers, and saved files of the
//! job. The last two are cut into chunks, and a chunk that the base snapshot has is not written again.
//!
//! ```
//! use gpunap_store::Store;
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let [dir, database, copy] = ["store", "metrics.db", "copy"].map(|name| folder.path().join(name));
//! # std::fs::write(&database, "rows")?;
//! let writer = Store::open_for_writing(&dir)?;
//! let pending = writer.begin()?;
//! pending.add_file("database", &std::fs::File::open(&database)?)?;
//! std::fs::write(pending.files_dir().join("core.img"), "registers")?;
//! let id = pending.commit(serde_json::json!({ "step": 100 }))?.id;
//!
//! let snapshot = Store::open(&dir)?.snapshot(id)?;
//! snapshot.extract_file("database", &std::fs::File::create(&copy)?)?;
//! assert_eq!(std::fs::read(&copy)?, b"rows");
//! assert!(snapshot.verified_files_dir()?.join("core.img").exists());
//! # Ok(())
//! # }
//! ```

mod base;
mod buffers;
mod capture;
mod contents;
mod envelope;
mod error;
mod extract;
mod files;
mod fsutil;
mod layout;
mod manifest;
mod new_packs;
mod pack;
mod parallel;
mod pending;
mod private;
mod prune;
mod scan;
mod snapshot;
mod store;
mod verify;
mod writer;

pub use base::Base;
pub use buffers::Buffers;
pub use capture::Saved;
pub use contents::{Origin, Part, Unread};
pub use error::{BufferKey, Damage, Error, Result};
pub use gpunap_chunk::{CHUNK, PageBuffer};
pub use manifest::{Sizes, Summary};
pub use pending::{Committed, Pending};
pub use prune::Pruned;
pub use snapshot::Snapshot;
pub use store::{SnapshotInfo, Store};
pub use verify::{ChunkCheck, StoredChunk};
pub use writer::{SupervisorLock, Writer};

/// The version of the format that this library writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;

/// Chunks that lie side by side on disk: the best size for one read.
pub const BATCH: usize = 32;

/// The bytes in so many chunks.
fn chunk_bytes(chunks: u32) -> u64 {
    u64::from(chunks) * CHUNK as u64
}

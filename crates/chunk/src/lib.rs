//! The one model of a chunk, and the one interface for where chunks live. No CUDA and no I/O.
//!
//! A buffer is a row of [`CHUNK`]-sized chunks. A [`ChunkIndex`] gives each a [`Fingerprint`] and, unless it is zeros,
//! an [`Extent`] in some place that holds bytes: a pool in host memory, a file, a snapshot. Such a place is a
//! [`ChunkSource`] for reading and a [`ChunkSink`] for writing, and knows nothing of buffers. The bytes are
//! the chunk's own, or what the [`codec`] has made of them.
//!
//! | From | To | By |
//! |---|---|---|
//! | The GPU | A sink | `gpunap_engine::HostCopy::save` |
//! | A source | The GPU | `gpunap_engine::load` |
//! | A source | A sink | [`copy`] |

pub mod codec;
mod error;
mod fingerprint;
mod index;
mod page;
mod storage;
mod transfer;

pub use codec::GRAIN;
pub use error::{Error, Result};
pub use fingerprint::{Fingerprint, Seed};
pub use index::{ChunkIndex, ChunkRef, Codec, Extent};
pub use page::{PAGE, PageBuffer};
pub use storage::{ChunkSink, ChunkSource, HostAddress, copy, runs};
pub use transfer::{BufferSpec, Bytes, Method, SaveSpec, Transfer};

/// The unit of change detection, copying and storage, in bytes.
pub const CHUNK: usize = 64 << 10;

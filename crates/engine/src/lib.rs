//! The transfer engine: moves the changed chunks of GPU buffers to a host copy, and chunks from anywhere back.
//!
//! It does not know who owns the buffers. It maps them side by side in a [`Window`] of its own, so the same code runs
//! inside an application and in the keeper. A [`GpuCopier`] is one GPU made ready for it. A [`HostCopy`] is one
//! process's data from that GPU, held in a [`Tier`]: a [`Pool`] of host memory, or a [`DiskFile`]. The
//! pools in one [`Heap`] hold equal chunks once.

mod checked;
mod coded;
mod copier;
mod direct;
mod error;
mod host_copy;
mod load;
mod moves;
mod ring;
mod route;
mod save;
mod scanner;
mod tier;
mod window;

pub use checked::Checked;
pub use copier::GpuCopier;
pub use error::{Error, Result};
pub use host_copy::{HostCopy, Listings};
pub use load::load;
pub use moves::Progress;
pub use tier::{DiskFile, Heap, Pinner, Pool, SLAB, Tier, has_huge_tmpfs};
pub use window::Window;

/// [`gpunap_chunk::CHUNK`] as a device size.
pub const CHUNK: u64 = gpunap_chunk::CHUNK as u64;

/// Chunks that are mapped, fingerprinted and planned together, while the group before them moves.
const GROUP: usize = 16 * 1024;

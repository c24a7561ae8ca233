//! The transfer engine: moves the changed chunks of GPU buffers to a host copy, and back.
//!
//! It does not know who owns the buffers. It maps them side by side in a [`Window`] of its own, so the same code runs
//! inside an application and in the keeper. A [`Lane`] is one GPU made ready for it, and a [`Shelf`] is one
//! process's host copy for that GPU.

mod direct;
pub mod host;
mod lane;
mod load;
mod moves;
mod pool;
mod ring;
mod save;
mod shared;
mod shelf;
mod window;

pub use lane::Lane;
pub use load::{load, stream_in};
pub use moves::{Endpoint, Move, Progress};
pub use pool::{Backing, Pool, SLAB};
pub use save::save;
pub use shared::has_huge_tmpfs;
pub use shelf::Shelf;
pub use window::Window;

/// [`gpunap_kernels::CHUNK`] as a device size.
pub const CHUNK: u64 = gpunap_kernels::CHUNK as u64;

/// Chunks that are mapped, fingerprinted and planned together, while the group before them moves.
const GROUP: usize = 16 * 1024;

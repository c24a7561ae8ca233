//! gpunap's GPU kernels as PTX, and CPU twins that give the same values.
//!
//! All parameters are 64-bit. Launch with [`THREADS`] threads per block and any one-dimensional grid.
//!
//! | Kernel | Parameters |
//! |---|---|
//! | `gpunap_fingerprint` | list of chunk addresses, their count, the key's words, four sums per chunk out |
//! | `gpunap_copy` | list of (source, destination) chunk addresses, the count of pairs |
//! | `gpunap_fill` | data, its count of 8-byte words, one seed per chunk (0: leave alone) |
//! | `gpunap_verify` | data, words, seeds (0: expect zeros), a counter of wrong words |
//! | `gpunap_nop` | none |

mod fingerprint;
mod twins;

pub use fingerprint::Key;
pub use gpunap_chunk::{CHUNK, Fingerprint, Seed};
pub use twins::{Fault, Resolve, Twin, pattern, twin};

/// Threads per block that the kernels are written for.
pub const THREADS: u32 = 256;

/// The kernels, for sm_70 and later. The source is `cuda/kernels.cu`.
pub const PTX: &str = include_str!("../cuda/kernels.ptx");

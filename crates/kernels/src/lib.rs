//! gpunap's GPU kernels as PTX, and CPU twins that give the same values.
//!
//! All parameters are 64-bit. Launch with any one-dimensional grid, and [`THREADS`] threads per block, or
//! [`CODEC_THREADS`] for the two kernels of the codec.
//!
//! | Kernel | Parameters |
//! |---|---|
//! | `gpunap_fingerprint` | list of chunk addresses, their count, the key's words, four sums per chunk out |
//! | `gpunap_copy` | list of (source, destination) chunk addresses, the count of pairs |
//! | `gpunap_compress`, `gpunap_decompress` | list of [`Task`]s, their count |
//! | `gpunap_fill`, `gpunap_fill_bf16` | data, its count of 8-byte words, one seed per chunk (0: leave alone) |
//! | `gpunap_verify`, `gpunap_verify_bf16` | data, words, seeds (0: expect zeros), a counter of wrong words |
//! | `gpunap_nop` | none |

mod fingerprint;
mod twins;

pub use fingerprint::Key;
pub use gpunap_chunk::codec::samples::pattern;
pub use gpunap_chunk::{CHUNK, Fingerprint, Seed};
pub use twins::{Fault, Resolve, Twin, twin};

/// Threads per block that the kernels are written for.
pub const THREADS: u32 = 256;

/// Threads per block of `gpunap_compress` and `gpunap_decompress`.
pub const CODEC_THREADS: u32 = 512;

/// One chunk's work for a kernel of the codec. It has succeeded if `result` is `len` afterwards.
///
/// The result of `gpunap_compress` is the compressed length, or [`CHUNK`] for a chunk that has to stay raw. It writes only if
/// that is `len`, so a `len` of 0 only measures. What it writes it decompresses again, and a difference gives [`CHUNK`].
///
/// `gpunap_decompress` writes nothing for damaged bytes, and its result is then 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Task {
    /// The address to read.
    pub from: u64,
    /// The address to write. Both are multiples of 16.
    pub to: u64,
    /// The length of the compressed chunk.
    pub len: u32,
    /// Set by the kernel.
    pub result: u32,
}

/// `gpunap_compress`, which takes longer to compile than all others together. The source is `cuda/compress.cu`.
pub const COMPRESS_PTX: &str = include_str!("../cuda/compress.ptx");

/// The other kernels. All are for sm_70 and later. The source is `cuda/kernels.cu`.
pub const PTX: &str = include_str!("../cuda/kernels.ptx");

//! The limits that keep time, memory and stack bounded on any input. Passing one lowers the tier.

/// Bytes in a fatbin or cubin.
pub const IMAGE_BYTES: usize = 2 << 30;
/// Entries in a fatbin.
pub const FATBIN_ENTRIES: usize = 1024;
/// Bytes of PTX in a module, after decompression.
pub const PTX_BYTES: usize = 256 << 20;
/// Kernels and functions in a module.
pub const FUNCTIONS: usize = 1 << 17;
/// Bytes of PTX in a kernel and the functions that it calls.
pub const KERNEL_BYTES: usize = 8 << 20;
/// Bytes of kernel parameters, which is CUDA's own limit.
pub const PARAM_BYTES: usize = 32764;
/// Depth of `{ }` scopes.
pub const SCOPE_DEPTH: usize = 64;
/// Depth of loops, counted across calls.
pub const LOOP_DEPTH: usize = 10;
/// Depth of calls.
pub const CALL_DEPTH: usize = 8;
/// Depth of a symbolic expression.
pub const EXPRESSION_DEPTH: u32 = 48;
/// Steps of analysis for one kernel. A step is about one instruction or one term of a polynomial.
pub const STEPS: u64 = 4_000_000;
/// Writes that one fill reports.
pub const WRITES: usize = 512;
/// Arithmetic operations in one fill.
pub const OPERATIONS: usize = 4096;
/// Gaps shorter than this many bytes may be reported as written.
pub const GAP_BYTES: u64 = 4096;
/// Ranges that `explain` lists; beyond it, the smallest gaps are closed.
pub const EXPLAINED_RANGES: u64 = 1 << 20;

/// The largest extent of a grid, and of a block, along one axis.
pub(crate) const MAX_GRID: u32 = i32::MAX as u32;
pub(crate) const MAX_BLOCK: u32 = 1024;

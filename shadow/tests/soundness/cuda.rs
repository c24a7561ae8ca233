//! Generators for the kernels of `indexing.cu`, `loops.cu`, `cooperative.cu` and `calls.cu`.

use crate::case::{Case, float, pair};
use crate::corpus::Class::{Affine, General};
use crate::corpus::Entry;

/// Enough four-byte elements to cross a chunk boundary or two.
pub const LONG: i64 = 24_000;

/// An element count with one thread for each.
pub fn elements(c: &mut Case, most: i64) -> i64 {
    let n = c.count(most);
    c.cover([n]);
    n
}

/// Rows and columns with one thread for each element.
fn rectangle(c: &mut Case) -> (i64, i64) {
    let (rows, columns) = (c.count(70), c.size(150));
    c.cover([columns, rows]);
    (rows, columns)
}

/// `(out, n, stride)` for a store to `out[i * stride]`.
fn strided(c: &mut Case) -> Vec<i64> {
    let n = elements(c, 200);
    let (out, stride) = c.matrix(n, 1, 4);
    vec![out, n, stride]
}

/// `(out, in, rows, columns, leading)`, where `out` has the shape of the transpose.
pub fn transposed(c: &mut Case, rows: i64, columns: i64) -> Vec<i64> {
    let (out, leading) = c.matrix(columns, rows, 4);
    vec![out, c.floats(rows * columns, 4), rows, columns, leading]
}

/// `(out, in, columns, leading)` with a block for each row.
pub fn row_wise(c: &mut Case, sizes: &[i64]) -> Vec<i64> {
    let ((rows, _), columns) = (c.blocks(12, sizes), c.size(512));
    let (out, leading) = c.matrix(rows, columns, 4);
    vec![out, c.floats(rows * columns, 4), columns, leading]
}

/// `(c, a, b, m, n, k, leading)` for tiles of 16 by 16.
pub fn product(c: &mut Case) -> Vec<i64> {
    let (m, n, k) = (c.size(50), c.size(40), c.count(40));
    c.tile([n, m], [16, 16]);
    let (out, leading) = c.matrix(m, n, 4);
    vec![out, c.floats(m * k, 4), c.floats(k * n, 4), m, n, k, leading]
}

/// `(out, each, spacing)`, where every thread writes a run of its own.
fn runs(c: &mut Case) -> Vec<i64> {
    let ([threads], each) = (c.threads(60), c.count(40));
    let (out, spacing) = c.matrix(threads, each, 4);
    vec![out, each, spacing]
}

pub const INDEXING: &[Entry] = &[
    ("fill", Affine, |c| {
        let [threads] = c.threads(LONG);
        vec![c.array(threads, 4), c.between(-9, 9)]
    }),
    ("saxpy", Affine, |c| {
        let n = elements(c, LONG);
        vec![n, float(1.5), c.floats(n, 4), c.floats(n, 4)]
    }),
    ("strided", Affine, strided),
    ("window", Affine, |c| {
        let high = elements(c, 300);
        let (out, stride) = c.matrix(high, 1, 2);
        vec![out, c.between(-5, high + 2), high, stride]
    }),
    ("reverse", Affine, |c| {
        let n = elements(c, LONG);
        vec![c.array(n, 8), c.array(n, 8), n]
    }),
    ("backwards", Affine, |c| {
        let n = elements(c, 200);
        let (out, stride) = c.matrix(n, 1, 4);
        vec![out + 4 * (n - 1) * stride, n, -stride]
    }),
    ("split_words", Affine, |c| {
        let n = elements(c, LONG);
        vec![c.array(n, 2), c.array(n, 2), c.array(n, 4), n]
    }),
    ("vector_store", Affine, |c| {
        let n = elements(c, LONG);
        vec![c.array(n, 16), n, float(2.5)]
    }),
    ("to_half", Affine, |c| {
        let n = elements(c, LONG);
        vec![c.array(n, 4), c.floats(n, 8), n]
    }),
    ("pitched", Affine, |c| {
        let (rows, columns) = rectangle(c);
        let (out, leading) = c.matrix(rows, columns, 4);
        vec![out, 4 * leading, columns, rows]
    }),
    ("volume", Affine, |c| {
        let (nx, ny, nz) = (c.size(30), c.size(12), c.size(9));
        c.cover([nx, ny, nz]);
        let row = c.stride(ny * nz, 4, nx);
        let (out, plane) = c.matrix(nz, (ny - 1) * row + nx, 4);
        vec![out, nx, ny, nz, row, plane]
    }),
    ("transpose", Affine, |c| {
        let (rows, columns) = rectangle(c);
        transposed(c, rows, columns)
    }),
    ("copy_view", Affine, |c| {
        let (rows, columns) = rectangle(c);
        let (out, leading) = c.matrix(rows, columns, 4);
        vec![pair(rows, columns), c.floats(rows * columns, 4), columns, pair(rows, columns), out, leading]
    }),
    ("record_fields", Affine, |c| {
        let n = elements(c, 2000);
        vec![c.array(n, 1008), n]
    }),
    ("diagonal", Affine, |c| {
        let n = elements(c, 200);
        let leading = c.stride(n, 8, n);
        vec![c.array(n * leading, 8), n, leading]
    }),
    ("last_thread", Affine, strided),
    ("optional_output", Affine, |c| {
        let (n, keep) = (elements(c, LONG), c.between(0, 1));
        vec![c.array(n, 4), if keep == 1 { c.array(n, 4) } else { 0 }, n, keep]
    }),
    ("gather", Affine, |c| {
        let n = elements(c, LONG);
        vec![c.array(n, 4), c.array(500, 4), c.indexes(n, 0, 499), n]
    }),
    ("streaming_store", Affine, |c| {
        let n = elements(c, LONG);
        vec![c.array(n, 8), n]
    }),
];

/// `(out, n)` for a loop that any number of threads can share.
fn shared_loop(c: &mut Case) -> Vec<i64> {
    let (_, n) = (c.threads::<1>(3000), c.count(3 * LONG));
    vec![c.array((n + 3) / 4, 16), n]
}

pub const LOOPS: &[Entry] = &[
    ("grid_stride", Affine, shared_loop),
    ("grid_stride_wide", Affine, |c| {
        let (_, n) = (c.threads::<1>(100), c.count(400));
        let (out, stride) = c.matrix(n, 1, 8);
        vec![out, n, stride]
    }),
    ("grid_stride_2d", Affine, |c| {
        let (_, rows, columns) = (c.threads::<2>(40), c.count(70), c.size(300));
        let (out, leading) = c.matrix(rows, columns, 4);
        vec![out, columns, rows, leading]
    }),
    ("counted", Affine, runs),
    ("row_per_block", Affine, |c| {
        let ((rows, _), columns) = (c.blocks(30, &[1, 32, 100, 256]), c.count(1500));
        let (out, leading) = c.matrix(rows, columns, 4);
        vec![out, columns, leading]
    }),
    ("nested", Affine, |c| {
        let ([threads], planes, rows) = (c.threads(100), c.count(7), c.size(11));
        let row = c.stride(planes.max(1) * rows, 4, threads);
        let (out, plane) = c.matrix(planes, (rows - 1) * row + threads, 4);
        vec![out, planes, rows, plane, row]
    }),
    ("countdown", Affine, |c| {
        let ([threads], n) = (c.threads(300), c.count(50));
        let (out, leading) = c.matrix(n, threads, 4);
        vec![out, n, leading]
    }),
    ("pointer_walk", Affine, |c| {
        let (_, n) = (c.blocks(1, &[1, 32, 100, 256]), c.count(2 * LONG));
        let begin = c.array(n, 8);
        vec![begin, begin + 8 * n]
    }),
    ("vectors_and_tail", Affine, shared_loop),
    ("four_per_thread", Affine, |c| {
        let ((_, block), n) = (c.blocks(1, &[32, 100, 256]), c.count(2 * LONG));
        c.tile([n], [4 * block]);
        vec![c.array(n, 4), c.floats(n, 4), n]
    }),
    ("triangle", General, |c| {
        let n = elements(c, 120);
        let (out, leading) = c.matrix(n, n, 4);
        vec![out, n, leading]
    }),
    ("doubling", General, shared_loop),
    ("copy_until_zero", General, |c| {
        let ([threads], limit) = (c.threads(100), c.count(400));
        vec![c.array(threads * limit, 1), c.array(threads * limit, 1), limit]
    }),
    ("after_loop", General, |c| {
        let ((_, threads), limit) = (c.blocks(1, &[1, 32, 100]), c.count(60));
        let (out, stride) = c.matrix(limit + 1, 1, 4);
        vec![out, c.array(threads * limit, 1), limit, stride]
    }),
    ("at_least_once", General, |c| {
        let ((_, threads), n) = (c.blocks(2, &[1, 32, 100]), c.count(300));
        let (out, stride) = c.matrix(n.max(threads), 1, 4);
        vec![out, n, stride]
    }),
    ("ping_pong", General, |c| {
        let [threads] = c.threads(2000);
        vec![c.array(threads, 4), c.array(threads, 4), c.count(9)]
    }),
];

const WHOLE_WARPS: &[i64] = &[32, 64, 128, 256];

pub const COOPERATIVE: &[Entry] = &[
    ("tree_sum", Affine, |c| {
        let (blocks, size) = c.blocks(24, WHOLE_WARPS);
        let ((out, stride), n) = (c.matrix(blocks, 1, 4), c.between(0, blocks * size));
        c.shared = 4 * size as u32;
        vec![out, c.array(n, 4), n, stride]
    }),
    ("atomic_total", Affine, |c| {
        let (blocks, size) = c.blocks(16, WHOLE_WARPS);
        let n = c.between(1, blocks * size);
        vec![c.floats(1, 4), c.floats(n, 4), n]
    }),
    ("column_counts", Affine, |c| {
        let columns = elements(c, 200);
        c.grid[1] = c.size(5) as u32;
        let (counts, stride) = c.matrix(columns, 1, 8);
        vec![counts, columns, stride]
    }),
    ("swap_loop", Affine, |c| {
        let (blocks, _) = c.blocks(40, &[1, 7, 32]);
        let (cells, stride) = c.matrix(blocks, 1, 4);
        vec![cells, stride]
    }),
    ("histogram", General, |c| {
        let n = elements(c, 3000);
        vec![c.array(256, 4), c.array(n, 1), n]
    }),
    ("softmax", Affine, |c| row_wise(c, WHOLE_WARPS)),
    ("layer_norm", Affine, |c| [row_wise(c, WHOLE_WARPS), vec![c.array(c.grid[0].into(), 8)]].concat()),
    ("transpose_tiled", Affine, |c| {
        let (rows, columns) = (c.size(90), c.size(70));
        c.block = [16, 16, 1];
        c.tile([columns, rows], [16, 16]);
        transposed(c, rows, columns)
    }),
    ("matmul", Affine, |c| {
        c.block = [16, 16, 1];
        product(c)
    }),
    ("stencil_2d", Affine, |c| {
        let (rows, columns) = rectangle(c);
        let (out, leading) = c.matrix(rows, columns, 4);
        vec![out, c.floats(rows * leading, 4), columns, rows, leading]
    }),
    ("stencil_3d", Affine, |c| {
        let (nx, ny, nz) = (c.between(2, 40), c.between(2, 20), c.between(2, 14));
        c.cover([nx - 2, ny - 2]);
        let (out, plane) = c.matrix(nz, nx * ny, 8);
        vec![out, c.floats(nz * plane, 8), nx, ny, nz, plane]
    }),
];

pub const CALLS: &[Entry] = &[
    ("call_stores", Affine, |c| {
        let mut args = strided(c);
        args.insert(1, c.array(args[1], 4));
        args
    }),
    ("call_locates", Affine, |c| {
        let (rows, columns) = c.blocks(40, &[1, 32, 100, 256]);
        let (out, leading) = c.matrix(rows, columns, 4);
        vec![out, leading]
    }),
    ("call_in_call", Affine, runs),
    ("shared_or_global", General, |c| {
        let [threads] = c.threads(LONG / 2);
        vec![c.array(threads, 4), c.between(0, 2)]
    }),
    ("either_buffer", General, |c| {
        let n = elements(c, LONG / 2);
        vec![c.array(n, 4), c.array(n, 4), c.array(n, 4), n]
    }),
    ("many_tensors", General, |c| {
        let sizes = [(); 4].map(|()| c.count(4000));
        c.cover([sizes.into_iter().fold(0, i64::max)]);
        c.grid[1] = c.between(1, 4) as u32;
        [sizes.map(|size| c.array(size, 4)), sizes].concat()
    }),
    ("struct_argument", Affine, |c| {
        let mut args = strided(c);
        args.swap(1, 2);
        args
    }),
    ("pointer_on_stack", General, |c| {
        let ([threads], by) = (c.threads(4000), c.between(-100_000, 100_000));
        vec![c.array(threads, 4) - 4 * by, by]
    }),
    ("indirect_call", General, |c| {
        let [threads] = c.threads(2000);
        vec![c.array(threads + 20_000, 4), c.array(c.grid[0].into(), 4)]
    }),
    ("recursion", General, |c| {
        let nodes = c.count(31);
        let (out, stride) = c.matrix(nodes, 1, 4);
        vec![out, nodes, stride]
    }),
];

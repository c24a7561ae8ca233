//! Generators for the Triton kernels.

use crate::case::Case;
use crate::corpus::Class::{Affine, General};
use crate::corpus::Entry;
use crate::cuda::{LONG, product, row_wise, transposed};
use crate::irregular::unflattened;

/// An element count, with a program for every `each`.
fn elements(c: &mut Case, most: i64, each: i64) -> i64 {
    let n = c.count(most);
    c.tile([n], [each]);
    n
}

/// `(out, rows, columns, leading)` for tiles of 16 rows and 32 columns.
fn tiled(c: &mut Case) -> Vec<i64> {
    let (rows, columns) = (c.count(70), c.size(150));
    c.tile([columns, rows], [32, 16]);
    let (out, leading) = c.matrix(rows, columns, 4);
    vec![out, rows, columns, leading]
}

pub const KERNELS: &[Entry] = &[
    // The next two were compiled for aligned pointers and for counts that are multiples of 16.
    ("add", Affine, |c| {
        let groups = elements(c, LONG / 8, 64);
        vec![c.array(groups, 64), c.floats(groups, 64), c.floats(groups, 64), 16 * groups]
    }),
    ("silu_bf16", Affine, |c| {
        let groups = elements(c, LONG / 8, 64);
        vec![c.array(groups, 32), c.floats(groups, 64), 16 * groups]
    }),
    ("strided_fill", Affine, |c| {
        let n = elements(c, 200, 64);
        let (out, stride) = c.matrix(n, 1, 4);
        vec![out, n, stride]
    }),
    ("tile_fill", Affine, tiled),
    ("block_pointer", Affine, tiled),
    ("tile_transpose", Affine, |c| {
        let (rows, columns) = (c.size(90), c.size(70));
        c.tile([columns, rows], [16, 16]);
        transposed(c, rows, columns)
    }),
    ("persistent", Affine, |c| {
        let (_, n) = (c.blocks(12, &[128]), c.count(2 * LONG));
        vec![c.array(n, 4), n]
    }),
    ("row_softmax", Affine, |c| row_wise(c, &[128])),
    ("row_norm", Affine, |c| [row_wise(c, &[128]), vec![c.array(c.grid[0].into(), 8)]].concat()),
    ("running_sum", Affine, |c| row_wise(c, &[128])),
    ("atomic_columns", Affine, |c| {
        let columns = elements(c, 300, 128);
        c.grid[1] = c.size(5) as u32;
        let (counts, stride) = c.matrix(columns, 1, 8);
        vec![counts, columns, stride]
    }),
    ("matmul_f32", Affine, product),
    ("matmul_f16", General, |c| {
        let args = product(c);
        c.grid = [c.grid[0] * c.grid[1], 1, 1];
        args
    }),
    ("rotate_heads", Affine, |c| {
        let ((tokens, _), heads) = (c.blocks(10, &[128]), c.size(6));
        c.grid[1] = heads as u32;
        let head = c.stride(tokens * heads, 4, 64);
        let token = c.stride(tokens, 4, heads * head);
        vec![c.floats((tokens - 1) * token + (heads - 1) * head + 64, 4), token, head]
    }),
    ("embedding", Affine, |c| {
        let (tokens, _) = c.blocks(40, &[128]);
        let (out, leading) = c.matrix(tokens, 8, 64);
        vec![out, c.floats(50, 512), c.indexes(tokens, 0, 49), 16 * leading]
    }),
    ("unflatten", General, |c| {
        let n = elements(c, 5000, 256);
        unflattened(c, n)
    }),
    ("cache_write", General, |c| {
        let ((tokens, _), slots) = (c.blocks(20, &[128]), c.size(4000));
        vec![c.array(slots, 512), c.floats(tokens, 512), c.indexes(tokens, -1, slots - 1)]
    }),
];

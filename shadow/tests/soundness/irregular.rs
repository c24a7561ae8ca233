//! Generators for the kernels of `irregular.cu`.

use crate::case::{Case, float};
use crate::corpus::Class::{Affine, General};
use crate::corpus::Entry;
use crate::cuda::{LONG, elements};

const WRAP: i64 = 1 << 32;

/// Room for a run of bytes that wraps after `before` of them: at an address, and just under 4 GiB above it.
/// Returns the address and `before`.
fn split_run(c: &mut Case) -> (i64, i64) {
    let [threads] = c.threads(4000);
    let (low, before) = (c.array(threads, 1), c.between(0, 2 * threads));
    c.bytes_at(low + WRAP - before, before);
    (low, before)
}

/// `(out, n, columns, leading)` for a flat index that is split into row and column.
pub fn unflattened(c: &mut Case, n: i64) -> Vec<i64> {
    let columns = c.size(300);
    let (out, leading) = c.matrix(n / columns + 1, columns, 4);
    vec![out, n, columns, leading]
}

pub const KERNELS: &[Entry] = &[
    ("wrap_into_guard", General, |c| {
        let ([threads], n) = (c.threads(8000), c.size(8000));
        vec![c.array(n, 4), WRAP - c.between(0, threads), n]
    }),
    ("wrap_product", General, |c| {
        let ([threads], a, offset) = (c.threads(4000), c.between(1000, 90_000), c.between(0, 50_000));
        let b = (c.between(1, 900) * WRAP + offset) / a + 1;
        vec![c.array(a * b % WRAP + threads, 4), a, b]
    }),
    ("wrap_unsigned", General, |c| {
        let (low, before) = split_run(c);
        vec![low, WRAP - before]
    }),
    ("wrap_signed", General, |c| {
        let (low, before) = split_run(c);
        vec![low + WRAP / 2, WRAP / 2 - before]
    }),
    ("wrap_short", General, |c| {
        let [threads] = c.threads(8000);
        vec![c.array(1 << 16, 4), (c.between(-3, 3) << 16) - c.between(0, 2 * threads)]
    }),
    ("wrap_in_loop", General, |c| {
        let ((_, threads), before, after) = (c.blocks(1, &[1, 32, 100]), c.count(20), c.count(20));
        let (out, stride) = c.matrix(before + after, threads, 4);
        vec![out + 4 * before * stride, WRAP - before, after, stride]
    }),
    ("negative_index", Affine, |c| {
        let total = elements(c, LONG);
        let shift = c.between(0, 2 * total);
        vec![c.array(total, 4) + 4 * shift, shift, total - shift]
    }),
    ("unsigned_guard", General, |c| {
        let (n, shift) = (c.count(100), c.between(-20, 100));
        c.cover([n + shift.max(0)]);
        let (out, stride) = c.matrix(n, 1, 4);
        vec![out, shift, n, stride]
    }),
    ("div_mod", General, |c| {
        let n = elements(c, 5000);
        unflattened(c, n)
    }),
    ("div_mod_constant", General, |c| {
        let n = elements(c, 8000);
        let (out, plane) = c.matrix(3, n / 3 + 1, 4);
        vec![out, n, plane]
    }),
    ("signed_remainder", General, |c| {
        let ([threads], modulus) = (c.threads(300), c.size(40));
        let (out, stride) = c.matrix(2 * modulus, 1, 4);
        vec![out + 4 * modulus * stride, c.between(-9, threads + 9), modulus * c.pick(&[1, 1, -1]), stride]
    }),
    ("ring", General, |c| {
        let ([threads], capacity) = (c.threads(4000), c.size(100_000));
        vec![c.array(capacity, 4), c.pick(&[capacity, 3 * capacity, WRAP]) - c.between(0, threads), capacity]
    }),
    ("swizzle", General, |c| {
        c.threads::<1>(8000);
        vec![c.array(1 << 17, 4), c.size((1 << 17) - 1)]
    }),
    ("overlapping_or", General, |c| {
        c.threads::<1>(8000);
        vec![c.array(1 << 17, 4), c.count((1 << 17) - 1)]
    }),
    ("bit_reverse", General, |c| {
        let (_, bits) = (c.threads::<1>(2000), c.between(1, 19));
        vec![c.array(1 << bits, 4), bits]
    }),
    ("clamped", General, |c| {
        let ([threads], n) = (c.threads(8000), c.size(8000));
        vec![c.array(n, 4), c.between(-n, threads), n]
    }),
    ("quadratic", General, |c| {
        let (blocks, size) = c.blocks(20, &[1, 33, 256, 512]);
        vec![c.array(size * size + blocks, 4)]
    }),
    ("float_index", General, |c| {
        let ([threads], eighths) = (c.threads(2000), c.size(800));
        vec![c.array(threads * eighths / 8 + 2, 4), float(eighths as f32 / 8.0)]
    }),
    ("outside_window", General, |c| {
        let [threads] = c.threads(LONG / 2);
        vec![c.array(threads, 4), c.between(-9, threads), c.between(0, threads + 9)]
    }),
    ("by_case", General, |c| {
        let [threads] = c.threads(3000);
        let far = threads + c.size(200_000);
        vec![c.array(far + 3 * threads, 4), c.between(0, 6), far]
    }),
    ("scatter", General, |c| {
        let (n, reach) = (elements(c, 500), c.size(300_000));
        vec![c.array(2 * reach + 1, 4) + 4 * reach, c.indexes(n, -reach, reach), n]
    }),
    ("compact", General, |c| {
        let (n, used) = (elements(c, 4000), c.count(100_000));
        vec![c.array(used + n, 4), c.values(&[used], 4), c.array(n, 4), n]
    }),
    ("pointer_table", General, |c| {
        let (blocks, size) = c.blocks(8, &[1, 32, 100]);
        let rows: Vec<_> = (0..blocks).map(|_| c.array(size, 4)).collect();
        vec![c.values(&rows, 8)]
    }),
    ("chase", General, |c| {
        c.threads::<1>(64);
        vec![(0..c.count(10)).fold(0, |next, _| c.values(&[next, 0], 8))]
    }),
];

//! Integer and bit operations.

use crate::ir::{Compute, Type};

pub fn logic(name: &str) -> Option<Compute> {
    Some(match name {
        "and" => |_, [a, b, ..]| a & b,
        "or" => |_, [a, b, ..]| a | b,
        "xor" => |_, [a, b, ..]| a ^ b,
        _ => return None,
    })
}

/// The operation for an opcode, its remaining modifiers and its number of sources.
pub fn operation(opcode: &str, variant: &str, sources: usize, saturate: bool) -> Option<Compute> {
    Some(match (opcode, variant, sources) {
        ("add", "", 2) if saturate => |i, [a, b, ..]| i.ty.saturate(i.ty.value(a) + i.ty.value(b)),
        ("sub", "", 2) if saturate => |i, [a, b, ..]| i.ty.saturate(i.ty.value(a) - i.ty.value(b)),
        _ if saturate => return None,
        ("add", "", 2) => |_, [a, b, ..]| a.wrapping_add(b),
        ("sub", "", 2) => |_, [a, b, ..]| a.wrapping_sub(b),
        ("mul", "lo", 2) | ("mad", "lo", 3) => |_, [a, b, c, _]| a.wrapping_mul(b).wrapping_add(c),
        ("mul", "hi", 2) | ("mad", "hi", 3) => |i, [a, b, c, _]| high_product(i.ty, a, b).wrapping_add(c),
        ("mul", "wide", 2) | ("mad", "wide", 3) => {
            |i, [a, b, c, _]| i.ty.extend(a).wrapping_mul(i.ty.extend(b)).wrapping_add(c)
        }
        ("mul24", "lo", 2) | ("mad24", "lo", 3) => |i, [a, b, c, _]| {
            let narrow = Type { bits: 24, ..i.ty };
            narrow.extend(a).wrapping_mul(narrow.extend(b)).wrapping_add(c)
        },
        // PTX leaves division by zero to the machine, and it does not trap.
        ("div", "", 2) => |i, [a, b, ..]| i.ty.value(a).checked_div(i.ty.value(b)).unwrap_or(-1) as u64,
        ("rem", "", 2) => |i, [a, b, ..]| i.ty.value(a).checked_rem(i.ty.value(b)).unwrap_or(-1) as u64,
        ("min", "", 2) => |i, [a, b, ..]| relu(i.ty.value(a).min(i.ty.value(b)), i.modes.relu),
        ("max", "", 2) => |i, [a, b, ..]| relu(i.ty.value(a).max(i.ty.value(b)), i.modes.relu),
        ("sad", "", 3) => |i, [a, b, c, _]| (i.ty.value(a).abs_diff(i.ty.value(b)) as u64).wrapping_add(c),
        ("abs", "", 1) => |i, [a, ..]| i.ty.value(a).unsigned_abs() as u64,
        ("neg", "", 1) => |_, [a, ..]| a.wrapping_neg(),
        ("not", "", 1) => |_, [a, ..]| !a,
        ("cnot", "", 1) => |i, [a, ..]| (i.ty.extend(a) == 0).into(),
        ("shl", "", 2) => |_, [a, b, ..]| a.checked_shl(b as u32).unwrap_or(0),
        ("shr", "", 2) => |i, [a, b, ..]| (i.ty.value(a) >> (b as u32).min(64)) as u64,
        ("shf", "l.wrap", 3) => |_, [a, b, c, _]| join(a, b) << (c & 31) >> 32,
        ("shf", "l.clamp", 3) => |_, [a, b, c, _]| join(a, b) << (c as u32).min(32) >> 32,
        ("shf", "r.wrap", 3) => |_, [a, b, c, _]| join(a, b) >> (c & 31),
        ("shf", "r.clamp", 3) => |_, [a, b, c, _]| join(a, b) >> (c as u32).min(32),
        ("popc", "", 1) => |i, [a, ..]| i.ty.extend(a).count_ones().into(),
        ("clz", "", 1) => |i, [a, ..]| (i.ty.extend(a).leading_zeros() + u32::from(i.ty.bits)).wrapping_sub(64).into(),
        ("brev", "", 1) => |i, [a, ..]| a.reverse_bits() >> (64 - i.ty.bits),
        ("bfind", "", 1) => |i, [a, ..]| top_bit(i.ty, a).unwrap_or(u64::MAX),
        ("bfind", "shiftamt", 1) => |i, [a, ..]| top_bit(i.ty, a).map_or(u64::MAX, |at| u64::from(i.ty.bits) - 1 - at),
        ("bfe", "", 3) => |i, [a, start, len, _]| extract(i.ty, a, start as u8, len as u8),
        ("bfi", "", 4) => |_, [field, base, start, len]| {
            let shift = |value: u64| value.checked_shl((start as u8).into()).unwrap_or(0);
            let mask = shift(((1u128 << (len as u8).min(64)) - 1) as u64);
            base & !mask | shift(field) & mask
        },
        ("prmt", "", 3) => |_, [a, b, selectors, _]| permute(join(a, b), selectors),
        ("lop3", "", 4) => |_, [a, b, c, table]| {
            let term = |row: u64| [(a, 4), (b, 2), (c, 1)].map(|(x, bit)| if row & bit != 0 { x } else { !x });
            (0..8).filter(|row| table >> row & 1 != 0).map(term).fold(0, |sum, [a, b, c]| sum | a & b & c)
        },
        (_, "", 2) => logic(opcode)?,
        _ => return None,
    })
}

type Terms = fn(Type, [u64; 4]) -> (u64, u64);

/// The two values that an instruction with a carry adds or subtracts.
pub fn carry_terms(opcode: &str, variant: &str, sources: usize) -> Option<Terms> {
    Some(match (opcode, variant, sources) {
        ("add" | "sub", "", 2) => |_, [a, b, ..]| (a, b),
        ("mad", "lo", 3) => |_, [a, b, c, _]| (a.wrapping_mul(b), c),
        ("mad", "hi", 3) => |ty, [a, b, c, _]| (high_product(ty, a, b), c),
        _ => return None,
    })
}

fn relu(value: i128, wanted: bool) -> u64 {
    if wanted && value < 0 { 0 } else { value as u64 }
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.value(a).wrapping_mul(ty.value(b)) >> ty.bits) as u64
}

fn join(low: u64, high: u64) -> u64 {
    high << 32 | low & 0xffff_ffff
}

/// The highest bit that differs from the sign.
fn top_bit(ty: Type, raw: u64) -> Option<u64> {
    let value = ty.value(raw);
    (if value < 0 { !value } else { value }).checked_ilog2().map(u64::from)
}

fn extract(ty: Type, raw: u64, start: u8, len: u8) -> u64 {
    if len == 0 {
        return 0;
    }
    let shifted = (ty.value(raw) >> start.min(64)) as u64;
    Type { bits: len.min(64), ..ty }.extend(shifted)
}

fn permute(bytes: u64, selectors: u64) -> u64 {
    (0..4).fold(0, |result, index| {
        let selector = selectors >> (4 * index);
        let byte = (bytes >> (8 * (selector & 7))) as u8;
        let byte = if selector & 8 != 0 { (byte as i8 >> 7) as u8 } else { byte };
        result | u64::from(byte) << (8 * index)
    })
}

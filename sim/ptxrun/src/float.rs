//! Floating-point operations and conversions. Values are widened to `f64`, which holds every narrower format exactly.

use std::cmp::Ordering;

use crate::ir::{Compute, Inst, Kind, Modes, Round, Type};

/// Bits of the stored fraction, and the exponent's bias.
fn format(ty: Type) -> (i32, i32) {
    match (ty.kind, ty.bits) {
        (Kind::BFloat, _) => (7, 127),
        (_, 16) => (10, 15),
        (_, 32) => (23, 127),
        _ => (52, 1023),
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

pub fn decode(ty: Type, raw: u64) -> f64 {
    match (ty.kind, ty.bits) {
        (Kind::BFloat, _) => f32::from_bits((raw as u32) << 16).into(),
        (_, 16) => {
            let fraction = (raw & 0x3ff) as f64;
            let magnitude = match (raw >> 10 & 31) as i32 {
                0 => fraction * power_of_two(-24),
                31 if fraction == 0.0 => f64::INFINITY,
                31 => f64::NAN,
                exponent => (fraction + 1024.0) * power_of_two(exponent - 25),
            };
            if raw & 0x8000 != 0 { -magnitude } else { magnitude }
        }
        (_, 32) => f32::from_bits(raw as u32).into(),
        _ => f64::from_bits(raw),
    }
}

fn whole(value: f64, round: Round) -> f64 {
    match round {
        Round::Nearest => value.round_ties_even(),
        Round::Zero => value.trunc(),
        Round::Down => value.floor(),
        Round::Up => value.ceil(),
    }
}

pub fn encode(ty: Type, value: f64, round: Round) -> u64 {
    let sign_bit = 1u64 << (ty.bits - 1);
    match ty.bits {
        64 => return value.to_bits(),
        _ if value.is_nan() => return sign_bit - 1,
        32 if round == Round::Nearest => return (value as f32).to_bits().into(),
        _ => {}
    }
    let (fraction_bits, bias) = format(ty);
    let infinity = ((2 * bias + 1) as u64) << fraction_bits;
    let exponent = ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(1 - bias);
    let magnitude = if exponent > bias {
        let outward = if value > 0.0 { Round::Up } else { Round::Down };
        infinity - u64::from(value.is_finite() && round != Round::Nearest && round != outward)
    } else {
        // The leading one of a normal number, and a fraction that rounds up to 2, both carry into the exponent.
        let units = whole(value * power_of_two(fraction_bits - exponent), round).abs() as u64;
        (((exponent + bias - 1) as u64) << fraction_bits) + units
    };
    if value.is_sign_negative() { magnitude | sign_bit } else { magnitude }
}

fn is_subnormal(ty: Type, value: f64) -> bool {
    value != 0.0 && value.abs() < power_of_two(1 - format(ty).1)
}

fn flush(ty: Type, modes: Modes, value: f64) -> f64 {
    if modes.ftz && ty.bits < 64 && is_subnormal(ty, value) { 0f64.copysign(value) } else { value }
}

fn input(ty: Type, modes: Modes, raw: u64) -> f64 {
    flush(ty, modes, decode(ty, raw))
}

fn output(ty: Type, modes: Modes, mut value: f64) -> u64 {
    if modes.sat {
        value = if value > 0.0 { value.min(1.0) } else { 0.0 };
    }
    if modes.relu && value < 0.0 {
        value = 0.0;
    }
    encode(ty, flush(ty, modes, value), modes.round)
}

fn apply(inst: &Inst, [a, b, c, _]: [u64; 4], function: impl Fn(f64, f64, f64) -> f64) -> u64 {
    let half = |shift: u32| {
        let [a, b, c] = [a, b, c].map(|raw| input(inst.ty, inst.modes, raw >> shift));
        output(inst.ty, inst.modes, function(a, b, c))
    };
    if inst.ty.pair { half(0) | half(16) << 16 } else { half(0) }
}

fn fused(inst: &Inst, a: f64, b: f64, c: f64) -> f64 {
    // Rounding to double precision first could land on a tie that the exact sum does not.
    if inst.ty == Type::F32 && inst.modes.round == Round::Nearest {
        return (a as f32).mul_add(b as f32, c as f32).into();
    }
    a.mul_add(b, c)
}

fn extreme(inst: &Inst, a: f64, b: f64, wanted: Ordering) -> f64 {
    match (a.is_nan(), b.is_nan()) {
        (false, false) if a.total_cmp(&b) == wanted => a,
        (false, false) => b,
        _ if inst.modes.keep_nan => f64::NAN,
        (true, _) => b,
        _ => a,
    }
}

/// The operation for an opcode, its remaining modifiers and its number of sources.
pub fn operation(opcode: &str, variant: &str, sources: usize) -> Option<Compute> {
    Some(match (opcode, variant, sources) {
        ("add", "", 2) => |i, x| apply(i, x, |a, b, _| a + b),
        ("sub", "", 2) => |i, x| apply(i, x, |a, b, _| a - b),
        ("mul", "", 2) => |i, x| apply(i, x, |a, b, _| a * b),
        ("div", "", 2) => |i, x| apply(i, x, |a, b, _| a / b),
        ("fma" | "mad", "", 3) => |i, x| apply(i, x, |a, b, c| fused(i, a, b, c)),
        ("min", "", 2) => |i, x| apply(i, x, |a, b, _| extreme(i, a, b, Ordering::Less)),
        ("max", "", 2) => |i, x| apply(i, x, |a, b, _| extreme(i, a, b, Ordering::Greater)),
        ("copysign", "", 2) => |i, x| apply(i, x, |a, b, _| b.copysign(a)),
        ("abs", "", 1) => |i, x| apply(i, x, |a, _, _| a.abs()),
        ("neg", "", 1) => |i, x| apply(i, x, |a, _, _| -a),
        ("rcp", "", 1) => |i, x| apply(i, x, |a, _, _| a.recip()),
        ("sqrt", "", 1) => |i, x| apply(i, x, |a, _, _| a.sqrt()),
        ("rsqrt", "", 1) => |i, x| apply(i, x, |a, _, _| a.sqrt().recip()),
        ("sin", "", 1) => |i, x| apply(i, x, |a, _, _| a.sin()),
        ("cos", "", 1) => |i, x| apply(i, x, |a, _, _| a.cos()),
        ("tanh", "", 1) => |i, x| apply(i, x, |a, _, _| a.tanh()),
        ("ex2", "", 1) => |i, x| apply(i, x, |a, _, _| a.exp2()),
        ("lg2", "", 1) => |i, x| apply(i, x, |a, _, _| a.log2()),
        ("testp", "finite", 1) => |i, [a, ..]| decode(i.ty, a).is_finite().into(),
        ("testp", "infinite", 1) => |i, [a, ..]| decode(i.ty, a).is_infinite().into(),
        ("testp", "number", 1) => |i, [a, ..]| (!decode(i.ty, a).is_nan()).into(),
        ("testp", "notanumber", 1) => |i, [a, ..]| decode(i.ty, a).is_nan().into(),
        ("testp", "subnormal", 1) => |i, [a, ..]| is_subnormal(i.ty, decode(i.ty, a)).into(),
        _ => return None,
    })
}

/// Compares two integers or two floats.
pub fn compare(ty: Type, modes: Modes, a: u64, b: u64) -> Option<Ordering> {
    if ty.is_float() {
        input(ty, modes, a).partial_cmp(&input(ty, modes, b))
    } else {
        Some(ty.value(a).cmp(&ty.value(b)))
    }
}

/// `cvt` of one value.
pub fn convert(to: Type, from: Type, modes: Modes, raw: u64) -> u64 {
    if from.is_float() {
        let value = input(from, modes, raw);
        let value = if modes.integral { whole(value, modes.round) } else { value };
        return if to.is_float() { output(to, modes, value) } else { to.saturate(value as i128) };
    }
    let value = from.value(raw);
    if to.is_float() {
        output(to, modes, round_integer(value, format(to).0 as u32 + 1, modes.round) as f64)
    } else if modes.sat {
        to.saturate(value)
    } else {
        to.extend(value as u64)
    }
}

/// Rounds to `digits` significant bits, so that the way through `f64` does not round a second time.
fn round_integer(value: i128, digits: u32, round: Round) -> i128 {
    let unit = 1 << (128 - value.unsigned_abs().leading_zeros()).saturating_sub(digits);
    let (units, rest) = (value.div_euclid(unit), value.rem_euclid(unit));
    let up = match round {
        Round::Nearest => 2 * rest + (units & 1) > unit,
        Round::Zero => value < 0,
        Round::Down => false,
        Round::Up => true,
    };
    (units + i128::from(up && rest != 0)) * unit
}

//! Bit operations, turned into arithmetic where the operands allow it. Results are modulo `2^bits`.

use super::{Atom, Poly, Terms};
use crate::op::Op;

/// The most runs of ones in a mask that is turned into a sum of fields.
const RUNS: u32 = 4;

fn ones(bits: u32) -> u128 {
    (1 << bits) - 1
}

impl Terms {
    /// The `len` bits of `poly` from bit `from` up.
    pub fn field(&mut self, poly: Poly, from: u32, len: u32) -> Poly {
        let shifted = self.div_by(poly, 1 << from);
        self.rem_by(shifted, 1 << len)
    }

    /// `and`, `or` or `xor`.
    pub fn bitwise(&mut self, op: Op, a: Poly, b: Poly, bits: u32) -> Poly {
        let (a, b) = if self.as_constant(a).is_some() { (b, a) } else { (a, b) };
        let constant = self.as_constant(b).map(|value| value as u128 & ones(bits));
        if self.traits(a).opaque && op == Op::And && constant.is_some_and(|mask| mask >> 16 == ones(48)) {
            // Aligning a pointer keeps it in its space.
            return self.opaque(self.origin(a));
        }
        let both = match constant {
            _ if self.info(a).mask & self.info(b).mask & ones(bits) == 0 => Some(Poly::ZERO),
            _ if self.traits(a).opaque || self.traits(b).opaque => return self.blur(a, b),
            Some(mask) => self.masked(a, mask, bits),
            None => None,
        };
        match both {
            Some(both) if op == Op::And => both,
            Some(both) => {
                let sum = self.add(a, b);
                self.add_scaled(sum, if op == Op::Or { -1 } else { -2 }, both)
            }
            None => {
                let (a, b) = (self.wrap(a, bits, true), self.wrap(b, bits, true));
                self.apply(op, a, b)
            }
        }
    }

    /// `poly & mask` as a sum of fields.
    fn masked(&mut self, poly: Poly, mut mask: u128, bits: u32) -> Option<Poly> {
        if let Some(value) = self.as_constant(poly) {
            return Some(self.constant(value & mask as i128));
        }
        let possible = self.info(poly).mask & ones(bits);
        if possible & !mask == 0 {
            return Some(poly);
        }
        if (mask & !(mask << 1)).count_ones() > RUNS {
            return None;
        }
        let mut sum = Poly::ZERO;
        while mask & possible != 0 {
            let from = mask.trailing_zeros();
            let len = (mask >> from).trailing_ones();
            mask &= !ones(from + len);
            if possible >> from & ones(len) != 0 {
                let field = if from + len == bits { self.div_by(poly, 1 << from) } else { self.field(poly, from, len) };
                sum = self.add_scaled(sum, 1 << from, field);
            }
        }
        Some(sum)
    }

    /// `2^amount` for a shift, which PTX clamps to the width.
    fn shift_factor(&mut self, amount: Poly, bits: u32) -> Poly {
        let (amount, most) = (self.wrap(amount, 32, false), self.constant(bits.into()));
        let amount = self.apply(Op::Min, amount, most);
        self.apply(Op::Pow2, amount, Poly::ZERO)
    }

    pub fn shift_left(&mut self, poly: Poly, amount: Poly, bits: u32) -> Poly {
        let factor = self.shift_factor(amount, bits);
        self.mul(poly, factor)
    }

    pub fn shift_right(&mut self, poly: Poly, amount: Poly, bits: u32, signed: bool) -> Poly {
        if self.as_constant(amount) == Some(32) && bits == 64 && !self.traits(poly).varies {
            // Two 32-bit members of a struct, loaded as one.
            let high = self.div_by(poly, 1 << 32);
            return self.wrap(high, 32, signed);
        }
        let (value, factor) = (self.wrap(poly, bits, signed), self.shift_factor(amount, bits));
        let shifted = self.apply(Op::Div, value, factor);
        if self.as_constant(amount) != Some(i128::from(bits) - 1) {
            return shifted;
        }
        // The sign bit, with which signed division rounds towards zero.
        let natural = self.wrap(poly, bits, true);
        self.usually(natural, Poly::ZERO, shifted)
    }

    /// PTX's `bfe`, for a field that lies inside the register.
    pub fn extract_field(&mut self, poly: Poly, from: u32, len: u32, signed: bool) -> Poly {
        let field = self.field(poly, from, len);
        if !signed || len == 0 {
            return field;
        }
        let sign = self.field(poly, from + len - 1, 1);
        let exact = self.add_scaled(field, -1 << len, sign);
        if from + len <= 12 {
            return exact;
        }
        // A high bit of an index is the sign of a multiple of it.
        let natural = self.scale(sign, -1);
        let then = self.field(poly, from, len - 1);
        self.usually(natural, then, exact)
    }

    /// `poly` cut to `bits` bits. Part of a parameter becomes a parameter, as the rest may be another member.
    pub fn truncate(&mut self, poly: Poly, bits: u32) -> Poly {
        match self.as_atom(poly) {
            Some(Atom::Param { offset, bytes }) => {
                self.atom(Atom::Param { offset, bytes: bytes.min(bits as usize / 8) })
            }
            _ => self.reduce(poly, bits),
        }
    }
}

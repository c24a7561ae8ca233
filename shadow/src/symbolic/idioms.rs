//! Longer sequences that compilers emit for a simple quotient.

use super::{Atom, Cond, Interval, Lit, Poly, Terms};
use crate::op::Op;

impl Terms {
    fn as_quotient(&self, poly: Poly) -> Option<(Poly, Poly)> {
        if let Atom::Apply(Op::Div, dividend, divisor) = self.as_atom(poly)? { Some((dividend, divisor)) } else { None }
    }

    /// A 64-bit division is done in 32 bits when both operands fit. Either way the result is `wide`.
    pub(super) fn is_division_shortcut(&mut self, lit: Lit, narrow: Poly, wide: Poly) -> bool {
        let Some((a, b)) = self.as_quotient(wide) else { return false };
        if [a, b].iter().any(|&operand| !Interval::of_bits(64, false).contains(self.range(operand))) {
            return false;
        }
        let [low_a, low_b] = [a, b].map(|operand| self.wrap(operand, 32, false));
        let quotient = self.apply(Op::Div, low_a, low_b);
        let (either, high) = (self.bitwise(Op::Or, a, b, 64), self.constant(-1 << 32));
        let high_bits = self.bitwise(Op::And, either, high, 64);
        self.wrap(quotient, 32, false) == narrow && self.zero(high_bits, 64) == lit
    }

    /// `a + b` in `bits` bits, seeing the idioms that end in an addition.
    pub fn add_registers(&mut self, a: Poly, b: Poly, bits: u32) -> Poly {
        let idiom = self.wide_reciprocal(a, b, bits).or_else(|| self.ceiling_division(a, b, bits));
        idiom.unwrap_or_else(|| self.add(a, b))
    }

    /// `mul.hi(x, m) + x` multiplies by a reciprocal that is too large for the type.
    fn wide_reciprocal(&mut self, high: Poly, x: Poly, bits: u32) -> Option<Poly> {
        let (product, by) = self.as_division(high, Op::Div)?;
        let x = self.wrap(x, bits, true);
        let magic = self.quotient(product, x)?;
        let product = self.scale(x, self.as_constant(magic).filter(|&magic| magic < 0)? + by);
        Some(self.div_by(product, by))
    }

    /// `(max(end, i) - i - (i < end)) / step + (i < end)` counts the steps from `i` to `end` without overflow.
    fn ceiling_division(&mut self, quotient: Poly, flag: Poly, bits: u32) -> Option<Poly> {
        let (dividend, step) = self.as_quotient(quotient)?;
        let Atom::Select(lit, yes, no) = self.as_atom(flag)? else { return None };
        let Cond::Natural(tested) = self.meaning(lit) else { return None };
        // The flag is set exactly if `ahead >= 0`.
        let ahead = match (self.as_constant(yes)?, self.as_constant(no)?) {
            (1, 0) => tested,
            (0, 1) => self.complement(tested),
            _ => return None,
        };
        let reduced = self.reduce(dividend, bits);
        let (most, x, y) = self.linear_terms(reduced).into_iter().find_map(|(atom, _)| match atom {
            Atom::Apply(Op::Max, x, y) => Some((atom, x, y)),
            _ => None,
        })?;
        let (most, distance) = (self.atom(most), self.offset(ahead, 1));
        let (_, start) = [(x, y), (y, x)].into_iter().find(|&(end, start)| self.sub(end, start) == distance)?;
        let left = self.sub(most, start);
        let left = self.sub(left, flag);
        if self.wrap(left, bits, false) != dividend || self.range(distance).hi >= 1 << bits {
            return None;
        }
        let natural = self.add(ahead, step);
        let (then, exact) = (self.apply(Op::Div, natural, step), self.add(quotient, flag));
        Some(self.usually(natural, then, exact))
    }
}

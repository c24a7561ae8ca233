//! Wrapping, division, minimum and maximum, each simplified as far as holds for every launch.

use super::{Atom, Interval, Mono, Poly, Terms, gcd, origin};
use crate::op::Op;

/// The member of an integer type that is congruent to `value`.
fn wrapped(value: i128, bits: u32, signed: bool) -> i128 {
    let lo = Interval::of_bits(bits, signed).lo;
    (value - lo).rem_euclid(1 << bits) + lo
}

impl Terms {
    /// The simplest polynomial that is congruent to `poly` modulo `2^bits`.
    pub fn reduce(&mut self, poly: Poly, bits: u32) -> Poly {
        let terms = self.terms(poly);
        let inner = |this: &Self, id| match this.kind(id) {
            Atom::Wrap { of, bits: own, .. } if own >= bits => Some(of),
            _ => None,
        };
        if terms.iter().any(|term| term.0.atoms().any(|id| inner(self, id).is_some())) {
            let unwrapped = self.map_atoms(poly, &mut |this, id| inner(this, id));
            return self.reduce(unwrapped, bits);
        }
        if terms.iter().all(|term| wrapped(term.1, bits, true) == term.1) {
            return poly;
        }
        self.sum(terms.iter().map(|term| (term.0, wrapped(term.1, bits, true))).collect())
    }

    /// The value of a register that holds `poly`, read as an integer type.
    pub fn wrap(&mut self, poly: Poly, bits: u32, signed: bool) -> Poly {
        let fits = |this: &Self, poly| Interval::of_bits(bits, signed).contains(this.range(poly));
        if fits(self, poly) {
            return poly;
        }
        if self.traits(poly).opaque {
            return if bits == 64 { poly } else { self.opaque(origin::NUMBER) };
        }
        let of = self.reduce(poly, bits);
        match self.as_constant(of) {
            Some(value) => self.constant(wrapped(value, bits, signed)),
            None if fits(self, of) => of,
            None if bits == 8 && !signed => self.rem_by(of, 256),
            None => self.atom(Atom::Wrap { of, bits, signed }),
        }
    }

    /// Any operation of [`Atom::Apply`].
    pub fn apply(&mut self, op: Op, a: Poly, b: Poly) -> Poly {
        if self.traits(a).opaque || self.traits(b).opaque {
            return self.blur(a, b);
        }
        match (op, self.as_constant(a), self.as_constant(b)) {
            (Op::Div, _, Some(by @ 1..)) => self.div_by(a, by),
            (Op::Rem, _, Some(by @ 1..)) => self.rem_by(a, by),
            (Op::Pow2, Some(power @ 0..=64), _) => self.constant(1 << power),
            (Op::Min | Op::Max, ..) => {
                let difference = self.sub(a, b);
                match self.range(difference) {
                    Interval { hi: ..=0, .. } => [a, b][usize::from(op == Op::Max)],
                    Interval { lo: 0.., .. } => [b, a][usize::from(op == Op::Max)],
                    _ => self.atom(Atom::Apply(op, a.min(b), a.max(b))),
                }
            }
            _ => self.atom(Atom::Apply(op, a, b)),
        }
    }

    fn apply_constant(&mut self, op: Op, a: Poly, by: i128) -> Poly {
        let by = self.constant(by);
        if self.traits(a).opaque { self.blur(a, by) } else { self.atom(Atom::Apply(op, a, by)) }
    }

    /// If `poly` is `op(x, c)` for a positive constant `c`, those two.
    pub fn as_division(&self, poly: Poly, op: Op) -> Option<(Poly, i128)> {
        match self.as_atom(poly)? {
            Atom::Apply(own, x, by) if own == op => Some((x, self.as_constant(by).filter(|&by| by > 0)?)),
            _ => None,
        }
    }

    /// Splits `poly` into `multiple * by + rest`, where the constant of `rest` is below `by`.
    fn split_multiples(&mut self, poly: Poly, by: i128) -> (Poly, Poly) {
        let remainder = self.constant_term(poly).rem_euclid(by);
        let rounded = self.offset(poly, -remainder);
        let (multiples, rest) = self.partition(rounded, |_, term| term.1 % by == 0);
        (self.shrink(multiples, by), self.offset(rest, remainder))
    }

    /// A factor of `by` that divides the variable terms of `poly`, and `poly` over it, rounded down.
    fn cancel(&mut self, poly: Poly, by: i128) -> (i128, Poly) {
        let common = self.terms(poly).iter().filter(|term| term.0 != Mono::ONE).fold(by, |all, term| gcd(all, term.1));
        (common, self.split_multiples(poly, common).0)
    }

    /// `poly / by`, rounded down.
    pub fn div_by(&mut self, poly: Poly, by: i128) -> Poly {
        let (multiple, rest) = self.split_multiples(poly, by);
        if Interval::new(0, by - 1).contains(self.range(rest)) {
            return multiple;
        }
        if let Some((inner, first)) = self.as_division(poly, Op::Div)
            && let Some(both) = first.checked_mul(by).filter(|&both| both < 1 << 99)
        {
            return self.div_by(inner, both);
        }
        if let Some(quotient) = self.reciprocal_division(poly, by) {
            return quotient;
        }
        let (common, poly) = self.cancel(poly, by);
        self.apply_constant(Op::Div, poly, by / common)
    }

    /// Compilers divide by a constant `d` as `x * m >> s`, with `m` just above `2^s / d`.
    fn reciprocal_division(&mut self, product: Poly, by: i128) -> Option<Poly> {
        let magic = self.content(product);
        if magic < 1 << 12 || magic >= by || magic.count_ones() == 1 {
            return None;
        }
        let x = self.shrink(product, magic);
        let divisor = (by + magic - 1) / magic;
        if (divisor * magic - by).checked_mul(self.range(x).hi)? >= by {
            return None;
        }
        let (then, exact) = (self.apply_constant(Op::Div, x, divisor), self.apply_constant(Op::Div, product, by));
        Some(self.usually(x, then, exact))
    }

    /// `poly` modulo `by`, from 0 to `by - 1`.
    pub fn rem_by(&mut self, poly: Poly, by: i128) -> Poly {
        let (_, rest) = self.split_multiples(poly, by);
        if Interval::new(0, by - 1).contains(self.range(rest)) {
            return rest;
        }
        let congruent = self.map_atoms(rest, &mut |this, id| match this.kind(id) {
            Atom::Wrap { of, bits, .. } if (1 << bits) % by == 0 => Some(of),
            Atom::Apply(Op::Rem, of, modulus) => {
                this.as_constant(modulus).filter(|&m| m > 0 && m % by == 0).and(Some(of))
            }
            _ => None,
        });
        if congruent != rest {
            return self.rem_by(congruent, by);
        }
        let (common, reduced) = self.cancel(rest, by);
        let remainder = self.apply_constant(Op::Rem, reduced, by / common);
        let scaled = self.scale(remainder, common);
        self.offset(scaled, self.constant_term(rest) % common)
    }

    /// `exact`, with the hint that it equals `then` whenever `natural` is not negative.
    pub fn usually(&mut self, mut natural: Poly, then: Poly, exact: Poly) -> Poly {
        while let Some((dividend, _)) = self.as_division(natural, Op::Div) {
            natural = self.shrink(dividend, self.content(dividend).max(1));
        }
        match self.traits(exact) {
            _ if self.range(natural).lo >= 0 => then,
            traits if traits.opaque || !traits.varies => exact,
            _ => self.atom(Atom::Usually { natural, then, exact }),
        }
    }

    /// PTX's `div` or `rem` of two values of the type.
    pub fn divide(&mut self, op: Op, a: Poly, b: Poly, signed: bool) -> Poly {
        let floored = self.apply(op, a, b);
        if !signed {
            return floored;
        }
        let quotient = self.apply(Op::Quot, a, b);
        let product = self.mul(quotient, b);
        let exact = if op == Op::Div { quotient } else { self.sub(a, product) };
        // `Div` and `Rem` have no value for a negative divisor, which only costs a bound where they vary.
        if self.traits(exact).varies { self.usually(a, floored, exact) } else { exact }
    }

    /// `a - b`, seeing that `x - x % c` is a multiple of `c`.
    pub fn subtract(&mut self, a: Poly, b: Poly) -> Poly {
        if let Some((_, by)) = self.as_division(b, Op::Rem)
            && self.rem_by(a, by) == b
        {
            let quotient = self.div_by(a, by);
            return self.scale(quotient, by);
        }
        self.sub(a, b)
    }
}

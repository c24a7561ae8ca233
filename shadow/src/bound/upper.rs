//! Emits the code for the value of a launch-wide polynomial, and for the bounds of a varying one.

use super::Bounder;
use super::facts::ContextId;
use crate::op::Op;
use crate::program::Linear;
use crate::symbolic::{Atom, AtomId, Cond, Lit, Mono, Poly};

/// How many facts one bound may chain.
const FACTS: u8 = 3;
/// How many facts are tried on one polynomial, newest first.
const CANDIDATES: usize = 4;
/// How deep bounds may depend on bounds.
const NESTING: u32 = 64;

impl Bounder {
    /// The value of a polynomial that is the same for all threads.
    pub(super) fn value(&mut self, poly: Poly) -> Linear {
        if let Some(&known) = self.values.get(&poly) {
            return known;
        }
        let mut sum = Linear::ZERO;
        for &(mono, factor) in self.terms.terms(poly).iter() {
            let product = mono.atoms().fold(Linear::constant(1), |product, id| {
                let atom = self.atom_value(id);
                self.program.mul(product, atom)
            });
            sum = self.program.add(sum, product.times(factor));
        }
        self.values.insert(poly, sum);
        sum
    }

    fn atom_value(&mut self, id: AtomId) -> Linear {
        self.terms.charge(1);
        let number = |value: usize| Linear::constant(value as i128);
        match self.terms.kind(id) {
            Atom::Param { offset, bytes } => self.program.emit(Op::Load, number(offset), number(bytes)),
            Atom::Dim(dim) => Linear::dim(dim),
            Atom::Wrap { of, bits, signed } => {
                let of = self.value(of);
                self.program.emit(if signed { Op::Signed } else { Op::Unsigned }, of, number(bits as usize))
            }
            Atom::Apply(op, a, b) => {
                let (a, b) = (self.value(a), self.value(b));
                self.program.emit(op, a, b)
            }
            Atom::Select(lit, a, b) => {
                let [a, b] = [(lit, a), (!lit, b)].map(|(lit, arm)| {
                    let (truth, arm) = (self.truth(lit), self.value(arm));
                    self.program.gate(truth, arm)
                });
                self.program.tighter(a, b)
            }
            _ => Linear::NONE,
        }
    }

    /// A value that is at least zero if a launch-wide condition is true, and negative if it is false.
    pub(super) fn truth(&mut self, lit: Lit) -> Linear {
        if lit.is_negated() {
            return self.truth(!lit).negated().plus(-1);
        }
        if let Some(&known) = self.truths.get(&lit) {
            return known;
        }
        let truth = match self.terms.meaning(lit) {
            Cond::True => Linear::ZERO,
            Cond::Natural(poly) => self.value(poly),
            Cond::Zero(poly, bits) => {
                let poly = self.terms.wrap(poly, bits, true);
                let value = self.value(poly);
                let is_natural = self.terms.range(poly).lo >= 0;
                if is_natural { value.negated() } else { self.program.pick(Op::Min, value, value.negated()) }
            }
            Cond::And(a, b) => {
                let (a, b) = (self.truth(a), self.truth(b));
                self.program.pick(Op::Min, a, b)
            }
            _ => Linear::NONE,
        };
        self.truths.insert(lit, truth);
        truth
    }

    /// A value that `poly` does not exceed in `context`.
    pub(super) fn upper(&mut self, context: ContextId, poly: Poly) -> Linear {
        self.above(context, poly, FACTS)
    }

    pub(super) fn lower(&mut self, context: ContextId, poly: Poly) -> Linear {
        self.below(context, poly, FACTS)
    }

    pub(super) fn below(&mut self, context: ContextId, poly: Poly, facts: u8) -> Linear {
        let negated = self.terms.scale(poly, -1);
        self.above(context, negated, facts).negated()
    }

    /// An upper bound that chains at most `facts` facts, besides those about exactly the polynomial at hand.
    pub(super) fn above(&mut self, context: ContextId, poly: Poly, facts: u8) -> Linear {
        if self.nesting > NESTING || self.terms.is_spent() {
            return Linear::NONE;
        }
        let (uniform, varying) = self.terms.split(poly);
        let uniform = self.value(uniform);
        if varying == Poly::ZERO {
            return uniform;
        }
        let common = self.terms.content(varying);
        let key = (context, self.terms.shrink(varying, common), facts);
        let bound = self.uppers.get(&key).copied().unwrap_or_else(|| {
            self.nesting += 1;
            let bound = self.above_varying(context, key.1, facts);
            self.nesting -= 1;
            self.uppers.insert(key, bound);
            bound
        });
        self.program.add(uniform, bound.times(common))
    }

    fn above_varying(&mut self, context: ContextId, poly: Poly, facts: u8) -> Linear {
        let mut best = self.above_by_terms(context, poly, facts);
        let mut tried = 0;
        for &(known, limit) in self.contexts[context].clone().bounds.iter().rev() {
            let candidate = match () {
                () if known == poly => Some(limit),
                () if facts == 0 || tried == CANDIDATES => None,
                () => self.above_by_fact(context, poly, (known, limit), facts - 1).inspect(|_| tried += 1),
            };
            best = candidate.map_or(best, |candidate| self.program.tighter(best, candidate));
        }
        best
    }

    /// Whether a launch-wide factor is likely to be negative, as sizes and strides seldom are.
    fn looks_negative(&self, factor: Poly) -> bool {
        self.terms.terms(factor).last().is_none_or(|term| term.1 < 0)
    }

    fn above_by_fact(&mut self, context: ContextId, poly: Poly, fact: (Poly, Linear), facts: u8) -> Option<Linear> {
        let (known, limit) = fact;
        // poly = factor * known + rest
        if let Some((factor, rest)) = self.terms.extract(poly, known) {
            // An array that is walked backwards is common enough to be worth the operations.
            if self.looks_negative(factor) && (rest != Poly::ZERO || self.terms.range(factor).hi <= 0) {
                return None;
            }
            let facts = self.facts_for(rest, facts);
            let (factor, rest) = (self.value(factor), self.above(context, rest, facts));
            let part = self.program.mul(factor, limit);
            let part = self.program.gate(factor, part);
            return Some(self.program.add(part, rest));
        }
        // known = factor * poly + rest
        let (factor, rest) = self.terms.extract(known, poly).filter(|(factor, _)| !self.looks_negative(*factor))?;
        let (factor, rest) = (self.value(factor), self.below(context, rest, facts));
        let room = self.program.add(limit, rest.negated());
        Some(self.program.div(room, factor))
    }

    /// How many facts are worth chaining for one variable: an index has a range of its own.
    pub(super) fn facts_for(&self, variable: Poly, facts: u8) -> u8 {
        let is_index = matches!(self.terms.linear_terms(variable)[..], [(Atom::Index { .. }, _)]);
        if is_index && self.terms.terms(variable).len() == 1 { 0 } else { facts }
    }

    /// `poly` as a sum of launch-wide factors times varying polynomials. Variables that one stride multiplies stay
    /// together, so that the program multiplies once.
    fn by_factor(&mut self, poly: Poly) -> Vec<(Poly, Poly)> {
        let mut parts: Vec<(Poly, Poly)> = Vec::new();
        for mono in self.terms.variables(poly) {
            let (variable, factor) = (self.terms.monomial(mono), self.terms.coefficient(poly, mono));
            if self.terms.as_constant(factor).is_some() {
                parts.push((factor, variable));
                continue;
            }
            let multiple = self.terms.content(factor) * if self.looks_negative(factor) { -1 } else { 1 };
            let stride = self.terms.shrink(factor, multiple);
            match parts.iter_mut().find(|part| part.0 == stride) {
                Some(part) => part.1 = self.terms.add_scaled(part.1, multiple, variable),
                None => parts.push((stride, self.terms.scale(variable, multiple))),
            }
        }
        parts
    }

    fn above_by_terms(&mut self, context: ContextId, poly: Poly, facts: u8) -> Linear {
        if let [(mono, sign @ (1 | -1))] = *self.terms.terms(poly)
            && self.terms.variables(poly) == [mono]
        {
            return self.above_product(context, mono, sign, facts);
        }
        let mut sum = Linear::ZERO;
        for (factor, variable) in self.by_factor(poly) {
            let (range, factor) = (self.terms.range(factor), self.value(factor));
            let facts = self.facts_for(variable, facts);
            let term = if range.lo >= 0 || range.hi <= 0 {
                let end = if range.lo >= 0 { Self::above } else { Self::below }(self, context, variable, facts);
                self.program.mul(factor, end)
            } else {
                let (lo, hi) = (self.below(context, variable, facts), self.above(context, variable, facts));
                let program = &mut self.program;
                let (least, rise) = (program.mul(factor, lo), program.pick(Op::Max, factor, Linear::ZERO));
                let width = program.add(hi, lo.negated());
                let most = program.mul(rise, width);
                program.add(least, most)
            };
            sum = self.program.add(sum, term);
        }
        sum
    }

    /// An upper bound on `sign` times a product of varying atoms.
    fn above_product(&mut self, context: ContextId, mono: Mono, sign: i128, facts: u8) -> Linear {
        if let Some(id) = mono.single() {
            let own = self.terms.monomial(mono);
            let range = self.terms.range(own);
            let always = if sign > 0 { range.hi } else { -range.lo };
            let bound = self.above_atom(context, id, sign, facts);
            let is_useful = bound == Linear::NONE || always.abs() < 1 << 16;
            return if is_useful { self.program.tighter(bound, Linear::constant(always)) } else { bound };
        }
        let mut ends = [Linear::constant(1); 2];
        let mut is_natural = true;
        for id in mono.atoms() {
            let atom = self.terms.monomial(Mono::of(id));
            is_natural &= self.terms.range(atom).lo >= 0;
            let own = [self.below(context, atom, facts), self.above(context, atom, facts)];
            let [a, b, c, d] = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(i, j)| self.program.mul(ends[i], own[j]));
            let mut extreme = |op| [b, c, d].into_iter().fold(a, |all, corner| self.program.pick(op, all, corner));
            ends = if is_natural { [Linear::ZERO, extreme(Op::Max)] } else { [extreme(Op::Min), extreme(Op::Max)] };
        }
        if sign > 0 { ends[1] } else { ends[0].negated() }
    }

    /// An upper bound on `sign` times an atom, from its definition.
    fn above_atom(&mut self, context: ContextId, id: AtomId, sign: i128, facts: u8) -> Linear {
        let signed = |this: &mut Self, poly| {
            let poly = this.terms.scale(poly, sign);
            this.above(context, poly, facts)
        };
        let (op, a, b) = match self.terms.kind(id) {
            Atom::Index { dim, .. } if sign > 0 => return Linear::dim(dim).plus(-1),
            Atom::Select(_, a, b) => (if sign > 0 { Op::Max } else { Op::Min }, a, b),
            Atom::Apply(op, a, b) => (op, a, b),
            _ => return Linear::NONE,
        };
        match op {
            Op::Min | Op::Max => {
                let (a, b) = (signed(self, a), signed(self, b));
                self.program.pick(if (op == Op::Min) == (sign > 0) { Op::Tighter } else { Op::Max }, a, b)
            }
            Op::Div if !self.terms.traits(b).varies => {
                let (end, divisor) = (signed(self, a).times(sign), self.value(b));
                self.program.div(end, divisor).times(sign)
            }
            Op::Rem if sign < 0 => {
                let positive = self.below(context, b, facts).plus(-1);
                self.program.gate(positive, Linear::ZERO)
            }
            Op::Rem => {
                let (positive, most) = (self.below(context, b, facts).plus(-1), self.above(context, b, facts).plus(-1));
                let own = self.above_if_natural(context, a, facts);
                let most = self.program.tighter(most, own);
                self.program.gate(positive, most)
            }
            Op::And | Op::Or | Op::Xor => self.above_bitwise(context, op, [a, b], sign, facts),
            _ => Linear::NONE,
        }
    }

    /// An upper bound that exists only at launches where `poly` is never negative.
    fn above_if_natural(&mut self, context: ContextId, poly: Poly, facts: u8) -> Linear {
        let hi = self.above(context, poly, facts);
        let lo = if self.terms.range(poly).lo >= 0 { Linear::ZERO } else { self.below(context, poly, facts) };
        self.program.gate(lo, hi)
    }

    /// Of natural numbers, `and` is at most either, and `or` and `xor` are at most the sum; none is negative.
    fn above_bitwise(&mut self, context: ContextId, op: Op, operands: [Poly; 2], sign: i128, facts: u8) -> Linear {
        let [a, b] = operands.map(|operand| self.above_if_natural(context, operand, facts));
        let most = if op == Op::And { self.program.tighter(a, b) } else { self.program.add(a, b) };
        if sign > 0 { most } else { self.program.gate(most, Linear::ZERO) }
    }
}

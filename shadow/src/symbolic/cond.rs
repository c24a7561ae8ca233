//! Conditions: the values of predicate registers, and what is known on a path.

use std::rc::Rc;

use super::{Atom, Poly, Rewrite, Terms, Traits};
use crate::limits;
use crate::op::Op;

/// A condition or its negation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Lit(u32);

impl Lit {
    pub const TRUE: Self = Self(0);
    pub const FALSE: Self = Self(1);

    pub fn is_negated(self) -> bool {
        self.0 & 1 == 1
    }

    pub fn negated_if(self, negate: bool) -> Self {
        Self(self.0 ^ u32::from(negate))
    }

    pub fn positive(self) -> Self {
        Self(self.0 & !1)
    }
}

impl std::ops::Not for Lit {
    type Output = Self;

    fn not(self) -> Self {
        self.negated_if(true)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Cond {
    True,
    /// `poly >= 0`
    Natural(Poly),
    /// `poly` is a multiple of `2^bits`.
    Zero(Poly, u32),
    And(Lit, Lit),
    /// A condition that is not followed.
    Free(u32),
    /// Where two paths join: control came by the first, on which `arms[0]` held, and not by the second.
    Came {
        id: u32,
        arms: [Rc<[Lit]>; 2],
    },
    /// `held` was true for every value of `counter` below the current one.
    Repeated {
        counter: Poly,
        held: Lit,
    },
}

impl Terms {
    pub fn meaning(&self, lit: Lit) -> Cond {
        self.conds[lit.0 as usize / 2].0.clone()
    }

    pub fn lit_traits(&self, lit: Lit) -> Traits {
        self.conds[lit.0 as usize / 2].1
    }

    pub fn cond(&mut self, cond: Cond) -> Lit {
        if let Some(&lit) = self.cond_ids.get(&cond) {
            return lit;
        }
        let mut traits = match cond {
            Cond::True => Traits::default(),
            Cond::Natural(poly) | Cond::Zero(poly, _) => self.traits(poly),
            Cond::And(a, b) => self.lit_traits(a).join(self.lit_traits(b)),
            Cond::Free(id) | Cond::Came { id, .. } => Traits::fresh(id),
            Cond::Repeated { counter, held } => self.traits(counter).join(self.lit_traits(held)),
        };
        traits.depth += 1;
        if traits.opaque || traits.depth > limits::EXPRESSION_DEPTH {
            return self.free();
        }
        let lit = Lit(self.conds.len() as u32 * 2);
        self.conds.push((cond.clone(), traits));
        self.cond_ids.insert(cond, lit);
        lit
    }

    pub fn free(&mut self) -> Lit {
        let id = self.fresh_id();
        self.cond(Cond::Free(id))
    }

    /// `-poly - 1`, which is natural exactly if `poly` is not.
    pub fn complement(&mut self, poly: Poly) -> Poly {
        let negated = self.scale(poly, -1);
        self.offset(negated, -1)
    }

    fn leads_negative(&self, poly: Poly) -> bool {
        self.terms(poly).last().is_some_and(|term| term.1 < 0)
    }

    /// `poly >= 0`
    pub fn natural(&mut self, poly: Poly) -> Lit {
        let range = self.range(poly);
        if range.lo >= 0 || range.hi < 0 {
            return Lit::TRUE.negated_if(range.hi < 0);
        }
        if self.leads_negative(poly) {
            let complement = self.complement(poly);
            return !self.cond(Cond::Natural(complement));
        }
        if let Some(Atom::Apply(Op::Or, a, b)) = self.as_atom(self.unwrapped_or(poly)).filter(|_| !self.is_spent()) {
            let (a, b) = (self.natural(a), self.natural(b));
            return self.and(a, b);
        }
        self.cond(Cond::Natural(poly))
    }

    /// Looks through a signed wrap of an `or` whose operands have the same type.
    fn unwrapped_or(&self, poly: Poly) -> Poly {
        let Some(Atom::Wrap { of, bits, signed: true }) = self.as_atom(poly) else { return poly };
        let fits = |operand| super::Interval::of_bits(bits, true).contains(self.range(operand));
        if matches!(self.as_atom(of), Some(Atom::Apply(Op::Or, a, b)) if fits(a) && fits(b)) { of } else { poly }
    }

    /// Whether a register of `bits` bits that holds `poly` is zero.
    pub fn zero(&mut self, poly: Poly, bits: u32) -> Lit {
        let poly = self.reduce(poly, bits);
        let poly = self.scale(poly, if self.leads_negative(poly) { -1 } else { 1 });
        if let Some(value) = self.as_constant(poly) {
            return Lit::TRUE.negated_if(value != 0);
        }
        if let Some(Atom::Apply(Op::Or, a, b)) = self.as_atom(poly).filter(|_| !self.is_spent()) {
            let (a, b) = (self.zero(a, bits), self.zero(b, bits));
            return self.and(a, b);
        }
        // An unrolled loop tests `count % n` where it means the `(count + 1) % n` iterations left over.
        let constant = self.constant_term(poly);
        let rest = self.offset(poly, -constant);
        if let Some((count, n)) = self.as_division(rest, Op::Rem)
            && (1 - n..=0).contains(&constant)
            && n < 1 << (bits - 1)
            && matches!(self.as_atom(count), Some(Atom::Usually { .. }))
        {
            let total = self.offset(count, 1);
            let remainder = self.rem_by(total, n);
            let difference = self.offset(remainder, -((1 - constant) % n));
            return self.cond(Cond::Zero(difference, bits));
        }
        // A flag that `selp` made of a predicate.
        if let [(Atom::Select(lit, a, b), factor)] = self.linear_terms(poly)[..]
            && self.terms(poly).len() == 1 + usize::from(constant != 0)
            && let (Some(a), Some(b)) = (self.as_constant(a), self.as_constant(b))
        {
            let holds =
                |arm: i128| Lit::TRUE.negated_if(arm.wrapping_mul(factor).wrapping_add(constant) << (128 - bits) != 0);
            return self.choose(lit, holds(a), holds(b));
        }
        self.cond(Cond::Zero(poly, bits))
    }

    pub fn and(&mut self, a: Lit, b: Lit) -> Lit {
        self.charge(1);
        match (a.min(b), a.max(b)) {
            (Lit::TRUE, other) => other,
            (Lit::FALSE, _) => Lit::FALSE,
            _ if a == b => a,
            _ if a == !b => Lit::FALSE,
            _ => self.cond(Cond::And(a, b)),
        }
    }

    pub fn or(&mut self, a: Lit, b: Lit) -> Lit {
        !self.and(!a, !b)
    }

    /// `if lit { a } else { b }` for conditions.
    pub fn choose(&mut self, lit: Lit, a: Lit, b: Lit) -> Lit {
        match (a, b) {
            _ if a == b => a,
            (Lit::TRUE, _) => self.or(lit, b),
            (_, Lit::TRUE) => self.or(!lit, a),
            _ => {
                let (first, second) = (self.and(lit, a), self.and(!lit, b));
                self.or(first, second)
            }
        }
    }

    /// `if lit { a } else { b }` for integers.
    pub fn select(&mut self, lit: Lit, a: Poly, b: Poly) -> Poly {
        if lit.is_negated() {
            return self.select(!lit, b, a);
        }
        if lit == Lit::TRUE || a == b {
            return a;
        }
        if let Some(common) = self.select_without_choice(lit, a, b) {
            return common;
        }
        self.atom(Atom::Select(lit, a, b))
    }

    /// `if lit { a } else { b }` in a form that needs no case distinction between threads, if it has one.
    pub fn select_without_choice(&mut self, lit: Lit, a: Poly, b: Poly) -> Option<Poly> {
        if lit.is_negated() {
            return self.select_without_choice(!lit, b, a);
        }
        if self.is_division_shortcut(lit, a, b) {
            return Some(b);
        }
        if !self.lit_traits(lit).varies {
            let ((own, varying), (other, same)) = (self.split(a), self.split(b));
            if varying == same {
                let chosen = self.atom(Atom::Select(lit, own, other));
                return Some(self.add(varying, chosen));
            }
        }
        // A loop that is skipped when it has no iterations leaves what it would have left.
        let Cond::Zero(count, bits) = self.meaning(lit) else { return None };
        let id = self.as_atom_id(count).filter(|_| super::Interval::of_bits(bits, true).contains(self.range(count)))?;
        let is_from_before = self.traits(b).newest <= self.traits(a).newest.max(self.traits(count).newest);
        (is_from_before && Rewrite::of(id, Poly::ZERO).poly(self, b) == a).then_some(b)
    }

    /// Adds `lit` to a list of facts, taking conjunctions apart. Returns false if the facts then contradict.
    pub fn assume(&mut self, facts: &mut Vec<Lit>, lit: Lit) -> bool {
        let mut pending = vec![lit];
        while let Some(lit) = pending.pop() {
            self.charge(1 + facts.len() / 16);
            if lit == Lit::FALSE || facts.contains(&!lit) {
                return false;
            }
            if lit == Lit::TRUE || facts.contains(&lit) || self.is_spent() {
                continue;
            }
            facts.push(lit);
            match self.meaning(lit) {
                Cond::And(a, b) if !lit.is_negated() => pending.extend([b, a]),
                Cond::And(a, b) if facts.contains(&a) => pending.push(!b),
                Cond::And(a, b) if facts.contains(&b) => pending.push(!a),
                Cond::Came { arms, .. } => pending.extend(arms[usize::from(lit.is_negated())].iter().rev()),
                _ => {}
            }
        }
        true
    }

    /// Reads `held` as "`distance - step * counter` is not a multiple of `2^bits`", with a positive constant step
    /// and a distance that the loop does not change.
    pub fn countdown(&mut self, held: Lit, counter: Poly) -> Option<(Poly, i128, u32)> {
        let (Cond::Zero(poly, bits), true) = (self.meaning(held), held.is_negated()) else { return None };
        let (step, rest) = self.extract(poly, counter)?;
        let step = self.as_constant(step)?;
        let distance = self.scale(rest, -step.signum());
        (self.traits(distance).newest < self.traits(counter).newest).then_some((distance, step.abs(), bits))
    }
}

//! Turns the conditions on a path into upper bounds on polynomials.

use std::rc::Rc;

use super::Bounder;
use super::erase::Check;
use crate::op::Op;
use crate::program::Linear;
use crate::symbolic::{Atom, Cond, Lit, Poly};

/// The most bounds that a context keeps. The oldest go first.
const BOUNDS: usize = 32;
/// How many minimums in one inequality are taken apart.
const EXPANSIONS: u32 = 3;

pub(super) type ContextId = usize;

/// What holds at some point of the kernel.
#[derive(Clone)]
pub(super) struct Context {
    /// Each `(poly, limit)` says `poly <= limit`, where `poly` has only varying terms, without a common factor.
    pub bounds: Vec<(Poly, Linear)>,
    /// Negative if a condition that is the same for all threads is false.
    pub reached: Linear,
}

impl Context {
    pub const EMPTY: Self = Self { bounds: Vec::new(), reached: Linear::NONE };
}

impl Bounder {
    /// The context in which all of `facts` hold. Each is checked against those before it only.
    pub(super) fn context(&mut self, facts: &[Lit]) -> ContextId {
        self.terms.charge(facts.len() / 4);
        facts.iter().fold(0, |context, &lit| match self.extended.get(&(context, lit)) {
            Some(&known) => known,
            None if self.terms.is_spent() => context,
            None => {
                let new = self.learn(context, lit).unwrap_or(context);
                self.extended.insert((context, lit), new);
                new
            }
        })
    }

    fn keep(&mut self, context: Context) -> ContextId {
        self.terms.charge(context.bounds.len());
        self.contexts.push(Rc::new(context));
        self.contexts.len() - 1
    }

    fn learn(&mut self, context: ContextId, lit: Lit) -> Option<ContextId> {
        if !self.terms.lit_traits(lit).varies {
            let mut new = Context::clone(&self.contexts[context]);
            let truth = self.truth(lit);
            new.reached = self.program.tighter(new.reached, truth);
            return Some(self.keep(new));
        }
        let mut checks = Vec::new();
        match self.terms.meaning(lit) {
            Cond::Natural(poly) => {
                let poly = if lit.is_negated() { self.terms.complement(poly) } else { poly };
                let erased = self.erase_upwards(poly, true, &mut checks);
                let context = self.with_checked(context, erased, &checks);
                Some(self.unsigned_range(context, poly).unwrap_or(context))
            }
            Cond::Zero(poly, bits) => {
                let erased = self.erase(poly, &mut checks);
                let sides = [erased, self.terms.scale(erased, -1)];
                Some(sides.into_iter().fold(context, |new, side| {
                    let mut checks = checks.clone();
                    // A value that is not zero and not negative is positive; a multiple of 2^bits above -2^bits is natural.
                    self.require_at_least(side, if lit.is_negated() { 0 } else { 1 - (1 << bits) }, &mut checks);
                    let natural = self.terms.offset(side, -i128::from(lit.is_negated()));
                    let valid = self.passes(context, &checks);
                    self.with(new, natural, Linear::ZERO, valid)
                }))
            }
            Cond::Repeated { counter, held } => self.invariant(context, counter, held),
            _ => None,
        }
    }

    /// An unsigned `x - a < b` also says `x >= a`: otherwise the difference would wrap to something huge.
    fn unsigned_range(&mut self, context: ContextId, poly: Poly) -> Option<ContextId> {
        let (limit, varying) = self.terms.split(poly);
        let wrap = self.terms.scale(varying, -1);
        let Atom::Wrap { of, bits, signed: false } = self.terms.as_atom(wrap)? else { return None };
        if self.terms.terms(of).iter().all(|term| term.1 > 0) {
            return None;
        }
        let mut checks = Vec::new();
        let inner = self.erase(of, &mut checks);
        let gap = self.terms.sub(limit, inner);
        if self.terms.range(limit).lo >= 1 << (bits - 1) {
            // A limit this large is a negative number in disguise, and meant for negative differences.
            self.require_at_most(inner, -1, &mut checks);
            let natural = self.terms.offset(gap, -1 << bits);
            return Some(self.with_checked(context, natural, &checks));
        }
        self.require_at_most(gap, (1 << bits) - 1, &mut checks);
        Some(self.with_checked(context, inner, &checks))
    }

    /// A value that is at least zero only if all the checks pass.
    pub(super) fn passes(&mut self, context: ContextId, checks: &[Check]) -> Linear {
        let mut checks = checks.to_vec();
        checks.sort_unstable();
        checks.dedup_by_key(|check| check.poly);
        checks.iter().fold(Linear::ZERO, |all, check| {
            // The limits of 64-bit types are lowered, so that the margin itself cannot overflow.
            let margin = self.upper(context, check.poly).negated().plus(check.limit.min(1 << 62));
            self.program.both(all, margin)
        })
    }

    pub(super) fn with_checked(&mut self, context: ContextId, natural: Poly, checks: &[Check]) -> ContextId {
        let valid = self.passes(context, checks);
        self.with(context, natural, Linear::ZERO, valid)
    }

    /// `context` and, at launches where `valid` is at least zero, `natural + slack >= 0`.
    pub(super) fn with(&mut self, context: ContextId, natural: Poly, slack: Linear, valid: Linear) -> ContextId {
        let mut new = Context::clone(&self.contexts[context]);
        self.insert(&mut new, natural, slack, valid, EXPANSIONS);
        let (new, varying) = (self.keep(new), self.terms.split(natural).1);
        self.operand_at_least(new, varying).unwrap_or(new)
    }

    /// A lower bound on a quotient, or on the remainder of a natural number, is one on what was divided.
    fn operand_at_least(&mut self, context: ContextId, result: Poly) -> Option<ContextId> {
        let Atom::Apply(op @ (Op::Div | Op::Rem), x, divisor) = self.terms.as_atom(result)? else { return None };
        let negated = self.terms.scale(result, -1);
        let &(_, limit) = self.contexts[context].bounds.iter().find(|bound| bound.0 == negated)?;
        let divisor = self.value(divisor);
        let (slack, valid) = if op == Op::Div {
            (self.program.mul(divisor, limit), Linear::ZERO)
        } else {
            (limit, self.lower(context, x))
        };
        let valid = self.program.both(valid, divisor.plus(-1));
        Some(self.with(context, x, slack, valid))
    }

    fn insert(&mut self, context: &mut Context, natural: Poly, slack: Linear, valid: Linear, expansions: u32) {
        let (uniform, varying) = self.terms.split(natural);
        let uniform = self.value(uniform);
        let limit = self.program.add(uniform, slack);
        let common = self.terms.content(varying).max(1);
        let limit = self.program.div(limit, Linear::constant(common));
        let mut limit = self.program.gate(valid, limit);
        if limit == Linear::NONE || self.terms.traits(varying).opaque {
            return;
        }
        if varying == Poly::ZERO {
            context.reached = self.program.tighter(context.reached, limit);
            return;
        }
        let poly = self.terms.shrink(varying, -common);
        if let Some(index) = context.bounds.iter().position(|bound| bound.0 == poly) {
            limit = self.program.tighter(limit, context.bounds.remove(index).1);
        } else if context.bounds.len() == BOUNDS {
            context.bounds.remove(0);
        }
        context.bounds.push((poly, limit));

        // What is below a minimum is below both its operands.
        let extreme = self.terms.linear_terms(varying).into_iter().find_map(|(atom, factor)| match atom {
            Atom::Apply(op, a, b) if op == if factor > 0 { Op::Min } else { Op::Max } => Some((atom, factor, [a, b])),
            _ => None,
        });
        if let (Some((atom, factor, operands)), 1..) = (extreme, expansions) {
            let atom = self.terms.atom(atom);
            let rest = self.terms.add_scaled(natural, -factor, atom);
            for operand in operands {
                let natural = self.terms.add_scaled(rest, factor, operand);
                self.insert(context, natural, slack, valid, expansions - 1);
            }
        }
    }
}

//! Bounds on a loop's counter, from the condition under which the loop goes on.

use super::Bounder;
use super::erase::Check;
use super::facts::ContextId;
use crate::op::Op;
use crate::program::Linear;
use crate::symbolic::{Atom, Cond, Lit, Poly};

/// `dividend / step`: how a compiler that unrolls `for (i = first; i < end; i += step)` counts the iterations.
struct TripCount {
    count: Poly,
    dividend: Poly,
    step: Poly,
    /// The quotient or remainder in which it was found.
    share: Poly,
}

impl Bounder {
    /// What follows from `held` having been true in all earlier iterations.
    pub(super) fn invariant(&mut self, context: ContextId, counter: Poly, held: Lit) -> Option<ContextId> {
        let Cond::Natural(poly) = self.terms.meaning(held) else { return self.until_zero(context, counter, held) };
        let poly = if held.is_negated() { self.terms.complement(poly) } else { poly };
        let context = self.while_natural(context, counter, poly)?;
        Some(self.while_unrolled(context, counter, poly).unwrap_or(context))
    }

    /// For `poly = first + step * counter`: `poly` one iteration earlier, that at iteration zero, and `step`.
    fn previous(&mut self, poly: Poly, counter: Poly) -> Option<(Poly, Poly, Poly)> {
        let id = self.terms.as_atom_id(counter)?;
        let (moving, first) = self.terms.partition(poly, |_, term| term.0.atoms().any(|atom| atom == id));
        let step = self.terms.quotient(moving, counter)?;
        let newest = self.terms.traits(first).newest.max(self.terms.traits(step).newest);
        (newest < self.terms.traits(counter).newest)
            .then(|| (self.terms.sub(poly, step), self.terms.sub(first, step), step))
    }

    /// The loop goes on while `poly >= 0`. So that held one iteration ago, give or take a slack that covers the first
    /// iteration. The checks may assume as much: by induction, they then pass in every iteration.
    fn while_natural(&mut self, context: ContextId, counter: Poly, poly: Poly) -> Option<ContextId> {
        let mut checks = Vec::new();
        let erased = self.erase_upwards(poly, true, &mut checks);
        let (previous, at_entry, _) = self.previous(erased, counter)?;
        let shortfall = self.lower(context, at_entry).negated();
        let slack = self.program.pick(Op::Max, shortfall, Linear::ZERO);
        Some(self.by_induction(context, previous, slack, Linear::ZERO, &checks))
    }

    fn by_induction(
        &mut self,
        context: ContextId,
        natural: Poly,
        slack: Linear,
        base: Linear,
        checks: &[Check],
    ) -> ContextId {
        let supposed = self.with(context, natural, slack, Linear::ZERO);
        let step = self.passes(supposed, checks);
        let valid = self.program.both(base, step);
        self.with(context, natural, slack, valid)
    }

    /// The trip count `q` in a polynomial that holds `(q + c) % n` or `(q + c) / n`.
    fn trip_count(&mut self, poly: Poly) -> Option<TripCount> {
        self.terms.variables(poly).into_iter().find_map(|variable| {
            let Atom::Apply(Op::Rem | Op::Div, inner, _) = self.terms.kind(variable.single()?) else { return None };
            let count = self.terms.offset(inner, -self.terms.constant_term(inner));
            let Atom::Apply(Op::Div, dividend, step) = self.terms.as_atom(count)? else { return None };
            let share = self.terms.monomial(variable);
            (!self.terms.traits(step).varies).then_some(TripCount { count, dividend, step, share })
        })
    }

    /// The main part of an unrolled loop tests its bound once in `n` steps, because another loop has taken the
    /// remainder first. If `poly = dividend - step * done`, then `poly >= 0` means `count - done >= 0`; that number has
    /// a known remainder modulo `n`, and so is at least that remainder.
    fn while_unrolled(&mut self, context: ContextId, counter: Poly, poly: Poly) -> Option<ContextId> {
        let mut checks = Vec::new();
        let erased = self.erase_upwards(poly, false, &mut checks);
        let known = self.contexts[context].bounds.iter().rev().map(|bound| bound.0).collect::<Vec<_>>();
        let TripCount { count, dividend, step, share } =
            [erased].into_iter().chain(known).find_map(|poly| self.trip_count(poly))?;
        let (previous, at_entry, stride) = self.previous(erased, counter)?;
        let terms = &mut self.terms;
        let unrolling = terms.quotient(stride, step)?;
        let unrolling = -terms.as_constant(unrolling).filter(|&n| n < 0)?;
        let travelled = terms.sub(dividend, at_entry);
        let done = terms.quotient(travelled, step)?;
        let left = terms.sub(count, done);
        let spare = self.least_remainder(context, left, unrolling, share)?;
        let step_value = self.value(step);
        let slack = self.program.mul(spare, step_value).negated();
        let mut at_first = Vec::new();
        self.require_at_least(step, 1, &mut at_first);
        self.require_at_least(left, 0, &mut at_first);
        let base = self.passes(context, &at_first);
        Some(self.by_induction(context, previous, slack, base, &checks))
    }

    /// A lower bound on `poly % n`. Where the remainder's iterations are written out one by one, it follows from what
    /// the branches between them say about that `share`.
    fn least_remainder(&mut self, context: ContextId, poly: Poly, n: i128, share: Poly) -> Option<Linear> {
        let own = self.terms.rem_by(poly, n);
        if let Some(constant) = self.terms.as_constant(own) {
            return Some(Linear::constant(constant));
        }
        let difference = self.terms.sub(poly, share);
        let difference = self.terms.rem_by(difference, n);
        let congruent = self.terms.offset(share, self.terms.as_constant(difference)?);
        let (lo, hi) = (self.lower(context, congruent), self.upper(context, congruent));
        let program = &mut self.program;
        let least = program.emit(Op::Rem, lo, Linear::constant(n));
        let width = program.add(hi, lo.negated());
        let most = program.add(least, width);
        let sure = program.gate(most.negated().plus(n - 1), least);
        Some(program.tighter(sure.negated(), Linear::ZERO).negated())
    }

    /// The loop goes on until `distance - step * counter` is zero, which it cannot jump over if `step` divides it.
    fn until_zero(&mut self, context: ContextId, counter: Poly, held: Lit) -> Option<ContextId> {
        let (distance, step, bits) = self.terms.countdown(held, counter)?;
        let mut checks = Vec::new();
        let distance = if self.terms.traits(distance).varies {
            self.erase(distance, &mut checks)
        } else {
            self.terms.wrap(distance, bits, true)
        };
        let remainder = self.terms.rem_by(distance, step);
        self.require_at_least(distance, 0, &mut checks);
        self.require_at_most(remainder, 0, &mut checks);
        let natural = self.terms.add_scaled(distance, -step, counter);
        let context = self.with_checked(context, natural, &checks);
        Some(self.share_of_trips(context, natural, checks).unwrap_or(context))
    }

    /// A loop that counts off `total % n` or `n * (total / n)` iterations of an unrolled loop stays within that loop's
    /// own bound, whether the other share comes before it or after.
    fn share_of_trips(&mut self, mut context: ContextId, natural: Poly, mut checks: Vec<Check>) -> Option<ContextId> {
        let TripCount { count, dividend, step, .. } = self.trip_count(natural)?;
        let (total, n, is_remainder) = self.terms.linear_terms(natural).into_iter().find_map(|term| match term {
            (Atom::Apply(op @ (Op::Rem | Op::Div), total, n), _) => {
                Some((total, self.terms.as_constant(n)?, op == Op::Rem))
            }
            _ => None,
        })?;
        if n < 1 {
            return None;
        }
        let (remainder, quotient) = (self.terms.rem_by(total, n), self.terms.div_by(total, n));
        let rounded = self.terms.scale(quotient, n);
        let (own, other) = if is_remainder { (remainder, rounded) } else { (rounded, remainder) };
        self.require_at_least(step, 1, &mut checks);
        self.require_at_least(total, 0, &mut checks);
        let valid = self.passes(context, &checks);
        // `total = own + other`, and neither is negative.
        let without_own = self.terms.sub(natural, own);
        let alone = self.terms.add(without_own, total);
        for natural in [self.terms.sub(alone, other), alone] {
            // `count + rest >= 0` means `dividend + step * rest >= 0`.
            let rest = self.terms.sub(natural, count);
            let scaled = self.terms.mul(step, rest);
            let natural = self.terms.add(dividend, scaled);
            context = self.with(context, natural, Linear::ZERO, valid);
        }
        Some(context)
    }
}

//! Removes wraps from a polynomial, and collects the checks under which that changes nothing.

use super::Bounder;
use crate::op::Op;
use crate::symbolic::{Atom, AtomId, Interval, Poly};

/// A mask of this size or more only restates that an index is not negative.
const WIDE_MASK: i128 = 1 << 22;

/// `poly <= limit`
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Check {
    pub poly: Poly,
    pub limit: i128,
}

/// What an atom becomes, if it changes, and under which checks.
pub(super) type Erased = (Option<Poly>, std::rc::Rc<[Check]>);

impl Bounder {
    pub(super) fn require_at_most(&mut self, poly: Poly, limit: i128, checks: &mut Vec<Check>) {
        if self.terms.range(poly).hi > limit {
            checks.push(Check { poly, limit });
        }
    }

    pub(super) fn require_at_least(&mut self, poly: Poly, limit: i128, checks: &mut Vec<Check>) {
        let negated = self.terms.scale(poly, -1);
        self.require_at_most(negated, -limit, checks);
    }

    fn erase_within(&mut self, poly: Poly, range: Interval, checks: &mut Vec<Check>) -> Poly {
        let inner = self.erase(poly, checks);
        self.require_at_most(inner, range.hi, checks);
        self.require_at_least(inner, range.lo, checks);
        inner
    }

    /// A polynomial without wraps that equals `poly` if the checks added to `checks` pass.
    pub(super) fn erase(&mut self, poly: Poly, checks: &mut Vec<Check>) -> Poly {
        for id in self.terms.terms(poly).iter().flat_map(|term| term.0.atoms()) {
            if !self.erased.contains_key(&id) && !self.terms.is_spent() {
                let mut own = Vec::new();
                let new = self.erase_atom(id, &mut own);
                own.sort_unstable();
                own.dedup();
                self.erased.insert(id, (new, own.into()));
            }
            let own = self.erased.get(&id).map_or(&[][..], |(_, own)| own);
            self.terms.charge(own.len() / 4);
            checks.extend(own);
        }
        let erased = self.terms.map_atoms(poly, &mut |_, id| self.erased.get(&id)?.0);
        self.regroup(erased)
    }

    /// The same, but leaving the launch-wide terms, which the program computes exactly.
    pub(super) fn erase_varying(&mut self, poly: Poly, checks: &mut Vec<Check>) -> Poly {
        let (uniform, varying) = self.terms.split(poly);
        let varying = self.erase(varying, checks);
        self.terms.add(uniform, varying)
    }

    /// A polynomial without wraps that is at least `poly`. This takes only one check for each of its own wraps.
    pub(super) fn erase_upwards(&mut self, poly: Poly, keep_uniform: bool, checks: &mut Vec<Check>) -> Poly {
        let (mut rest, mut sum) = (poly, Poly::ZERO);
        for (atom, factor) in self.terms.linear_terms(poly) {
            let Atom::Wrap { of, bits, signed } = atom else { continue };
            if keep_uniform && !self.terms.traits(of).varies {
                continue;
            }
            let (inner, range) = (self.erase(of, checks), Interval::of_bits(bits, signed));
            if factor > 0 {
                self.require_at_least(inner, range.lo, checks);
            } else {
                self.require_at_most(inner, range.hi, checks);
            }
            let wrap = self.terms.atom(atom);
            rest = self.terms.add_scaled(rest, -factor, wrap);
            sum = self.terms.add_scaled(sum, factor, inner);
        }
        let rest = if keep_uniform { self.erase_varying(rest, checks) } else { self.erase(rest, checks) };
        self.terms.add(sum, rest)
    }

    fn erase_atom(&mut self, id: AtomId, checks: &mut Vec<Check>) -> Option<Poly> {
        Some(match self.terms.kind(id) {
            Atom::Wrap { of, bits, signed } => self.erase_within(of, Interval::of_bits(bits, signed), checks),
            _ if !self.terms.atom_traits(id).varies => return None,
            Atom::Apply(op, a, b) => match self.terms.as_constant(b) {
                Some(modulus @ WIDE_MASK..) if op == Op::Rem && modulus.count_ones() == 1 && modulus < 1 << 64 => {
                    self.erase_within(a, Interval::new(0, modulus - 1), checks)
                }
                _ => {
                    let (a, b) = (self.erase(a, checks), self.erase(b, checks));
                    if matches!(op, Op::Div | Op::Rem) {
                        self.require_at_least(b, 1, checks);
                    }
                    self.terms.apply(op, a, b)
                }
            },
            Atom::Select(lit, a, b) => {
                let (a, b) = (self.erase(a, checks), self.erase(b, checks));
                if a == b { a } else { self.terms.atom(Atom::Select(lit, a, b)) }
            }
            Atom::Usually { natural, then, .. } => {
                let natural = self.erase(natural, checks);
                self.require_at_least(natural, 0, checks);
                self.erase(then, checks)
            }
            _ => return None,
        })
    }

    /// Where `x` and `x / d` both occur, writes `x` as `d * (x / d) + x % d`, whose parts can be bounded one by one.
    /// Compilers compute a remainder as `x - d * (x / d)`.
    fn regroup(&mut self, mut poly: Poly) -> Poly {
        for variable in self.terms.variables(poly) {
            let Some(Atom::Apply(Op::Div, x, divisor)) = variable.single().map(|id| self.terms.kind(id)) else {
                continue;
            };
            let coefficient = self.terms.coefficient(poly, variable);
            let is_subtracted = self.terms.terms(coefficient).iter().any(|term| term.1 < 0);
            // Splitting a lone `%tid` would keep the address from matching a guard on the global index.
            if self.terms.traits(divisor).varies || !(is_subtracted || self.terms.variables(x).len() > 1) {
                continue;
            }
            if let Some((multiple, rest)) = self.terms.extract(poly, x) {
                let terms = &mut self.terms;
                let (quotient, remainder) = (terms.monomial(variable), terms.apply(Op::Rem, x, divisor));
                let rounded = terms.mul(quotient, divisor);
                let x = terms.add(rounded, remainder);
                let part = terms.mul(multiple, x);
                poly = terms.add(rest, part);
            }
        }
        poly
    }
}

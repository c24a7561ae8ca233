//! Substitution and traversal.

use super::{Atom, AtomId, Cond, Lit, Mono, Poly, Terms};
use crate::hash::FastMap;

impl Terms {
    /// `poly` with each of its own atoms replaced by what `replace` gives for it, if anything.
    pub fn map_atoms(&mut self, poly: Poly, replace: &mut dyn FnMut(&mut Self, AtomId) -> Option<Poly>) -> Poly {
        let terms = self.terms(poly);
        self.charge(terms.len());
        let (mut kept, mut sum) = (Vec::new(), Poly::ZERO);
        for &(mono, factor) in terms.iter() {
            let parts: Vec<_> = mono.atoms().map(|id| (id, replace(self, id))).collect();
            if parts.iter().all(|(_, new)| new.is_none()) {
                kept.push((mono, factor));
                continue;
            }
            let mut product = None;
            for (id, new) in parts {
                let part = new.unwrap_or_else(|| self.monomial(Mono::of(id)));
                product = Some(product.map_or(part, |product| self.mul(product, part)));
            }
            sum = self.add_scaled(sum, factor, product.unwrap_or(Poly::ZERO));
        }
        if kept.len() == terms.len() {
            return poly;
        }
        let kept = self.sum(kept);
        self.add(kept, sum)
    }

    /// Every atom in `poly` at any depth, outside conditions and launch-wide values. Each comes after one that holds it.
    pub fn varying_atoms(&mut self, poly: Poly) -> Vec<AtomId> {
        let (mut found, mut seen, mut pending) = (Vec::new(), FastMap::default(), vec![poly]);
        while let Some(poly) = pending.pop() {
            let terms = self.terms(poly);
            self.charge(terms.len());
            for id in terms.iter().flat_map(|term| term.0.atoms()) {
                if !self.atom_traits(id).varies || seen.insert(id, ()).is_some() {
                    continue;
                }
                found.push(id);
                match self.kind(id) {
                    Atom::Wrap { of, .. } => pending.push(of),
                    Atom::Apply(_, a, b) | Atom::Select(_, a, b) => pending.extend([a, b]),
                    Atom::Usually { natural, then, .. } => pending.extend([natural, then]),
                    _ => {}
                }
            }
        }
        found
    }
}

/// Replaces atoms and decides selections at any depth, simplifying on the way out.
#[derive(Default)]
pub(crate) struct Rewrite {
    /// The replacements, and the results so far. `None` means unchanged.
    atoms: FastMap<AtomId, Option<Poly>>,
    lits: FastMap<Lit, Lit>,
    /// A condition that is taken to be true.
    decided: Option<Lit>,
    /// Atoms before this one cannot hold anything that is replaced.
    oldest: Option<AtomId>,
}

impl Rewrite {
    pub fn of(id: AtomId, by: Poly) -> Self {
        Self::from_pairs([(id, by)])
    }

    pub fn from_pairs(pairs: impl IntoIterator<Item = (AtomId, Poly)>) -> Self {
        let atoms: FastMap<_, _> = pairs.into_iter().map(|(id, by)| (id, Some(by))).collect();
        Self { oldest: atoms.keys().min().copied(), atoms, ..Self::default() }
    }

    pub fn deciding(lit: Lit) -> Self {
        Self { decided: Some(lit), ..Self::default() }
    }

    pub fn poly(&mut self, terms: &mut Terms, poly: Poly) -> Poly {
        terms.map_atoms(poly, &mut |terms, id| self.atom(terms, id))
    }

    fn atom(&mut self, terms: &mut Terms, id: AtomId) -> Option<Poly> {
        if self.oldest.is_some_and(|oldest| id < oldest) {
            return None;
        }
        if let Some(&known) = self.atoms.get(&id) {
            return known;
        }
        let old = terms.kind(id);
        let new = match old {
            Atom::Wrap { of, bits, signed } => Atom::Wrap { of: self.poly(terms, of), bits, signed },
            Atom::Apply(op, a, b) => Atom::Apply(op, self.poly(terms, a), self.poly(terms, b)),
            Atom::Select(lit, a, b) => {
                let lit = match self.decided {
                    Some(decided) if decided.positive() == lit => Lit::TRUE.negated_if(decided.is_negated()),
                    // Other selections keep their conditions, so that they can be decided in turn.
                    Some(_) => lit,
                    None => self.lit(terms, lit),
                };
                Atom::Select(lit, self.poly(terms, a), self.poly(terms, b))
            }
            Atom::Usually { natural, then, exact } => {
                let [natural, then, exact] = [natural, then, exact].map(|poly| self.poly(terms, poly));
                Atom::Usually { natural, then, exact }
            }
            leaf => leaf,
        };
        let result = match new {
            _ if new == old => None,
            Atom::Wrap { of, bits, signed } => Some(terms.wrap(of, bits, signed)),
            Atom::Apply(op, a, b) => Some(terms.apply(op, a, b)),
            Atom::Select(lit, a, b) => Some(terms.select(lit, a, b)),
            Atom::Usually { natural, then, exact } => Some(terms.usually(natural, then, exact)),
            _ => None,
        };
        self.atoms.insert(id, result);
        result
    }

    pub fn lit(&mut self, terms: &mut Terms, lit: Lit) -> Lit {
        let positive = lit.positive();
        if let Some(known) = self.lits.get(&positive) {
            return known.negated_if(lit.is_negated());
        }
        let new = match terms.meaning(positive) {
            Cond::Natural(old) => Some(self.poly(terms, old)).filter(|&new| new != old).map(|new| terms.natural(new)),
            Cond::Zero(old, bits) => {
                Some(self.poly(terms, old)).filter(|&new| new != old).map(|new| terms.zero(new, bits))
            }
            Cond::And(a, b) => {
                let (a, b) = (self.lit(terms, a), self.lit(terms, b));
                Some(terms.and(a, b))
            }
            // A decision is about one iteration, so it must not reach into what is said about earlier ones.
            Cond::Repeated { counter, held }
                if self
                    .decided
                    .is_some_and(|decided| terms.lit_traits(decided).newest < terms.traits(counter).newest) =>
            {
                let held = self.lit(terms, held);
                Some(terms.cond(Cond::Repeated { counter, held }))
            }
            _ => None,
        };
        let new = new.unwrap_or(positive);
        self.lits.insert(positive, new);
        new.negated_if(lit.is_negated())
    }
}

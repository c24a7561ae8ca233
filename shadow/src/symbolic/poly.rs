//! The ring operations. A result that is too large becomes an opaque value.

use std::rc::Rc;

use super::interval::ones_through;
use super::{Atom, AtomId, Info, Interval, Terms, Traits, gcd};

const DEGREE: usize = 6;
const TERMS: usize = 48;
const FACTOR: u128 = 1 << 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Poly(u32);

impl Poly {
    pub const ZERO: Self = Self(0);
}

/// A product of atoms, newest first and padded with zeros, so that the derived order is a monomial order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Mono([u32; DEGREE]);

/// A monomial and its constant factor.
pub(crate) type Term = (Mono, i128);

impl Mono {
    pub const ONE: Self = Self([0; DEGREE]);

    pub fn of(id: AtomId) -> Self {
        let mut mono = Self::ONE;
        mono.0[0] = id.0;
        mono
    }

    pub fn atoms(self) -> impl Iterator<Item = AtomId> {
        self.0.into_iter().take_while(|&id| id != 0).map(AtomId)
    }

    pub fn single(self) -> Option<AtomId> {
        (self.0[0] != 0 && self.0[1] == 0).then_some(AtomId(self.0[0]))
    }

    fn times(self, other: Self) -> Option<Self> {
        let mut product = self;
        let free = product.0.get_mut(self.atoms().count()..)?.get_mut(..other.atoms().count())?;
        free.copy_from_slice(&other.0[..free.len()]);
        product.0.sort_unstable_by(|a, b| b.cmp(a));
        Some(product)
    }

    fn over(mut self, other: Self) -> Option<Self> {
        for id in other.atoms() {
            let at = self.0.iter().position(|&own| own == id.0)?;
            self.0[at] = 0;
            self.0[at..].rotate_left(1);
        }
        Some(self)
    }
}

/// The bits that may be set in the sum of two values with these masks.
fn sum_mask(a: u128, b: u128) -> u128 {
    if a & b == 0 {
        return a | b;
    }
    let carries = u128::MAX << (a & b).trailing_zeros();
    a | b | (carries & a.checked_add(b).map_or(u128::MAX, ones_through))
}

/// The same for a product.
fn product_mask(a: u128, b: u128) -> u128 {
    match (a.count_ones(), b.count_ones()) {
        (0, _) | (_, 0) => 0,
        (1, _) | (_, 1) => a.wrapping_mul(b),
        _ => u128::MAX.checked_shl(a.trailing_zeros() + b.trailing_zeros()).unwrap_or(0),
    }
}

impl Terms {
    /// The terms in rising order: the constant comes first.
    pub fn terms(&self, poly: Poly) -> Rc<[Term]> {
        self.polys[poly.0 as usize].0.clone()
    }

    pub(super) fn info(&self, poly: Poly) -> Info {
        self.polys[poly.0 as usize].1
    }

    fn try_sum(&mut self, mut terms: Vec<Term>) -> Option<Poly> {
        self.charge(terms.len() + 1);
        if terms.iter().any(|term| term.1.unsigned_abs() > FACTOR) {
            return None;
        }
        terms.sort_unstable_by_key(|term| term.0);
        terms.dedup_by(|next, kept| {
            kept.1 += if kept.0 == next.0 { next.1 } else { 0 };
            kept.0 == next.0
        });
        terms.retain(|term| term.1 != 0);
        if let Some(&poly) = self.poly_ids.get(terms.as_slice()) {
            return Some(poly);
        }
        if terms.len() > TERMS {
            return None;
        }
        let mut info = Info { traits: Traits::default(), range: Interval::point(0), mask: 0 };
        for &(mono, factor) in &terms {
            let (mut range, mut mask) = (Interval::point(factor), factor as u128);
            for atom in mono.atoms().map(|id| self.entry(id).info) {
                info.traits = info.traits.join(atom.traits);
                (range, mask) = (range.times(atom.range), product_mask(mask, atom.mask));
            }
            (info.range, info.mask) = (info.range.plus(range), sum_mask(info.mask, mask & range.mask()));
        }
        info.mask &= info.range.mask();
        let (poly, terms) = (Poly(self.polys.len() as u32), Rc::<[Term]>::from(terms));
        self.polys.push((terms.clone(), info));
        self.poly_ids.insert(terms, poly);
        Some(poly)
    }

    pub fn sum(&mut self, terms: Vec<Term>) -> Poly {
        self.try_sum(terms).unwrap_or_else(|| self.opaque(super::origin::NUMBER))
    }

    pub fn constant(&mut self, value: i128) -> Poly {
        self.sum(vec![(Mono::ONE, value)])
    }

    pub fn monomial(&mut self, mono: Mono) -> Poly {
        self.sum(vec![(mono, 1)])
    }

    /// `a + factor * b`
    pub fn add_scaled(&mut self, a: Poly, factor: i128, b: Poly) -> Poly {
        let mut terms = self.terms(a).to_vec();
        terms.extend(self.terms(b).iter().map(|&(mono, own)| (mono, own.saturating_mul(factor))));
        self.try_sum(terms).unwrap_or_else(|| self.blur(a, b))
    }

    pub fn add(&mut self, a: Poly, b: Poly) -> Poly {
        self.add_scaled(a, 1, b)
    }

    pub fn sub(&mut self, a: Poly, b: Poly) -> Poly {
        self.add_scaled(a, -1, b)
    }

    pub fn scale(&mut self, poly: Poly, factor: i128) -> Poly {
        if factor == 1 { poly } else { self.add_scaled(Poly::ZERO, factor, poly) }
    }

    pub fn offset(&mut self, poly: Poly, value: i128) -> Poly {
        if value == 0 {
            return poly;
        }
        let value = self.constant(value);
        self.add(poly, value)
    }

    pub fn mul(&mut self, a: Poly, b: Poly) -> Poly {
        let (left, right) = (self.terms(a), self.terms(b));
        self.charge(left.len() * right.len());
        let pairs = left.iter().flat_map(|x| right.iter().map(move |y| (x, y)));
        let terms: Option<Vec<_>> = pairs.map(|(x, y)| Some((x.0.times(y.0)?, x.1.checked_mul(y.1)?))).collect();
        terms.and_then(|terms| self.try_sum(terms)).unwrap_or_else(|| self.opaque(super::origin::NUMBER))
    }

    /// The polynomial `q` with `a = q * b`, if there is one.
    pub fn quotient(&mut self, mut a: Poly, b: Poly) -> Option<Poly> {
        let &(lead, by) = self.terms(b).last()?;
        let mut quotient = Vec::new();
        while let Some(&(mono, factor)) = self.terms(a).last() {
            if factor % by != 0 || quotient.len() == TERMS {
                return None;
            }
            let term = (mono.over(lead)?, factor / by);
            quotient.push(term);
            let term = self.sum(vec![term]);
            let product = self.mul(term, b);
            a = self.sub(a, product);
        }
        self.try_sum(quotient)
    }

    pub fn as_constant(&self, poly: Poly) -> Option<i128> {
        match *self.terms(poly) {
            [] => Some(0),
            [(Mono::ONE, value)] => Some(value),
            _ => None,
        }
    }

    pub fn constant_term(&self, poly: Poly) -> i128 {
        self.terms(poly).first().filter(|term| term.0 == Mono::ONE).map_or(0, |term| term.1)
    }

    pub fn as_atom_id(&self, poly: Poly) -> Option<AtomId> {
        if let [(mono, 1)] = *self.terms(poly) { mono.single() } else { None }
    }

    pub fn as_atom(&self, poly: Poly) -> Option<Atom> {
        self.as_atom_id(poly).map(|id| self.kind(id))
    }

    /// The terms that are a constant times one atom.
    pub fn linear_terms(&self, poly: Poly) -> Vec<(Atom, i128)> {
        self.terms(poly).iter().filter_map(|&(mono, factor)| Some((self.kind(mono.single()?), factor))).collect()
    }

    /// The greatest common divisor of the factors; zero for the zero polynomial.
    pub fn content(&self, poly: Poly) -> i128 {
        self.terms(poly).iter().fold(0, |common, term| gcd(common, term.1))
    }

    /// `poly` over a number that divides all its factors.
    pub fn shrink(&mut self, poly: Poly, by: i128) -> Poly {
        if by == 1 { poly } else { self.sum(self.terms(poly).iter().map(|term| (term.0, term.1 / by)).collect()) }
    }

    /// The terms that pass the test, and the others.
    pub fn partition(&mut self, poly: Poly, test: impl Fn(&Self, Term) -> bool) -> (Poly, Poly) {
        let (passed, others): (Vec<_>, Vec<_>) = self.terms(poly).iter().partition(|&&term| test(self, term));
        match (passed.is_empty(), others.is_empty()) {
            (true, _) => (Poly::ZERO, poly),
            (_, true) => (poly, Poly::ZERO),
            _ => (self.sum(passed), self.sum(others)),
        }
    }

    /// The terms that are the same for all threads and iterations, and those that vary.
    pub fn split(&mut self, poly: Poly) -> (Poly, Poly) {
        self.partition(poly, |terms, (mono, _)| terms.varying_part(mono) == Mono::ONE)
    }

    fn varying_part(&self, mono: Mono) -> Mono {
        let mut part = Mono::ONE;
        let varying = mono.atoms().filter(|&id| self.atom_traits(id).varies);
        part.0.iter_mut().zip(varying).for_each(|(place, id)| *place = id.0);
        part
    }

    /// The distinct products of varying atoms in `poly`, oldest first.
    pub fn variables(&self, poly: Poly) -> Vec<Mono> {
        let mut variables: Vec<_> = self.terms(poly).iter().map(|term| self.varying_part(term.0)).collect();
        variables.retain(|&mono| mono != Mono::ONE);
        variables.sort_unstable();
        variables.dedup();
        variables
    }

    /// The launch-wide polynomial by which `poly` multiplies one of its `variables`.
    pub fn coefficient(&mut self, poly: Poly, variable: Mono) -> Poly {
        let terms = self.terms(poly);
        let matching = terms.iter().filter(|term| self.varying_part(term.0) == variable);
        self.sum(matching.filter_map(|term| Some((term.0.over(variable)?, term.1))).collect())
    }

    /// Writes `whole` as `multiple * part + rest`, with a launch-wide `multiple` and none of the variables of `part`
    /// left in `rest`.
    pub fn extract(&mut self, whole: Poly, part: Poly) -> Option<(Poly, Poly)> {
        let (inner, outer) = (self.variables(part), self.variables(whole));
        self.charge(1);
        if !inner.iter().all(|variable| outer.contains(variable)) {
            return None;
        }
        let pivot = *inner.first()?;
        let (above, below) = (self.coefficient(whole, pivot), self.coefficient(part, pivot));
        let multiple = self.quotient(above, below)?;
        let product = self.mul(multiple, part);
        let rest = self.sub(whole, product);
        let is_clean = self.variables(rest).iter().all(|variable| !inner.contains(variable));
        (is_clean && !self.traits(rest).opaque).then_some((multiple, rest))
    }
}

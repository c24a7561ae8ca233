//! Symbolic integers: polynomials over atoms, interned so that equal ones have equal numbers.
//!
//! A polynomial denotes an exact integer. A register of `w` bits that "holds" it is congruent to it modulo `2^w`.
//! Sums and products preserve that, so they are exact whatever overflows; every other use of a register goes through
//! [`Atom::Wrap`], which is where wrap-around is accounted for.

mod arith;
mod bits;
mod cond;
mod idioms;
mod interval;
mod poly;
mod rewrite;

use std::rc::Rc;

pub(crate) use cond::{Cond, Lit};
pub(crate) use interval::{Interval, gcd};
pub(crate) use poly::{Mono, Poly, Term};
pub(crate) use rewrite::Rewrite;

use crate::hash::FastMap;
use crate::limits::{MAX_BLOCK, MAX_GRID};
use crate::op::Op;
use crate::{Error, limits};

/// What a value may point to, as a set of flags. It tells guessed from unknown, and shared memory from global.
pub(crate) mod origin {
    /// Nothing: it is a plain number.
    pub const NUMBER: u8 = 1;
    /// Whatever an argument points into.
    pub const ARGUMENT: u8 = 2;
    /// Anything: it was loaded from memory.
    pub const MEMORY: u8 = 4;
    /// A variable of the module.
    pub const VARIABLE: u8 = 8;
    /// Shared or local memory.
    pub const PRIVATE: u8 = 16;
    /// The kernel's parameters themselves.
    pub const PARAMS: u8 = 32;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct AtomId(u32);

/// A value that is not a sum or product. An `id` tells apart values that are not known to be equal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Atom {
    /// Bytes of the parameter buffer, as a signed number.
    Param {
        offset: usize,
        bytes: usize,
    },
    /// The address of the parameter buffer.
    ParamBase,
    /// `%nctaid` for 0 to 2, `%ntid` for 3 to 5.
    Dim(u8),
    /// `%ctaid` or `%tid`, of this thread or of the first in its warp.
    Index {
        dim: u8,
        of_leader: bool,
    },
    /// Some number from 0 to `most`.
    Any {
        id: u32,
        most: u32,
    },
    /// How many iterations of a loop came before the current one, or before the last once the loop is left.
    Counter(u32),
    /// What a register held at the top of a loop, while the loop's steps are being found.
    Carried {
        id: u32,
        origin: u8,
    },
    /// A value that is not followed.
    Opaque {
        id: u32,
        origin: u8,
    },
    /// The value of an integer type that is congruent to `of`.
    Wrap {
        of: Poly,
        bits: u32,
        signed: bool,
    },
    Apply(Op, Poly, Poly),
    Select(Lit, Poly, Poly),
    /// `exact`, which equals the simpler `then` in the usual case that `natural` is not negative.
    Usually {
        natural: Poly,
        then: Poly,
        exact: Poly,
    },
}

/// What a value or condition depends on.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Traits {
    /// It may differ between threads or iterations.
    pub varies: bool,
    /// It involves something that is not followed.
    pub opaque: bool,
    /// The greatest `id` in it.
    pub newest: u32,
    depth: u32,
}

impl Traits {
    fn join(self, other: Self) -> Self {
        Self {
            varies: self.varies | other.varies,
            opaque: self.opaque | other.opaque,
            newest: self.newest.max(other.newest),
            depth: self.depth.max(other.depth),
        }
    }

    fn fresh(id: u32) -> Self {
        Self { varies: true, newest: id, ..Self::default() }
    }
}

#[derive(Clone, Copy)]
struct Info {
    traits: Traits,
    range: Interval,
    /// The bits that may be set.
    mask: u128,
}

struct AtomEntry {
    atom: Atom,
    info: Info,
    origin: u8,
    /// The PTX treats it as a pointer.
    is_pointer: bool,
}

/// The store of all polynomials, atoms and conditions of one kernel.
#[derive(Default)]
pub(crate) struct Terms {
    atoms: Vec<AtomEntry>,
    atom_polys: FastMap<Atom, Poly>,
    polys: Vec<(Rc<[Term]>, Info)>,
    poly_ids: FastMap<Rc<[Term]>, Poly>,
    conds: Vec<(Cond, Traits)>,
    cond_ids: FastMap<Cond, Lit>,
    last_id: u32,
    steps: u64,
}

impl Terms {
    pub fn new() -> Self {
        let mut terms = Self::default();
        terms.sum(Vec::new());
        terms.cond(Cond::True);
        terms
    }

    pub fn charge(&mut self, steps: usize) {
        self.steps += steps as u64;
    }

    pub fn check_steps(&self) -> Result<(), Error> {
        Error::check_limit(self.steps as usize, limits::STEPS as usize, "analysis steps")
    }

    pub fn is_spent(&self) -> bool {
        self.steps > limits::STEPS
    }

    pub fn fresh_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    pub fn opaque(&mut self, origin: u8) -> Poly {
        let id = self.fresh_id();
        self.atom(Atom::Opaque { id, origin })
    }

    /// An unknown function of `a` and `b`.
    pub fn blur(&mut self, a: Poly, b: Poly) -> Poly {
        self.opaque(self.origin(a) | self.origin(b) | origin::NUMBER)
    }

    fn entry(&self, id: AtomId) -> &AtomEntry {
        &self.atoms[id.0 as usize - 1]
    }

    pub fn kind(&self, id: AtomId) -> Atom {
        self.entry(id).atom
    }

    pub fn atom_traits(&self, id: AtomId) -> Traits {
        self.entry(id).info.traits
    }

    pub fn traits(&self, poly: Poly) -> Traits {
        self.info(poly).traits
    }

    pub fn range(&self, poly: Poly) -> Interval {
        self.info(poly).range
    }

    /// The polynomial that is just this atom.
    pub fn atom(&mut self, atom: Atom) -> Poly {
        if let Some(&poly) = self.atom_polys.get(&atom) {
            return poly;
        }
        let (mut info, origin) = self.describe(atom);
        info.traits.depth += 1;
        info.mask &= info.range.mask();
        if info.traits.depth > limits::EXPRESSION_DEPTH {
            return self.opaque(origin);
        }
        self.atoms.push(AtomEntry { atom, info, origin, is_pointer: false });
        let poly = self.sum(vec![(Mono::of(AtomId(self.atoms.len() as u32)), 1)]);
        self.atom_polys.insert(atom, poly);
        poly
    }

    fn describe(&self, atom: Atom) -> (Info, u8) {
        let leaf = |traits, range| Info { traits, range, mask: u128::MAX };
        let number = |info| (info, origin::NUMBER);
        let most = |dim: u8| i128::from(if dim < 3 { MAX_GRID } else { MAX_BLOCK });
        let opaque = |id| leaf(Traits { opaque: true, ..Traits::fresh(id) }, Interval::ALL);
        match atom {
            Atom::Param { bytes, .. } => {
                let info = leaf(Traits::default(), Interval::of_bits(bytes as u32 * 8, true));
                (info, if bytes == 8 { origin::ARGUMENT } else { origin::NUMBER })
            }
            Atom::ParamBase => (opaque(0), origin::PARAMS),
            Atom::Dim(dim) => number(leaf(Traits::default(), Interval::new(1, most(dim)))),
            Atom::Index { dim, .. } => number(leaf(Traits::fresh(0), Interval::new(0, most(dim) - 1))),
            Atom::Any { id, most } => number(leaf(Traits::fresh(id), Interval::new(0, most.into()))),
            Atom::Counter(id) => number(leaf(Traits::fresh(id), Interval::NATURAL)),
            Atom::Carried { id, origin } => (leaf(Traits::fresh(id), Interval::ALL), origin),
            Atom::Opaque { id, origin } => (opaque(id), origin),
            Atom::Wrap { of, bits, signed } => {
                let Info { traits, mask, .. } = self.info(of);
                let (low, range) = (mask & ((1 << bits) - 1), Interval::of_bits(bits, signed));
                let info = match low >> (bits - 1) {
                    1 if signed => Info { traits, range, mask: low | u128::MAX << bits },
                    _ => Info { traits, range: Interval::new(0, low as i128), mask: low },
                };
                (info, if bits == 64 { self.origin(of) } else { origin::NUMBER })
            }
            Atom::Apply(op, a, b) => {
                let origin = if op == Op::Rem { 0 } else { self.origin(a) };
                (self.describe_apply(op, a, b), origin | origin::NUMBER)
            }
            Atom::Select(lit, a, b) => {
                let (x, y) = (self.info(a), self.info(b));
                let traits = x.traits.join(y.traits).join(self.lit_traits(lit));
                (Info { traits, range: x.range.hull(y.range), mask: x.mask | y.mask }, self.origin(a) | self.origin(b))
            }
            Atom::Usually { natural, then, exact } => {
                let info = self.info(exact);
                number(Info { traits: info.traits.join(self.traits(natural)).join(self.traits(then)), ..info })
            }
        }
    }

    fn describe_apply(&self, op: Op, a: Poly, b: Poly) -> Info {
        let shift = self.as_constant(b).filter(|&by| by > 0 && by.count_ones() == 1).map(i128::trailing_zeros);
        let (a, b) = (self.info(a), self.info(b));
        let (x, y) = (a.range, b.range);
        let mask = match (op, shift) {
            (Op::Div, Some(shift)) if x.mask() != u128::MAX => a.mask >> shift,
            (Op::Rem, Some(shift)) => a.mask & ((1 << shift) - 1),
            (Op::And, _) => a.mask & b.mask,
            (Op::Or | Op::Xor | Op::Min | Op::Max, _) => a.mask | b.mask,
            _ => u128::MAX,
        };
        let range = match op {
            Op::Div if y.lo > 0 => x.divided(y),
            Op::Rem if y.lo > 0 => Interval::new(0, if shift.is_some() { mask as i128 } else { y.hi - 1 }),
            Op::Min => Interval::new(x.lo.min(y.lo), x.hi.min(y.hi)),
            Op::Max => Interval::new(x.lo.max(y.lo), x.hi.max(y.hi)),
            Op::And | Op::Or | Op::Xor if mask >> 64 == 0 => Interval::new(0, mask as i128),
            Op::Pow2 if Interval::new(0, 64).contains(x) => Interval::new(1 << x.lo, 1 << x.hi),
            // Division by zero may yield anything.
            _ => Interval::ALL,
        };
        Info { traits: a.traits.join(b.traits), range, mask }
    }

    /// Notes that the PTX uses `poly` as a pointer, which tells it from an offset added to it.
    pub fn mark_pointer(&mut self, poly: Poly) {
        if let Some(id) = self.as_atom_id(poly) {
            self.atoms[id.0 as usize - 1].is_pointer = true;
        }
    }

    /// What `poly` may point to. Scaled terms are offsets, unless they round a pointer down.
    pub fn origin(&self, poly: Poly) -> u8 {
        let (mut all, mut marked, mut private) = (0, 0, 0_i128);
        for &(mono, factor) in self.terms(poly).iter() {
            let Some(entry) = mono.single().map(|id| self.entry(id)) else { continue };
            if entry.origin == origin::PRIVATE {
                private += factor;
            } else if factor == 1 || (factor > 1 && matches!(entry.atom, Atom::Apply(Op::Div, ..))) {
                all |= entry.origin;
                marked |= if entry.is_pointer { entry.origin } else { 0 };
            }
        }
        match () {
            () if private == 1 && marked == 0 => origin::PRIVATE,
            () if marked != 0 => marked | (all & origin::VARIABLE),
            () => all | origin::NUMBER,
        }
    }
}

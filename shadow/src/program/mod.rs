//! The straight-line integer program that a template runs at each launch, and its builder.
//!
//! Values are `i64`, with [`NONE`] for "no bound". Whatever overflows or is undefined becomes `NONE`, so a value is
//! either mathematically exact or absent.

pub(crate) mod pattern;
mod run;
mod schedule;

use crate::hash::FastMap;
use crate::limits::{MAX_BLOCK, MAX_GRID};
use crate::op::{NONE, Op};
use crate::symbolic::{Interval, gcd};
use pattern::Pattern;
pub(crate) use run::{Program, Slots};

/// Slot 0 holds zero, slot 1 holds `NONE`, and the grid's and block's dimensions follow.
const FIRST_DIM: usize = 2;
const FIXED_SLOTS: usize = FIRST_DIM + 6;

/// `slots[slot] * scale + offset`. Constants and constant factors thus take no operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Linear {
    slot: u32,
    scale: i64,
    offset: i64,
}

impl Linear {
    pub const ZERO: Self = Self { slot: 0, scale: 0, offset: 0 };
    pub const NONE: Self = Self::of(1);

    const fn of(slot: usize) -> Self {
        Self { slot: slot as u32, scale: 1, offset: 0 }
    }

    /// Dimensions 0 to 2 are the grid's, and 3 to 5 the block's.
    pub fn dim(dim: u8) -> Self {
        Self::of(FIRST_DIM + usize::from(dim))
    }

    pub fn constant(value: i128) -> Self {
        Self::ZERO.plus(value)
    }

    fn with(self, scale: i128, offset: i128) -> Self {
        let fit = |value| i64::try_from(value).ok().filter(|&value| value != NONE);
        match (fit(scale), fit(offset)) {
            (Some(0), Some(offset)) => Self { slot: 0, scale: 0, offset },
            (Some(scale), Some(offset)) if self != Self::NONE => Self { slot: self.slot, scale, offset },
            _ => Self::NONE,
        }
    }

    pub fn plus(self, value: i128) -> Self {
        self.with(self.scale.into(), value.saturating_add(self.offset.into()))
    }

    pub fn times(self, factor: i128) -> Self {
        self.with(factor.saturating_mul(self.scale.into()), factor.saturating_mul(self.offset.into()))
    }

    pub fn negated(self) -> Self {
        self.times(-1)
    }

    fn as_constant(self) -> Option<i64> {
        (self.slot == 0).then_some(self.offset)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Operation(Op, Linear, Linear);

/// Builds a program, sharing equal operations and folding what it can.
pub(crate) struct Builder {
    operations: Vec<Operation>,
    known: FastMap<Operation, usize>,
    /// For each slot that is never `NONE`, the values that it can take.
    ranges: Vec<Option<Interval>>,
}

impl Builder {
    pub fn new() -> Self {
        let mut ranges = vec![Some(Interval::new(0, 0)), None];
        for most in [MAX_GRID, MAX_BLOCK] {
            ranges.extend([Some(Interval::new(1, most.into())); 3]);
        }
        Self { operations: Vec::new(), known: FastMap::default(), ranges }
    }

    fn range(&self, value: Linear) -> Option<Interval> {
        let scaled = self.ranges[value.slot as usize]?.times(Interval::point(value.scale.into()));
        Some(scaled.plus(Interval::point(value.offset.into()))).filter(|sum| fits(scaled) && fits(*sum))
    }

    /// Whether a value is at least zero at every launch.
    fn always_holds(&self, value: Linear) -> bool {
        self.range(value).is_some_and(|range| range.lo >= 0)
    }

    /// Adds an operation, folding only constants.
    pub fn emit(&mut self, op: Op, a: Linear, b: Linear) -> Linear {
        if a == Linear::NONE || b == Linear::NONE {
            return Linear::NONE;
        }
        if let (Some(a), Some(b), false) = (a.as_constant(), b.as_constant(), op == Op::Load) {
            return op.apply(a, b, &[]).map_or(Linear::NONE, |value| Linear::constant(value.into()));
        }
        let operation = Operation(op, a, b);
        let slot = *self.known.entry(operation).or_insert(self.ranges.len());
        if slot == self.ranges.len() {
            let range = self.range(a).zip(self.range(b)).and_then(|(a, b)| match op {
                Op::Load => Some(Interval::of_bits(b.lo as u32 * 8, true)),
                Op::Add => Some(a.plus(b)),
                Op::Mul => Some(a.times(b)),
                Op::Min | Op::Tighter => Some(Interval::new(a.lo.min(b.lo), a.hi.min(b.hi))),
                Op::Max => Some(Interval::new(a.lo.max(b.lo), a.hi.max(b.hi))),
                Op::Div if b.lo > 0 => Some(a.divided(b)),
                Op::Rem if b.lo > 0 => Some(Interval::new(0, b.hi - 1)),
                Op::Signed | Op::Unsigned => Some(Interval::of_bits(b.lo as u32, op == Op::Signed)),
                _ => None,
            });
            self.ranges.push(range.filter(|range| fits(*range)));
            self.operations.push(operation);
        }
        Linear::of(slot)
    }

    pub fn add(&mut self, a: Linear, b: Linear) -> Linear {
        let (a, b) = (a.min(b), a.max(b));
        let (scale, offset) = (i128::from(a.scale) + i128::from(b.scale), i128::from(a.offset) + i128::from(b.offset));
        if a == Linear::NONE || b == Linear::NONE {
            return Linear::NONE;
        }
        if a.slot == 0 || (a.slot == b.slot && scale != 0) {
            return b.with(scale, offset);
        }
        let common = gcd(a.scale.into(), b.scale.into()) * i128::from(a.scale.signum());
        let reduced = |value: Linear| value.with(i128::from(value.scale) / common, 0);
        self.emit(Op::Add, reduced(a), reduced(b)).times(common).plus(offset)
    }

    pub fn mul(&mut self, a: Linear, b: Linear) -> Linear {
        let (a, b) = (a.min(b), a.max(b));
        a.as_constant().map_or_else(|| self.emit(Op::Mul, a, b), |factor| b.times(factor.into()))
    }

    pub fn div(&mut self, a: Linear, b: Linear) -> Linear {
        match b.as_constant() {
            Some(by) if by > 0 && a.scale % by == 0 => a.with((a.scale / by).into(), a.offset.div_euclid(by).into()),
            _ => self.emit(Op::Div, a, b),
        }
    }

    /// `Min`, `Max` or `Tighter`.
    pub fn pick(&mut self, op: Op, a: Linear, b: Linear) -> Linear {
        let (a, b) = (a.min(b), a.max(b));
        let apart = self.range(a).zip(self.range(b)).filter(|(a, b)| a.hi <= b.lo || b.hi <= a.lo);
        let a_is_less = match apart {
            _ if op == Op::Tighter && (a == Linear::NONE || b == Linear::NONE) => Some(b == Linear::NONE),
            _ if (a.slot, a.scale) == (b.slot, b.scale) => Some(true),
            _ => apart.map(|(a, b)| a.hi <= b.lo),
        };
        match a_is_less {
            Some(a_is_less) if a_is_less != (op == Op::Max) => a,
            Some(_) => b,
            None => {
                let shift = i128::from(b.offset);
                self.emit(op, a.plus(-shift), b.plus(-shift)).plus(shift)
            }
        }
    }

    pub fn tighter(&mut self, a: Linear, b: Linear) -> Linear {
        self.pick(Op::Tighter, a, b)
    }

    /// A value that is at least zero only if both are.
    pub fn both(&mut self, a: Linear, b: Linear) -> Linear {
        match () {
            () if self.always_holds(a) => b,
            () if self.always_holds(b) => a,
            () => self.pick(Op::Min, a, b),
        }
    }

    /// `value` if `condition` is at least zero, otherwise `NONE`.
    pub fn gate(&mut self, condition: Linear, value: Linear) -> Linear {
        if self.always_holds(condition) {
            return value;
        }
        if self.range(condition).is_some_and(|range| range.hi < 0) {
            return Linear::NONE;
        }
        self.emit(Op::Gate, condition, value.plus(-i128::from(value.offset))).plus(value.offset.into())
    }

    /// The program that computes what `patterns` need. Their slots are renumbered to match.
    pub fn finish(self, patterns: &mut [Pattern]) -> Program {
        schedule::program(&self.operations, patterns)
    }
}

fn fits(range: Interval) -> bool {
    range.lo > NONE.into() && range.hi <= i64::MAX.into()
}

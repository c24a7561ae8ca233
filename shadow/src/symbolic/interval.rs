//! Integer intervals that hold for every launch.

/// Bounds of this size or more stand for infinity.
const HUGE: i128 = 1 << 125;

/// The integers from `lo` to `hi`, inclusive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Interval {
    pub lo: i128,
    pub hi: i128,
}

impl Interval {
    pub const ALL: Self = Self { lo: -HUGE, hi: HUGE };
    pub const NATURAL: Self = Self { lo: 0, hi: HUGE };

    pub fn new(lo: i128, hi: i128) -> Self {
        Self { lo: lo.clamp(-HUGE, HUGE - 1), hi: hi.clamp(1 - HUGE, HUGE) }
    }

    pub fn point(value: i128) -> Self {
        Self::new(value, value)
    }

    /// The values of an integer type.
    pub fn of_bits(bits: u32, signed: bool) -> Self {
        let lo = if signed { -1 << (bits - 1) } else { 0 };
        Self::new(lo, lo + (1 << bits) - 1)
    }

    pub fn contains(self, other: Self) -> bool {
        self.lo <= other.lo && other.hi <= self.hi
    }

    pub fn hull(self, other: Self) -> Self {
        Self::new(self.lo.min(other.lo), self.hi.max(other.hi))
    }

    pub fn plus(self, other: Self) -> Self {
        let lo = if self.lo.min(other.lo) == -HUGE { -HUGE } else { self.lo + other.lo };
        let hi = if self.hi.max(other.hi) == HUGE { HUGE } else { self.hi + other.hi };
        Self::new(lo, hi)
    }

    pub fn times(self, other: Self) -> Self {
        self.corners(other, i128::saturating_mul)
    }

    /// Rounds down. `other` is positive.
    pub fn divided(self, other: Self) -> Self {
        self.corners(other, |a, b| if a.abs() == HUGE { a } else { a.div_euclid(b) })
    }

    fn corners(self, other: Self, op: impl Fn(i128, i128) -> i128) -> Self {
        let [a, b, c, d] = [op(self.lo, other.lo), op(self.lo, other.hi), op(self.hi, other.lo), op(self.hi, other.hi)];
        Self::new(a.min(b).min(c).min(d), a.max(b).max(c).max(d))
    }

    /// The bits that may be set in a member's two's complement.
    pub fn mask(self) -> u128 {
        if self.lo < 0 || self.hi == HUGE { u128::MAX } else { ones_through(self.hi as u128) }
    }
}

/// All bits up to the highest of `value`.
pub(super) fn ones_through(value: u128) -> u128 {
    u128::MAX.checked_shr(value.leading_zeros()).unwrap_or(0)
}

pub(crate) fn gcd(a: i128, b: i128) -> i128 {
    let (mut a, mut b) = (a.abs(), b.abs());
    while b != 0 && a != 1 {
        (a, b) = (b, a % b);
    }
    a
}

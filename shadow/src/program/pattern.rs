//! The addresses of a group of stores, and the writes that they come to at a launch.

use std::ops::Range;

use super::{Linear, NONE, Slots};
use crate::{Stride, Tier, Write};

/// The most axes that a pattern has.
pub(crate) const AXES: usize = 16;

/// The term `step * i` of an address, for `i` in `first..=last`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Axis {
    pub step: Linear,
    pub first: Linear,
    pub last: Linear,
}

/// Where one store of a pattern goes, or several neighbouring ones.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    pub lowest: Linear,
    pub highest: Linear,
    /// The address is `base` plus one term for each axis.
    pub base: Linear,
}

/// Stores that differ only in their place, as those of an unrolled loop do. A fill works out their strides once.
#[derive(Debug, Clone)]
pub(crate) struct Pattern {
    /// Negative if no thread gets to the stores.
    pub reached: Linear,
    /// At least zero if no integer on the way to an address wraps around.
    pub exact: Linear,
    /// The tier of a launch for which the addresses cannot be bounded.
    pub fallback: Tier,
    pub width: u64,
    pub axes: Vec<Axis>,
    pub places: Vec<Place>,
}

impl Pattern {
    /// Whether the two differ only in their places.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.reached, self.exact, self.fallback, self.width, &self.axes)
            == (other.reached, other.exact, other.fallback, other.width, &other.axes)
    }

    /// The values that a fill reads only if the pattern is reached: all but `reached`.
    pub fn values(&mut self) -> impl Iterator<Item = &mut Linear> {
        let axes = self.axes.iter_mut().flat_map(|axis| [&mut axis.step, &mut axis.first, &mut axis.last]);
        let places = self.places.iter_mut().flat_map(|at| [&mut at.lowest, &mut at.highest, &mut at.base]);
        axes.chain(places).chain([&mut self.exact])
    }

    /// The bytes from a place's lowest address to its highest, unless they are unbounded or wrap around.
    #[inline]
    fn window(&self, place: &Place, is_exact: bool, slots: &Slots) -> Option<Range<u64>> {
        let (lowest, highest) = (slots.known(place.lowest)?, slots.known(place.highest)?);
        if lowest > highest {
            return Some(0..0);
        }
        let is_sound = is_exact && (lowest < 0) == (highest < 0);
        Some(lowest as u64..(highest as u64).checked_add(self.width)?).filter(|_| is_sound)
    }

    fn has_empty_axis(&self, slots: &Slots) -> bool {
        self.axes.iter().any(|axis| (NONE + 1..slots.get(axis.first)).contains(&slots.get(axis.last)))
    }

    /// Whether a store may happen and has no window.
    #[inline]
    pub fn is_unbounded(&self, slots: &Slots) -> bool {
        let is_exact = slots.get(self.exact) >= 0;
        self.places.iter().any(|place| self.window(place, is_exact, slots).is_none()) && !self.has_empty_axis(slots)
    }

    /// The sum of the axes, if each is bounded and none is empty: its least value, and the bytes counted from there.
    #[inline]
    fn lattice(&self, slots: &Slots) -> Option<(i128, Write)> {
        let (mut strides, mut count, mut least) = ([Stride::ONCE; AXES], 0, 0);
        for axis in &self.axes {
            let (step, first, last) = (slots.known(axis.step)?, slots.known(axis.first)?, slots.known(axis.last)?);
            if first > last {
                return None;
            }
            least += i128::from(step.checked_mul(if step < 0 { last } else { first })?);
            strides[count] = Stride { step: step.unsigned_abs(), count: last.abs_diff(first) + 1 };
            count += usize::from(first < last);
        }
        Some((least, Write::strided(0, self.width, &mut strides[..count])))
    }

    /// Gives the write of each place that has one. The pattern must not be unbounded.
    #[inline]
    pub fn for_each_write(&self, slots: &Slots, mut out: impl FnMut(Write)) {
        let lattice = self.lattice(slots);
        if lattice.is_none() && self.has_empty_axis(slots) {
            return;
        }
        let is_exact = slots.get(self.exact) >= 0;
        for place in &self.places {
            let Some(window) = self.window(place, is_exact, slots).filter(|window| !window.is_empty()) else {
                continue;
            };
            let strided = lattice.as_ref().and_then(|(least, write)| {
                let start = i64::try_from(least + i128::from(slots.known(place.base)?)).ok()?;
                Some(write.moved(start.try_into().ok()?))
            });
            let write = match strided {
                Some(write) => write.within(window),
                None => Some(Write::contiguous(window.start, window.end - window.start)),
            };
            if let Some(write) = write {
                out(write);
            }
        }
    }
}

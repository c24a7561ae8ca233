//! A set of addresses: a range, possibly repeated at strides.

use std::ops::Range;

use crate::limits::GAP_BYTES;

/// A repetition: `count` copies, `step` bytes apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stride {
    /// The distance in bytes between the starts of two copies.
    pub step: u64,
    /// The number of copies.
    pub count: u64,
}

impl Stride {
    pub(crate) const ONCE: Self = Self { step: 0, count: 1 };

    /// The distance from the first copy to the last.
    fn reach(self) -> u64 {
        self.step.saturating_mul(self.count.saturating_sub(1))
    }
}

const DEPTH: usize = 3;

/// Bytes that may be written: `len` bytes at `start`, repeated along up to three strides and cut to a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Write {
    start: u64,
    len: u64,
    /// By rising step, padded with `Stride::ONCE`.
    strides: [Stride; DEPTH],
    window: (u64, u64),
}

impl Write {
    /// The `len` bytes at `start`.
    pub fn contiguous(start: u64, len: u64) -> Self {
        Self { start, len, strides: [Stride::ONCE; DEPTH], window: (start, start.saturating_add(len)) }
    }

    /// The `len` bytes at `start`, repeated along each of `strides`, which it sorts. Gaps under
    /// [`GAP_BYTES`] are closed, and so are those of the finest strides if more than three remain.
    pub fn strided(start: u64, len: u64, strides: &mut [Stride]) -> Self {
        if len == 0 || strides.iter().any(|stride| stride.count == 0) {
            return Self::contiguous(start, 0);
        }
        strides.sort_unstable_by_key(|stride| stride.step);
        Self::from_sorted(start, len, strides, GAP_BYTES)
    }

    fn from_sorted(start: u64, len: u64, strides: &[Stride], gap: u64) -> Self {
        let mut write = Self::contiguous(start, len);
        let mut depth = 0;
        for &stride in strides.iter().filter(|stride| stride.count > 1) {
            write.window.1 = write.window.1.saturating_add(stride.reach());
            if depth == 0 && stride.step < write.len.saturating_add(gap) {
                write.len = write.len.saturating_add(stride.reach());
                continue;
            }
            if let Some(last) = write.strides[..depth].last_mut()
                && stride.step <= last.step.saturating_mul(last.count)
                && stride.step % last.step == 0
            {
                last.count = last.count.saturating_add(stride.reach() / last.step);
                continue;
            }
            if depth == DEPTH {
                write.len = write.len.saturating_add(write.strides[0].reach());
                write.strides.rotate_left(1);
                depth -= 1;
            }
            write.strides[depth] = stride;
            depth += 1;
        }
        write
    }

    /// The same bytes, `distance` further on.
    #[inline]
    pub(crate) fn moved(self, distance: u64) -> Self {
        let [start, from, to] = [self.start, self.window.0, self.window.1].map(|at| at.saturating_add(distance));
        Self { start, window: (from, to), ..self }
    }

    /// The part inside `window`, if the hull has one.
    #[inline]
    pub(crate) fn within(mut self, window: Range<u64>) -> Option<Self> {
        let (start, end) = (self.window.0.max(window.start), self.window.1.min(window.end));
        if start >= end {
            return None;
        }
        if self.is_contiguous() {
            return Some(Self::contiguous(start, end - start));
        }
        self.window = (start, end);
        let room = end - 1 - self.start;
        for stride in self.strides.iter_mut().filter(|stride| stride.reach() > room) {
            stride.count = room / stride.step + 1;
        }
        Some(self)
    }

    /// A superset in which gaps shorter than `gap` are closed. It touches the same aligned chunks of `gap` bytes
    /// or more, and has fewer ranges to walk.
    pub fn coarsened(&self, gap: u64) -> Self {
        Self::from_sorted(self.start, self.len, &self.strides, gap.max(1)).within(self.hull()).unwrap_or(*self)
    }

    /// The smallest range that holds all the bytes.
    pub fn hull(&self) -> Range<u64> {
        self.window.0..self.window.1
    }

    /// Whether the hull is all there is to know.
    pub fn is_contiguous(&self) -> bool {
        self.strides.iter().all(|stride| stride.count == 1)
    }

    /// An upper bound on the steps that [`ranges`](Self::ranges) takes. It can be huge: check it before walking.
    pub fn range_count(&self) -> u64 {
        self.strides.iter().fold(1, |count, stride| count.saturating_mul(stride.count))
    }

    /// The ranges. They are not empty, but may overlap and come in any order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let Self { start, len, strides: [inner, middle, outer], window } = *self;
        let repeat = |from: u64, by: Stride| (0..by.count).map(move |i| from.saturating_add(by.step.saturating_mul(i)));
        repeat(start, outer)
            .flat_map(move |from| repeat(from, middle))
            .flat_map(move |from| repeat(from, inner))
            .map(move |from| from.max(window.0)..from.saturating_add(len).min(window.1))
            .filter(|range| !range.is_empty())
    }

    /// One contiguous write for both, if they are contiguous and touch.
    #[inline]
    pub(crate) fn joined(&self, other: &Self) -> Option<Self> {
        let (a, b) = (self.hull(), other.hull());
        let start = a.start.min(b.start);
        (self.is_contiguous() && other.is_contiguous() && a.start <= b.end && b.start <= a.end)
            .then(|| Self::contiguous(start, a.end.max(b.end) - start))
    }
}

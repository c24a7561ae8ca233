//! What a kernel writes, as a function of its launch.

use crate::program::{Linear, NONE, Program};
use crate::{Stride, Write, limits};

/// How much is known about a launch's writes. The better tier is the smaller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// The reported ranges hold every byte written.
    Proved,
    /// The writes are expected to stay in the buffers that the arguments point into.
    Guessed,
    /// Anything may be written.
    Unknown,
}

impl Tier {
    /// `proved`, `guessed` or `unknown`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Proved => "proved",
            Self::Guessed => "guessed",
            Self::Unknown => "unknown",
        }
    }
}

impl std::fmt::Display for Tier {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.as_str())
    }
}

/// A kernel parameter's place in the packed parameter buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Param {
    /// Bytes from the start of the buffer.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
    /// Whether the PTX declares it a pointer. Many pointers are not declared so.
    pub is_pointer: bool,
}

/// The most axes that a pattern has.
pub(crate) const AXES: usize = 16;

/// The term `step * i` of an address, for `i` in `first..=last`.
#[derive(Debug, Clone)]
pub(crate) struct Axis {
    pub step: Linear,
    pub first: Linear,
    pub last: Linear,
}

/// The addresses of a store, or of several neighbouring ones.
#[derive(Debug, Clone)]
pub(crate) struct Pattern {
    /// Negative if no thread gets to the store.
    pub reached: Linear,
    /// At least zero if no integer on the way to the address wraps around.
    pub exact: Linear,
    /// The tier of a launch for which the addresses cannot be bounded.
    pub fallback: Tier,
    pub lowest: Linear,
    pub highest: Linear,
    pub width: u64,
    /// The address is `base` plus one term for each axis.
    pub base: Linear,
    pub axes: Vec<Axis>,
}

impl Pattern {
    pub fn for_each_value(&mut self, visit: &mut impl FnMut(&mut Linear)) {
        let own = [&mut self.reached, &mut self.exact, &mut self.lowest, &mut self.highest, &mut self.base];
        let axes = self.axes.iter_mut().flat_map(|axis| [&mut axis.step, &mut axis.first, &mut axis.last]);
        own.into_iter().chain(axes).for_each(visit);
    }

    fn is_reached(&self, slots: &[i64]) -> bool {
        !(NONE + 1..0).contains(&self.reached.get(slots))
    }

    /// The bytes from the lowest address to the highest, unless they are unbounded or wrap around.
    fn window(&self, slots: &[i64]) -> Option<std::ops::Range<u64>> {
        let (lowest, highest) = (self.lowest.get(slots), self.highest.get(slots));
        if lowest == NONE || highest == NONE {
            return None;
        }
        if lowest > highest {
            return Some(0..0);
        }
        let is_sound = self.exact.get(slots) >= 0 && (lowest < 0) == (highest < 0);
        Some(lowest as u64..(highest as u64).checked_add(self.width)?).filter(|_| is_sound)
    }

    fn has_empty_axis(&self, slots: &[i64]) -> bool {
        self.axes.iter().any(|axis| (NONE + 1..axis.first.get(slots)).contains(&axis.last.get(slots)))
    }

    /// The sum of the axes, if they are all bounded.
    fn lattice(&self, slots: &[i64]) -> Option<Write> {
        let known = |value: Linear| Some(value.get(slots)).filter(|&value| value != NONE);
        let mut start = known(self.base)?;
        let (mut strides, mut count) = ([Stride::ONCE; AXES], 0);
        for axis in &self.axes {
            let (step, first, last) = (known(axis.step)?, known(axis.first)?, known(axis.last)?);
            if first > last {
                return Some(Write::contiguous(0, 0));
            }
            start = start.checked_add(step.checked_mul(if step < 0 { last } else { first })?)?;
            strides[count] = Stride { step: step.unsigned_abs(), count: last.abs_diff(first) + 1 };
            count += usize::from(first < last);
        }
        Some(Write::strided(start.try_into().ok()?, self.width, &mut strides[..count]))
    }

    fn write(&self, slots: &[i64]) -> Option<Write> {
        let window = self.window(slots).filter(|window| !window.is_empty())?;
        match self.lattice(slots) {
            Some(write) => write.within(window),
            None if self.has_empty_axis(slots) => None,
            None => Some(Write::contiguous(window.start, window.end - window.start)),
        }
    }
}

/// A kernel's global writes as a function of its arguments and launch dimensions.
#[derive(Debug, Clone)]
pub struct Template {
    params: Vec<Param>,
    tier: Tier,
    reason: String,
    program: Program,
    patterns: Vec<Pattern>,
}

impl Template {
    pub(crate) fn proved(params: Vec<Param>, program: Program, patterns: Vec<Pattern>) -> Self {
        let reason = if patterns.is_empty() {
            "the kernel writes no global memory"
        } else {
            "every address follows from the arguments and the launch dimensions"
        };
        Self { params, tier: Tier::Proved, reason: reason.into(), program, patterns }
    }

    pub(crate) fn unproved(params: Vec<Param>, tier: Tier, reason: String) -> Self {
        Self { params, tier, reason, program: Program::default(), patterns: Vec::new() }
    }

    /// The best tier that a launch can have. One whose integers may wrap around gets a worse one.
    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// Why the template has its tier.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The kernel's parameters, in order.
    pub fn params(&self) -> &[Param] {
        &self.params
    }

    /// The size of the packed parameter buffer.
    pub fn param_bytes(&self) -> usize {
        self.params.last().map_or(0, |last| last.offset + last.size)
    }

    /// Works out what a launch may write, without allocating.
    ///
    /// `params` is the packed parameter buffer. `out` is called only if the answer is [`Tier::Proved`], at most
    /// [`limits::WRITES`] times. A buffer that is too short, or dimensions that CUDA refuses, give [`Tier::Unknown`].
    pub fn fill(&self, grid: [u32; 3], block: [u32; 3], params: &[u8], out: &mut impl FnMut(Write)) -> Tier {
        if params.len() < self.param_bytes() || !is_launchable(grid, block) {
            return Tier::Unknown;
        }
        let dims = [grid[0], grid[1], grid[2], block[0], block[1], block[2]];
        // Clearing the largest scratch space would take longer than most programs do.
        match self.program.slots() {
            _ if self.tier != Tier::Proved => self.tier,
            0..=64 => self.fill_with::<64>(&dims, params, out),
            65..=512 => self.fill_with::<512>(&dims, params, out),
            _ => self.fill_with::<{ limits::OPERATIONS }>(&dims, params, out),
        }
    }

    #[inline(never)]
    fn fill_with<const SLOTS: usize>(&self, dims: &[u32; 6], params: &[u8], out: &mut dyn FnMut(Write)) -> Tier {
        let slots = &mut [0; SLOTS];
        self.program.run(dims, params, slots);
        let reached = self.patterns.iter().filter(|pattern| pattern.is_reached(slots));
        let unbounded = reached.clone().filter(|p| p.window(slots).is_none() && !p.has_empty_axis(slots));
        if let Some(tier) = unbounded.map(|pattern| pattern.fallback).max() {
            return tier;
        }
        let mut pending: Option<Write> = None;
        for write in reached.filter_map(|pattern| pattern.write(slots)) {
            match pending.and_then(|earlier| earlier.joined(&write)) {
                Some(joined) => pending = Some(joined),
                None => pending.replace(write).into_iter().for_each(&mut *out),
            }
        }
        pending.into_iter().for_each(out);
        Tier::Proved
    }
}

/// The largest extent of a grid, and of a block, along one axis.
pub(crate) const MAX_GRID: u32 = i32::MAX as u32;
pub(crate) const MAX_BLOCK: u32 = 1024;

pub(crate) fn is_launchable(grid: [u32; 3], block: [u32; 3]) -> bool {
    grid.iter().all(|n| (1..=MAX_GRID).contains(n)) && block.iter().all(|n| (1..=MAX_BLOCK).contains(n))
}

//! What a kernel writes, as a function of its launch.

use crate::limits::{MAX_BLOCK, MAX_GRID};
use crate::program::pattern::Pattern;
use crate::program::{Program, Slots};
use crate::{Write, limits};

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
            65..=256 => self.fill_with::<256>(&dims, params, out),
            257..=512 => self.fill_with::<512>(&dims, params, out),
            513..=1024 => self.fill_with::<1024>(&dims, params, out),
            _ => self.fill_with::<{ limits::OPERATIONS }>(&dims, params, out),
        }
    }

    #[inline(never)]
    fn fill_with<const SLOTS: usize>(&self, dims: &[u32; 6], params: &[u8], out: &mut dyn FnMut(Write)) -> Tier {
        self.fill_in(&mut Slots::new(&mut [0; SLOTS]), dims, params, out)
    }

    #[inline(never)]
    fn fill_in(&self, slots: &mut Slots, dims: &[u32; 6], params: &[u8], out: &mut dyn FnMut(Write)) -> Tier {
        self.program.run(dims, params, slots);
        let reached = self.patterns.iter().filter(|pattern| slots.may_hold(pattern.reached));
        let unbounded = reached.clone().filter(|pattern| pattern.is_unbounded(slots));
        if let Some(tier) = unbounded.map(|pattern| pattern.fallback).max() {
            return tier;
        }
        let mut pending: Option<Write> = None;
        for pattern in reached {
            pattern.for_each_write(slots, |write| match &mut pending {
                Some(earlier) => match earlier.joined(&write) {
                    Some(joined) => *earlier = joined,
                    None => out(std::mem::replace(earlier, write)),
                },
                None => pending = Some(write),
            });
        }
        pending.into_iter().for_each(out);
        Tier::Proved
    }
}

pub(crate) fn is_launchable(grid: [u32; 3], block: [u32; 3]) -> bool {
    grid.iter().all(|n| (1..=MAX_GRID).contains(n)) && block.iter().all(|n| (1..=MAX_BLOCK).contains(n))
}

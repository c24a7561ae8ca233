//! A kernel, the PTX that it is analysed from, and the verdict.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpunap_shadow::{Module, Template, Tier};

use super::sieve::Sieve;

/// The most PTX that is kept, as it was stored. The kernels of later modules are guessed.
pub const BUDGET: usize = 256 << 20;
/// What a module counts for beside its PTX.
const OVERHEAD: usize = 4096;

static STORED: AtomicUsize = AtomicUsize::new(0);

/// PTX that counts against the budget.
pub struct Stored {
    pub module: Module,
    /// The version of the GPUs that run it, such as 90.
    pub architecture: u32,
}

impl Stored {
    /// `None` if the budget is spent.
    pub fn new(module: Module, architecture: u32) -> Option<Self> {
        let bytes = module.stored_bytes() + OVERHEAD;
        let (stored, before) = (Self { module, architecture }, STORED.fetch_add(bytes, Ordering::Relaxed));
        (before + bytes <= BUDGET).then_some(stored)
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        STORED.fetch_sub(self.module.stored_bytes() + OVERHEAD, Ordering::Relaxed);
    }
}

/// What the analysis has found.
pub enum Verdict {
    Template(Template),
    Unproved(Tier, String),
}

impl Verdict {
    pub fn unproved(tier: Tier, reason: impl ToString) -> Self {
        Self::Unproved(tier, reason.to_string())
    }
}

/// A kernel that has been launched.
pub struct Kernel {
    pub name: String,
    /// Where the driver packs each parameter, all within `param_bytes`.
    params: Vec<Range<usize>>,
    /// At most [`gpunap_shadow::limits::PARAM_BYTES`].
    pub param_bytes: usize,
    pub verdict: OnceLock<Verdict>,
    /// Its row in the tracker.
    pub row: OnceLock<usize>,
    /// Set once the tracker has seen that it is never proved.
    pub sieve: OnceLock<Option<Sieve>>,
}

impl Kernel {
    pub fn new(name: String, params: Vec<Range<usize>>) -> Self {
        let param_bytes = params.iter().map(|param| param.end).max().unwrap_or(0);
        Self { name, params, param_bytes, verdict: OnceLock::new(), row: OnceLock::new(), sieve: OnceLock::new() }
    }

    #[inline]
    pub fn params(&self) -> impl Iterator<Item = Range<usize>> {
        self.params.iter().cloned()
    }
}

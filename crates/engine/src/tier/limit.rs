//! How much host memory a pool may take.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpunap_chunk::{self as chunk, Bytes};
use gpunap_os::memory;

use super::space::SLAB;

/// How far a pool may grow. Others take host memory while a save runs, so the allowance alone does not keep the OOM
/// killer away.
#[derive(Default)]
pub(super) struct Limit {
    /// How much more it may take.
    allowance: AtomicU64,
    /// What it has to leave free.
    reserve: u64,
    /// How much it has taken. That may not be filled with pages yet.
    grown: AtomicU64,
    written: AtomicU64,
}

impl Limit {
    pub(super) fn new(reserve: u64) -> Self {
        Self { allowance: memory::available().saturating_sub(reserve).into(), reserve, ..Self::default() }
    }

    /// Counts `bytes` for a pool that has `held`, or refuses them.
    pub(super) fn take(&self, bytes: u64, held: u64) -> chunk::Result<()> {
        let allowance = self.allowance.load(Relaxed).min(memory::available().saturating_sub(self.reserve));
        self.allowance.store(allowance.checked_sub(bytes).unwrap_or(allowance), Relaxed);
        if bytes > allowance {
            let most = Bytes(held + allowance);
            return Err(chunk::Error::NoHostMemory(format!("the data does not fit into {most} of host memory")));
        }
        self.grown.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub(super) fn grown(&self) -> u64 {
        self.grown.load(Relaxed)
    }

    /// Looks at the host's memory once for each slab's worth of writes.
    pub(super) fn check_write(&self, len: u64) -> chunk::Result<()> {
        let is_due = self.written.fetch_add(len, Relaxed) % SLAB < len && self.grown() > 0;
        if is_due && memory::available() < self.reserve / 2 {
            return Err(chunk::Error::NoHostMemory("the host has run out of memory for the data".into()));
        }
        Ok(())
    }
}

pub(super) fn no_memory(error: impl std::fmt::Display) -> chunk::Error {
    chunk::Error::NoHostMemory(format!("cannot get host memory: {error}"))
}

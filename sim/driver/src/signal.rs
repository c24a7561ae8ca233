//! What processes share of an IPC event: how often it has been recorded, and which record was reached last.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::block::{Block, Name};
use crate::error::Result;

const BYTES: u64 = 512;
const RECORDED: u64 = 0;
const REACHED: u64 = 8;

/// See the module. It lies in device memory, so a checkpoint treats it as it does other shared memory.
#[derive(Clone)]
pub struct Signal(Arc<Block>);

impl Signal {
    pub fn new(device: usize) -> Result<Self> {
        let signal = Self(Block::new(device, BYTES)?);
        [RECORDED, REACHED].into_iter().for_each(|at| signal.word(at, |word| word.store(0, SeqCst)));
        Ok(signal)
    }

    pub fn open(name: &Name) -> Result<Self> {
        Block::open(name.text()?).map(Self)
    }

    pub fn name(&self) -> Result<Name> {
        Name::of(&self.0)
    }

    pub fn is_imported(&self) -> bool {
        self.0.imported
    }

    /// Counts a record, and returns its number.
    pub fn record(&self) -> u64 {
        self.word(RECORDED, |word| word.fetch_add(1, SeqCst) + 1)
    }

    pub fn latest(&self) -> u64 {
        self.word(RECORDED, |word| word.load(SeqCst))
    }

    pub fn reach(&self, record: u64) {
        self.word(REACHED, |word| word.fetch_max(record, SeqCst));
    }

    pub fn has_reached(&self, record: u64) -> bool {
        self.word(REACHED, |word| word.load(SeqCst)) >= record
    }

    fn word<T>(&self, offset: u64, with: impl FnOnce(&AtomicU64) -> T) -> T {
        let pin = self.0.pin();
        // SAFETY: the word is aligned, stays while it is pinned, and is only used atomically.
        with(unsafe { AtomicU64::from_ptr(pin.bytes(offset, 8).cast()) })
    }
}

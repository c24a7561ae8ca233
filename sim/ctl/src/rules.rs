//! Injected faults, as they lie in a control page and as the driver applies them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use crate::futex::{futex_wait, futex_wake};

pub const SLOTS: usize = 8;
pub const NAME_BYTES: usize = 64;
/// In place of an error code: the call waits until the rule is disarmed.
pub const HANG: i32 = 0;

#[repr(C)]
pub struct Name([AtomicU8; NAME_BYTES]);

impl Name {
    pub fn set(&self, name: &str) {
        for (cell, byte) in self.0.iter().zip(name.bytes().chain(std::iter::repeat(0))) {
            cell.store(byte, SeqCst);
        }
    }

    pub fn bytes(&self) -> impl Iterator<Item = u8> {
        self.0.iter().map(|cell| cell.load(SeqCst)).take_while(|&byte| byte != 0)
    }

    fn is(&self, name: &str) -> bool {
        self.bytes().eq(name.bytes())
    }
}

#[repr(C)]
pub struct Rule {
    /// Odd while armed. It never repeats, so a hung call cannot miss its release when the slot is reused.
    pub(crate) generation: AtomicU32,
    pub(crate) code: AtomicI32,
    pub(crate) first: AtomicU64,
    pub(crate) last: AtomicU64,
    pub(crate) seen: AtomicU64,
    pub(crate) fired: AtomicU32,
    pub(crate) name: Name,
    pub(crate) hit: Name,
}

/// The rules of one process.
#[repr(C)]
pub struct Rules {
    /// One bit for each slot in use.
    pub(crate) taken: AtomicU32,
    pub(crate) slots: [Rule; SLOTS],
}

impl Rules {
    /// Applies the rules to a call of `symbol`: waits if it is to hang, and returns the code if it is to fail.
    #[inline]
    pub fn check(&self, symbol: &str) -> Option<i32> {
        if self.taken.load(SeqCst) == 0 {
            return None;
        }
        self.slots.iter().find_map(|rule| rule.apply(symbol))
    }
}

impl Rule {
    fn apply(&self, symbol: &str) -> Option<i32> {
        let generation = self.generation.load(SeqCst);
        // Describing an injected error must not count as another call.
        let any = || self.name.is("") && !symbol.starts_with("cuGetError");
        if generation.is_multiple_of(2) || !(any() || self.name.is(symbol) || self.name.is(base_name(symbol))) {
            return None;
        }
        let (number, first) = (self.seen.fetch_add(1, SeqCst) + 1, self.first.load(SeqCst));
        if !(first..=self.last.load(SeqCst)).contains(&number) {
            return None;
        }
        let code = self.code.load(SeqCst);
        if number == first {
            self.hit.set(symbol);
            self.fired.store(1, SeqCst);
            futex_wake(&self.fired);
        }
        while code == HANG && self.generation.load(SeqCst) == generation {
            futex_wait(&self.generation, generation, Duration::from_secs(1));
        }
        (code != HANG).then_some(code)
    }
}

/// A symbol without its per-thread-stream and version suffixes: `cuMemcpyHtoD_v2_ptds` gives `cuMemcpyHtoD`.
pub fn base_name(symbol: &str) -> &str {
    symbol.split_once('_').map_or(symbol, |(base, _)| base)
}

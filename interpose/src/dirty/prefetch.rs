//! Fetching memory ahead of its use. That neither faults nor changes anything, whatever the address.

use std::arch::asm;

const LINE: usize = 64;

/// Fetches cache lines of data or code from `address` on, and their pages' translations.
#[inline(always)]
pub fn prefetch(address: usize, lines: usize) {
    for line in (0..lines).map(|line| address.wrapping_add(line * LINE)) {
        // SAFETY: see the module.
        unsafe { asm!("prefetcht1 [{}]", in(reg) line, options(nostack, preserves_flags)) };
    }
}

/// Fetches a short function.
#[inline(always)]
pub fn prefetch_code(function: usize) {
    prefetch(function, 16);
}

/// Fetches two cache lines for writing. The worker's core has read the journal's last, and unlocking a lane would
/// otherwise wait for them.
#[inline(always)]
pub fn claim(address: usize) {
    // SAFETY: see the module.
    unsafe { asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) address, options(nostack, preserves_flags)) };
}

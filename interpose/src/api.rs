//! The C entry points of `include/gpunap.h`.

use gpunap_driver::code;

use crate::memory::memory;
use crate::{fork, gate};

const OK: i32 = 0;
const NOT_DEVICE_MEMORY: i32 = 1;
const UNAVAILABLE: i32 = 2;

/// Runs inside the gate, so that a checkpoint sees all of a declaration or none.
fn entry(work: impl FnOnce() -> i32 + std::panic::UnwindSafe) -> i32 {
    if fork::is_child() {
        return UNAVAILABLE;
    }
    gate::enter().map_or(UNAVAILABLE, |_inside| std::panic::catch_unwind(work).unwrap_or(code::UNKNOWN))
}

// SAFETY: the name is gpunap's own.
#[unsafe(no_mangle)]
extern "C" fn gpunap_v1_declare_dead(address: u64, size: u64) -> i32 {
    entry(|| {
        let mut memory = memory();
        let Some(end) = address.checked_add(size) else { return NOT_DEVICE_MEMORY };
        let mut known = address;
        while known < end {
            let tracked = memory
                .mapping_at(known)
                .map(|(start, it)| start + it.allocation.as_ref().map_or(it.size, |it| it.size));
            let untracked = || memory.untracked.range(..=known).next_back().map(|(start, entry)| start + entry.size);
            match tracked.or_else(untracked).filter(|&next| next > known) {
                Some(next) => known = next,
                None => return NOT_DEVICE_MEMORY,
            }
        }
        if size > 0 && !memory.discarded.contains(&(address..end)) {
            memory.discarded.push(address..end);
        }
        OK
    })
}

// SAFETY: the name is gpunap's own.
#[unsafe(no_mangle)]
extern "C" fn gpunap_v1_withdraw_dead() -> i32 {
    entry(|| {
        memory().discarded.clear();
        OK
    })
}

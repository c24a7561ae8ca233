//! What every intercepted call needs to know about its thread.
//!
//! Between two launches a framework pushes gpunap out of the TLB, so a call costs as much as the pages that it touches.
//! `thread_local!` in a shared library would add four, by calling into the loader. This lies at a fixed offset from the
//! thread pointer.

use std::arch::{asm, global_asm};
use std::cell::Cell;

/// See the module. It starts as all zeros.
pub struct Local {
    /// Whether the thread is inside the gate.
    pub inside: Cell<bool>,
    /// One more than the index of its lane in the journal, once it has one.
    pub lane: Cell<usize>,
    /// Addresses that its last launch has used there. They are only ever prefetched.
    pub traces: Cell<[usize; 3]>,
}

global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 64",
    ".globl gpunap_local",
    ".hidden gpunap_local",
    ".type gpunap_local, @object",
    "gpunap_local:",
    ".zero {size}",
    ".popsection",
    size = const size_of::<Local>(),
);

/// The calling thread's. It is not `Sync`, so the reference cannot leave the thread.
#[inline(always)]
pub fn local() -> &'static Local {
    let local: *const Local;
    // SAFETY: this is the ABI's initial-exec sequence. The block lives as long as the thread, and zeros are valid.
    unsafe {
        asm!(
            "mov {0}, fs:[0]",
            "add {0}, [rip + gpunap_local@gottpoff]",
            out(reg) local,
            options(nostack, pure, readonly),
        );
        &*local
    }
}

//! What gpunap does in place of, or around, the driver's entry points.
//!
//! Each hook names the call that it is for. It is `unsafe` because it trusts that call's pointers as the driver would.

pub mod alloc;
pub mod capture;
pub mod context;
pub mod hide;
pub mod ipc;
pub mod memops;
pub mod multicast;
pub mod pointer;
pub mod rdma;
pub mod share;
pub mod vmm;

use gpunap_driver::code;

/// Writes a call's result, if the application wants it.
///
/// # Safety
/// `place` must be null or writable for a `T`.
unsafe fn give<T>(place: u64, value: T) -> i32 {
    if place != 0 {
        // SAFETY: the caller vouches for the place.
        unsafe { (place as *mut T).write_unaligned(value) };
    }
    code::SUCCESS
}

/// Reads what the driver has just written for the application.
///
/// # Safety
/// The call that `place` is a result of must have succeeded.
unsafe fn written(place: u64) -> u64 {
    // SAFETY: a successful call has written there, unless the place is null.
    unsafe { (place as *const u64).as_ref() }.copied().unwrap_or(0)
}

fn code_of(outcome: gpunap_driver::Result<()>) -> i32 {
    outcome.err().map_or(code::SUCCESS, |error| error.code)
}

//! Wraps two functions of the driver as most preloads in Rust do, and says so on standard error.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "redhook's macro makes the items")]

use redhook::{hook, real};

hook! {
    unsafe fn cuMemAlloc_v2(address: *mut u64, size: usize) -> i32 => allocate {
        eprintln!("neighbour: cuMemAlloc {size}");
        // SAFETY: these are the application's arguments.
        unsafe { real!(cuMemAlloc_v2)(address, size) }
    }
}

hook! {
    unsafe fn cuMemcpyHtoD_v2(to: u64, from: *const u8, size: usize) -> i32 => upload {
        eprintln!("neighbour: cuMemcpyHtoD {size}");
        // SAFETY: these are the application's arguments.
        unsafe { real!(cuMemcpyHtoD_v2)(to, from, size) }
    }
}

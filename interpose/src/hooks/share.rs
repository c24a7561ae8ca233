//! Calls that tie a buffer's physical memory to something outside the process. Descriptors within a job are followed
//! by [`crate::sharing`]. Replacing the memory would cut any other tie unnoticed, so those rule a checkpoint out for
//! as long as they last, or may.

use std::os::fd::{BorrowedFd, IntoRawFd};

use gpunap_driver::{Properties, code};
use gpunap_os::descriptors::Guarded;

use super::vmm::{forward_handle, handle_of, id_of};
use super::{give, hide, written};
use crate::call::Call;
use crate::memory::{Tie, memory};
use crate::sharing;

/// `cuMemExportToShareableHandle(shared, handle, type, flags)`.
pub unsafe fn export(call: &Call) -> i32 {
    let [place, handle, kind, flags] = call.args();
    let mut memory = memory();
    let Some(id) = id_of(handle) else {
        let result = call.forward();
        if result == code::SUCCESS {
            memory.foreign.export(handle);
        }
        return result;
    };
    let allowed = |asked: u32| asked & kind as u32 != 0 && place != 0 && flags == 0;
    let Some(buffer) = memory.buffers.get(&id).filter(|buffer| buffer.imported || allowed(buffer.asked.handle_types))
    else {
        return code::INVALID_VALUE;
    };
    let followed = kind as u32 == Properties::DESCRIPTOR && !buffer.imported;
    // SAFETY: the second argument is the handle, and a descriptor goes into an int.
    let result = unsafe {
        match buffer.descriptor.as_ref().filter(|_| followed) {
            Some(descriptor) => {
                descriptor.try_clone().map_or(code::OPERATING_SYSTEM, |copy| give(place, copy.into_raw_fd()))
            }
            None => forward_handle(call, &memory, 1),
        }
    };
    let Some(buffer) = memory.buffers.get_mut(&id).filter(|_| result == code::SUCCESS) else { return result };
    if followed && buffer.descriptor.is_none() {
        // SAFETY: the driver has just written an open descriptor there, which the application has not seen yet.
        let given = unsafe { BorrowedFd::borrow_raw((place as *const i32).read_unaligned()) };
        buffer.descriptor = given.try_clone_to_owned().ok().map(Guarded::high);
    }
    if followed && buffer.descriptor.is_some() {
        (buffer.exported, buffer.unclaimed) = (true, buffer.unclaimed.saturating_add(1));
        let _signed = buffer.share();
    } else {
        buffer.blocker = Some(Tie::Fabric);
    }
    result
}

/// `cuMemImportFromShareableHandle(handle, shared, type)`.
pub unsafe fn import(call: &Call) -> i32 {
    let [place, shared, kind] = call.args();
    if hide::hides_any(kind as u32) {
        return code::NOT_SUPPORTED;
    }
    let followed = kind as u32 == Properties::DESCRIPTOR && place != 0;
    if let Some(outcome) = followed.then(|| sharing::import(shared as i32)).flatten() {
        sharing::release_imports();
        // SAFETY: the application's place for the handle.
        return outcome.map_or_else(|result| result, |id| unsafe { give(place, handle_of(id)) });
    }
    let result = call.forward();
    if result == code::SUCCESS {
        // SAFETY: the call has succeeded.
        memory().foreign.import(unsafe { written(place) });
    }
    result
}

/// `cuMemGetHandleForAddressRange(descriptor, address, size, type, flags)`, which makes a dma-buf.
pub unsafe fn export_range(call: &Call) -> i32 {
    let [place, address, size] = call.args();
    let parts = memory().parts(address, size);
    let result = call.forward();
    if result == code::SUCCESS && !parts.is_empty() {
        // SAFETY: the driver has just written an open descriptor there, which the application has not seen yet.
        memory().pin_for_dma_buf(unsafe { BorrowedFd::borrow_raw((place as *const i32).read_unaligned()) }, parts);
    }
    result
}

/// `cuMemPoolExportPointer(shared, address)`.
pub unsafe fn export_pooled(call: &Call) -> i32 {
    let result = call.forward();
    if result == code::SUCCESS {
        memory().tie_untracked(call.args::<2>()[1], Tie::Pool);
    }
    result
}

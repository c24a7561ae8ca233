//! Calls that tie a buffer's physical memory to something outside the process. Descriptors within a job are followed
//! by [`crate::sharing`]. Replacing the memory would cut any other tie unnoticed, so those rule a checkpoint out for
//! as long as the buffer lives.

use std::os::fd::{BorrowedFd, IntoRawFd};

use gpunap_driver::{Properties, code};
use gpunap_protocol::descriptors::Guarded;

use super::vmm::{forward_handle, handle_of, id_of};
use super::{give, written};
use crate::memory::{Tie, memory};
use crate::route::Call;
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
    let followed = kind as u32 == Properties::DESCRIPTOR && place != 0;
    if let Some(outcome) = followed.then(|| sharing::import(shared as i32)).flatten() {
        sharing::give_back();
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

/// `cuMemGetHandleForAddressRange(shared, address, size, type, flags)`.
pub unsafe fn export_range(call: &Call) -> i32 {
    let [_, address, size] = call.args();
    tie_range(call, address, size, Tie::DmaBuf)
}

/// `cuMemPoolExportPointer(shared, address)`.
pub unsafe fn export_pooled(call: &Call) -> i32 {
    tie_range(call, call.args::<2>()[1], 1, Tie::Pool)
}

/// `cuMulticastBindAddr(multicast, offset, address, size, flags)`.
pub unsafe fn bind_address(call: &Call) -> i32 {
    let [_, _, address, size] = call.args();
    tie_range(call, address, size, Tie::Multicast)
}

/// `cuMulticastBindMem(multicast, offset, handle, offset, size, flags)`.
pub unsafe fn bind_handle(call: &Call) -> i32 {
    // The call waits until every device has joined, so the ledger is not held across it.
    let Some(id) = id_of(call.args::<3>()[2]) else { return call.forward() };
    let Some(handle) = memory().buffers.get(&id).and_then(|buffer| Some(buffer.physical.as_ref()?.raw())) else {
        return code::INVALID_VALUE;
    };
    // SAFETY: one handle for another.
    let result = unsafe { call.forward_with(2, handle) };
    tie(result, [id], Tie::Multicast)
}

fn tie_range(call: &Call, address: u64, size: u64, reason: Tie) -> i32 {
    let ids: Vec<u64> = memory().overlapping(address, size).map(|(_, mapping)| mapping.buffer).collect();
    let result = tie(call.forward(), ids, reason);
    if result == code::SUCCESS {
        let mut memory = memory();
        memory.tie_untracked(address, reason);
        memory.foreign.export_range(address, size);
    }
    result
}

fn tie(result: i32, ids: impl IntoIterator<Item = u64>, reason: Tie) -> i32 {
    let mut memory = memory();
    for id in ids.into_iter().filter(|_| result == code::SUCCESS) {
        memory.buffers.entry(id).and_modify(|buffer| buffer.blocker = Some(reason));
    }
    result
}

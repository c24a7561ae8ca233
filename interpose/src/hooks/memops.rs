//! `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`, which VMM memory lacks: copies and fills that are synchronous by name return
//! only when they are done, so that another device may then look at the memory.

use gpunap_driver::{Context, code, sys};

use super::{capture, code_of};
use crate::call::Call;
use crate::memory::memory;

/// The words of a `CUDA_MEMCPY2D` that may be device addresses.
const IN_2D: [usize; 2] = [4, 11];
/// Those of a `CUDA_MEMCPY3D`.
const IN_3D: [usize; 2] = [6, 17];

/// Follows a call that has succeeded: if it is such a copy or fill, waits for it or notes that it may be unfinished.
pub unsafe fn wait(call: &Call) -> i32 {
    let (name, [first, second, third]) = (call.name(), call.args());
    // SAFETY: used only for calls whose first argument is that structure, which the driver has just read.
    let within = |words: [usize; 2]| words.map(|word| unsafe { (first as *const u64).add(word).read_unaligned() });
    let addresses = match name.strip_prefix("cuMemcpy") {
        None if name.starts_with("cuMemset") => [first; 2],
        None => return code::SUCCESS,
        Some(kind) if kind.starts_with("DtoH") => return code::SUCCESS,
        Some(kind) if kind.starts_with("2D") => within(IN_2D),
        Some(kind) if kind.starts_with("3D") => within(IN_3D),
        Some(kind) if kind.starts_with("Peer") || kind.starts_with("DtoA") => [first, third],
        Some(_) => [first, second],
    };
    let (mut ledger, stream) = (memory(), capture::stream_of(call, 0));
    let is_marked = addresses.iter().any(|&it| ledger.allocation_at(it).is_some_and(|(_, it)| it.sync_memops));
    let mut event_at = |address| {
        let allocation = ledger.allocation_at_mut(address).filter(|_| !is_marked)?;
        // SAFETY: pthread_self cannot fail.
        let thread = if call.is_per_thread() { unsafe { libc::pthread_self() } } else { 0 };
        Some(allocation.unfinished.event((Context::current()?.0, thread)))
    };
    let events = [event_at(addresses[0]), (addresses[1] != addresses[0]).then(|| event_at(addresses[1])).flatten()];
    drop(ledger);
    // An operation that cannot be waited for later is waited for now.
    if !is_marked && events.into_iter().flatten().try_for_each(|event| event?.record(stream)).is_ok() {
        return code::SUCCESS;
    }
    // SAFETY: the default streams always exist.
    code_of(capture::relaxed(|| unsafe { sys::cuStreamSynchronize(stream) }))
}

/// `cuMemcpyDtoA(array, offset, address, size)`, the one such copy that writes no tracked memory.
pub unsafe fn copy_out(call: &Call) -> i32 {
    match call.forward() {
        // SAFETY: it has succeeded.
        code::SUCCESS => unsafe { wait(call) },
        result => result,
    }
}

//! `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`, which VMM memory lacks: copies and fills that are synchronous by name return
//! only when they are done, so that another device may then look at the memory.

use gpunap_driver::{Context, Result, code, sys};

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
    let (mut ledger, mut is_marked) = (memory(), false);
    for address in addresses {
        if let Some(allocation) = ledger.allocation_at_mut(address) {
            is_marked |= allocation.sync_memops;
            allocation.unfinished = Context::current().map(|(context, _)| context).filter(|_| !allocation.sync_memops);
        }
    }
    drop(ledger);
    if !is_marked {
        return code::SUCCESS;
    }
    // SAFETY: the default streams always exist.
    code_of(capture::relaxed(|| unsafe { sys::cuStreamSynchronize(capture::stream_of(call, 0)) }))
}

/// Waits for the copies and fills that were made in `context` before their memory was marked.
pub(super) fn finish(context: Context) -> Result<()> {
    const LEGACY_STREAM: sys::Handle = 1;
    // Waiting in that stream would spoil a capture, and a context that has ended has no work left.
    let Some(_current) = context.enter().ok().filter(|_| !capture::is_active()) else { return Ok(()) };
    // SAFETY: the stream always exists, and comes after every thread's own.
    unsafe { sys::cuStreamSynchronize(LEGACY_STREAM) }
}

/// `cuMemcpyDtoA(array, offset, address, size)`, the one such copy that writes no tracked memory.
pub unsafe fn copy_out(call: &Call) -> i32 {
    match call.forward() {
        // SAFETY: it has succeeded.
        code::SUCCESS => unsafe { wait(call) },
        result => result,
    }
}

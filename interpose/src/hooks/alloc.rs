//! `cuMemAlloc` and `cuMemFree`: bulk buffers get their memory from VMM, so that it can go while their addresses stay.

use gpunap_driver::{Access, Context, Device, Physical, Properties, Reservation, Result, attribute, code, sys, unmap};

use super::{capture, code_of, give, written};
use crate::call::Call;
use crate::memory::{Allocation, Buffer, Mapping, Memory, Tie, Unfinished, Untracked, memory};

/// The driver packs allocations up to this size into shared pages, and gives larger ones whole pages as VMM does.
const SMALL: u64 = 1 << 20;

/// `cuMemAlloc(address, size)`.
pub unsafe fn alloc(call: &Call) -> i32 {
    let [place, size] = call.args();
    match allocate(place, size) {
        // SAFETY: the application's place for the address.
        Some(address) => unsafe { give(place, address) },
        // SAFETY: the same.
        None => unsafe { leave_to_driver(call, size, true, false) },
    }
}

/// `cuMemAllocPitch(address, pitch, width, height, element size)`.
pub unsafe fn alloc_pitch(call: &Call) -> i32 {
    let [place, pitch_place, width, height, element] = call.args();
    let alignment = Context::current().and_then(|(_, device)| device.attribute(attribute::TEXTURE_ALIGNMENT).ok());
    let pitch = alignment.and_then(|alignment| width.checked_next_multiple_of(alignment as u64));
    let size = pitch.and_then(|pitch| pitch.checked_mul(height)).unwrap_or(0);
    let valid = pitch_place != 0 && matches!(element as u32, 4 | 8 | 16) && width <= i32::MAX as u64;
    // SAFETY: the application's places for the address and the pitch.
    unsafe {
        match pitch.filter(|_| valid).and_then(|pitch| Some((pitch, allocate(place, size)?))) {
            Some((pitch, address)) => give(pitch_place, pitch) | give(place, address),
            None => leave_to_driver(call, size, true, false),
        }
    }
}

/// `cuMemAllocAsync(address, size, ...)` and `cuMemAllocFromPoolAsync`.
pub unsafe fn alloc_pooled(call: &Call) -> i32 {
    // SAFETY: the first argument is the place for the address.
    unsafe { leave_to_driver(call, call.args::<2>()[1], false, false) }
}

/// `cuMemAllocManaged(address, size, flags)`.
pub unsafe fn alloc_managed(call: &Call) -> i32 {
    // SAFETY: the first argument is the place for the address.
    unsafe { leave_to_driver(call, call.args::<2>()[1], true, true) }
}

/// # Safety
/// The call must be an allocation whose first argument is the place for its address.
unsafe fn leave_to_driver(call: &Call, size: u64, in_context: bool, managed: bool) -> i32 {
    let result = call.forward();
    if result == code::SUCCESS {
        let (context, device) = Context::current().unzip();
        let mut memory = memory();
        let (id, context) = (memory.new_id(), context.map(|context| memory.owner(context)));
        let entry = Untracked {
            id,
            size,
            context: context.filter(|_| in_context),
            device,
            tie: managed.then_some(Tie::Managed),
        };
        // SAFETY: the call has succeeded.
        memory.untracked.insert(unsafe { written(call.args::<1>()[0]) }, entry);
    }
    result
}

/// A tracked allocation. `None` leaves the request to the driver, which then also finds the right error.
fn allocate(place: u64, size: u64) -> Option<u64> {
    if size <= SMALL || place == 0 || capture::may_forbid_allocation() {
        return None;
    }
    let (context, device) = Context::current()?;
    // VMM needs no context, and so would not notice one that a kernel's fault has ruined. This asks for a limit.
    // SAFETY: a valid place.
    unsafe { sys::cuCtxGetLimit(&mut 0, 0) }.ok()?;
    let properties = Properties::ordinary(device);
    let padded = size.checked_next_multiple_of(properties.granularity().ok()?)?;
    let buffer = Buffer::new(device, padded, properties, Physical::create(padded, &properties).ok()?);
    let mut memory = memory();
    let context = memory.owner(context);
    let users = memory.users(context, device);
    present(&mut memory, buffer, context, size, users).ok()
}

/// Maps a buffer at new addresses for `users`, as an allocation of `size` bytes in `context`.
pub(super) fn present(
    memory: &mut Memory,
    buffer: Buffer,
    context: Context,
    size: u64,
    users: Vec<Device>,
) -> Result<u64> {
    let addresses = Reservation::new(buffer.size)?;
    let address = addresses.address();
    let opened = buffer.exporter.is_some().into();
    let allocation = Some(Allocation {
        context,
        size,
        opened,
        closing: false,
        sync_memops: false,
        unfinished: Unfinished::default(),
        _addresses: addresses,
    });
    let mut mapping =
        Mapping { buffer: 0, offset: 0, size: buffer.size, access: Vec::new(), mapped: false, allocation };
    users.into_iter().for_each(|device| mapping.grant(Access::full(device)));
    if let Err(error) = mapping.establish(address, buffer.physical()?) {
        let _ = unmap(address, buffer.size);
        return Err(error);
    }
    mapping.buffer = memory.add_buffer(buffer);
    memory.add_mapping(address, mapping);
    Ok(address)
}

/// `cuMemFree(address)`.
pub unsafe fn free(call: &Call) -> i32 {
    free_after(call, |address, owner| {
        capture::outside(address, || {
            let current = Context::current().map(|(context, _)| memory().owner(context)).filter(|&it| it != owner);
            current.into_iter().chain([owner]).try_for_each(|context| context.enter()?.synchronize())
        })
    })
}

/// `cuMemFreeAsync(address, stream)`, which also takes what `cuMemAlloc` gave.
pub unsafe fn free_async(call: &Call) -> i32 {
    let stream = capture::stream_of(call, call.args::<2>()[1]);
    // SAFETY: the application's stream.
    free_after(call, |_, _| capture::relaxed(|| unsafe { sys::cuStreamSynchronize(stream) }).map(|()| true))
}

/// Frees a tracked allocation if `wait`, given its address and context, says that the GPU is done with it.
fn free_after(call: &Call, wait: impl FnOnce(u64, Context) -> Result<bool>) -> i32 {
    let [address] = call.args();
    let mut ledger = memory();
    match ledger.allocation_at(address) {
        Some((start, allocation)) if start == address && allocation.opened == 0 => {
            let owner = allocation.context;
            drop(ledger);
            if let Some(refusal) = refusal_to_free(call, address, owner) {
                return refusal;
            }
            code_of(wait(address, owner).and_then(|done| if done { memory().discard(address) } else { Ok(()) }))
        }
        Some(_) => code::INVALID_VALUE,
        None => {
            // Struck out first: once it is free, another thread may be given the same address.
            let entry = ledger.untracked.remove(&address);
            entry.iter().for_each(|entry| ledger.clear_discarded(address..address + entry.size));
            drop(ledger);
            let result = call.forward();
            if let Some(entry) = entry.filter(|_| result != code::SUCCESS) {
                memory().untracked.insert(address, entry);
            }
            result
        }
    }
}

/// Why the driver would not free the allocation at `address` now. Its rules for captures, and for threads without a
/// context, are best known to itself: so in those cases it is given an allocation of its own to free.
fn refusal_to_free(call: &Call, address: u64, owner: Context) -> Option<i32> {
    if !capture::is_active() && Context::current().is_some() {
        return None;
    }
    if capture::is_postponed(address) {
        return Some(code::INVALID_VALUE);
    }
    let in_owner =
        |work: &mut dyn FnMut() -> Result<()>| capture::relaxed(|| owner.enter().and_then(|_current| work()));
    let mut stand_in = 0;
    // SAFETY: a valid place, and an allocation that nothing else knows of.
    unsafe {
        in_owner(&mut || sys::cuMemAlloc_v2(&mut stand_in, 1)).ok()?;
        let refusal = Some(call.forward_with(0, stand_in)).filter(|&result| result != code::SUCCESS)?;
        let _ = in_owner(&mut || sys::cuMemFree_v2(stand_in));
        Some(refusal)
    }
}

//! Contexts own what `cuMemAlloc` gives, and peer access goes by context. VMM knows of neither.

use gpunap_driver::{Access, Context, Device, Primary, code, set_access, sys};

use super::{capture, code_of, written};
use crate::call::Call;
use crate::memory::{Memory, memory};
use crate::server;

/// `cuInit(flags)`.
pub unsafe fn init(call: &Call) -> i32 {
    let result = call.forward();
    if result == code::SUCCESS {
        server::start();
    }
    result
}

/// `cuCtxCreate(context, ...)`, which makes the new context current.
pub unsafe fn create(call: &Call) -> i32 {
    let result = call.forward();
    // SAFETY: read only if the call has succeeded.
    let is_new = |context: Context| context.raw() as u64 == unsafe { written(call.args::<1>()[0]) };
    if let Some((context, device)) =
        Context::current().filter(|&(context, _)| result == code::SUCCESS && is_new(context))
    {
        memory().contexts.insert(context, device);
    }
    result
}

/// `cuCtxDestroy(context)`.
pub unsafe fn destroy(call: &Call) -> i32 {
    // SAFETY: the application's context.
    let context = unsafe { Context::from_raw(call.args::<1>()[0] as usize) };
    end(call, context, |_| true)
}

/// `cuCtxDetach(context)`, which destroys the current context when nobody else is attached.
pub unsafe fn detach(call: &Call) -> i32 {
    match Context::current() {
        Some((context, _)) => end(call, context, |context| Context::current().is_none_or(|(now, _)| now != context)),
        None => call.forward(),
    }
}

/// `cuDevicePrimaryCtxRelease(device)` and `cuDevicePrimaryCtxReset(device)`.
pub unsafe fn end_primary(call: &Call) -> i32 {
    release_primary(call, Device(call.args::<1>()[0] as i32))
}

/// `cuGreenCtxCreate(green, resources, device, flags)`.
pub unsafe fn create_green(call: &Call) -> i32 {
    let (result, [place, _, device]) = (call.forward(), call.args());
    // SAFETY: read only if the call has succeeded.
    let green = (result == code::SUCCESS).then(|| unsafe { as_context(written(place)) }).flatten();
    if let Some((green, Ok(primary))) = green.map(|green| (green, Primary::retain(Device(device as i32)))) {
        memory().greens.insert(green, primary.context());
    }
    result
}

/// `cuGreenCtxDestroy(green)`, which releases the primary context.
pub unsafe fn destroy_green(call: &Call) -> i32 {
    // SAFETY: the application's green context.
    let Some(green) = (unsafe { as_context(call.args::<1>()[0]) }) else { return call.forward() };
    let device = green.enter().ok().and_then(|_current| Context::current()).map(|(_, device)| device);
    // Struck out first: once it is gone, another thread may be given the same handle.
    let primary = memory().greens.remove(&green);
    memory().unfinished().for_each(|it| it.release(green));
    let result = device.map_or_else(|| call.forward(), |device| release_primary(call, device));
    match result {
        code::SUCCESS => crate::dirty::handles::context_ended(green),
        _ => memory().greens.extend(primary.map(|primary| (green, primary))),
    }
    result
}

/// The handle by which a green context is current.
///
/// # Safety
/// `green` must be what the application has as one.
unsafe fn as_context(green: u64) -> Option<Context> {
    let mut handle = 0;
    // SAFETY: a valid place, in which the driver returns a context.
    unsafe { sys::cuCtxFromGreenCtx(&mut handle, green as usize).ok().map(|()| Context::from_raw(handle)) }
}

/// Makes a call that may destroy a device's primary context.
fn release_primary(call: &Call, device: Device) -> i32 {
    let is_active = || Primary::is_active(device);
    match (is_active() == Ok(true)).then(|| Primary::retain(device).ok().map(|primary| primary.context())).flatten() {
        Some(context) => end(call, context, |_| is_active() == Ok(false)),
        None => call.forward(),
    }
}

/// Makes a call that may destroy `context`, and frees what it owned if it did.
fn end(call: &Call, context: Context, is_gone: impl FnOnce(Context) -> bool) -> i32 {
    // Listed first: the handle may name a new context as soon as the call returns.
    let owned = owned_by(&memory(), context);
    let result = call.forward();
    if result == code::SUCCESS && is_gone(context) {
        let mut memory = memory();
        let greens: Vec<_> = memory.greens.extract_if(.., |_, primary| *primary == context).collect();
        let has_ended = |it| it == context || greens.iter().any(|&(green, _)| green == it);
        memory.unfinished().for_each(|it| it.forget(has_ended));
        let still_there =
            |(address, id): &(u64, u64)| memory.mappings.get(address).is_some_and(|mapping| mapping.buffer == *id);
        let freed: Vec<u64> = owned.into_iter().filter(still_there).map(|(address, _)| address).collect();
        freed.iter().for_each(|&address| _ = memory.discard(address));
        let small = memory.untracked.extract_if(.., |_, entry| entry.context == Some(context)).collect::<Vec<_>>();
        small.into_iter().for_each(|(address, entry)| memory.clear_discarded(address..address + entry.size));
        memory.peers.retain(|&(owner, user), _| owner != context && user != context);
        memory.contexts.remove(&context);
        memory.pins.events.retain(|_, event| event.context != Some(context));
        drop(memory);
        greens.into_iter().for_each(|(green, _)| crate::dirty::handles::context_ended(green));
        capture::context_ended(context, &freed);
        crate::sharing::release_imports();
        crate::dirty::handles::context_ended(context);
    }
    result
}

/// The addresses and buffers of a context's allocations.
fn owned_by(memory: &Memory, context: Context) -> Vec<(u64, u64)> {
    let owned = memory
        .mappings
        .iter()
        .filter(|(_, mapping)| mapping.allocation.as_ref().is_some_and(|it| it.context == context));
    owned.map(|(&address, mapping)| (address, mapping.buffer)).collect()
}

/// `cuCtxEnablePeerAccess(peer, flags)`.
pub unsafe fn enable_peer(call: &Call) -> i32 {
    // SAFETY: the first argument is a context.
    unsafe { change_peer(call, true) }
}

/// `cuCtxDisablePeerAccess(peer)`.
pub unsafe fn disable_peer(call: &Call) -> i32 {
    // SAFETY: the first argument is a context.
    unsafe { change_peer(call, false) }
}

unsafe fn change_peer(call: &Call, enable: bool) -> i32 {
    let result = call.forward();
    let Some((user, device)) = Context::current().filter(|_| result == code::SUCCESS) else { return result };
    // SAFETY: the driver has accepted it as a context.
    let owner = unsafe { Context::from_raw(call.args::<1>()[0] as usize) };
    let memory = &mut *memory();
    let (owner, user) = (memory.owner(owner), memory.owner(user));
    memory.peers.remove(&(owner, user));
    memory.peers.extend(enable.then_some(((owner, user), device)));
    let allowed = memory.peers.iter().any(|(&(peer, _), &from)| peer == owner && from == device);
    let access = Access { flags: if allowed { Access::full(device).flags } else { 0 }, location: device.into() };
    code_of(owned_by(memory, owner).into_iter().try_for_each(|(address, id)| {
        let is_remote = memory.buffers.get(&id).is_some_and(|buffer| buffer.device != device);
        let Some(mapping) = memory.mappings.get_mut(&address).filter(|_| is_remote) else { return Ok(()) };
        let outcome = set_access(address, mapping.size, &[access]).map(|()| mapping.grant(access));
        // What has been opened by CUDA IPC may be on a third GPU, to which this one has no path.
        if mapping.allocation.as_ref().is_some_and(|it| it.opened > 0) { Ok(()) } else { outcome }
    }))
}

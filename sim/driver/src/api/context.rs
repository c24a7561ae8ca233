//! Primary and created contexts.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use gpunap_simctl::ledger::MAX_DEVICES;

use crate::abi::{In, Out, entry_points};
use crate::context::{Context, green, pop, push, top};
use crate::devices::device;
use crate::error::{INVALID_CONTEXT, INVALID_VALUE, NOT_SUPPORTED, Result, UNSUPPORTED_LIMIT, ensure, valid};
use crate::error::{PEER_ACCESS_ALREADY_ENABLED, PEER_ACCESS_NOT_ENABLED, PEER_ACCESS_UNSUPPORTED};
use crate::module;
use crate::settings::settings;
use crate::space::space;
use crate::stream::{self, capture};
use crate::table::{Handle, lock, new_handle};

const FLAGS: u32 = 0xff;

struct Primary {
    retains: u64,
    flags: u32,
}

static PRIMARIES: [Mutex<Primary>; MAX_DEVICES] = [const { Mutex::new(Primary { retains: 0, flags: 0 }) }; MAX_DEVICES];

fn primary_handle(device: usize) -> Handle {
    0x00ff_0000_0000 + device as u64 * 16
}

fn is_primary(handle: Handle) -> bool {
    (0..MAX_DEVICES).any(|device| primary_handle(device) == handle)
}

/// Finishes a context's work, and frees all that belongs to it. That also waits for the fences of other contexts.
fn destroy(context: &Context) {
    stream::all_fences().iter().for_each(|fence| _ = fence.wait());
    let _ = stream::synchronize(context, 0);
    if context.end() {
        stream::forget_context(context.id);
        module::forget_context(context.id);
        space().remove_owned_by(context.handle);
    }
}

fn destroy_primary(device: usize) {
    if let Ok(context) = Context::get(primary_handle(device)) {
        destroy(&context);
    }
}

pub fn retain_primary(device: usize) -> Result<Handle> {
    let mut primary = lock(&PRIMARIES[device]);
    if Context::get(primary_handle(device)).is_err() {
        Context::create(primary_handle(device), device, primary.flags)?;
    }
    primary.retains += 1;
    Ok(primary_handle(device))
}

pub fn release_primary(device: usize) -> Result {
    let mut primary = lock(&PRIMARIES[device]);
    primary.retains = primary.retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    if primary.retains == 0 {
        destroy_primary(device);
    }
    Ok(())
}

fn create(out: &Out<Handle>, flags: u32, ordinal: i32) -> Result {
    out.set_with(|| {
        valid(flags <= FLAGS)?;
        let handle = new_handle();
        Context::create(handle, device(ordinal)?, flags)?;
        push(handle).map(|()| handle)
    })
}

/// A primary context may be made current while it is inactive.
fn check_bindable(handle: Handle) -> Result {
    ensure(is_primary(handle) || Context::get(handle).is_ok(), INVALID_CONTEXT)
}

fn synchronize(handle: Handle) -> Result {
    let context = Context::given_or_current(handle)?;
    capture::check_context(context.id)?;
    stream::synchronize(&context, green(if handle == 0 { top() } else { handle }))
}

/// `CUctxCreateParams`.
#[repr(C)]
struct CreateParameters {
    affinities: usize,
    affinity_count: i32,
    graphics: usize,
}

entry_points! {
    EXPORTS: Gated;

    fn cuDevicePrimaryCtxRetain @ 7000: (out: Out<Handle>, ordinal: i32) {
        out.set_with(|| retain_primary(device(ordinal)?))
    }

    fn cuDevicePrimaryCtxRelease @ 7000 | cuDevicePrimaryCtxRelease_v2 @ 11000: (ordinal: i32) {
        release_primary(device(ordinal)?)
    }

    fn cuDevicePrimaryCtxReset @ 7000 | cuDevicePrimaryCtxReset_v2 @ 11000: (ordinal: i32) {
        let device = device(ordinal)?;
        let mut primary = lock(&PRIMARIES[device]);
        destroy_primary(device);
        primary.flags = 0;
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState @ 7000: (ordinal: i32, flags: Out<u32>, active: Out<i32>) {
        let device = device(ordinal)?;
        flags.set(lock(&PRIMARIES[device]).flags)?;
        active.set(Context::get(primary_handle(device)).is_ok().into())
    }

    fn cuDevicePrimaryCtxSetFlags @ 7000 | cuDevicePrimaryCtxSetFlags_v2 @ 11000: (ordinal: i32, flags: u32) {
        let device = device(ordinal)?;
        valid(flags <= FLAGS)?;
        lock(&PRIMARIES[device]).flags = flags;
        if let Ok(context) = Context::get(primary_handle(device)) {
            context.flags.store(flags, SeqCst);
        }
        Ok(())
    }

    fn cuCtxCreate_v2 @ 3020: (out: Out<Handle>, flags: u32, ordinal: i32) {
        create(&out, flags, ordinal)
    }

    fn cuCtxCreate_v3 @ 11040: (out: Out<Handle>, _affinities: usize, count: i32, flags: u32, ordinal: i32) {
        ensure(count == 0, NOT_SUPPORTED)?;
        create(&out, flags, ordinal)
    }

    fn cuCtxCreate_v4 @ 12050: (out: Out<Handle>, parameters: In<CreateParameters>, flags: u32, ordinal: i32) {
        let special = parameters.get().is_ok_and(|given| given.affinity_count != 0 || given.graphics != 0);
        ensure(!special, NOT_SUPPORTED)?;
        create(&out, flags, ordinal)
    }

    fn cuCtxDestroy @ 2000 | cuCtxDestroy_v2 @ 4000: (handle: Handle) {
        valid(handle != 0)?;
        ensure(!is_primary(handle) && green(handle) == 0, INVALID_CONTEXT)?;
        destroy(&*Context::get(handle).map_err(|_| INVALID_CONTEXT)?);
        if top() == handle {
            pop();
        }
        Ok(())
    }

    fn cuCtxPushCurrent @ 2000 | cuCtxPushCurrent_v2 @ 4000: (handle: Handle) {
        valid(handle != 0)?;
        check_bindable(handle)?;
        push(handle)
    }

    fn cuCtxPopCurrent @ 2000 | cuCtxPopCurrent_v2 @ 4000: (out: Out<Handle>) {
        pop().map(|handle| out.set_optional(handle)).ok_or(INVALID_CONTEXT)
    }

    fn cuCtxSetCurrent @ 4000: (handle: Handle) {
        if handle != 0 {
            check_bindable(handle)?;
        }
        pop();
        if handle == 0 { Ok(()) } else { push(handle) }
    }

    fn cuCtxGetCurrent @ 4000: (out: Out<Handle>) {
        out.set(top())
    }

    fn cuCtxGetDevice @ 2000: (out: Out<i32>) {
        out.set(Context::current_even_if_faulted()?.device as i32)
    }

    fn cuCtxGetDevice_v2 @ 13000: (out: Out<i32>, handle: Handle) {
        out.set(Context::given_or_current(handle)?.device as i32)
    }

    fn cuCtxGetId @ 12000: (handle: Handle, out: Out<u64>) {
        out.set(Context::given_or_current(handle)?.id)
    }

    fn cuCtxGetFlags @ 7000: (out: Out<u32>) {
        out.set(Context::current_even_if_faulted()?.flags.load(SeqCst))
    }

    fn cuCtxGetApiVersion @ 3020: (handle: Handle, out: Out<u32>) {
        Context::given_or_current(handle)?;
        out.set(3020)
    }

    fn cuCtxGetStreamPriorityRange @ 5050: (least: Out<i32>, greatest: Out<i32>) {
        Context::current()?;
        least.set_optional(0);
        greatest.set_optional(super::stream::GREATEST_PRIORITY);
        Ok(())
    }

    fn cuCtxSynchronize @ 2000: () {
        synchronize(0)
    }

    fn cuCtxSynchronize_v2 @ 13000: (handle: Handle) {
        synchronize(handle)
    }

    fn cuCtxGetLimit @ 3010: (out: Out<u64>, limit: u32) {
        let limits = *lock(&Context::current()?.limits);
        out.set(*limits.get(limit as usize).ok_or(UNSUPPORTED_LIMIT)?)
    }

    fn cuCtxSetLimit @ 3010: (limit: u32, value: u64) {
        let context = Context::current()?;
        capture::check_unsafe_call()?;
        *lock(&context.limits).get_mut(limit as usize).ok_or(UNSUPPORTED_LIMIT)? = value;
        Ok(())
    }

    fn cuCtxEnablePeerAccess @ 4000: (peer: Handle, flags: u32) {
        let (context, peer) = (Context::current()?, Context::get(peer)?);
        ensure(flags == 0, INVALID_VALUE)?;
        let has_path = settings()?.has_path(context.device, peer.device);
        ensure(context.device != peer.device && has_path, PEER_ACCESS_UNSUPPORTED)?;
        ensure(lock(&context.peers).insert(peer.id), PEER_ACCESS_ALREADY_ENABLED)
    }

    fn cuCtxDisablePeerAccess @ 4000: (peer: Handle) {
        let (context, peer) = (Context::current()?, Context::get(peer)?);
        ensure(lock(&context.peers).remove(&peer.id), PEER_ACCESS_NOT_ENABLED)
    }
}

//! Allocation of device and host memory, and legacy IPC.

use std::sync::Arc;

use crate::abi::{Out, entry_points};
use crate::account;
use crate::block::{Block, Mapping, Name};
use crate::context::Context;
use crate::error::{HOST_MEMORY_ALREADY_REGISTERED, HOST_MEMORY_NOT_REGISTERED, INVALID_CONTEXT, INVALID_VALUE};
use crate::error::{OUT_OF_MEMORY, Result, ensure, valid};
use crate::settings::settings;
use crate::space::{Kind, Region, footprint, space};
use crate::stream::{self, capture};

const PAGE: u64 = 4096;

/// The current context, for a call that a capture may forbid.
fn context_outside_capture() -> Result<Arc<Context>> {
    let context = Context::current()?;
    capture::check_unsafe_call().map(|()| context)
}

fn allocate(len: u64) -> Result<u64> {
    let context = context_outside_capture()?;
    valid(len > 0)?;
    let block = Block::new(context.device, footprint(len)?.1)?;
    space().place(len, Some(context), Kind::Plain(block))
}

fn allocate_in_host_memory(len: u64, kind: impl FnOnce(Arc<Mapping>) -> Kind) -> Result<u64> {
    let context = context_outside_capture()?;
    let memory = Mapping::new(len)?;
    let address = memory.address;
    space().insert(address, len, Some(context), kind(Arc::new(memory)));
    Ok(address)
}

fn allocate_pinned(len: u64, flags: u32) -> Result<u64> {
    valid(flags < 8)?;
    if len == 0 {
        return Context::current().map(|_| 0);
    }
    allocate_in_host_memory(len, |memory| Kind::Pinned { memory, flags })
}

/// Removes the `wanted` region that starts at `address`, once the work that may use it is done.
fn free(address: u64, wanted: impl Fn(&Kind) -> bool) -> Result {
    let context = context_outside_capture()?;
    let Region { kind, owner, born, .. } = space().starting_at(address)?.clone();
    valid(wanted(&kind))?;
    if !matches!(kind, Kind::Pool { .. }) {
        owner.filter(|owner| owner.id != context.id).map(|owner| stream::synchronize(&owner, 0));
        stream::synchronize(&context, 0)?;
    }
    let mut space = space();
    valid(space.starting_at(address)?.born == born)?;
    space.remove(address);
    Ok(())
}

fn register(address: u64, len: u64, flags: u32) -> Result {
    let context = context_outside_capture()?;
    let end = address.checked_add(len).ok_or(INVALID_VALUE)?;
    valid(address != 0 && len > 0 && flags < 16 && !space().is_device_address(address))?;
    let first_page = address - address % PAGE;
    let advice = if flags & 8 == 0 { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: neither call changes memory: one checks that it is mapped, the other makes it resident, as pinning does.
    unsafe {
        valid(libc::msync(first_page as _, (end - first_page) as usize, libc::MS_ASYNC) == 0)?;
        let failed = libc::madvise(first_page as _, (end - first_page) as usize, advice) != 0;
        ensure(!failed || *libc::__errno_location() != libc::ENOMEM, OUT_OF_MEMORY)?;
    }
    let mut space = space();
    ensure(!space.overlaps(address, end), HOST_MEMORY_ALREADY_REGISTERED)?;
    space.insert(address, len, Some(context), Kind::Registered { flags });
    Ok(())
}

/// `CUipcMemHandle`.
#[repr(C)]
#[derive(Clone, Copy)]
struct IpcHandle {
    len: u64,
    name: Name,
}

fn open_ipc(handle: &IpcHandle) -> Result<u64> {
    let context = Context::current()?;
    let wanted = handle.name.text()?;
    let own = |region: &Region| matches!(&region.kind, Kind::Plain(block) if block.is_named(wanted));
    let opened = |region: &&Region| {
        matches!(&region.kind, Kind::Ipc { name, .. } if name == wanted)
            && region.owner.as_ref().is_some_and(|owner| owner.id == context.id)
    };
    let mut space = space();
    ensure(!space.regions().any(own), INVALID_CONTEXT)?;
    let again = space.regions().find(opened).map(|region| region.start);
    if let Some(start) = again {
        if let Kind::Ipc { opens, .. } = &mut space.starting_at(start)?.kind {
            *opens += 1;
        }
        return Ok(start);
    }
    let block = Block::open(wanted)?;
    valid(handle.len > 0 && footprint(handle.len)?.1 == block.len)?;
    space.place(handle.len, Some(context), Kind::Ipc { block, name: wanted.to_owned(), opens: 1 })
}

entry_points! {
    EXPORTS: Gated;

    fn cuMemGetInfo_v2 @ 3020: (free: Out<u64>, total: Out<u64>) {
        free.set_optional(account::free_bytes(Context::current()?.device)?);
        total.set_optional(settings()?.memory);
        Ok(())
    }

    fn cuMemAlloc_v2 @ 3020: (out: Out<u64>, len: u64) {
        out.set_with(|| allocate(len))
    }

    fn cuMemAllocPitch_v2 @ 3020: (out: Out<u64>, pitch: Out<u64>, width: u64, rows: u64, element: u32) {
        pitch.required().and(valid([4, 8, 16].contains(&element)))?;
        let padded = width.checked_next_multiple_of(512).ok_or(OUT_OF_MEMORY)?;
        out.set_with(|| allocate(padded.checked_mul(rows).ok_or(OUT_OF_MEMORY)?))?;
        pitch.set(padded)
    }

    fn cuMemAllocManaged @ 6000: (out: Out<u64>, len: u64, flags: u32) {
        valid(len > 0 && matches!(flags, 1 | 2))?;
        out.set_with(|| allocate_in_host_memory(len, Kind::Managed))
    }

    fn cuMemFree_v2 @ 3020: (address: u64) {
        if address == 0 {
            return Context::current().map(drop);
        }
        free(address, |kind| matches!(kind, Kind::Plain(_) | Kind::Managed(_) | Kind::Pool { freed: false, .. }))
    }

    fn cuMemAllocHost_v2 @ 3020: (out: Out<u64>, len: u64) {
        out.set_with(|| allocate_pinned(len, 0))
    }

    fn cuMemHostAlloc @ 2020: (out: Out<u64>, len: u64, flags: u32) {
        out.set_with(|| allocate_pinned(len, flags))
    }

    fn cuMemFreeHost @ 2000: (address: u64) {
        if address == 0 {
            return Context::current().map(drop);
        }
        free(address, |kind| matches!(kind, Kind::Pinned { .. }))
    }

    fn cuMemHostRegister @ 4000 | cuMemHostRegister_v2 @ 6050: (address: u64, len: u64, flags: u32) {
        register(address, len, flags)
    }

    fn cuMemHostUnregister @ 4000: (address: u64) {
        Context::current()?;
        ensure(space().region(address).is_some(), HOST_MEMORY_NOT_REGISTERED)?;
        free(address, |kind| matches!(kind, Kind::Registered { .. }))
    }

    fn cuMemHostGetDevicePointer_v2 @ 3020: (out: Out<u64>, address: u64, flags: u32) {
        Context::current()?;
        valid(flags == 0 && space().region(address).is_some_and(Region::is_host))?;
        out.set(address)
    }

    fn cuMemHostGetFlags @ 2030: (out: Out<u32>, address: u64) {
        const DEVICE_MAP: u32 = 2;
        Context::current()?;
        match space().region(address).map(|region| &region.kind) {
            Some(Kind::Pinned { flags, .. } | Kind::Registered { flags }) => out.set(flags | DEVICE_MAP),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuIpcGetMemHandle @ 4010: (out: Out<IpcHandle>, address: u64) {
        Context::current()?;
        out.set_with(|| {
            let region = space().region(address).cloned();
            let Some(Region { kind: Kind::Plain(block), len, .. }) = region else { return Err(INVALID_VALUE) };
            Ok(IpcHandle { len, name: Name::of(&block)? })
        })
    }

    fn cuIpcOpenMemHandle @ 4010 | cuIpcOpenMemHandle_v2 @ 11000: (out: Out<u64>, handle: IpcHandle, flags: u32) {
        const LAZY_PEER_ACCESS: u32 = 1;
        valid(flags & LAZY_PEER_ACCESS != 0)?;
        out.set_with(|| open_ipc(&handle))
    }

    fn cuIpcCloseMemHandle @ 4010: (address: u64) {
        Context::current()?;
        if let Kind::Ipc { opens: opens @ 2.., .. } = &mut space().starting_at(address)?.kind {
            *opens -= 1;
            return Ok(());
        }
        free(address, |kind| matches!(kind, Kind::Ipc { .. }))
    }
}

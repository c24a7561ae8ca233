//! CUDA IPC, which the driver refuses for VMM memory. Our handle names a process and a buffer, and whoever opens it
//! fetches the buffer's descriptor from that process's control socket. Events are left to the driver, and only noted.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use gpunap_driver::{Access, Context, Device, Physical, Properties, Result, Uuid, code, set_access};
use gpunap_os::descriptors::Guarded;

use super::{alloc, capture, code_of, give, written};
use crate::call::Call;
use crate::memory::{Buffer, Event, Tie, memory};
use crate::sharing;

/// The flag that an opening has to have. The driver ignores all others.
const LAZY_PEER_ACCESS: u64 = 1;
const MAGIC: u64 = u64::from_le_bytes(*b"gpunap\0\x01");

/// `cuIpcGetMemHandle(handle, address)`.
pub unsafe fn get_handle(call: &Call) -> i32 {
    let [place, address] = call.args();
    let mut memory = memory();
    let Some((mapping, allocation)) =
        memory.mapping_at(address).and_then(|(_, it)| Some((it, it.allocation.as_ref()?)))
    else {
        // The driver's checkpoint would turn such memory into a private copy, unnoticed by those who have opened it.
        let result = call.forward();
        if result == code::SUCCESS {
            memory.tie_untracked(address, Tie::SmallIpc);
        }
        return result;
    };
    match memory
        .buffers
        .get(&mapping.buffer)
        .filter(|_| allocation.opened == 0 && place != 0)
        .map(|buffer| buffer.device.uuid())
    {
        Some(Ok(Uuid(uuid))) => {
            let uuid = u128::from_le_bytes(uuid);
            let pid = std::process::id().into();
            // SAFETY: the application's place for the 64-byte handle.
            unsafe {
                give(
                    place,
                    [MAGIC, pid, mapping.buffer, mapping.size, allocation.size, uuid as u64, (uuid >> 64) as u64, 0],
                )
            }
        }
        Some(Err(error)) => error.code,
        None => code::INVALID_VALUE,
    }
}

/// `cuIpcOpenMemHandle(address, handle, flags)`. The handle is passed by value.
pub unsafe fn open(call: &Call) -> i32 {
    let [MAGIC, pid, id, padded, size, uuid_low, uuid_high, ..] = call.stack() else { return call.forward() };
    let [place, flags] = call.args();
    let exporter = (pid as u32, id);
    let Some((context, user)) = Context::current().filter(|_| exporter.0 != std::process::id()) else {
        return code::INVALID_CONTEXT;
    };
    if place == 0 || flags & LAZY_PEER_ACCESS == 0 {
        return code::INVALID_VALUE;
    }
    let context = memory().owner(context);
    let _dealings = sharing::dealings();
    let opened = reopen(exporter, context).ok_or(()).or_else(|()| {
        let descriptor = sharing::fetch_when_back(exporter).map_err(|_| code::INVALID_HANDLE)?;
        let uuid = Uuid((u128::from(uuid_high) << 64 | u128::from(uuid_low)).to_le_bytes());
        let import = || -> Result<u64> {
            let device = Device::find(uuid)?.unwrap_or(user);
            let mut buffer =
                Buffer::new(device, padded, Properties::ordinary(device), Physical::import(descriptor.as_fd())?);
            (buffer.exporter, buffer.descriptor) = (Some(exporter), Some(Guarded::high(descriptor)));
            let memory = &mut *memory();
            let address = alloc::present(memory, buffer, context, size, vec![user])?;
            // A peer of the opener need not have a path to the exporter's GPU, and then goes without.
            for access in memory.users(context, user).into_iter().filter(|&peer| peer != user).map(Access::full) {
                if set_access(address, padded, &[access]).is_ok() {
                    memory.mappings.entry(address).and_modify(|mapping| mapping.grant(access));
                }
            }
            Ok(address)
        };
        import().map_err(|error| error.code)
    });
    // SAFETY: the application's place for the address.
    opened.map_or_else(|result| result, |address| unsafe { give(place, address) })
}

/// Counts one more opening of a buffer that is open in `context` already.
fn reopen(exporter: (u32, u64), context: Context) -> Option<u64> {
    let memory = &mut *memory();
    memory.mappings.iter_mut().find_map(|(&address, mapping)| {
        let same = memory.buffers.get(&mapping.buffer)?.exporter == Some(exporter);
        mapping.allocation.as_mut().filter(|it| same && it.context == context && !it.closing)?.opened += 1;
        Some(address)
    })
}

/// `cuIpcCloseMemHandle(address)`.
pub unsafe fn close(call: &Call) -> i32 {
    let [address] = call.args();
    let mut ledger = memory();
    let Some(mapping) = ledger.mappings.get_mut(&address) else {
        drop(ledger);
        return call.forward();
    };
    let Some(allocation) = mapping.allocation.as_mut().filter(|it| it.opened > 0 && !it.closing) else {
        return code::INVALID_VALUE;
    };
    if allocation.opened > 1 {
        allocation.opened -= 1;
        return code::SUCCESS;
    }
    allocation.closing = true;
    let context = allocation.context;
    drop(ledger);
    let idle = capture::outside(address, || context.enter()?.synchronize());
    let result = code_of(idle.and_then(|idle| if idle { memory().discard(address) } else { Ok(()) }));
    if result != code::SUCCESS
        && let Some(allocation) = memory().mappings.get_mut(&address).and_then(|it| it.allocation.as_mut())
    {
        allocation.closing = false;
    }
    sharing::release_imports();
    result
}

/// Whether any event has been shared. Destroying an event is common, and need not wait for the ledger otherwise.
static SHARES_EVENTS: AtomicBool = AtomicBool::new(false);

/// `cuIpcGetEventHandle(handle, event)`.
pub unsafe fn export_event(call: &Call) -> i32 {
    share_event(call, false, || call.args::<2>()[1])
}

/// `cuIpcOpenEventHandle(event, handle)`.
pub unsafe fn open_event(call: &Call) -> i32 {
    // SAFETY: read only if the call has succeeded.
    share_event(call, true, || unsafe { written(call.args::<1>()[0]) })
}

fn share_event(call: &Call, opened: bool, event: impl FnOnce() -> u64) -> i32 {
    let result = call.forward();
    if result == code::SUCCESS {
        SHARES_EVENTS.store(true, Ordering::Release);
        let context = Context::current().map(|(context, _)| memory().owner(context));
        memory().pins.events.entry(event()).or_insert(Event { context, opened });
    }
    result
}

/// `cuEventDestroy(event)`.
pub unsafe fn destroy_event(call: &Call) -> i32 {
    if SHARES_EVENTS.load(Ordering::Acquire) {
        // Struck out first: once it is gone, another thread may be given the same handle.
        memory().pins.events.remove(&call.args::<1>()[0]);
    }
    call.forward()
}

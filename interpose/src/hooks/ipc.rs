//! CUDA IPC, which the driver refuses for VMM memory. Our handle names a process and a buffer, and whoever opens it
//! fetches the buffer's descriptor from that process's control socket.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use gpunap_driver::{Context, Device, Physical, Properties, Uuid, code};
use gpunap_protocol::descriptors::Guarded;
use gpunap_protocol::job::Request;
use gpunap_protocol::{Kind, Result, socket};

use super::{alloc, capture, code_of, give};
use crate::memory::{Buffer, Tie, memory};
use crate::route::Call;
use crate::sharing;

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
    let [place] = call.args();
    let lender = (pid as u32, id);
    let Some((context, user)) = Context::current().filter(|_| lender.0 != std::process::id()) else {
        return code::INVALID_CONTEXT;
    };
    if place == 0 {
        return code::INVALID_VALUE;
    }
    let _dealings = sharing::dealings();
    let opened = reopen(lender, context).ok_or(()).or_else(|()| {
        let descriptor = borrow_when_back(lender).map_err(|_| code::INVALID_HANDLE)?;
        let uuid = Uuid((u128::from(uuid_high) << 64 | u128::from(uuid_low)).to_le_bytes());
        let import = || {
            let device = Device::find(uuid)?.unwrap_or(user);
            let mut buffer =
                Buffer::new(device, padded, Properties::ordinary(device), Physical::import(descriptor.as_fd())?);
            (buffer.lender, buffer.descriptor) = (Some(lender), Some(Guarded::high(descriptor)));
            alloc::present(&mut memory(), buffer, context, size, vec![user])
        };
        import().map_err(|error| error.code)
    });
    // SAFETY: the application's place for the address.
    opened.map_or_else(|result| result, |address| unsafe { give(place, address) })
}

/// Counts one more opening of a buffer that is open in `context` already.
fn reopen(lender: (u32, u64), context: Context) -> Option<u64> {
    let memory = &mut *memory();
    memory.mappings.iter_mut().find_map(|(&address, mapping)| {
        let same = memory.buffers.get(&mapping.buffer)?.lender == Some(lender);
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
    let result = code_of(idle.and_then(|idle| if idle { alloc::discard(&mut memory(), address) } else { Ok(()) }));
    if result != code::SUCCESS
        && let Some(allocation) = memory().mappings.get_mut(&address).and_then(|it| it.allocation.as_mut())
    {
        allocation.closing = false;
    }
    sharing::give_back();
    result
}

/// Fetches a buffer's descriptor from its lender. The ledger must not be held: the lender may be asking us too.
pub fn borrow((pid, id): (u32, u64)) -> Result<OwnedFd> {
    if pid == std::process::id() {
        return Ok(lend(id, pid)?.try_clone()?);
    }
    let channel = socket::connect_to_job(pid)?;
    channel.send(&Request::Borrow { id })?;
    let (answer, mut descriptors) = channel.receive_with::<Result<()>>()?;
    answer.and_then(|()| descriptors.pop().ok_or_else(|| Kind::Failed.because("the lender sent no descriptor")))
}

/// As [`borrow`], but waits for a lender that is suspended, as at a gate.
pub fn borrow_when_back(lender: (u32, u64)) -> Result<OwnedFd> {
    loop {
        match borrow(lender) {
            Err(failure) if failure.kind == Kind::WrongState => std::thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
}

/// The lender's side of [`borrow`].
pub fn lend(id: u64, borrower: u32) -> Result<Guarded<OwnedFd>> {
    let mut memory = memory();
    let buffer = memory.buffers.get_mut(&id).ok_or_else(|| Kind::NoJob.because("the buffer has been freed"))?;
    if buffer.physical.is_none() {
        return Err(Kind::WrongState.because("the buffer is off the GPU"));
    }
    let descriptor = Guarded::new(buffer.share()?.try_clone_to_owned()?);
    buffer.borrowers.extend((borrower != std::process::id()).then_some(borrower));
    buffer.lent = true;
    memory.served(id, borrower);
    Ok(descriptor)
}

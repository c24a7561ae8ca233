//! The libraries that pin GPU memory for other devices without a CUDA call: libibverbs, cuFile and GDRCopy.
//!
//! Their calls are not made inside the gate, because they make CUDA calls of their own, which need their hooks. So a
//! pin is entered before it is made and struck out after it has ended.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::written;
use crate::call::Call;
use crate::gate;
use crate::memory::{Holder, Memory, Tie, memory};

/// Works on the ledger, and leaves `errno` to the library.
fn in_ledger<T>(work: impl FnOnce(&mut Memory) -> Option<T>) -> Option<T> {
    // SAFETY: it is this thread's errno.
    let errno = unsafe { &mut *libc::__errno_location() };
    let before = *errno;
    let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut memory())));
    *errno = before;
    outcome.ok().flatten()
}

/// Makes a call that pins a range. `holder` tells from its result what it has made, unless it has failed.
fn pin_range(call: &Call, tie: Tie, address: u64, size: u64, holder: impl FnOnce(u64) -> Option<Holder>) -> u64 {
    // On-demand paging of the whole address space follows the host's page tables, and pins nothing.
    let is_implicit = (address, size) == (0, u64::MAX);
    // Host memory is none of gpunap's business, and does not wait for a resume.
    if is_implicit || in_ledger(|memory| memory.parts(address, size).pop()).is_none() {
        return call.forward_wide();
    }
    let inside = gate::enter();
    let pending = in_ledger(|memory| {
        let pending = Holder::Pending(memory.new_id());
        memory.pin(pending, tie, memory.parts(address, size));
        Some(pending)
    });
    drop(inside);
    let result = call.forward_wide();
    in_ledger(|memory| {
        let pin = memory.pins.held.remove(&pending?)?;
        memory.pins.held.entry(holder(result)?).and_modify(|old| old.parts.extend(&pin.parts)).or_insert(pin);
        Some(())
    });
    result
}

/// Makes a call that ends the pin of `holder` if it returns 0.
fn unpin_holder(call: &Call, holder: Holder) -> u64 {
    // Renamed first: once it has ended, another thread may be given the same name.
    let pending = in_ledger(|memory| {
        let (pin, pending) = (memory.pins.held.remove(&holder)?, Holder::Pending(memory.new_id()));
        memory.pins.held.insert(pending, pin);
        Some(pending)
    });
    let result = call.forward_wide();
    in_ledger(|memory| {
        let pin = memory.pins.held.remove(&pending?).filter(|_| result as i32 != 0)?;
        memory.pins.held.insert(holder, pin)
    });
    result
}

fn register_region(call: &Call, address: u64, size: u64) -> u64 {
    pin_range(call, Tie::Rdma, address, size, |region| (region != 0).then_some(Holder::Region(region)))
}

/// `ibv_reg_mr(domain, address, size, ...)` and `mlx5dv_devx_umem_reg`.
pub unsafe fn register(call: &Call) -> u64 {
    let [_, address, size] = call.args();
    register_region(call, address, size)
}

/// `ibv_reg_mr_ex(domain, attributes)`.
pub unsafe fn register_described(call: &Call) -> u64 {
    const HAS_ADDRESS: u64 = 2;
    // SAFETY: the application's attributes, which start with these five words.
    match unsafe { (call.args::<2>()[1] as *const [u64; 5]).as_ref() } {
        Some(&[size, _access, mask, _iova, address]) if mask & HAS_ADDRESS != 0 => register_region(call, address, size),
        _ => call.forward_wide(),
    }
}

/// `mlx5dv_devx_umem_reg_ex(device, description)`. For a dma-buf the address is an offset, at which no GPU memory is.
pub unsafe fn register_umem_described(call: &Call) -> u64 {
    // SAFETY: the application's description, which starts with these two words.
    let [address, size] = unsafe { (call.args::<2>()[1] as *const [u64; 2]).as_ref() }.copied().unwrap_or_default();
    register_region(call, address, size)
}

/// `ibv_rereg_mr(region, flags, domain, address, size, access)`. Whether it succeeds or not, the old and the new range
/// both count as pinned until the region is deregistered.
pub unsafe fn register_again(call: &Call) -> u64 {
    const NEW_RANGE: u64 = 1;
    let [region, flags, _, address, size] = call.args();
    match flags & NEW_RANGE {
        0 => call.forward_wide(),
        _ => pin_range(call, Tie::Rdma, address, size, |_| Some(Holder::Region(region))),
    }
}

/// `ibv_dereg_mr(region)` and `mlx5dv_devx_umem_dereg`.
pub unsafe fn deregister(call: &Call) -> u64 {
    unpin_holder(call, Holder::Region(call.args::<1>()[0]))
}

/// `cuFileBufRegister(address, size, flags)`. The low half of its result is cuFile's own status.
pub unsafe fn register_for_storage(call: &Call) -> u64 {
    let [address, size] = call.args();
    pin_range(call, Tie::Storage, address, size, |status| (status as i32 == 0).then_some(Holder::Storage(address)))
}

/// `cuFileBufDeregister(address)`.
pub unsafe fn deregister_for_storage(call: &Call) -> u64 {
    unpin_holder(call, Holder::Storage(call.args::<1>()[0]))
}

/// `gdr_pin_buffer(session, address, size, ...)`, whose argument `PLACE` is the place for the handle.
pub unsafe fn pin<const PLACE: usize>(call: &Call) -> u64 {
    let args @ [session, address, size, ..] = call.args::<6>();
    // SAFETY: read only if the call has succeeded.
    let holder = |status| (status as i32 == 0).then(|| Holder::GdrCopy(session, unsafe { written(args[PLACE]) }));
    pin_range(call, Tie::GdrCopy, address, size, holder)
}

/// `gdr_unpin_buffer(session, handle)`.
pub unsafe fn unpin(call: &Call) -> u64 {
    let [session, handle] = call.args();
    unpin_holder(call, Holder::GdrCopy(session, handle))
}

/// `gdr_close(session)`, which ends the session's pins.
pub unsafe fn unpin_all(call: &Call) -> u64 {
    let [session] = call.args();
    let all = Holder::GdrCopy(session, 0)..=Holder::GdrCopy(session, u64::MAX);
    let holders = in_ledger(|memory| Some(memory.pins.held.range(all).map(|(&it, _)| it).collect::<Vec<_>>()));
    let result = call.forward_wide();
    in_ledger(|memory| {
        holders.filter(|_| result as i32 == 0).map(|all| all.iter().for_each(|it| _ = memory.pins.held.remove(it)))
    });
    result
}

//! Memory that processes of a job share by descriptor.
//!
//! An importer shows the descriptor to the process that has signed it, and so becomes a borrower as in CUDA IPC: the
//! exporter saves the memory, and lends it again afterwards. An export that no importer has answered for may have gone
//! to anybody, and rules a checkpoint out.
//!
//! A descriptor that the application still holds would keep the old memory on the GPU. While the gate is closed, a
//! stand-in has its number.

mod foreign;
pub mod marks;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use foreign::Foreign;
use gpunap_driver::{Context, Device, Physical, Properties, code};
use gpunap_protocol::job::Request;
use gpunap_protocol::{Channel, Kind, Result, socket};

use crate::hooks::ipc;
use crate::lock;
use crate::memory::{Buffer, Memory, memory};

/// The process that has exported a buffer, and its id there.
pub type Origin = (u32, u64);

/// How long an exporter may take to answer. One that is stopped must not stop its importers.
const ANSWER: Duration = Duration::from_secs(10);

/// Held while a buffer is claimed or given back, so that its exporter hears of the two in the right order.
static DEALINGS: Mutex<()> = Mutex::new(());
static HAS_STAND_INS: AtomicBool = AtomicBool::new(false);

/// Gives the application a handle's worth of the buffer behind its descriptor, and returns the buffer's id, or the
/// driver's error. `None` if no process under gpunap answers for the descriptor.
pub fn import(number: RawFd) -> Option<std::result::Result<u64, i32>> {
    let _dealings = lock(&DEALINGS);
    let fetched = match marks::stands_for(number).map(ipc::borrow_when_back).transpose() {
        Ok(fetched) => fetched,
        Err(_) => return Some(Err(code::INVALID_VALUE)),
    };
    let number = fetched.as_ref().map_or(number, AsRawFd::as_raw_fd);
    let Some(origin) = origin_of(number, true) else {
        return marks::is_retired(number).then_some(Err(code::INVALID_VALUE));
    };
    let mut memory = memory();
    let own = (origin.0 == std::process::id()).then_some(origin.1);
    let known = own.or_else(|| memory.buffers.iter().find(|(_, it)| it.lender == Some(origin)).map(|(&id, _)| id));
    if let Some((id, buffer)) = known.and_then(|id| Some((id, memory.buffers.get_mut(&id)?))) {
        buffer.handles += 1;
        return Some(Ok(id));
    }
    // SAFETY: the application keeps its descriptor open during its call.
    Some(match Physical::import(unsafe { BorrowedFd::borrow_raw(number) }) {
        Ok(physical) => {
            // Its place and size are the exporter's concern.
            let device = Context::current().map_or(Device(0), |(_, device)| device);
            let mut buffer = Buffer::new(device, 0, Properties::ordinary(device), physical);
            (buffer.lender, buffer.imported, buffer.handles) = (Some(origin), true, 1);
            Ok(memory.add_buffer(buffer))
        }
        Err(error) => {
            memory.unused.push(origin);
            Err(error.code)
        }
    })
}

/// Asks the process that has signed a descriptor which buffer it is of. A `claim` makes this one its borrower.
fn origin_of(number: RawFd, claim: bool) -> Option<Origin> {
    let pid = marks::exporter(number)?;
    if pid == std::process::id() {
        return Some((pid, recognise(&mut memory(), number, claim.then_some(pid))?));
    }
    let channel = connect(pid).ok()?;
    // SAFETY: the descriptor is only sent, which fails if it has been closed.
    channel.send_with(&Request::Identify { claim }, &[unsafe { BorrowedFd::borrow_raw(number) }]).ok()?;
    Some((pid, channel.receive::<Result<u64>>().ok()?.ok()?))
}

fn connect(pid: u32) -> Result<Channel> {
    let channel = socket::connect_to_job(pid)?;
    channel.set_timeout(Some(ANSWER)).map(|()| channel)
}

/// The exporter's side of [`origin_of`].
pub fn identify(descriptors: Vec<OwnedFd>, claimant: Option<u32>) -> Result<u64> {
    let mut memory = memory();
    let id = descriptors.first().and_then(|descriptor| recognise(&mut memory, descriptor.as_raw_fd(), claimant));
    // Under the ledger, because `set_aside` takes them for the application's and may be replacing them.
    drop(descriptors);
    id.ok_or_else(|| Kind::NoJob.because("it has no such buffer"))
}

fn recognise(memory: &mut Memory, number: RawFd, claimant: Option<u32>) -> Option<u64> {
    let id = match marks::stands_for(number) {
        Some((_, id)) => id,
        None => {
            let exported = memory.own().filter(|(_, buffer)| buffer.exported);
            marks::copy_among(number, exported.filter_map(|(id, it)| Some((id, it.descriptor.as_ref()?.as_raw_fd()))))?
        }
    };
    let buffer = memory.buffers.get_mut(&id)?;
    if let Some(pid) = claimant {
        buffer.unclaimed = buffer.unclaimed.saturating_sub(1);
        buffer.borrowers.extend((pid != std::process::id()).then_some(pid));
    }
    Some(id)
}

/// Tells exporters of the buffers that this process has stopped using. The ledger must not be held.
pub fn give_back() {
    if memory().unused.is_empty() {
        return;
    }
    let _dealings = lock(&DEALINGS);
    let unused = std::mem::take(&mut memory().unused);
    for origin @ (pid, id) in unused {
        if memory().buffers.values().all(|buffer| buffer.lender != Some(origin)) {
            let _ = connect(pid).and_then(|channel| channel.ask::<()>(&Request::Return { id }));
        }
    }
}

/// Puts stand-ins in place of the application's descriptors, and returns the other processes that they are from.
pub fn set_aside() -> Result<BTreeSet<u32>> {
    let (own, mut exporters) = (std::process::id(), BTreeSet::new());
    let replace = |number, origin: Origin| {
        let stand_in = marks::stand_in(origin)?;
        HAS_STAND_INS.store(true, Ordering::Relaxed);
        // The application's threads run on, and may have closed it.
        if marks::exporter(number) == Some(origin.0) { marks::replace(number, stand_in.as_fd()) } else { Ok(()) }
    };
    let mut ledger = memory();
    let (ours, others): (Vec<_>, Vec<_>) =
        marks::of_application().into_iter().partition(|&number| marks::exporter(number) == Some(own));
    for number in ours {
        recognise(&mut ledger, number, None).map_or(Ok(()), |id| replace(number, (own, id)))?;
    }
    drop(ledger);
    for number in others.into_iter().filter(|&number| marks::exporter(number).is_some_and(|pid| pid != own)) {
        if let Some(origin) = origin_of(number, false) {
            replace(number, origin)?;
            exporters.insert(origin.0);
        }
    }
    Ok(exporters)
}

/// Undoes [`set_aside`], with the memory that the buffers have now. A stand-in that stays can still be imported.
pub fn put_back() {
    if !HAS_STAND_INS.swap(false, Ordering::Relaxed) {
        return;
    }
    for number in marks::of_application() {
        let Some(origin) = marks::stands_for(number) else { continue };
        let Ok(descriptor) = ipc::borrow(origin) else {
            HAS_STAND_INS.store(true, Ordering::Relaxed);
            continue;
        };
        let mut memory = memory();
        if marks::stands_for(number) == Some(origin) {
            let _ = marks::replace(number, descriptor.as_fd());
        }
        memory.unused.extend((origin.0 != std::process::id()).then_some(origin));
    }
    give_back();
}

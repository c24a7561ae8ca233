//! Memory that processes of a job share by descriptor.
//!
//! An importer shows the descriptor to the process that has signed it, and so becomes known to it as in CUDA IPC: the
//! exporter saves the memory, and serves it again afterwards. An export that no importer has answered for may have gone
//! to anybody, and rules a checkpoint out.

mod fetching;
pub mod held;

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

pub use fetching::{fetch, fetch_when_back, serve};
use gpunap_driver::{Context, Device, Physical, Properties, code};
use gpunap_protocol::job::Request;
use gpunap_protocol::{Channel, Kind, Result, socket};

use crate::lock;
pub use crate::memory::Origin;
use crate::memory::{Buffer, Memory, marks, memory};

/// How long an exporter may take to answer. One that is stopped must not stop its importers.
const ANSWER: Duration = Duration::from_secs(10);

/// Held while a buffer is claimed or given back, so that its exporter hears of the two in the right order.
pub fn dealings() -> MutexGuard<'static, ()> {
    static DEALINGS: Mutex<()> = Mutex::new(());
    lock(&DEALINGS)
}

/// Gives the application a handle's worth of the buffer behind its descriptor, and returns the buffer's id, or the
/// driver's error. `None` if no process under gpunap answers for the descriptor.
pub fn import(number: RawFd) -> Option<std::result::Result<u64, i32>> {
    let _dealings = dealings();
    let fetched = match marks::stands_for(number).map(fetch_when_back).transpose() {
        Ok(fetched) => fetched,
        Err(_) => return Some(Err(code::INVALID_VALUE)),
    };
    let number = fetched.as_ref().map_or(number, AsRawFd::as_raw_fd);
    let Some(origin) = origin_of(number, true) else {
        return marks::is_retired(number).then_some(Err(code::INVALID_VALUE));
    };
    let mut memory = memory();
    let own = (origin.0 == std::process::id()).then_some(origin.1);
    let known = own.or_else(|| memory.buffers.iter().find(|(_, it)| it.exporter == Some(origin)).map(|(&id, _)| id));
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
            (buffer.exporter, buffer.imported, buffer.handles) = (Some(origin), true, 1);
            Ok(memory.add_buffer(buffer))
        }
        Err(error) => {
            memory.unused.push(origin);
            Err(error.code)
        }
    })
}

/// Asks the process that has signed a descriptor which buffer it is of. A `claim` makes this one its importer.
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
            let exported = memory.buffers.iter().filter(|(_, buffer)| buffer.exported);
            marks::copy_among(number, exported.filter_map(|(&id, it)| Some((id, it.descriptor.as_ref()?.as_raw_fd()))))?
        }
    };
    let buffer = memory.buffers.get_mut(&id)?;
    if let Some(pid) = claimant {
        buffer.unclaimed = buffer.unclaimed.saturating_sub(1);
        buffer.importers.extend((pid != std::process::id()).then_some(pid));
    }
    Some(id)
}

/// Tells exporters of the buffers that this process has stopped using. The ledger must not be held.
pub fn release_imports() {
    if memory().unused.is_empty() {
        return;
    }
    let _dealings = dealings();
    let unused = std::mem::take(&mut memory().unused);
    for origin @ (pid, id) in unused {
        if memory().buffers.values().all(|buffer| buffer.exporter != Some(origin)) {
            let _ = connect(pid).and_then(|channel| channel.ask::<()>(&Request::Return { id }));
        }
    }
}

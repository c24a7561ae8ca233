//! Fetching a buffer from the process that has allocated it.

use std::os::fd::OwnedFd;
use std::time::Duration;

use gpunap_os::descriptors::Guarded;
use gpunap_protocol::job::Request;
use gpunap_protocol::{Kind, Result, socket};

use crate::memory::{Origin, memory};

/// Fetches a buffer's descriptor from its exporter. The ledger must not be held: the exporter may be asking us too.
pub fn fetch((pid, id): Origin) -> Result<OwnedFd> {
    if pid == std::process::id() {
        return Ok(serve(id, pid)?.try_clone()?);
    }
    let channel = socket::connect_to_job(pid)?;
    channel.send(&Request::Fetch { id })?;
    let (answer, mut descriptors) = channel.receive_with::<Result<()>>()?;
    answer.and_then(|()| descriptors.pop().ok_or_else(|| Kind::Failed.because("the exporter sent no descriptor")))
}

/// As [`fetch`], but waits for an exporter that is suspended, as at a gate.
pub fn fetch_when_back(exporter: Origin) -> Result<OwnedFd> {
    loop {
        match fetch(exporter) {
            Err(failure) if failure.kind == Kind::WrongState => std::thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
}

/// The exporter's side of [`fetch`].
pub fn serve(id: u64, importer: u32) -> Result<Guarded<OwnedFd>> {
    let mut memory = memory();
    let buffer = memory.buffers.get_mut(&id).ok_or_else(|| Kind::NoJob.because("the buffer has been freed"))?;
    if buffer.physical.is_none() {
        return Err(Kind::WrongState.because("the buffer is off the GPU"));
    }
    let descriptor = Guarded::new(buffer.share()?.try_clone_to_owned()?);
    buffer.importers.extend((importer != std::process::id()).then_some(importer));
    buffer.lent = true;
    memory.served(id, importer);
    Ok(descriptor)
}

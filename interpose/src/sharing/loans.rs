//! Fetching a buffer from the process that has allocated it.

use std::os::fd::OwnedFd;
use std::time::Duration;

use gpunap_os::descriptors::Guarded;
use gpunap_protocol::job::Request;
use gpunap_protocol::{Kind, Result, socket};

use crate::memory::{Origin, memory};

/// Fetches a buffer's descriptor from its lender. The ledger must not be held: the lender may be asking us too.
pub fn borrow((pid, id): Origin) -> Result<OwnedFd> {
    if pid == std::process::id() {
        return Ok(lend(id, pid)?.try_clone()?);
    }
    let channel = socket::connect_to_job(pid)?;
    channel.send(&Request::Borrow { id })?;
    let (answer, mut descriptors) = channel.receive_with::<Result<()>>()?;
    answer.and_then(|()| descriptors.pop().ok_or_else(|| Kind::Failed.because("the lender sent no descriptor")))
}

/// As [`borrow`], but waits for a lender that is suspended, as at a gate.
pub fn borrow_when_back(lender: Origin) -> Result<OwnedFd> {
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

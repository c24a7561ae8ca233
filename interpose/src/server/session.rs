//! One connection to the control socket.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use gpunap_engine::host;
use gpunap_protocol::job::Request;
use gpunap_protocol::{Channel, Failure, Kind, Result, socket};

use super::Shared;
use crate::dirty::{self, forecast};
use crate::hooks::ipc;
use crate::job::{MACHINE, Machine, status};
use crate::memory::memory;
use crate::{lock_within, sharing};

/// How long a connection that holds nothing may stay silent.
const IDLE: Duration = Duration::from_secs(60);
/// How long to wait for an earlier connection to wind up.
const HANDOVER: Duration = Duration::from_millis(500);

/// What became of the connection.
enum Next {
    Listen,
    Park,
}

struct Session<'a> {
    channel: &'a Channel,
    shared: &'a Shared,
    machine: Option<MutexGuard<'static, Machine>>,
}

/// Answers requests until the connection ends.
pub(super) fn serve(channel: Arc<Channel>, shared: &Shared) {
    let mut session = Session { channel: &channel, shared, machine: None };
    let parked = loop {
        match host::catch(|| session.answer()) {
            Ok(Next::Listen) => {}
            Ok(Next::Park) => break true,
            Err(failure) => {
                let _ = channel.send(&Err::<(), _>(failure));
                break false;
            }
        }
    };
    if let Some(mut machine) = session.machine.take() {
        dirty::mute(false);
        machine.abandon();
    }
    if parked {
        shared.park(channel.clone());
    }
}

impl Session<'_> {
    fn answer(&mut self) -> Result<Next> {
        let channel = self.channel;
        channel.set_timeout(self.machine.is_none().then_some(IDLE))?;
        let (request, descriptors) = channel.receive_with()?;
        let caller = || Ok::<u32, Failure>(socket::peer(channel.stream())?.pid as u32);
        let doorbell = self.shared.doorbell.as_raw_fd();
        if self.machine.is_some() {
            dirty::mute(false);
        }
        match request {
            Request::Status => channel.send(&Ok::<_, Failure>(status::current())),
            Request::Explain => channel.send(&Ok::<_, Failure>(forecast::explain(|| status::current().dirty))),
            Request::Mute(muted) => channel.send(&self.machine().map(|_| dirty::mute(muted))),
            Request::Diagnose { .. } | Request::Log | Request::Hold { .. } => {
                Err(Kind::Failed.because("malformed message"))
            }
            Request::Pause { timeout_ms, .. } => {
                channel.send(&self.machine()?.pause(Duration::from_millis(timeout_ms), channel))
            }
            Request::Suspend(options) => {
                channel.send(&self.machine()?.suspend(options, descriptors.first().map(AsFd::as_fd)))
            }
            Request::Resume(options) => {
                channel.send(&self.machine()?.resume(options, descriptors.first().map(AsFd::as_fd)))
            }
            Request::RestoreContext { reserve } => {
                channel.send(&self.machine()?.enter(reserve, descriptors.first().map(AsFd::as_fd)))
            }
            Request::RollBackContext => channel.send(&self.machine().map(Machine::withdraw)),
            Request::Reshare => channel.send(&self.machine()?.reshare()),
            Request::Unpause => channel.send(&self.machine()?.proceed()),
            Request::Export => self.machine()?.export(channel, doorbell),
            Request::Detach => return Ok(if self.machine()?.park(channel)? { Next::Park } else { Next::Listen }),
            Request::Attach(request) => channel.send(&self.machine()?.unpark(request, channel)),
            Request::Lock { timeout_ms } => {
                channel.send(&self.machine()?.lock(Duration::from_millis(timeout_ms), channel))
            }
            Request::Borrow { id } => match ipc::lend(id, caller()?) {
                Ok(descriptor) => channel.send_with(&Ok::<(), Failure>(()), &[descriptor.as_fd()]),
                Err(failure) => channel.send(&Err::<(), _>(failure)),
            },
            Request::Identify { claim } => channel.send(&sharing::identify(descriptors, claim.then_some(caller()?))),
            Request::Return { id } => {
                let borrower = caller()?;
                let mut memory = memory();
                memory.buffers.entry(id).and_modify(|buffer| _ = buffer.borrowers.remove(&borrower));
                memory.served(id, borrower);
                drop(memory);
                channel.send(&Ok::<(), Failure>(()))
            }
        }
        .map(|()| Next::Listen)
    }

    /// The state machine, which stays this connection's from now on.
    fn machine(&mut self) -> Result<&mut Machine> {
        if self.machine.is_none() {
            self.machine = lock_within(&MACHINE, HANDOVER);
        }
        self.machine
            .as_deref_mut()
            .ok_or_else(|| Kind::Busy.because("another gpunap command is at work on it; try again when that is done"))
    }
}

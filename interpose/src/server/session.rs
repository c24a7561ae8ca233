//! One connection to the control socket.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use gpunap_os::descriptors::{RaisedLimit, is_readable};
use gpunap_os::threads::catch;
use gpunap_protocol::job::{Request, State};
use gpunap_protocol::{Channel, Failure, Kind, Result, socket};
use serde::Serialize;

use super::Shared;
use super::lease::{self, Lease, Return};
use crate::memory::memory;
use crate::process::drain::{self, Patience};
use crate::process::{PROCESS, Process, deadline, sink, survey};
use crate::{dirty, prediction};
use crate::{lock_within, log, sharing, status};

/// How long a connection that holds nothing may stay silent.
const IDLE: Duration = Duration::from_secs(60);
/// How long to wait for an earlier connection to wind up.
const HANDOVER: Duration = Duration::from_millis(500);

/// What became of the connection.
enum Next {
    Listen,
    End,
    Detach,
}

struct Session<'a> {
    channel: &'a Channel,
    shared: &'a Shared,
    /// Whether the application was at its limit on open files when the connection came.
    is_crowded: bool,
    process: Option<MutexGuard<'static, Process>>,
    lease: Option<Lease>,
}

/// Answers requests until the connection ends.
pub(super) fn serve(channel: Arc<Channel>, shared: &Shared, is_crowded: bool) {
    let mut session = Session { channel: &channel, shared, is_crowded, process: None, lease: None };
    let is_detached = loop {
        match catch(|| session.next()) {
            Ok(Next::Listen) => {}
            Ok(Next::End) => break false,
            Ok(Next::Detach) => break true,
            Err(failure) => {
                let _ = channel.send(&Err::<(), _>(failure));
                break false;
            }
        }
    };
    if let Some(mut process) = session.process.take() {
        dirty::mute(false);
        let to_return = session.lease.take().and_then(|lease| lease.end(&mut process));
        if matches!(status::state(), State::Paused | State::Suspended) {
            let _ = process.act("hang up", Process::abandon);
        }
        if is_detached || status::state() == State::Running {
            lease::call_off();
        }
        drop(process);
        to_return.into_iter().for_each(Return::carry_out);
    }
    if is_detached {
        shared.detach(channel.clone());
    }
}

impl Session<'_> {
    fn next(&mut self) -> Result<Next> {
        while !is_readable(self.channel.stream(), IDLE) {
            if self.process.is_none() {
                return Ok(Next::End);
            }
        }
        // Not for a mere look at a running process, whose children would inherit it.
        let limit = (self.is_crowded || status::state() != State::Running).then(RaisedLimit::raise);
        self.channel.set_timeout(self.process.is_none().then_some(IDLE))?;
        let (request, descriptors) = self.channel.receive_with()?;
        if self.process.is_some() {
            dirty::mute(false);
        }
        if let Request::Hold { gpus, machine, timeout_ms } = request {
            drop(limit);
            return self.hold(&gpus, &machine, Duration::from_millis(timeout_ms)).map(|()| Next::End);
        }
        self.answer(request, descriptors)
    }

    fn answer(&mut self, request: Request, descriptors: Vec<OwnedFd>) -> Result<Next> {
        let (channel, wake_pipe) = (self.channel, self.shared.wake_pipe.as_raw_fd());
        let caller = || Ok::<u32, Failure>(socket::peer(channel.stream())?.pid as u32);
        let (descriptor, limit) = (descriptors.first().map(AsFd::as_fd), Duration::from_millis);
        match request {
            Request::Status => channel.send(&Ok::<_, Failure>(survey::current())),
            Request::Explain => channel.send(&Ok::<_, Failure>(prediction::explain(|| survey::current().dirty))),
            Request::Log => channel.send(&Ok::<_, Failure>(log::lines())),
            Request::Diagnose { try_lock } => channel.send(&take().and_then(|_process| survey::diagnose(try_lock))),
            Request::DisableTracking(muted) => channel.send(&self.process().map(|_| dirty::mute(muted))),
            Request::Pause { timeout_ms, may_keep_context } => {
                self.act("pause", |it| it.pause(limit(timeout_ms), may_keep_context, channel))
            }
            Request::Lease(state) => {
                let taken = self.process().map(drop);
                channel.send(&taken.map(|()| self.lease = Some(Lease::new(state))))
            }
            Request::Suspend(options) => self.act("suspend", |it| it.suspend(&options, descriptor)),
            Request::Sink { free_context } => self.act("sink", |it| it.sink(free_context, descriptor)),
            // It holds the process for no longer than that takes.
            Request::Spill => channel.send(&take().and_then(|mut it| it.act("spill", Process::spill))),
            Request::Resume(options) => self.act("resume", |it| it.resume(options, descriptor)),
            Request::RestoreContext { reserve } => {
                self.act("restore context", |it| it.restore_context(reserve, descriptor))
            }
            Request::RollBackContext => self.act("roll back", |it| {
                it.roll_back_context();
                Ok(())
            }),
            Request::Reshare => self.act("reshare", Process::reshare),
            Request::Unpause => self.act("unpause", Process::unpause),
            Request::Export => self.process()?.act("export", |it| it.export(channel, wake_pipe)),
            Request::Detach => match self.process()?.act("detach", |it| it.detach(channel)) {
                Ok(()) => return Ok(Next::Detach),
                refused => channel.send(&refused),
            },
            Request::Attach(request) => self.act("attach", |it| it.attach(request, channel)),
            Request::Lock { timeout_ms } => self.act("lock", |it| it.lock(limit(timeout_ms), channel)),
            Request::Hold { .. } => return Ok(Next::End),
            Request::Fetch { id } => match sharing::serve(id, caller()?) {
                Ok(descriptor) => channel.send_with(&Ok::<(), Failure>(()), &[descriptor.as_fd()]),
                Err(failure) => channel.send(&Err::<(), _>(failure)),
            },
            Request::Identify { claim } => channel.send(&sharing::identify(descriptors, claim.then_some(caller()?))),
            Request::Return { id } => {
                let importer = caller()?;
                let mut memory = memory();
                memory.buffers.entry(id).and_modify(|buffer| _ = buffer.importers.remove(&importer));
                memory.served(id, importer);
                drop(memory);
                channel.send(&Ok::<(), Failure>(()))
            }
        }
        .map(|()| Next::Listen)
    }

    /// See [`Request::Hold`].
    fn hold(&self, gpus: &[String], machine: &str, timeout: Duration) -> Result<()> {
        let published = status::published();
        let is_near = published.driver.machine() == machine && published.gpus.iter().any(|gpu| gpus.contains(gpu));
        let is_concerned = is_near && published.driver_restored;
        drop(published);
        self.channel.send(&Ok::<_, Failure>(is_concerned))?;
        if is_concerned {
            let closed = drain::hold(Patience { deadline: deadline(timeout), caller: self.channel })?;
            let told = self.channel.send(&Ok::<(), Failure>(()));
            log::note("held for a neighbour");
            while told.is_ok() && !is_readable(self.channel.stream(), IDLE) {}
            closed.open();
        }
        Ok(())
    }

    /// Works on the process, and sends the outcome.
    fn act<T: Serialize>(&mut self, name: &str, work: impl FnOnce(&mut Process) -> Result<T>) -> Result<()> {
        let outcome = self.process().and_then(|process| process.act(name, work));
        self.channel.send(&outcome)
    }

    /// The process, which stays this connection's from now on.
    fn process(&mut self) -> Result<&mut Process> {
        let process = self.process.take().map_or_else(take, Ok)?;
        Ok(self.process.insert(process))
    }
}

fn take() -> Result<MutexGuard<'static, Process>> {
    loop {
        let was_spilling = sink::is_spilling();
        match lock_within(&PROCESS, HANDOVER) {
            Some(process) => return Ok(process),
            None if was_spilling || sink::is_spilling() => {}
            None => {
                return Err(Kind::Busy.because("another gpunap command is at work on it; try again when that is done"));
            }
        }
    }
}

//! Checkpoints that `cuda-checkpoint` steers from outside.
//!
//! Its caller may freeze every thread of ours from the end of the lock until after the unlock. So the data leaves
//! during the lock, into this process's own memory, where CRIU finds it. A thread then waits for the unlock and brings
//! the data back, while the gate is still closed.

use std::sync::mpsc;
use std::time::Duration;

use gpunap_driver::{Context, ProcessState, Reservation, Stream};
use gpunap_os::threads::catch;
use gpunap_protocol::job::{self, ResumeOptions};
use gpunap_protocol::{Bytes, Channel, Kind, Result, socket};

use super::contexts::Route;
use super::drained::Drained;
use super::state::State;
use super::suspend::Plan;
use super::{PROCESS, Process, residence};
use crate::memory::{Memory, memory};
use crate::{lock, status};

const RETRY: Duration = Duration::from_millis(200);

impl Process {
    /// Saves and releases the buffers, and has the driver lock the process. After a failure it is paused at most.
    pub fn lock(&mut self, timeout: Duration, caller: &Channel) -> Result<()> {
        if !matches!(self.state, State::Running) {
            return Err(self.wrong_state());
        }
        // One process is locked at a time, so the others would go on writing to memory that has been saved.
        if let Some(peer) = self.pause(timeout, false, caller)?.sharing.peers.first() {
            return Err(Kind::Unsupported
                .because(format_args!("it shares GPU memory with process {peer}; use `gpunap suspend` on both")));
        }
        let context = self.drained()?.contexts.first().map(|&(context, _)| context);
        // Without a buffer, sending returns only once the thread runs and has its name.
        let (go, locked) = mpsc::sync_channel(0);
        let watcher = std::thread::Builder::new().name(socket::LOCKED_THREAD.into()).spawn(move || {
            if locked.recv() == Ok(true) {
                await_unlock(context);
                load_until_done();
            }
        })?;
        let outcome = self.save_and_lock();
        let _ = go.send(outcome.is_ok());
        outcome.inspect_err(|_| _ = watcher.join())
    }

    fn save_and_lock(&mut self) -> Result<()> {
        self.prepare(None)?;
        self.begin_to_leave(State::Locked, Route::Lock);
        let memory = &mut *memory();
        let saved = catch(|| self.save_and_leave(memory, Plan::default(), &mut false));
        saved.map(drop).map_err(|failure| self.roll_back(memory, failure))
    }

    /// Loads the buffers and opens the gate. After a failure it holds none of them.
    fn load_after_unlock(&mut self) -> Result<()> {
        if let State::Locked(drained, away) = &mut self.state {
            status::set_state(job::State::Resuming);
            away.contexts.note_unlock();
            let (memory, saved) = (&mut *memory(), away.copies.ids());
            check_room(drained, memory).and_then(|()| self.load(memory, ResumeOptions::default(), None)).inspect_err(
                |_| {
                    let _ = residence::unmap(memory, &saved);
                    residence::release_all(memory, &saved);
                },
            )?;
        }
        self.unpause()
    }
}

/// Spares others on a full GPU the attempts that would take all that is left of it.
fn check_room(drained: &Drained, memory: &Memory) -> Result<()> {
    for gpu in &drained.gpus {
        let absent = memory.own().filter(|(_, buffer)| buffer.device == gpu.device && buffer.physical.is_none());
        let (needed, free) = (absent.map(|(_, buffer)| buffer.size).sum(), gpu.context.enter()?.free_memory()?);
        if free < needed {
            let (gpu, free, needed) = (gpu.uuid, Bytes(free), Bytes(needed));
            return Err(Kind::NoGpuMemory.because(format_args!("{gpu} has {free} free and the job needs {needed}")));
        }
    }
    Ok(())
}

/// Waits in calls that the driver's lock holds back, as the application's threads would. A thread that kept asking for
/// the state could be frozen halfway through a request to the driver's restore thread, which others need.
fn await_unlock(context: Option<Context>) {
    loop {
        drop(Reservation::new(2 << 20));
        let _ = context.map(|context| context.enter().and_then(|_current| Stream::new().map(drop)));
        if gpunap_driver::Process::this().state() == Ok(ProcessState::Running) {
            return;
        }
        std::thread::sleep(RETRY);
    }
}

/// Nobody waits for the outcome, so it tries until it succeeds, and the status says what is in the way.
fn load_until_done() {
    while let Err(failure) = lock(&PROCESS).act("load after unlock", Process::load_after_unlock) {
        status::published().stalled = Some(failure);
        std::thread::sleep(RETRY);
    }
    status::published().stalled = None;
}

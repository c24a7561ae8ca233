//! Checkpoints that `cuda-checkpoint` steers from outside.
//!
//! Its caller may freeze every thread of ours from the end of the lock until after the unlock. So the data leaves
//! during the lock, into this process's own memory, where CRIU finds it. A thread then waits for the unlock and brings
//! the data back, while the gate is still closed.

use std::sync::mpsc;
use std::time::Duration;

use gpunap_driver::{Context, Process, ProcessState, Reservation, Stream};
use gpunap_engine::host;
use gpunap_protocol::descriptors::RaisedLimit;
use gpunap_protocol::job::{ResumeOptions, State};
use gpunap_protocol::{Bytes, Channel, Kind, Method, Result, socket};

use super::leave::Plan;
use super::{MACHINE, Machine, expect, residence, status};
use crate::lock;
use crate::memory::{Memory, memory};

const RETRY: Duration = Duration::from_millis(200);

impl Machine {
    /// Saves and releases the buffers, and has the driver lock the process. After a failure it is paused at most.
    pub fn lock(&mut self, timeout: Duration, caller: &Channel) -> Result<()> {
        expect(&[State::Running])?;
        // One process is locked at a time, so the others would go on writing to memory that has been saved.
        if let Some(peer) = self.pause(timeout, caller)?.peers.first() {
            return Err(Kind::Unsupported
                .because(format_args!("it shares GPU memory with process {peer}; use `gpunap suspend` on both")));
        }
        let context = self.contexts.first().map(|&(context, _)| context);
        // Without a buffer, sending returns only once the thread runs and has its name.
        let (go, locked) = mpsc::sync_channel(0);
        let watcher = std::thread::Builder::new().name(socket::LOCKED_THREAD.into()).spawn(move || {
            if locked.recv() == Ok(true) {
                await_unlock(context);
                refill();
            }
        })?;
        let outcome = self.save_and_lock();
        let _ = go.send(outcome.is_ok());
        outcome.inspect_err(|_| _ = watcher.join())
    }

    fn save_and_lock(&mut self) -> Result<()> {
        let _limit = RaisedLimit::raise();
        self.prepare()?;
        let memory = &mut *memory();
        status::set_state(State::Suspending);
        self.control.stop_at_lock = true;
        let plan = Plan {
            method: Method::Scan,
            keeper: None,
            folder: None,
            piecemeal: false,
            hand_off: false,
            context_may_stay: false,
        };
        let saved = host::catch(|| self.save_and_leave(memory, &plan, &mut false));
        self.control.stop_at_lock = false;
        let report = saved.map_err(|failure| self.roll_back(memory, failure))?;
        crate::dirty::forecast::score(&report.transfer);
        self.settle(memory, State::Locked);
        let mut board = status::board();
        board.host_bytes = report.transfer.host_bytes;
        board.checkpoints += 1;
        Ok(())
    }

    /// Loads the buffers and opens the gate. After a failure it holds none of them.
    fn load_and_proceed(&mut self) -> Result<()> {
        if status::state() == State::Resuming {
            let _limit = RaisedLimit::raise();
            let memory = &mut *memory();
            self.control.note_unlock();
            self.check_room(memory).and_then(|()| self.come_back(memory, ResumeOptions::default(), None)).inspect_err(
                |_| {
                    let _ = residence::vacate(memory, self.shelved());
                    residence::let_go(memory, self.shelved());
                },
            )?;
        }
        self.proceed()
    }

    /// Spares others on a full GPU the attempts that would take all that is left of it.
    fn check_room(&self, memory: &Memory) -> Result<()> {
        for gpu in &self.gpus {
            let absent = memory.own().filter(|(_, buffer)| buffer.device == gpu.device && buffer.physical.is_none());
            let (needed, free) = (absent.map(|(_, buffer)| buffer.size).sum(), gpu.context.enter()?.free_memory()?);
            if free < needed {
                let (gpu, free, needed) = (gpu.uuid, Bytes(free), Bytes(needed));
                return Err(Kind::NoGpuMemory.because(format_args!("{gpu} has {free} free and the job needs {needed}")));
            }
        }
        Ok(())
    }
}

/// Waits in calls that the driver's lock holds back, as the application's threads would. A thread that kept asking for
/// the state could be frozen halfway through a request to the driver's restore thread, which others need.
fn await_unlock(context: Option<Context>) {
    loop {
        drop(Reservation::new(2 << 20));
        let _ = context.map(|context| context.enter().and_then(|_current| Stream::new().map(drop)));
        if Process::this().state() == Ok(ProcessState::Running) {
            return status::set_state(State::Resuming);
        }
        std::thread::sleep(RETRY);
    }
}

/// Nobody waits for the outcome, so it tries until it succeeds, and the status says what is in the way.
fn refill() {
    while let Err(failure) = host::catch(|| lock(&MACHINE).load_and_proceed()) {
        status::board().stalled = Some(failure);
        std::thread::sleep(RETRY);
    }
    status::board().stalled = None;
}

//! The steps of `cuda-checkpoint` on one process, with the preload or without.
//!
//! Only the lock needs the preload's threads. They are asked nothing else while they are frozen: besides the wait, a
//! connection that nobody has accepted would be in CRIU's way.

use std::io::Read;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use gpunap_driver::{Process, ProcessState, Uuid};
use gpunap_protocol::job::{Request, ResumeOptions, State, Status};
use gpunap_protocol::{Channel, Kind, Result, socket};

use super::refusal::{Outcome, Refusal};
use crate::job::room;
use crate::process;

/// How long a process may take over a question that can go unanswered.
const ANSWER: Duration = Duration::from_secs(1);
const FOR_EVER: Duration = Duration::from_millis(u32::MAX as u64);

pub struct Target {
    pid: u32,
    simulated: bool,
}

impl Target {
    /// The process that has the thread `id`. Callers probe every pid, so one without CUDA costs no driver.
    pub fn find(id: u32) -> Outcome<Self> {
        let pid = process::of_thread(id).ok_or(Refusal::plain(Kind::NoJob))?;
        if ![Some(0), process::user(pid)].contains(&Some(socket::user())) {
            return Err(Kind::NoJob.because("it belongs to another user; run this as that user or as root").into());
        }
        let maps = process::maps(pid);
        if maps.as_ref().is_some_and(|maps| !maps.is_empty() && !maps.contains("/libcuda")) {
            return Err(Refusal::plain(Kind::NoJob));
        }
        Ok(Self { pid, simulated: process::is_simulated(pid) })
    }

    fn driver(&self) -> Outcome<Process> {
        room::load_driver(self.simulated).map_err(|failure| Kind::NoJob.because(failure))?;
        Ok(Process(self.pid as i32))
    }

    /// The driver knows best, whoever has taken the last step. It is idle while gpunap copies.
    pub fn state(&self) -> Outcome<ProcessState> {
        Ok(self.driver()?.state()?)
    }

    pub fn restore_thread(&self) -> Outcome<i32> {
        Ok(self.driver()?.restore_thread()?)
    }

    pub fn lock(&self, timeout: Duration) -> Outcome<()> {
        if self.state()? != ProcessState::Running {
            return Err(Refusal::plain(Kind::WrongState));
        }
        let patience = if timeout.is_zero() { FOR_EVER } else { timeout };
        self.await_refill(patience)?;
        // The driver alone can still save a process whose other threads are frozen already.
        let Some(channel) = self.connect() else { return Ok(self.driver()?.lock(timeout)?) };
        channel.set_timeout(Some(patience.max(ANSWER)))?;
        channel.ask::<Status>(&Request::Status)?;
        channel.set_timeout(None)?;
        let locked = channel.ask(&Request::Lock { timeout_ms: patience.as_millis() as u64 });
        hang_up(&channel);
        Ok(locked?)
    }

    pub fn checkpoint(&self) -> Outcome<()> {
        self.refuse_if_taken()?;
        Ok(self.driver()?.checkpoint()?)
    }

    pub fn restore(&self, device_map: &[(Uuid, Uuid)]) -> Outcome<()> {
        self.refuse_if_taken()?;
        // A restore that the driver lacks memory for fails for good.
        if device_map.is_empty()
            && process::is_locked(self.pid)
            && self.state()? == ProcessState::Checkpointed
            && let Some(status) = self.status()
        {
            room::check(status.needs.iter(), self.simulated)?;
        }
        Ok(self.driver()?.restore(device_map)?)
    }

    /// The process loads its buffers by itself afterwards, and its CUDA calls wait until then.
    pub fn unlock(&self) -> Outcome<()> {
        self.refuse_if_taken()?;
        Ok(self.driver()?.unlock()?)
    }

    pub fn toggle(&self, timeout: Duration, device_map: &[(Uuid, Uuid)]) -> Outcome<()> {
        match self.state()? {
            ProcessState::Running | ProcessState::Checkpointed
                if device_map.is_empty() && self.own_state() == Some(State::Suspended) =>
            {
                let resumed =
                    crate::commands::resume::resume(self.pid, ResumeOptions::default(), Instant::now(), Duration::ZERO);
                Ok(resumed.map(drop)?)
            }
            ProcessState::Running => {
                self.lock(timeout)?;
                self.checkpoint().inspect_err(|_| _ = self.unlock())
            }
            ProcessState::Checkpointed => {
                self.restore(device_map)?;
                self.unlock()?;
                match self.await_refill(FOR_EVER) {
                    // Frozen: it refills once it is thawed.
                    Err(failure) if failure.kind == Kind::Timeout => Ok(()),
                    outcome => Ok(outcome?),
                }
            }
            ProcessState::Locked | ProcessState::Failed => Err(Refusal::plain(Kind::WrongState)),
        }
    }

    /// Waits until an unlocked process has its buffers back.
    fn await_refill(&self, patience: Duration) -> Result<()> {
        let started = Instant::now();
        while process::is_locked(self.pid) {
            match self.status() {
                Some(Status { stalled: Some(failure), .. }) => {
                    return Err(failure.and("it keeps trying to load its buffers"));
                }
                Some(_) if started.elapsed() < patience => std::thread::sleep(Duration::from_millis(5)),
                _ => return Err(Kind::Timeout.because("it has not loaded its buffers since the last unlock")),
            }
        }
        Ok(())
    }

    /// Keeps the driver's steps away from a process that one of gpunap's own commands has taken off the GPU.
    fn refuse_if_taken(&self) -> Result<()> {
        match self.own_state() {
            None | Some(State::Running | State::Failed) => Ok(()),
            Some(State::Suspended) => Err(Kind::WrongState
                .because(format_args!("gpunap has suspended it; use --toggle or `gpunap resume {}`", self.pid))),
            Some(state) => Err(Kind::Busy.because(format_args!("it is {state}; try again when that is done"))),
        }
    }

    /// The preload's state, unless that is following these steps.
    fn own_state(&self) -> Option<State> {
        if process::is_parked(self.pid) {
            return Some(State::Snapshotting);
        }
        (!process::is_locked(self.pid)).then(|| self.status())?.map(|status| status.state)
    }

    fn status(&self) -> Option<Status> {
        let channel = self.connect()?;
        let status = channel.set_timeout(Some(ANSWER)).and_then(|()| channel.ask(&Request::Status)).ok()?;
        hang_up(&channel);
        Some(status)
    }

    fn connect(&self) -> Option<Channel> {
        (!process::is_frozen(self.pid)).then(|| socket::connect_to_job(self.pid).ok())?
    }
}

/// Returns once the process has closed its end, so that a dump which follows finds no connection to the outside.
fn hang_up(channel: &Channel) {
    let _ = channel.set_timeout(Some(Duration::from_secs(10)));
    let _ = channel.stream().shutdown(Shutdown::Write);
    let _ = channel.stream().read_to_end(&mut Vec::new());
}

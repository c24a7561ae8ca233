//! The steps of `cuda-checkpoint` on one process, with the preload or without.
//!
//! Only the lock needs the preload's threads. They are asked nothing else while they are frozen: besides the wait, a
//! connection that nobody has accepted would be in CRIU's way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_driver::{Process, ProcessState, Uuid};
use gpunap_os::process;
use gpunap_protocol::job::{Request, State, Status};
use gpunap_protocol::{Failure, Kind, socket};

use crate::group::Group;
use crate::guard::Purpose;
use crate::host::Host;
use crate::job::{DEFAULT_TIMEOUT, Job};
use crate::member::Member;
use crate::notice::Notice;
use crate::operation::Operation;
use crate::resume::Resume;
use crate::room::{self, Gpus};
use crate::{neighbours, recognise};

const FOR_EVER: Duration = Duration::from_millis(u32::MAX as u64);

/// Why a step was not taken.
#[derive(Debug)]
pub enum Refusal {
    /// The driver's own answer.
    Driver(gpunap_driver::Error),
    /// What `cuda-checkpoint` would refuse too, so that there is nothing to add.
    Plain(Kind),
    /// gpunap's.
    Own(Failure),
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Own(failure)
    }
}

impl From<gpunap_driver::Error> for Refusal {
    fn from(error: gpunap_driver::Error) -> Self {
        Self::Driver(error)
    }
}

/// The outcome of a step.
pub type Outcome<T> = Result<T, Refusal>;

/// One process. Its steps load the driver into the caller.
pub struct Target {
    host: Arc<dyn Host>,
    pid: u32,
    simulated: bool,
}

impl Target {
    /// The process that has the thread `id`. Callers probe every pid, so one without CUDA costs no driver.
    pub fn find(host: &Arc<dyn Host>, id: u32) -> Outcome<Self> {
        let pid = process::of_thread(id).ok_or(Refusal::Plain(Kind::NoJob))?;
        if ![Some(0), process::user(pid)].contains(&Some(socket::user())) {
            return Err(Kind::NoJob.because("it belongs to another user; run this as that user or as root").into());
        }
        if process::maps(pid).is_some_and(|maps| !maps.is_empty() && !maps.contains("/libcuda")) {
            return Err(Refusal::Plain(Kind::NoJob));
        }
        Ok(Self { host: host.clone(), pid, simulated: recognise::is_simulated(pid) })
    }

    fn driver(&self) -> Outcome<Process> {
        room::load_driver(&*self.host, self.simulated).map_err(|failure| Kind::NoJob.because(failure))?;
        Ok(Process(self.pid as i32))
    }

    /// The driver knows best, whoever has taken the last step. It is idle while gpunap copies.
    pub fn state(&self) -> Outcome<ProcessState> {
        Ok(self.driver()?.state()?)
    }

    /// The driver's thread that has to stay awake.
    pub fn restore_thread(&self) -> Outcome<i32> {
        Ok(self.driver()?.restore_thread()?)
    }

    /// Running to locked, with the buffers in the process's own memory. A zero timeout waits for ever.
    pub fn lock(&self, timeout: Duration) -> Outcome<()> {
        let started = Instant::now();
        if self.state()? != ProcessState::Running {
            return Err(Refusal::Plain(Kind::WrongState));
        }
        let patience = if timeout.is_zero() { FOR_EVER } else { timeout };
        self.await_buffers(patience)?;
        // The driver alone can still save a process whose other threads are frozen already.
        let Some(member) = self.member().transpose()? else { return Ok(self.driver()?.lock(timeout)?) };
        let group = Group { root: self.pid, members: vec![member] };
        let mut operation = Operation::begin(&self.host, group, Purpose::Lock, patience, started)?;
        // The timeout is for the GPU's work, and not for the copy.
        operation.group.set_timeout(patience.max(DEFAULT_TIMEOUT));
        let request = Request::Lock { timeout_ms: patience.as_millis() as u64 };
        let locked = operation.hold_neighbours(Default::default());
        let locked = locked.and_then(|()| operation.group.all(|member| member.ask::<()>(&request)));
        operation.group.members.iter_mut().for_each(Member::hang_up_and_wait);
        Ok(locked.map(drop)?)
    }

    /// Locked to checkpointed.
    pub fn checkpoint(&self) -> Outcome<()> {
        self.refuse_if_taken()?;
        Ok(self.driver()?.checkpoint()?)
    }

    /// Checkpointed to locked, moving from the first GPU of each pair to the second.
    pub fn restore(&self, device_map: &[(Uuid, Uuid)]) -> Outcome<()> {
        self.restore_and(device_map, || Ok(()))
    }

    /// The room stays claimed, and the neighbours held, during `then`.
    fn restore_and(&self, device_map: &[(Uuid, Uuid)], then: impl FnOnce() -> Outcome<()>) -> Outcome<()> {
        self.refuse_if_taken()?;
        let is_ours = recognise::is_locked(self.pid) && self.state()? == ProcessState::Checkpointed;
        let secure = |Status { mut needs, driver, .. }: Status| {
            for need in &mut needs {
                let moved = device_map.iter().find(|(old, _)| old.to_string() == need.gpu);
                need.gpu = moved.map_or(need.gpu.clone(), |(_, new)| new.to_string());
            }
            let gpus = needs.iter().map(|need| need.gpu.clone()).collect();
            let claim = Gpus { host: self.host.clone(), driver: driver.clone() }.secure(&needs, DEFAULT_TIMEOUT)?;
            neighbours::hold(&driver, &gpus, &[self.pid].into(), DEFAULT_TIMEOUT).map(|held| (claim, held))
        };
        let _claim = is_ours.then(|| self.status()).flatten().map(secure).transpose()?;
        let driver = self.driver()?;
        let gpus = if device_map.is_empty() { Vec::new() } else { gpunap_driver::host_gpus(self.simulated) };
        driver.restore(&gpunap_driver::complete_device_map(device_map, &gpus, &gpus))?;
        then()
    }

    /// Locked to running. The process loads its buffers by itself afterwards, and its CUDA calls wait until then.
    pub fn unlock(&self) -> Outcome<()> {
        self.refuse_if_taken()?;
        Ok(self.driver()?.unlock()?)
    }

    /// Running to checkpointed, or back. It also resumes a process that gpunap has suspended.
    pub fn toggle(&self, timeout: Duration, device_map: &[(Uuid, Uuid)]) -> Outcome<()> {
        let busy = || Kind::Busy.because("another toggle is at work on it; try again when that is done");
        let namespace = process::namespace(std::process::id(), "pid").unwrap_or(0);
        let _turn = Notice::exclusive(&format!("toggle/{namespace}/{}", self.pid))?.ok_or_else(busy)?;
        match self.state()? {
            ProcessState::Running | ProcessState::Checkpointed
                if device_map.is_empty() && self.own_state() == Some(State::Suspended) =>
            {
                Ok(Job::new(&self.host, self.pid)?.resume(&Resume::default()).map(drop)?)
            }
            ProcessState::Running => {
                self.lock(timeout)?;
                self.checkpoint().inspect_err(|_| _ = self.unlock())
            }
            ProcessState::Checkpointed => self.restore_and(device_map, || {
                self.unlock()?;
                match self.await_buffers(FOR_EVER) {
                    // Frozen: it loads them once it is thawed.
                    Err(Refusal::Own(failure)) if failure.kind == Kind::Timeout => Ok(()),
                    outcome => outcome,
                }
            }),
            _ => Err(Refusal::Plain(Kind::WrongState)),
        }
    }

    /// Waits until an unlocked process has its buffers back.
    fn await_buffers(&self, patience: Duration) -> Outcome<()> {
        let started = Instant::now();
        while recognise::is_locked(self.pid) {
            if self.state()? != ProcessState::Running {
                return Err(Kind::Busy.because("another caller has locked it meanwhile").into());
            }
            match self.status() {
                Some(Status { stalled: Some(failure), .. }) => {
                    return Err(failure.and("it keeps trying to load its buffers").into());
                }
                Some(_) if started.elapsed() < patience => std::thread::sleep(Duration::from_millis(5)),
                _ => return Err(Kind::Timeout.because("it has not loaded its buffers since the last unlock").into()),
            }
        }
        Ok(())
    }

    /// Keeps the driver's steps away from a process that one of gpunap's own commands has taken off the GPU.
    fn refuse_if_taken(&self) -> Outcome<()> {
        match self.own_state() {
            None | Some(State::Running | State::Failed) => Ok(()),
            Some(State::Suspended) => Err(Refusal::Own(
                Kind::WrongState
                    .because(format_args!("gpunap has suspended it; use --toggle or `gpunap resume {}`", self.pid)),
            )),
            Some(state) => Err(Kind::Busy.because(format_args!("it is {state}; try again when that is done")).into()),
        }
    }

    /// The preload's state, unless that is following these steps.
    fn own_state(&self) -> Option<State> {
        if recognise::is_detached(self.pid) {
            return Some(State::Snapshotting);
        }
        (!recognise::is_locked(self.pid)).then(|| self.status())?.map(|status| status.state)
    }

    fn status(&self) -> Option<Status> {
        let mut member = self.member()?.ok()?;
        member.hang_up_and_wait();
        Some(member.status)
    }

    fn member(&self) -> Option<gpunap_protocol::Result<Member>> {
        let is_reachable = !recognise::is_frozen(self.pid) && !recognise::listens_elsewhere(self.pid);
        is_reachable.then(|| Member::find(self.pid, &socket::job_names()))?
    }
}

//! A job during a snapshot: off the GPU, while this command and the keeper both hold its memory.
//!
//! If either of the two dies, the other gives the memory back. Of a suspended job they hold the host copies instead.

use std::time::{Duration, Instant};

use gpunap_criu::Pid;
use gpunap_driver::nvml;
use gpunap_os::descriptors;
use gpunap_os::process::{self, ProcessId};
use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{self, Driver, Exported, MemoryRequirement, State};
use gpunap_protocol::{Failure, Feature, Kind, Result, socket};
use gpunap_store::Pending;

use super::host_copy;
use super::metadata::Process;
use super::stall_member::SnapshotMember;
use crate::detached;
use crate::group::Group;
use crate::guard::{Contexts, Purpose};
use crate::job::Job;
use crate::member::Member;
use crate::operation::Operation;
use crate::recognise;
use crate::report::Report;
use crate::suspend;

/// About as many as a snapshot has open beside those for the job's buffers and connections.
const OTHER_DESCRIPTORS: usize = 128;
/// So much is copied by the time that CRIU and the driver's restore end, if its pool is ready. Its copy therefore starts
/// only after the driver's checkpoint, which would take half as long again beside it.
const SMALL: u64 = 16 << 30;

/// See the module. After a failure of any step, call [`Self::roll_back`].
pub struct Stall {
    operation: Operation,
    /// In the order of the operation's members.
    members: Vec<SnapshotMember>,
    is_suspended: bool,
    /// See [`SMALL`].
    copies_late: bool,
}

impl Stall {
    /// Passes the guards, which leaves the job running. It need not have reached CUDA yet.
    pub fn begin(job: &Job, timeout: Duration) -> Result<Self> {
        let (started, root) = (Instant::now(), job.live_pid()?);
        let group = if recognise::has_preload(root) { Group::find_any(root) } else { Group::find(root) }?;
        let can_lend = |member: &Member| member.status.state == State::Suspended && member.has(Feature::Tiers);
        let is_suspended = !group.members.is_empty() && group.members.iter().all(can_lend);
        let purpose = if is_suspended { Purpose::SuspendedSnapshot } else { Purpose::Snapshot };
        let operation = Operation::begin(&job.host, group, purpose, timeout, started)?;
        Ok(Self { operation, members: Vec::new(), is_suspended, copies_late: false })
    }

    /// Whether the job is suspended, and stays so.
    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// The driver that the job runs on, unless it has not begun to use CUDA.
    pub fn driver(&self) -> Option<Driver> {
        self.operation.group.members.first().map(|member| member.status.driver.clone())
    }

    /// About how much host memory the driver's checkpoint will add to each process.
    pub fn growth(&self) -> Vec<(Pid, u64)> {
        /// What driver 580 stages of a context with shrunk stacks and PyTorch's modules. An empty one has 260 MiB.
        const CONTEXT: u64 = 384 << 20;
        let leaving = self.operation.group.members.iter().filter(|it| !self.is_suspended || it.status.context_stays);
        let of = |status: &job::Status| {
            status.driver_bytes + if status.driver.simulated { 0 } else { CONTEXT * status.gpus.len() as u64 }
        };
        leaving.map(|member| (member.pid as Pid, of(&member.status))).collect()
    }

    /// Notes the end of a step, which began when the last one ended.
    pub fn end_step(&mut self, name: &str) {
        self.operation.end_step(name);
    }

    /// Makes sure that each process has a keeper, its own or else one that is started now, and does what would
    /// otherwise take time in the stall. For a job that `stops`, the whole time counts instead.
    pub fn prepare(&mut self, stops: bool) -> Result<()> {
        let describe = |member: &Member| {
            let name = match member.status.keeper.clone().filter(|_| member.keeper_status().is_some()) {
                Some(name) => name,
                None => crate::keeper::attach_beside(
                    &*self.operation.gpus.host,
                    &member.status.driver,
                    None,
                    Some(member.pid),
                )?,
            };
            let ended = || Kind::NoJob.because(format_args!("process {} has ended", member.pid));
            let (process, user) = ProcessId::of(member.pid).zip(process::user(member.pid)).ok_or_else(ended)?;
            Ok(SnapshotMember::new(process, (name, user)))
        };
        self.members = self.operation.group.members.iter().map(describe).collect::<Result<_>>()?;
        self.operation.keepers = self.members.iter().map(|member| member.keeper.clone()).collect();
        if !self.operation.gpus.driver.simulated {
            nvml::load();
        }
        let tracked: u64 = self.operation.group.members.iter().map(|member| member.status.tracked_bytes).sum();
        if !stops && !self.is_suspended && tracked <= SMALL {
            let pairs = self.members.iter_mut().zip(&self.operation.group.members).collect();
            // A keeper that fails here says so again when it is asked to save.
            let are_ready = in_parallel(pairs, usize::MAX, |(own, member)| own.prepare_pool(member));
            self.copies_late = are_ready.iter().all(|is_ready| *is_ready == Ok(true));
        }
        let of_member = |member: &Member| member.status.buffers as usize + 4;
        descriptors::make_room(OTHER_DESCRIPTORS + self.operation.group.members.iter().map(of_member).sum::<usize>());
        Ok(())
    }

    /// Pauses the job and takes it off the GPU, so that CRIU can dump it. The keepers start to copy.
    pub fn detach(&mut self) -> Result<()> {
        let pids = self.operation.group.pids();
        if self.is_suspended {
            if self.operation.group.members.iter().any(|member| member.status.context_stays) {
                suspend::sink(&mut self.operation, Contexts::Free, None)?;
                self.operation.release_neighbours();
            }
            self.step("export", |own, member| own.export(member, &pids, true, false))?;
            return self.step("detach", SnapshotMember::detach);
        }
        let copies_late = self.copies_late;
        self.operation.pause()?;
        self.step("export", |own, member| own.export(member, &pids, false, copies_late))?;
        // How much the driver is going to free is known only afterwards.
        self.operation.claim = self.operation.gpus.claim_all(self.operation.group.gpus())?;
        self.step("detach", |own, member| {
            own.detach(member)?;
            let started = if copies_late { own.copies.start(&own.descriptors) } else { Ok(()) };
            started.map_err(|failure| failure.during(format_args!("the keeper of process {}", member.pid)))
        })?;
        self.operation.claim = self.operation.gpus.claim(&self.driver_needs())?;
        Ok(())
    }

    /// Fails if a process has begun to use CUDA since the pause, and so is in the dump with its GPU state.
    pub fn check_no_latecomer(&self) -> Result<()> {
        let (known, names) = (self.operation.group.pids(), socket::job_names());
        let mut others = process::tree(self.operation.group.root).into_iter().filter(|pid| !known.contains(pid));
        let late = others
            .find(|&pid| socket::connect_among(pid, &names).is_some() || recognise::uses_cuda_without_preload(pid));
        late.map_or(Ok(()), |late| {
            Err(Kind::Busy.because(format_args!("process {late} has just begun to use CUDA; try again")))
        })
    }

    /// Waits for the keepers' copies, and lets the job run.
    pub fn release(&mut self) -> Result<()> {
        self.attach()?;
        if self.is_suspended {
            // The connections stay, and keep other commands from resuming it and so changing its host copies.
            self.stand_down();
            return Ok(());
        }
        self.collect()?;
        self.operation.await_other_operations();
        self.operation.unpause()?;
        // What fails from now on is no reason to touch the job.
        self.operation.group.members.iter_mut().for_each(Member::hang_up);
        self.stand_down();
        self.end_step("release");
        Ok(())
    }

    /// Waits for the keepers' copies. The job must not have run since it was paused.
    pub fn collect(&mut self) -> Result<()> {
        self.step("wait for keeper", |member, _| {
            member.report.transfer = member.copies.collect()?;
            member.report.keeper = member.exported.as_ref().is_some_and(|exported| !exported.specs.is_empty());
            Ok(())
        })
    }

    /// Lets go of the job's GPU memory, and tells the keepers that nothing needs giving back.
    pub fn stand_down(&mut self) {
        self.members.iter_mut().for_each(SnapshotMember::stand_down);
    }

    /// Lets the job run on after a failure, and adds to that where the job is.
    pub fn roll_back(&mut self, failure: Failure) -> Failure {
        let members = &self.operation.group.members;
        if !members.is_empty() && !members.iter().any(Member::is_connected) {
            return failure.and(if self.is_suspended { "the job stays suspended" } else { "the job runs on" });
        }
        let failure = match self.attach() {
            Err(second) if second.kind == Kind::NoJob => second,
            Err(second) if second.kind != Kind::NoGpuMemory => {
                failure.and(format_args!("bringing the job back failed too: {second}"))
            }
            _ => failure,
        };
        // The job has been through a driver restore, so it must not run beside the keeper's work or another's.
        self.members.iter_mut().for_each(|member| drop(member.copies.await_end()));
        self.operation.await_other_operations();
        // The keeper goes on trying for a process that is still detached.
        self.members.iter_mut().filter(|member| !member.may_be_detached).for_each(SnapshotMember::stand_down);
        self.operation.roll_back(failure, "the job runs on")
    }

    /// What a restore needs to know of each CUDA process.
    pub fn processes(&self) -> Vec<Process> {
        let describe = |(own, member): (&SnapshotMember, &Member)| {
            let Exported { mut specs, generation, wake_pipe } = own.exported.clone()?;
            specs.iter_mut().flat_map(|spec| &mut spec.buffers).for_each(|buffer| buffer.prediction = None);
            let (has_keeper, needs, hello) =
                (member.status.keeper.is_some(), own.needs.clone(), member.status.hello.clone());
            Some(Process { pid: member.pid, wake_pipe, generation, has_keeper, specs, needs, hello })
        };
        self.members.iter().zip(&self.operation.group.members).filter_map(describe).collect()
    }

    /// Writes the buffers of [`Self::processes`].
    pub fn write(&self, pending: &Pending) -> Result<()> {
        host_copy::write(pending, &self.members.iter().map(|member| &member.copies).collect::<Vec<_>>())?;
        // A keeper gives the memory of a process that has ended to others.
        let has_ended = |it: &&SnapshotMember| self.is_suspended && !it.process.is_alive();
        self.members
            .iter()
            .find(has_ended)
            .map_or(Ok(()), |member| Err(Kind::NoJob.because(format_args!("process {} has ended", member.process.pid))))
    }

    /// The report of all steps so far.
    pub fn report(&self) -> Report {
        let parts = self.members.iter().map(|member| (member.process.pid, member.report.clone()));
        self.operation.report("snapshot of", parts.collect())
    }

    fn driver_needs(&self) -> Vec<MemoryRequirement> {
        detached::driver_needs(self.members.iter().filter(|it| it.may_be_detached).flat_map(|it| &it.needs))
    }

    /// Brings the processes that have left back to the GPU. They stay paused.
    fn attach(&mut self) -> Result<()> {
        let room_checked = !self.is_suspended && detached::has_room(&self.operation.gpus, &self.driver_needs());
        let (gpus, pids) = (self.operation.gpus.clone(), self.operation.group.pids());
        self.step("attach", |own, member| own.attach(member, &gpus, &pids, room_checked))
    }

    /// Takes one step in all processes at once.
    fn step(&mut self, name: &str, step: impl Fn(&mut SnapshotMember, &mut Member) -> Result<()> + Sync) -> Result<()> {
        let pairs = self.members.iter_mut().zip(&mut self.operation.group.members).collect();
        let outcome = in_parallel(pairs, usize::MAX, |(own, member)| step(own, member)).into_iter().collect();
        self.end_step(name);
        outcome
    }
}

//! A job during a snapshot: off the GPU, while this command and the keeper both hold its memory.
//!
//! If either of the two dies, the other gives the memory back. Of a suspended job they hold the host copies instead.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use gpunap_criu::Pid;
use gpunap_os::process::{self, ProcessId};
use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{self, Attach, Driver, Exported, MemoryRequirement, State};
use gpunap_protocol::keeper::{self, Request};
use gpunap_protocol::{Channel, Failure, Feature, Kind, Result, socket};
use gpunap_store::Pending;

use super::host_copy::{self, HostCopies};
use super::metadata::Process;
use crate::detached;
use crate::group::Group;
use crate::guard::{Contexts, Purpose};
use crate::job::{DEFAULT_TIMEOUT, Job};
use crate::member::Member;
use crate::notice::{self, Notice};
use crate::operation::Operation;
use crate::recognise;
use crate::report::Report;
use crate::room::Gpus;
use crate::suspend;

/// See the module. After a failure of any step, call [`Self::roll_back`].
pub struct Stall {
    operation: Operation,
    /// In the order of the operation's members.
    members: Vec<SnapshotMember>,
    is_suspended: bool,
}

/// What the snapshot holds of one process.
struct SnapshotMember {
    process: ProcessId,
    /// The keeper that copies for it, and its user.
    keeper: (String, u32),
    exported: Option<Exported>,
    descriptors: Vec<OwnedFd>,
    /// While this is open, the keeper holds the descriptors too.
    guard: Option<(Channel, Notice)>,
    copies: HostCopies,
    may_be_detached: bool,
    needs: Vec<MemoryRequirement>,
    report: job::Report,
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
        Ok(Self { operation, members: Vec::new(), is_suspended })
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
        /// What driver 580 stages of an empty context whose stacks are shrunk.
        const CONTEXT: u64 = 260 << 20;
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

    /// Makes sure that each process has a keeper: its own, or else one that is started now.
    pub fn find_keepers(&mut self) -> Result<()> {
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
        Ok(())
    }

    /// Pauses the job and takes it off the GPU, so that CRIU can dump it. The keepers start to copy.
    pub fn detach(&mut self) -> Result<()> {
        if self.is_suspended {
            if self.operation.group.members.iter().any(|member| member.status.context_stays) {
                suspend::sink(&mut self.operation, Contexts::Free, None)?;
                self.operation.release_neighbours();
            }
            self.step("export", |own, member| own.export(member, true))?;
            return self.step("detach", SnapshotMember::detach);
        }
        self.operation.pause()?;
        self.step("export", |own, member| own.export(member, false))?;
        // How much the driver is going to free is known only afterwards.
        self.operation.claim = self.operation.gpus.claim_all(self.operation.group.gpus())?;
        self.step("detach", SnapshotMember::detach)?;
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
        let gpus = self.operation.gpus.clone();
        self.step("attach", |own, member| own.attach(member, &gpus, room_checked))
    }

    /// Takes one step in all processes at once.
    fn step(&mut self, name: &str, step: impl Fn(&mut SnapshotMember, &mut Member) -> Result<()> + Sync) -> Result<()> {
        let pairs = self.members.iter_mut().zip(&mut self.operation.group.members).collect();
        let outcome = in_parallel(pairs, usize::MAX, |(own, member)| step(own, member)).into_iter().collect();
        self.end_step(name);
        outcome
    }
}

impl SnapshotMember {
    fn new(process: ProcessId, keeper: (String, u32)) -> Self {
        Self {
            process,
            keeper,
            exported: None,
            descriptors: Vec::new(),
            guard: None,
            copies: HostCopies::default(),
            may_be_detached: false,
            needs: Vec::new(),
            report: job::Report::default(),
        }
    }

    /// Takes the process's buffers and has the keeper start copying them, or takes its host copies.
    fn export(&mut self, member: &mut Member, is_suspended: bool) -> Result<()> {
        let connect = || {
            let channel = keeper::connect_for(&self.keeper.0, self.keeper.1)?;
            // A keeper that is silent for this long counts as dead.
            channel.set_timeout(Some(DEFAULT_TIMEOUT)).map(|()| channel)
        };
        let (pid, exported) = (member.pid, self.exported.insert(member.ask(&job::Request::Export)?));
        let count = if is_suspended { 2 * exported.specs.len() } else { exported.buffers().count() };
        let received = member.channel()?.receive_descriptors(count);
        self.descriptors = received.map_err(|failure| member.name_in(failure))?;
        let all: Vec<BorrowedFd> = self.descriptors.iter().map(AsFd::as_fd).collect();
        let mut hand_over = || {
            let (guard, _) = self.guard.insert((connect()?, notice::hold_memory_of(Some(pid))?));
            let Exported { wake_pipe, generation, .. } = *exported;
            guard.send(&Request::Guard { pid, wake_pipe, generation, descriptors: all.len() })?;
            guard.send_descriptors(&all)?;
            guard.receive::<Result<()>>()??;
            if is_suspended {
                return HostCopies::lent(&exported.specs, &all).map(|copies| self.copies = copies);
            }
            self.copies.start(pid, &exported.specs, &all, connect)
        };
        hand_over().map_err(|failure| failure.during(format_args!("the keeper of process {pid}")))
    }

    /// Has the process leave the GPU and close its sockets. All must have exported by now, since that asks exporters.
    fn detach(&mut self, member: &mut Member) -> Result<()> {
        self.may_be_detached = true;
        let detached: job::Detached = member.ask(&job::Request::Detach)?;
        (self.report, self.needs) = (detached.report, detached.needs);
        // This connection is the last that it closes.
        member.channel()?.set_timeout(Some(member.patience))?;
        let _ = member.channel()?.receive::<()>();
        Ok(())
    }

    fn attach(&mut self, member: &mut Member, gpus: &Gpus, room_checked: bool) -> Result<()> {
        let Some(exported) = self.exported.as_ref().filter(|_| self.may_be_detached) else { return Ok(()) };
        // A process that refused to detach still has this connection, and takes orders from no other.
        let status = member.channel().and_then(|channel| channel.ask::<job::Status>(&job::Request::Status));
        if status.is_ok_and(|status| status.state != State::Snapshotting) {
            self.may_be_detached = false;
            return Ok(());
        }
        let keeper = member.status.keeper.is_some().then(|| self.keeper.0.clone());
        *member = detached::wake(self.process, exported.wake_pipe, member.patience)?;
        // Its answer to the detach may have been lost, and with it its needs.
        let has_own_room = || detached::has_room(gpus, &detached::driver_needs(&member.status.needs));
        let room_checked = room_checked && (!self.needs.is_empty() || has_own_room());
        let request = Attach { generation: exported.generation, keeper, room_checked, ..Attach::default() };
        self.report.phases.extend(detached::attach(member, request, &self.descriptors)?.phases);
        self.may_be_detached = false;
        Ok(())
    }

    fn stand_down(&mut self) {
        self.descriptors.clear();
        let _ = self.guard.take().map(|(guard, _)| guard.send(&()));
    }
}

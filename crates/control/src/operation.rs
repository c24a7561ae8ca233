//! The one path of every operation: its guards, its deadline, its neighbours, its room on the GPU and its undo.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_os::descriptors::RaisedLimit;
use gpunap_os::process;
use gpunap_protocol::job::{
    self, KeepContext, MemoryRequirement, Paused, Phase, Request, ResumeOptions, State, SuspendOptions,
};
use gpunap_protocol::{Failure, Kind, Result};

use crate::group::Group;
use crate::guard::{self, Contexts, Decision, Purpose};
use crate::host::Host;
use crate::kept_open::{Keepers, KeptOpen};
use crate::member::Member;
use crate::neighbours::{self, Held};
use crate::pause::{self, Attempt};
use crate::report::{Report, phase};
use crate::room::{self, Claim, Gpus, Shortage};

/// How long the memory of a job or keeper that has failed may take to become free.
const FREEING: Duration = Duration::from_secs(3);
/// How often a full GPU is looked at.
const LOOK_AGAIN: Duration = Duration::from_millis(200);

/// Each process's pid and report.
pub type Parts = Vec<(u32, job::Report)>;

/// An operation on a job, from its guards to its commit or rollback.
///
/// If it is dropped before, its connections close. Each process then finishes its step, and runs if it has its GPU state.
pub struct Operation {
    pub group: Group,
    pub gpus: Gpus,
    pub phases: Vec<Phase>,
    pub claim: Claim,
    /// Processes outside the job that are idle anyway, and so are no neighbours.
    partners: BTreeSet<u32>,
    /// Those that work for it.
    pub keepers: Keepers,
    purpose: Purpose,
    timeout: Duration,
    started: Instant,
    step_started: Instant,
    /// The members' answers to the pause, and what follows from them.
    paused: Vec<Paused>,
    decision: Decision,
    held: Option<Held>,
    /// The members' own connections, from their load until they may run.
    kept_open: KeptOpen,
    is_leased: bool,
    /// Descriptors that are on their way to a process count too.
    _limit: RaisedLimit,
}

impl Operation {
    /// Passes the guards, or fails without having touched the job. `started` is when the caller began to look for it.
    pub fn begin(
        host: &Arc<dyn Host>,
        mut group: Group,
        purpose: Purpose,
        timeout: Duration,
        started: Instant,
    ) -> Result<Self> {
        tracing::info!(pid = group.root, processes = group.members.len(), ?purpose, "begin");
        guard::admit(&mut group, purpose)?;
        // Before any gate closes as well as after: a refusal should not disturb the job.
        let decision = match purpose {
            Purpose::Resume { .. } | Purpose::SwitchIn => Decision::Free,
            _ => guard::refuse_early(&group, purpose.contexts())?,
        };
        group.set_timeout(timeout);
        let keeper = |member: &Member| member.status.keeper.clone().zip(process::user(member.pid));
        Ok(Self {
            gpus: Gpus { host: host.clone(), driver: group.driver() },
            keepers: group.members.iter().filter_map(keeper).collect(),
            group,
            phases: Vec::new(),
            claim: Claim::default(),
            partners: BTreeSet::new(),
            purpose,
            timeout,
            started,
            step_started: started,
            paused: Vec::new(),
            decision,
            held: None,
            kept_open: KeptOpen::default(),
            is_leased: false,
            _limit: RaisedLimit::raise(),
        })
    }

    /// Takes the other side of a switch into account: its processes are no neighbours, and its keepers work beside these.
    pub fn pair_with(&mut self, other: &Self) {
        self.partners = other.group.pids();
        self.keepers.extend(other.keepers.clone());
    }

    /// Reserves the members, and has them go back to where they were if this process dies.
    pub fn lease(&mut self) -> Result<()> {
        self.is_leased = true;
        self.group.lease(Some(if self.purpose.takes_off() { State::Running } else { State::Suspended }))
    }

    /// Ends that: they then stay suspended, or run, as after any operation that is dropped.
    pub fn end_lease(&self) -> Result<()> {
        self.group.lease(None)
    }

    /// Notes the end of a step, which began when the last one ended.
    pub fn end_step(&mut self, name: &str) {
        let step = phase(name, std::mem::replace(&mut self.step_started, Instant::now()));
        tracing::debug!(pid = self.group.root, step = name, seconds = step.seconds);
        self.phases.push(step);
    }

    /// Brings the job to a standstill, decides what becomes of its contexts, and holds its neighbours.
    pub fn pause(&mut self) -> Result<()> {
        self.paused = pause::pause(&self.group, self.timeout, self.purpose.contexts() != Contexts::Free)?;
        self.check_paused()
    }

    /// One attempt at a standstill, for a caller that makes the rounds itself. [`Self::check_paused`] follows the last.
    pub fn try_pause(&mut self, round: u64, patience: Duration) -> Result<Attempt> {
        Ok(match pause::attempt(&self.group, round, patience, self.purpose.contexts() != Contexts::Free)? {
            Attempt::Paused(answers) => {
                self.paused = answers;
                Attempt::Paused(())
            }
            Attempt::NotYet(failure) => Attempt::NotYet(failure),
        })
    }

    /// The rest of [`Self::pause`], once the job stands still.
    pub fn check_paused(&mut self) -> Result<()> {
        // A process may have taken up another GPU since it was first asked.
        self.group.members.iter_mut().try_for_each(|member| member.refresh())?;
        let said = self.paused.iter().map(|paused| (&paused.sharing, &paused.blockers[..]));
        self.decision = guard::decide(&self.group, self.purpose.contexts(), said)?;
        tracing::info!(pid = self.group.root, decision = ?self.decision, "paused");
        self.hold_neighbours(BTreeSet::new())?;
        self.end_step("drain");
        Ok(())
    }

    /// Keeps restored processes off the job's GPUs, and off `more`, until the operation ends.
    pub fn hold_neighbours(&mut self, more: BTreeSet<String>) -> Result<()> {
        if self.held.is_none() || !more.is_subset(&self.group.gpus()) {
            let (gpus, own) = (&self.group.gpus() | &more, &self.group.pids() | &self.partners);
            let held = neighbours::hold(&self.gpus.driver, &gpus, &own, self.timeout)?;
            self.held = Some(held.kept_by(&self.keepers, &own));
        }
        Ok(())
    }

    /// One attempt at that, for a caller that makes the rounds itself.
    pub fn try_hold_neighbours(&mut self, more: BTreeSet<String>, round: u64, patience: Duration) -> Result<Attempt> {
        let (gpus, own) = (&self.group.gpus() | &more, &self.group.pids() | &self.partners);
        match neighbours::try_hold(&self.gpus.driver, &gpus, &own, round, patience) {
            Err(failure) if failure.kind == Kind::Timeout => return Ok(Attempt::NotYet(failure)),
            held => self.held = Some(held?.kept_by(&self.keepers, &own)),
        }
        Ok(Attempt::Paused(()))
    }

    /// Lets them run again.
    pub fn release_neighbours(&mut self) {
        self.held = None;
    }

    /// Leaves the neighbours to another operation, which holds them for longer.
    pub fn share_neighbours(&mut self) {
        self.held.get_or_insert_default();
    }

    /// Takes the paused job off the GPU. The data goes into `folder` if there is one.
    pub fn unload(&self, options: &SuspendOptions, folder: Option<BorrowedFd>) -> Result<Parts> {
        let free_context = self.purpose.contexts() == Contexts::Free;
        self.group.all(|member| {
            let keep_context = (self.decision != Decision::Free).then(|| self.what_stays_in(member));
            member.ask_with(&Request::Suspend(SuspendOptions { keep_context, free_context, ..options.clone() }), folder)
        })
    }

    /// What a member that keeps its context has to leave where it is for the sake of others.
    fn what_stays_in(&self, member: &Member) -> KeepContext {
        let own = &member.status.sharing;
        let when_paused = self.paused.iter().map(|it| &it.sharing).filter(|it| it.own_pid == own.own_pid);
        let peers: BTreeSet<u32> = when_paused.chain([own]).flat_map(|it| &it.peers).copied().collect();
        let inside = guard::sharing(&self.group).map(|it| it.own_pid).collect();
        KeepContext {
            outsiders: peers.difference(&inside).copied().collect(),
            tied: self.paused.iter().flat_map(|it| &it.tied).filter(|it| it.pid == own.own_pid).cloned().collect(),
        }
    }

    /// Brings the job back to the GPU, paused, or leaves it suspended. While a GPU is too full, it tries again for as
    /// long as `wait`.
    pub fn load(&mut self, options: ResumeOptions, wait: Duration) -> Result<Parts> {
        let started = Instant::now();
        // A single process's keeper makes sure of the room by taking it, which is quicker than asking.
        let mut keeper_first = matches!(&self.group.members[..], [only] if only.status.needs.iter().all(|it| it.kept));
        loop {
            let needs: Vec<MemoryRequirement> = self.group.needs().cloned().collect();
            self.claim = self.gpus.claim(&needs)?;
            let ask = !std::mem::take(&mut keeper_first) || self.gpus.has_rival(&needs, &self.claim);
            let room = if ask && !options.force { self.gpus.check(&needs, Some(&self.claim)) } else { Ok(()) };
            let pause = match room.map(|()| self.load_now(ResumeOptions { room_checked: ask, ..options }, None)) {
                Err(Shortage::Claimed(_)) if started.elapsed() < wait.max(self.timeout) => room::back_off,
                Ok(Err(failure)) if failure.kind == Kind::NoGpuMemory && !ask => || {},
                Err(Shortage::Full(failure)) | Ok(Err(failure))
                    if failure.kind == Kind::NoGpuMemory && started.elapsed() < wait =>
                {
                    // A new connection would end the lease.
                    if !self.is_leased {
                        self.group.release_suspended();
                    }
                    self.held = None;
                    || std::thread::sleep(LOOK_AGAIN)
                }
                Err(Shortage::Claimed(failure) | Shortage::Full(failure)) => return Err(failure),
                Ok(outcome) => return outcome,
            };
            self.claim = Claim::default();
            pause();
            self.group.members.iter_mut().try_for_each(|member| member.refresh())?;
            if !self.purpose.takes_off() {
                guard::admit(&mut self.group, self.purpose)?;
            }
        }
    }

    /// One try at [`Self::load`], whose room the caller has seen to. `vacating` is the pipe of [`Request::Resume`].
    pub fn load_now(&mut self, options: ResumeOptions, vacating: Option<BorrowedFd>) -> Result<Parts> {
        self.hold_neighbours(BTreeSet::new())?;
        self.phases.retain(|phase| phase.name != "find room");
        self.end_step("find room");
        let send = |member: &Member| (member.pid, member.send(&Request::Resume(options), vacating));
        let sent: BTreeMap<u32, Result<()>> = self.group.members.iter().map(send).collect();
        let at_work = &self.group.pids() | &self.partners;
        // One that is back could otherwise run beside the load or save of another.
        let connections = self.group.members.iter().filter(|_| at_work.len() > 1).flat_map(Member::channel);
        let kept_open = KeptOpen::new(&self.keepers, &at_work, connections);
        let parts = self.group.all(|it| sent[&it.pid].clone().and_then(|()| it.answer(it.patience_with_driver())));
        // A process that ran alone could end, and take memory along that the others share.
        parts.map_err(|failure| self.suspend_again(failure)).inspect(|_| self.kept_open = kept_open)
    }

    /// Undoes a resume, and adds to `failure` if that does not work.
    fn suspend_again(&self, failure: Failure) -> Failure {
        match self.undo_resume() {
            Ok(()) => failure,
            Err(second) => failure.and(format_args!("{} could not be suspended again: {second}", self.group.root)),
        }
    }

    /// Takes a job that has not run since its load off the GPU again.
    pub fn undo_resume(&self) -> Result<()> {
        let outcome = self.group.all(|member| {
            let Ok(status) = member.ask::<job::Status>(&Request::Status) else { return Ok(()) };
            match status.state {
                State::Paused => {
                    // One that has no resume to undo is suspended in the way that is safe for every job.
                    let keep_context = Some(self.what_stays_in(member));
                    let undo = SuspendOptions { undo: true, keep_context, ..SuspendOptions::default() };
                    member.ask::<job::Report>(&Request::Suspend(undo)).map(drop)
                }
                State::Suspended => member.ask(&Request::RollBackContext).or(Ok(())),
                _ => Ok(()),
            }
        });
        outcome.map(drop)
    }

    /// Lets the job run, from however far its suspend had got when the members were last asked.
    pub fn undo_suspend(&mut self) -> Result<()> {
        if self.group.any_is(State::Suspended) {
            self.load(ResumeOptions::default(), FREEING).map_err(|failure| self.suspend_again(failure))?;
        }
        self.unpause()
    }

    /// Waits for other operations on the job's GPUs, which could not hold it while it had no socket.
    pub fn await_other_operations(&mut self) {
        // They may be waiting for the room that it has claimed.
        self.claim = Claim::default();
        let gpus = self.group.gpus();
        self.held.iter_mut().for_each(|held| held.await_others(&self.gpus.driver, &gpus, self.timeout));
    }

    /// Lets the job, and then its neighbours, run.
    pub fn unpause(&mut self) -> Result<()> {
        (self.claim, self.kept_open) = Default::default();
        self.group.unpause()?;
        self.held = None;
        Ok(())
    }

    /// The report so far.
    pub fn report(&self, done: &'static str, processes: Parts) -> Report {
        let context_reason = match &self.decision {
            Decision::KeepFor(obstacle) => Some(obstacle.message.clone()),
            Decision::Free if processes.iter().any(|(_, part)| part.context_stays) => {
                Some("the driver has refused its checkpoint, as it does after profiling".into())
            }
            _ => None,
        };
        let (pid, simulated, seconds) =
            (self.group.root, self.gpus.driver.simulated, self.started.elapsed().as_secs_f64());
        tracing::info!(pid, seconds, "{done}");
        Report { done, pid, simulated, seconds, phases: self.phases.clone(), processes, context_reason }
    }

    /// Takes the job back to where it was, and adds to `failure` where it is then. `runs` says that it runs.
    pub fn roll_back(&mut self, failure: Failure, runs: &str) -> Failure {
        tracing::info!(pid = self.group.root, %failure, "rolling back");
        if !self.purpose.takes_off() {
            return self.suspend_again(failure);
        }
        // Until the pause has succeeded, wherever the job is now is another command's doing.
        if self.paused.is_empty() {
            return self.aftermath(failure, runs);
        }
        let lost = self.group.refresh();
        let failure = match self.undo_suspend() {
            Err(second) => failure.and(second),
            Ok(()) => failure,
        };
        match lost {
            0 => self.aftermath(failure, runs),
            _ if failure.kind != Kind::Timeout => failure,
            _ => failure.and(format_args!(
                "if it is suspended once it goes on, `gpunap resume {}` brings it back",
                self.group.root
            )),
        }
    }

    /// Adds to a failure where the job is now, and what to do about it.
    pub fn aftermath(&mut self, failure: Failure, runs: &str) -> Failure {
        let is_whole = self.group.refresh() == 0 && !self.group.members.is_empty() && !self.group.any_is(State::Failed);
        if !is_whole || matches!(failure.kind, Kind::Busy | Kind::WrongState) {
            failure
        } else if self.group.members.iter().all(|member| member.status.state == State::Running) {
            failure.and(runs)
        } else if failure.kind == Kind::Damaged {
            failure
        } else {
            failure.and(format_args!("nothing is lost: `gpunap resume {}` tries again", self.group.root))
        }
    }
}

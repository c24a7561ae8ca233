//! A job: the CUDA processes at and below a pid, which commands act on together.

pub mod park;
mod progress;
mod rendezvous;
pub mod room;

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use gpunap_engine::host;
use gpunap_protocol::job::{Driver, Need, Request, Sharing, State, Status};
use gpunap_protocol::{Channel, Failure, Kind, Result, keeper, socket};
use serde::de::DeserializeOwned;

use crate::process::{self, Life};

/// How long a process may take to say how it is. One that does not is stopped or frozen.
const ANSWER: Duration = Duration::from_secs(5);

/// One CUDA process.
pub struct Member {
    pub pid: u32,
    /// As it was when the process was found.
    pub status: Status,
    /// `None` while it is parked.
    channel: Option<Channel>,
}

impl Member {
    /// Connects to a process. `None` if it does not run CUDA under the preload.
    pub fn find(pid: u32, names: &[(u32, String)]) -> Option<Result<Self>> {
        if process::is_locked(pid) && process::is_frozen(pid) {
            let status = Status { state: State::Locked, ..Status::default() };
            return Some(Ok(Self { pid, status, channel: None }));
        }
        let Some(channel) = socket::connect_among(pid, names) else {
            let status = Status { state: State::Snapshotting, ..Status::default() };
            return process::is_parked(pid).then_some(Ok(Self { pid, status, channel: None }));
        };
        let ask = || {
            channel.set_timeout(Some(ANSWER))?;
            let status = channel.ask(&Request::Status)?;
            channel.set_timeout(None).map(|()| status)
        };
        Some(match ask() {
            // We would load the simulator with that user's settings, and it writes where they say.
            Ok(Status { driver: Driver { simulated: true, .. }, .. }) if process::user(pid) != Some(socket::user()) => {
                Err(Kind::NoJob.because(format_args!(
                    "process {pid} runs on another user's simulated driver; run this as that user"
                )))
            }
            Ok(status) => Ok(Self { pid, status, channel: Some(channel) }),
            Err(failure) if failure.kind == Kind::Timeout => Err(Kind::Timeout.because(format_args!(
                "process {pid} does not answer; if it is stopped, continue it with `kill -CONT {pid}`"
            ))),
            Err(failure) => Err(about(pid, failure)),
        })
    }

    /// Its connection.
    pub fn channel(&self) -> Result<&Channel> {
        self.channel
            .as_ref()
            .ok_or_else(|| Kind::Busy.because("a snapshot is being taken; try again when that is done"))
    }

    /// Closes its connection, which leaves the process to other commands.
    pub fn hang_up(&mut self) {
        self.channel = None;
    }

    /// Sends a request, and waits for its answer.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.channel()?.ask(request)
    }

    /// The same, with a descriptor if there is one.
    pub fn ask_with<T: DeserializeOwned>(&self, request: &Request, descriptor: Option<BorrowedFd>) -> Result<T> {
        self.channel()?.send_with(request, descriptor.as_slice())?;
        self.channel()?.receive()?
    }

    /// Connects to its keeper.
    pub fn keeper(&self) -> Result<Channel> {
        let name = self.status.keeper.as_ref().ok_or_else(|| Kind::Failed.because("it has no keeper"))?;
        keeper::connect_for(name, process::user(self.pid).unwrap_or(0))
    }

    /// What its keeper says, if it has one that answers.
    pub fn keeper_status(&self) -> Option<keeper::Status> {
        let channel = self.keeper().ok()?;
        channel.set_timeout(Some(ANSWER)).and_then(|()| channel.ask(&keeper::Request::Status)).ok()
    }
}

/// Names the process that a failure is about.
pub fn about(pid: u32, failure: Failure) -> Failure {
    match Life::of(pid) {
        Some(_) => failure.during(format_args!("process {pid}")),
        None => Kind::NoJob.because(format_args!("process {pid} has ended")),
    }
}

/// See the module.
pub struct Job {
    /// The pid that the user gave.
    pub root: u32,
    pub members: Vec<Member>,
}

impl Job {
    /// Finds the job at `root`, or says why there is none.
    pub fn find(root: u32) -> Result<Self> {
        let job = Self::find_any(root)?;
        if job.members.is_empty() {
            return Err(Kind::NoJob.because(match process::has_preload(root) {
                true => format!("process {root} has not initialised CUDA, nor has any below it; try again once it has"),
                false => {
                    format!("process {root} does not use CUDA, nor does any below it; `gpunap status` lists the jobs")
                }
            }));
        }
        Ok(job)
    }

    /// As [`Self::find`], but the job need not have begun to use CUDA.
    pub fn find_any(root: u32) -> Result<Self> {
        let no_job = |message: String| Err(Kind::NoJob.because(message));
        let Some(owner) = Life::of(root).and(process::user(root)) else {
            return no_job(format!("there is no process {root}; `gpunap status` lists the jobs"));
        };
        if ![0, owner].contains(&socket::user()) {
            return no_job(format!("process {root} belongs to another user; run this as that user or as root"));
        }
        let names = socket::job_names();
        let mut members = Vec::new();
        for pid in process::tree(root).into_iter().filter(|&pid| pid != std::process::id()) {
            match Member::find(pid, &names) {
                Some(member) => members.push(member?),
                None if !process::has_preload(pid)
                    && process::uses_cuda(pid)
                    && !process::is_supervisor(pid)
                    && process::name(pid) != crate::keeper::NAME =>
                {
                    return no_job(format!(
                        "process {pid} uses CUDA without gpunap; start it with `gpunap run -- COMMAND`"
                    ));
                }
                None if process::listens_elsewhere(pid) => {
                    return no_job(format!(
                        "process {pid} is in another network namespace; run this there, with `nsenter --net -t {pid}`"
                    ));
                }
                None => {}
            }
        }
        Ok(Self { root, members })
    }

    /// Whether it runs on the simulated driver.
    pub fn is_simulated(&self) -> bool {
        self.members.iter().any(|member| member.status.driver.simulated)
    }

    /// What its members need to come back.
    pub fn needs(&self) -> impl Iterator<Item = &Need> {
        self.members.iter().flat_map(|member| &member.status.needs)
    }

    /// Asks every member for its status again, and drops those that do not answer.
    pub fn refresh(&mut self) {
        self.members.retain_mut(|member| member.ask(&Request::Status).map(|status| member.status = status).is_ok());
    }

    /// Keeps the members that are in one of `states`. Fails if any other is not simply `done` already, or all are.
    pub fn select(&mut self, states: &[State], done: State, advice: &str) -> Result<()> {
        if let Some(member) =
            self.members.iter().find(|member| member.status.state != done && !states.contains(&member.status.state))
        {
            return Err(match (member.pid, member.status.state) {
                (pid, State::Failed) => {
                    Kind::Failed.because(format_args!("the driver has lost the GPU state of process {pid}; restart it"))
                }
                (pid, State::Locked) => Kind::WrongState.because(format_args!(
                    "cuda-checkpoint has locked process {pid}; its actions restore and unlock bring it back"
                )),
                (pid, state) => {
                    Kind::Busy.because(format_args!("process {pid} is {state}; try again when that is done"))
                }
            });
        }
        self.members.retain(|member| member.status.state != done);
        if self.members.is_empty() {
            return Err(Kind::WrongState.because(format_args!("process {} is {done} already; {advice}", self.root)));
        }
        Ok(())
    }

    /// Does something to every member at once. Failures name their process.
    pub fn each<T: Send>(&self, work: impl Fn(&Member) -> Result<T> + Sync) -> Vec<Result<T>> {
        each(self.members.iter().collect(), work)
    }

    /// Brings every member to a standstill, or none.
    ///
    /// A process may be waiting for GPU work that a paused one has yet to launch. So attempts are short at first, and
    /// all run on between them. Every other attempt lets the paused ones [catch up](rendezvous).
    pub fn pause(&self, timeout: Duration) -> Result<()> {
        // Before any gate closes as well as after: opening it again takes the lenders' help, and one may be stopped.
        self.check_whole()?;
        let deadline = Instant::now() + timeout;
        let mut round = 0;
        loop {
            let patience = Duration::from_millis(250 << (round / 3).min(8))
                .min(deadline.saturating_duration_since(Instant::now()));
            let request = Request::Pause { timeout_ms: (patience.as_millis() as u64).max(50) };
            let outcomes = match round % 2 {
                0 => self.each(|member| member.ask::<Sharing>(&request)),
                _ => rendezvous::pause(self, &request, patience),
            };
            let (paused, failures): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
            let worst =
                failures.into_iter().filter_map(Result::err).min_by_key(|failure| failure.kind == Kind::Timeout);
            let Some(failure) = worst.or_else(|| outsider(paused.into_iter().flatten().collect())) else {
                return Ok(());
            };
            let _ = self.proceed();
            if failure.kind != Kind::Timeout {
                return Err(failure);
            }
            if Instant::now() >= deadline {
                return Err(failure.and(format_args!("the job runs on; allow more than {timeout:?} with --timeout")));
            }
            round += 1;
            std::thread::sleep(Duration::from_millis(5 + 7 * (round % 5)));
        }
    }

    /// Fails if a member shares GPU memory with a process that is no member.
    pub fn check_whole(&self) -> Result<()> {
        outsider(self.members.iter().map(|member| member.status.sharing.clone()).collect()).map_or(Ok(()), Err)
    }

    /// Lets every paused member run.
    pub fn proceed(&self) -> Result<()> {
        proceed(self.members.iter().collect())
    }

    /// Sends every member a request. If any fails, sends `undo` to the others.
    pub fn all_or_nothing<T: Send>(
        &self,
        work: impl Fn(&Member) -> Result<T> + Sync,
        undo: &Request,
    ) -> Result<Vec<(u32, T)>> {
        let outcomes = self.each(work);
        if let Some(failure) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
            let succeeded =
                self.members.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()).map(|(member, _)| member);
            each(succeeded.collect(), |member| member.ask::<serde_json::Value>(undo));
            return Err(failure.clone());
        }
        Ok(self.members.iter().map(|member| member.pid).zip(outcomes.into_iter().flatten()).collect())
    }

    /// Adds to a failure where the job is now, and what to do about it.
    pub fn aftermath(&self, failure: Failure) -> Failure {
        let states: Vec<State> = self
            .each(|member| member.ask::<Status>(&Request::Status))
            .into_iter()
            .flatten()
            .map(|it| it.state)
            .collect();
        match states {
            _ if states.is_empty() || states.contains(&State::Failed) || failure.kind == Kind::Busy => failure,
            _ if states.iter().all(|&state| state == State::Running) => failure.and("the job runs on"),
            _ => failure.and(format_args!("nothing is lost: `gpunap resume {}` tries again", self.root)),
        }
    }
}

/// Lets paused processes run, once all have their shared memory back.
pub fn proceed(members: Vec<&Member>) -> Result<()> {
    if members.len() > 1 {
        // One that fails here tries again as it proceeds, and says why not.
        each(members.clone(), |member| member.ask::<()>(&Request::Reshare));
    }
    each(members, |member| member.ask(&Request::Proceed)).into_iter().collect()
}

fn each<T: Send>(members: Vec<&Member>, work: impl Fn(&Member) -> Result<T> + Sync) -> Vec<Result<T>> {
    host::in_parallel(members, usize::MAX, |member| work(member).map_err(|failure| about(member.pid, failure)))
}

/// The refusal for a job that shares GPU memory with a process outside it.
fn outsider(sharing: Vec<Sharing>) -> Option<Failure> {
    let inside: BTreeSet<u32> = sharing.iter().map(|member| member.own_pid).collect();
    let (pid, peer) = sharing
        .iter()
        .find_map(|member| Some((member.own_pid, member.peers.iter().find(|peer| !inside.contains(peer))?)))?;
    Some(Kind::Unsupported.because(format_args!(
        "process {pid} shares GPU memory with process {peer}; name a process that is above both"
    )))
}

//! One CUDA process of a job, and the connection to it.

use std::io::Read;
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use gpunap_os::descriptors::is_readable;
use gpunap_os::process;
use gpunap_protocol::job::{Driver, Request, State, Status};
use gpunap_protocol::{Channel, Failure, Feature, Hello, Kind, Result, keeper, socket};
use serde::de::DeserializeOwned;

use crate::{notice, recognise};

/// How long a process may take to say how it is. One that does not is stopped or frozen.
pub const ANSWER: Duration = Duration::from_secs(5);
/// How often a process that is at work is asked how far it is.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// How many more times a process is looked for whose socket comes or goes.
const LOOKS: usize = 3;
/// The driver reports no progress. It saves what is left to it at about four times this many bytes a second.
const SLOWEST_DRIVER: u64 = 500_000_000;

/// See the module.
pub struct Member {
    pub pid: u32,
    /// As it was when the process was last asked.
    pub status: Status,
    /// How long a request may go without progress.
    pub patience: Duration,
    /// `None` while it is detached.
    channel: Option<Connection>,
}

/// A connection to a process. Dropping it ends it, even if a keeper that is stopped has a copy.
pub struct Connection(pub Channel);

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.0.stream().shutdown(Shutdown::Both);
    }
}

impl Member {
    /// Connects to a process. `None` if it does not run CUDA under the preload, or has just ended.
    pub fn find(pid: u32, names: &[(u32, String)]) -> Option<Result<Self>> {
        let mut found = Self::look(pid, names);
        // It hangs up on everybody when a snapshot begins, and listens by another name when that has ended.
        let is_changing = |found: &Option<Result<Self>>| match found {
            Some(found) => found.as_ref().is_err_and(|failure| failure.kind == Kind::Busy),
            None => recognise::has_control_thread(pid),
        };
        for _ in 0..LOOKS {
            if !is_changing(&found) {
                break;
            }
            found = Self::look(pid, &socket::job_names());
        }
        found
    }

    fn look(pid: u32, names: &[(u32, String)]) -> Option<Result<Self>> {
        let unconnected = |state| Self::new(pid, Status { state, ..Status::default() }, None);
        if recognise::is_locked(pid) && recognise::is_frozen(pid) {
            return Some(Ok(unconnected(State::Locked)));
        }
        let mut member = match socket::connect_among(pid, names) {
            Some(channel) => Self::new(pid, Status::default(), Some(channel)),
            None if recognise::listens_elsewhere(pid) => {
                return Some(Err(Kind::NoJob.because(format_args!(
                    "process {pid} is in another network namespace; run this there, with `nsenter --net -t {pid}`"
                ))));
            }
            None if recognise::is_detached(pid) => unconnected(State::Snapshotting),
            None => return None,
        };
        let asked = if member.is_connected() { member.refresh() } else { Ok(()) };
        match (asked, &member.status.driver) {
            (Err(_), _) if recognise::is_exiting(pid) => return None,
            (Err(failure), _) => return Some(Err(failure)),
            // We would load the simulator with that user's settings, and it writes where they say.
            (Ok(()), Driver { simulated: true, .. }) if process::user(pid) != Some(socket::user()) => {
                return Some(Err(Kind::NoJob.because(format_args!(
                    "process {pid} runs on another user's simulated driver; run this as that user"
                ))));
            }
            _ => {}
        }
        // Asked again, since the snapshot may have ended since the first look.
        let is_away = || member.status_now().map_or(recognise::is_detached(pid), |it| it.state == State::Snapshotting);
        if member.status.state == State::Snapshotting && !notice::has_holder(pid) && is_away() {
            member.status.state = State::Failed;
            member.status.stalled = Some(Kind::Failed.because("the snapshot that had its GPU memory was killed"));
        }
        Some(Ok(member))
    }

    fn new(pid: u32, status: Status, channel: Option<Channel>) -> Self {
        Self { pid, status, patience: ANSWER, channel: channel.map(Connection) }
    }

    /// Asks for its status again.
    pub fn refresh(&mut self) -> Result<()> {
        let channel = self.channel()?;
        let asked = channel.set_timeout(Some(ANSWER)).and_then(|()| Hello::ask(channel, &Request::Status));
        self.status = asked.map_err(|failure| match failure.kind {
            Kind::Timeout => self.give_up("does not answer"),
            _ => self.name_in(failure),
        })?;
        Ok(())
    }

    /// Its status, over a connection that is not in use.
    pub fn status_now(&self) -> Option<Status> {
        let channel = socket::connect_to_job(self.pid).ok()?;
        channel.set_timeout(Some(LOOK_AGAIN)).and_then(|()| channel.ask(&Request::Status)).ok()
    }

    /// Whether its library has a feature.
    pub fn has(&self, feature: Feature) -> bool {
        self.status.hello.features.contains(&feature)
    }

    pub fn is_connected(&self) -> bool {
        self.channel.is_some()
    }

    /// Its connection.
    pub fn channel(&self) -> Result<&Channel> {
        let detached = || Kind::Busy.because("a snapshot is being taken; try again when that is done");
        self.channel.as_ref().map(|it| &it.0).ok_or_else(detached)
    }

    /// Closes its connection, which leaves the process to other commands.
    pub fn hang_up(&mut self) {
        self.channel = None;
    }

    /// The same, and returns once the process has closed its end, so that a dump finds no connection to the outside.
    pub fn hang_up_and_wait(&mut self) {
        if let Some(Connection(channel)) = &self.channel.take() {
            let _ = channel.set_timeout(Some(2 * ANSWER));
            let _ = channel.stream().shutdown(Shutdown::Write);
            let _ = channel.stream().read_to_end(&mut Vec::new());
        }
    }

    /// Sends a request, and waits for its answer.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.ask_with(request, None)
    }

    /// The same, with a descriptor if there is one.
    pub fn ask_with<T: DeserializeOwned>(&self, request: &Request, descriptor: Option<BorrowedFd>) -> Result<T> {
        self.send(request, descriptor)?;
        self.answer(match *request {
            Request::Pause { timeout_ms, .. } => Duration::from_millis(timeout_ms) + ANSWER,
            Request::Lock { timeout_ms } => Duration::from_millis(timeout_ms) + self.patience,
            _ => self.patience_with_driver(),
        })
    }

    /// Sends a request, whose [`Self::answer`] is then due.
    pub fn send(&self, request: &Request, descriptor: Option<BorrowedFd>) -> Result<()> {
        tracing::trace!(pid = self.pid, ?request, "asking");
        self.channel()?.send_with(request, descriptor.as_slice()).map_err(|failure| self.name_in(failure))
    }

    /// How long a request that may include one of the driver's steps may go without progress.
    pub fn patience_with_driver(&self) -> Duration {
        self.patience.saturating_add(Duration::from_secs(self.status.driver_bytes / SLOWEST_DRIVER))
    }

    /// Waits for an answer, for as long as the process makes progress and `patience` beyond.
    pub fn answer<T: DeserializeOwned>(&self, patience: Duration) -> Result<T> {
        let channel = self.channel()?;
        let (mut since, mut progress) = (Instant::now(), (self.status.state, 0));
        while !is_readable(channel.stream(), LOOK_AGAIN) {
            match self.status_now().map(|status| (status.state, status.progress_bytes)) {
                Some(now) if now != progress => (since, progress) = (Instant::now(), now),
                _ if since.elapsed() < patience => {}
                Some(_) => return Err(self.give_up(&format!("has made no progress for {patience:.0?}"))),
                None => return Err(self.give_up("does not answer")),
            }
        }
        channel.receive::<Result<T>>().and_then(|answer| answer).map_err(|failure| self.name_in(failure))
    }

    /// Ends the connection, on which a late answer would be taken for the next one's. The process finishes its step if
    /// it ever goes on, and then runs if it has its GPU state.
    fn give_up(&self, symptom: &str) -> Failure {
        let _ = self.channel().map(|channel| channel.stream().shutdown(Shutdown::Both));
        let pid = self.pid;
        Kind::Timeout
            .because(format_args!("process {pid} {symptom}; if it is stopped, continue it with `kill -CONT {pid}`"))
    }

    /// Names the process in a failure, or says that it has ended, which is then the cause.
    pub fn name_in(&self, failure: Failure) -> Failure {
        let (pid, is_closed) = (self.pid, self.channel().is_ok_and(Channel::is_closed));
        // An exiting process closes its sockets and its driver a moment before the kernel shows it.
        let grace = if is_closed || failure.kind == Kind::NoJob { Duration::from_millis(300) } else { Duration::ZERO };
        let started = Instant::now();
        while !recognise::is_exiting(pid) {
            if started.elapsed() >= grace {
                let hung_up =
                    "it has hung up, as it does when a snapshot begins or it starts another program; try again";
                let failure = if is_closed { Kind::Busy.because(hung_up) } else { failure };
                return failure.during(format_args!("process {pid}"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Kind::NoJob.because(format_args!("process {pid} has ended"))
    }

    /// Connects to its keeper.
    pub fn keeper(&self) -> Result<Channel> {
        let absent = || Kind::Failed.because(format_args!("process {} has no keeper", self.pid));
        let channel =
            keeper::connect_for(self.status.keeper.as_ref().ok_or_else(absent)?, process::user(self.pid).unwrap_or(0))?;
        channel.set_timeout(Some(self.patience)).map(|()| channel)
    }

    /// What its keeper says, if it has one that answers.
    pub fn keeper_status(&self) -> Option<keeper::Status> {
        let channel = self.keeper().ok()?;
        channel.set_timeout(Some(ANSWER)).and_then(|()| Hello::ask(&channel, &keeper::Request::Status)).ok()
    }
}

//! The CUDA processes that an operation acts on together.

use std::collections::BTreeSet;
use std::time::Duration;

use gpunap_os::process::{self, ProcessId};
use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{Driver, MemoryRequirement, Request, State};
use gpunap_protocol::{Feature, Kind, Result, socket};

use crate::member::{ANSWER, Member};
use crate::recognise;

/// See the module.
pub struct Group {
    /// The pid that the user gave.
    pub root: u32,
    pub members: Vec<Member>,
}

impl Group {
    /// The CUDA processes at and below `root`, or why there are none.
    pub fn find(root: u32) -> Result<Self> {
        let group = Self::find_any(root)?;
        if group.members.is_empty() {
            return Err(Kind::NoJob.because(match recognise::has_preload(root) {
                true => format!("process {root} has not initialised CUDA, nor has any below it; try again once it has"),
                false => {
                    format!("process {root} does not use CUDA, nor does any below it; `gpunap status` lists the jobs")
                }
            }));
        }
        Ok(group)
    }

    /// As [`Self::find`], but the job need not have begun to use CUDA.
    pub fn find_any(root: u32) -> Result<Self> {
        check_owner(root)?;
        Self::among(root, process::tree(root))
    }

    /// The CUDA processes among these.
    pub fn among(root: u32, pids: impl IntoIterator<Item = u32>) -> Result<Self> {
        let names = socket::job_names();
        let mut members = Vec::new();
        for pid in pids.into_iter().filter(|&pid| pid != std::process::id()) {
            match Member::find(pid, &names) {
                Some(member) => members.push(member?),
                None if recognise::uses_cuda_without_preload(pid) => {
                    return Err(Kind::NoJob.because(format_args!(
                        "process {pid} uses CUDA without gpunap; start it with `gpunap run -- COMMAND`"
                    )));
                }
                None => {}
            }
        }
        Ok(Self { root, members })
    }

    /// One process, and all that share GPU memory with it or with those.
    pub fn around(root: u32) -> Result<Self> {
        let (names, mut wanted, mut seen) = (socket::job_names(), vec![root], BTreeSet::from([root]));
        let mut members = Vec::new();
        while let Some(pid) = wanted.pop() {
            let Some(member) = Member::find(pid, &names).transpose()? else { continue };
            wanted.extend(member.status.sharing.peers.iter().filter(|&&peer| seen.insert(peer)));
            members.push(member);
        }
        Ok(Self { root, members })
    }

    /// Limits how long a member may go without progress.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.members.iter_mut().for_each(|member| member.patience = timeout.max(ANSWER));
    }

    /// The driver of its first member. It tells which machine the GPUs are in.
    pub fn driver(&self) -> Driver {
        self.members.first().map(|member| member.status.driver.clone()).unwrap_or_default()
    }

    pub fn pids(&self) -> BTreeSet<u32> {
        self.members.iter().map(|member| member.pid).collect()
    }

    /// The UUIDs of the GPUs that it uses.
    pub fn gpus(&self) -> BTreeSet<String> {
        let used = self.members.iter().flat_map(|member| &member.status.gpus);
        used.chain(self.needs().map(|need| &need.gpu)).cloned().collect()
    }

    /// What its members need to come back.
    pub fn needs(&self) -> impl Iterator<Item = &MemoryRequirement> {
        self.members.iter().flat_map(|member| &member.status.needs)
    }

    /// Whether a member was in this state when it was last asked.
    pub fn any_is(&self, state: State) -> bool {
        self.members.iter().any(|member| member.status.state == state)
    }

    /// Asks every member for its status again, and drops those that do not answer. Returns their number.
    pub fn refresh(&mut self) -> usize {
        let before = self.members.len();
        self.members.retain_mut(|member| member.refresh().is_ok());
        before - self.members.len()
    }

    /// Connects anew to the members that are suspended, which leaves them to other commands.
    pub fn release_suspended(&mut self) {
        let names = socket::job_names();
        for member in self.members.iter_mut().filter(|member| member.status.state == State::Suspended) {
            if let Some(Ok(mut fresh)) = Member::find(member.pid, &names) {
                fresh.patience = member.patience;
                *member = fresh;
            }
        }
    }

    /// Does something to every member at once.
    pub fn each<T: Send>(&self, work: impl Fn(&Member) -> Result<T> + Sync) -> Vec<Result<T>> {
        in_parallel(self.members.iter().collect(), usize::MAX, work)
    }

    /// The same, and fails if any does. Each result comes with its pid.
    pub fn all<T: Send>(&self, work: impl Fn(&Member) -> Result<T> + Sync) -> Result<Vec<(u32, T)>> {
        self.each(|member| Ok((member.pid, work(member)?))).into_iter().collect()
    }

    /// See [`Request::Lease`]. A library that knows none is left out, and relies on this process to undo.
    pub fn lease(&self, state: Option<State>) -> Result<()> {
        let set =
            |member: &Member| if member.has(Feature::Lease) { member.ask(&Request::Lease(state)) } else { Ok(()) };
        self.all(set).map(drop)
    }

    /// Lets every paused member run, once all have their shared memory back.
    pub fn unpause(&self) -> Result<()> {
        if self.members.len() > 1 {
            // One that fails here tries again as it is unpaused, and says why not.
            self.each(|member| member.ask::<()>(&Request::Reshare));
        }
        self.all(|member| member.ask::<()>(&Request::Unpause)).map(drop)
    }
}

/// The process with this pid, if this user may control it.
pub fn check_owner(pid: u32) -> Result<ProcessId> {
    let absent = || Kind::NoJob.because(format_args!("there is no process {pid}; `gpunap status` lists the jobs"));
    let (process, owner) = ProcessId::of(pid).zip(process::user(pid)).ok_or_else(absent)?;
    if ![0, owner].contains(&socket::user()) {
        return Err(Kind::NoJob
            .because(format_args!("process {pid} belongs to another user; run this as that user or as root")));
    }
    Ok(process)
}

//! Looking at jobs without changing them.

use std::collections::BTreeMap;

use gpunap_os::process;
use gpunap_protocol::job::{Request, Status};
use gpunap_protocol::{Feature, Kind, Result, keeper, socket};
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::job::Job;
use crate::member::Member;
use crate::recognise;

/// One CUDA process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    /// Its pid.
    pub pid: u32,
    /// Its short name.
    pub name: String,
    /// The name of its job, once a caller has looked that up in [`crate::names::Names`].
    pub job: Option<String>,
    /// What it says about itself.
    #[serde(flatten)]
    pub status: Status,
}

/// CUDA processes and their keepers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// Those that answer.
    pub processes: Vec<Process>,
    /// The pids of those that do not.
    pub silent: Vec<u32>,
    /// The pids of those in other network namespaces, which cannot be asked from this one.
    pub unreachable: Vec<u32>,
    /// The first of `keepers`. One job seldom has more.
    pub keeper: Option<keeper::Status>,
    /// The keepers of `processes`.
    pub keepers: Vec<keeper::Status>,
}

impl Job {
    /// The state and memory of its CUDA processes.
    pub fn status(&self) -> Result<Overview> {
        Ok(overview(self.group()?.members))
    }

    /// The last things that gpunap has done in each of its CUDA processes, by pid.
    pub fn log(&self) -> Result<Vec<(u32, Vec<String>)>> {
        self.group()?
            .all(|member| if member.has(Feature::Diagnostics) { member.ask(&Request::Log) } else { Ok(Vec::new()) })
    }

    /// How many bytes the operation in progress has dealt with, and how many there are.
    pub fn progress(&self) -> (u64, u64) {
        let members = self.group().map(|group| group.members).unwrap_or_default();
        let sum = |read: fn(&Status) -> u64| members.iter().map(|member| read(&member.status)).sum::<u64>();
        (sum(|status| status.progress_bytes), sum(|status| status.tracked_bytes))
    }
}

/// Every CUDA process that this user may see. Why one cannot be asked goes to the host as a note.
pub fn everyone(host: &dyn Host) -> Overview {
    let names = socket::job_names();
    let visible = |&pid: &u32| socket::user() == 0 || process::user(pid) == Some(socket::user());
    let (mut members, mut silent, mut unreachable) = (Vec::new(), Vec::new(), Vec::new());
    for pid in process::all().into_iter().filter(visible) {
        match Member::find(pid, &names) {
            Some(Ok(member)) => members.push(member),
            Some(Err(failure)) => {
                silent.extend((failure.kind == Kind::Timeout).then_some(pid));
                unreachable.extend(recognise::listens_elsewhere(pid).then_some(pid));
                host.note(&failure);
            }
            None => {}
        }
    }
    Overview { silent, unreachable, ..overview(members) }
}

pub(crate) fn overview(members: Vec<Member>) -> Overview {
    let mut by_name: BTreeMap<Option<String>, Option<keeper::Status>> = BTreeMap::new();
    let mut keepers = Vec::new();
    let mut describe = |member: Member| {
        let ask = || member.keeper_status().inspect(|keeper| keepers.push(keeper.clone()));
        let keeper = by_name.entry(member.status.keeper.clone()).or_insert_with(ask);
        let own = |all: &[(u32, u64)]| all.iter().filter(|(pid, _)| *pid == member.pid).map(|(_, bytes)| bytes).sum();
        let (kept, shared_bytes): (u64, u64) =
            keeper.as_ref().map_or((0, 0), |it| (own(&it.host_bytes), own(&it.shared_bytes)));
        // The keeper knows best what it holds: it prepares and trims in the background.
        let host_bytes = if kept + shared_bytes > 0 { kept } else { member.status.host_bytes };
        Process {
            pid: member.pid,
            name: process::name(member.pid),
            job: None,
            status: Status { host_bytes, shared_bytes, ..member.status },
        }
    };
    let processes = members.into_iter().map(&mut describe).collect();
    Overview { processes, keeper: keepers.first().cloned(), keepers, ..Overview::default() }
}

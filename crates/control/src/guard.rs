//! What has to hold before an operation touches a job. `doctor` predicts with the same code.

use std::collections::BTreeSet;

use gpunap_protocol::job::{Sharing, State};
use gpunap_protocol::{Failure, Feature, Kind, Result};
use serde::{Deserialize, Serialize};

use crate::group::Group;
use crate::member::Member;
use crate::ranks;

/// What a suspend does with the job's CUDA contexts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contexts {
    /// Frees them, unless the driver's checkpoint would be refused or would kill the job.
    #[default]
    FreeIfSafe,
    /// Keeps them on the GPU, with the memory that cannot move safely.
    Keep,
    /// Frees them, or fails with the reason.
    Free,
}

/// What an operation is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Suspend(Contexts),
    /// Taking a suspended job further away.
    Sink(Contexts),
    /// With `force`, processes that share memory with the job may be missing.
    Resume {
        force: bool,
    },
    /// The incoming side of a switch.
    SwitchIn,
    Snapshot,
    /// A snapshot of a job that is suspended, and stays so.
    SuspendedSnapshot,
    /// `cuda-checkpoint`'s lock.
    Lock,
}

impl Purpose {
    /// Whether the job is on the GPU when the operation begins.
    pub fn takes_off(self) -> bool {
        matches!(self, Self::Suspend(_) | Self::Snapshot | Self::Lock)
    }

    /// What it does with the contexts of a job that it takes away from the GPU.
    pub fn contexts(self) -> Contexts {
        if let Self::Suspend(contexts) | Self::Sink(contexts) = self { contexts } else { Contexts::Free }
    }

    /// The states that it starts from, and the one in which a process needs nothing done.
    fn states(self) -> (&'static [State], Option<State>) {
        match self {
            Self::Suspend(_) => (&[State::Running, State::Paused], Some(State::Suspended)),
            Self::Resume { .. } => (&[State::Suspended, State::Paused], Some(State::Running)),
            Self::SwitchIn => (&[State::Suspended], Some(State::Running)),
            Self::Sink(_) | Self::SuspendedSnapshot => (&[State::Suspended], None),
            Self::Snapshot | Self::Lock => (&[State::Running], None),
        }
    }
}

/// Whether a group has a member for which there is something to do, or to refuse.
pub fn concerns(group: &Group, purpose: Purpose) -> bool {
    group.members.iter().any(|member| Some(member.status.state) != purpose.states().1)
}

/// Checks the members' states and sharing, and drops those that need nothing done.
pub fn admit(group: &mut Group, purpose: Purpose) -> Result<()> {
    let ((from, done), root) = (purpose.states(), group.root);
    let is_wrong = |member: &&Member| Some(member.status.state) != done && !from.contains(&member.status.state);
    group.members.iter().find(is_wrong).map_or(Ok(()), |member| Err(wrong_state(member, root)))?;
    if matches!(purpose, Purpose::Snapshot | Purpose::SuspendedSnapshot) {
        ranks::on_other_nodes(group).map_or(Ok(()), Err)?;
    }
    // An exporter that ran alone could end before its importers have their memory back.
    if matches!(purpose, Purpose::Resume { force: false } | Purpose::SwitchIn) && group.any_is(State::Suspended) {
        whole(sharing(group))?;
    }
    group.members.retain(|member| Some(member.status.state) != done);
    let advice = match purpose {
        Purpose::Suspend(_) => format!("`gpunap resume {root}` brings it back"),
        Purpose::SwitchIn => "name the running job first, and the suspended one second".into(),
        _ => "there is nothing to resume".into(),
    };
    match done.filter(|_| group.members.is_empty()) {
        Some(done) => Err(Kind::WrongState.because(format_args!("process {root} is {done} already; {advice}"))),
        None => Ok(()),
    }
}

/// The refusal for a process that is in the middle of something else.
pub fn wrong_state(Member { pid, status, .. }: &Member, root: u32) -> Failure {
    match status.state {
        State::Failed => {
            let cause = status.stalled.as_ref().map_or("the driver has failed", |cause| &cause.message);
            Kind::Failed.because(format_args!("process {pid} has lost its GPU state: {cause}; restart or restore it"))
        }
        State::Locked => Kind::WrongState.because(format_args!(
            "cuda-checkpoint has locked process {pid}; its actions restore and unlock bring it back"
        )),
        State::Suspended => {
            Kind::WrongState.because(format_args!("process {pid} is suspended; `gpunap resume {root}` first"))
        }
        state => Kind::Busy.because(format_args!("process {pid} is {state}; try again when that is done")),
    }
}

/// Whom each member shared memory with when it was last asked.
pub fn sharing(group: &Group) -> impl Iterator<Item = &Sharing> + Clone {
    group.members.iter().map(|member| &member.status.sharing)
}

/// Fails if one of these processes shares GPU memory with one that is not among them.
pub fn whole<'a>(processes: impl Iterator<Item = &'a Sharing> + Clone) -> Result<()> {
    let inside: BTreeSet<u32> = processes.clone().map(|process| process.own_pid).collect();
    let mut pairs = processes.flat_map(|process| process.peers.iter().map(|&peer| (process.own_pid, peer)));
    pairs.find(|(_, peer)| !inside.contains(peer)).map_or(Ok(()), |(pid, peer)| {
        Err(Kind::Unsupported.because(format_args!(
            "process {pid} shares GPU memory with process {peer}; name a process that is above both"
        )))
    })
}

/// What becomes of a job's contexts.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Free,
    /// As was asked for.
    Keep,
    /// Because of this obstacle to the driver's checkpoint.
    KeepFor(Failure),
}

/// Decides from what each member says of its sharing and its blockers, in the members' order.
pub fn decide<'a>(
    group: &Group,
    wanted: Contexts,
    said: impl Iterator<Item = (&'a Sharing, &'a [Failure])> + Clone,
) -> Result<Decision> {
    let named = |member: &Member, failure: &Failure| failure.clone().during(format_args!("process {}", member.pid));
    let fatal = group.members.iter().find_map(|member| Some(named(member, member.status.suspend_blocker.as_ref()?)));
    fatal.map_or(Ok(()), Err)?;
    let unable = group.members.iter().find(|member| !member.has(Feature::KeepContext));
    let obstacle = match (wanted, unable) {
        (Contexts::Keep, None) => return Ok(Decision::Keep),
        (Contexts::Keep, Some(Member { pid, .. })) => {
            return Err(Kind::Unsupported.because(format_args!(
                "process {pid} was started by an earlier gpunap, whose library lacks that option"
            )));
        }
        _ => {
            whole(said.clone().map(|(sharing, _)| sharing))?;
            let blocker =
                group.members.iter().zip(said).find_map(|(member, (_, all))| Some(named(member, all.first()?)));
            blocker.or_else(|| ranks::hazard(group))
        }
    };
    match obstacle {
        None => Ok(Decision::Free),
        Some(obstacle) if wanted == Contexts::FreeIfSafe && unable.is_none() => Ok(Decision::KeepFor(obstacle)),
        Some(obstacle) => Err(obstacle),
    }
}

/// [`decide`] from the members' statuses, which is a prediction unless they are paused.
pub fn predict(group: &Group, wanted: Contexts) -> Result<Decision> {
    decide(group, wanted, group.members.iter().map(|member| (&member.status.sharing, &member.status.blockers[..])))
}

/// Fails if [`predict`] does. It takes time to look for ranks, so where they would only keep the contexts, it says to
/// keep them and leaves the rest to [`decide`].
pub fn refuse_early(group: &Group, wanted: Contexts) -> Result<Decision> {
    if wanted == Contexts::FreeIfSafe && group.members.iter().all(|member| member.has(Feature::KeepContext)) {
        return predict(group, Contexts::Keep).and_then(|keep| whole(sharing(group)).map(|()| keep));
    }
    predict(group, wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_outside_is_named() {
        let shares = |own_pid, peers: &[u32]| Sharing { own_pid, peers: peers.into() };
        let ring = [shares(1, &[2]), shares(2, &[1, 3]), shares(3, &[2])];
        assert_eq!(whole(ring.iter()), Ok(()));
        assert!(whole(ring[..2].iter()).unwrap_err().message.starts_with("process 2 shares GPU memory with process 3"));
    }
}

//! One node's part in an operation, a phase at a time.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_protocol::job::{Request, ResumeOptions, State};
use gpunap_protocol::{Feature, Kind, Result};
use serde::{Deserialize, Serialize};

use super::outcome::Moved;
use super::plan::{Options, Verb};
use crate::group::Group;
use crate::guard::{self, Contexts, Purpose};
use crate::host::Host;
use crate::member::Member;
use crate::operation::Operation;
use crate::pause::{self, Attempt};
use crate::room::{Claim, Shortage};
use crate::suspend::{self, Suspend};
use crate::{spill, switch};

/// How often a process is asked for that is busy. An earlier operation on it may be winding up.
const TRIES: usize = 6;

/// How many CUDA processes a node has on one side of an operation.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Side {
    /// All of them.
    pub found: usize,
    /// Those that are not yet where they are to go.
    pub moving: usize,
}

/// What a node has to do.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Found {
    /// Off the GPU.
    pub out: Side,
    /// Onto it.
    pub incoming: Side,
}

/// See the module. The phases are called in the order of their methods, and any failure is followed by [`Self::undo`].
///
/// The processes are leased to it. If it is dropped, or its own process dies, they go back by themselves before the
/// commit, and go on after it.
pub struct Part {
    found: Found,
    out: Option<Operation>,
    incoming: Option<Operation>,
    /// The outgoing processes that are suspended already. One may be waiting for room to return, until the commit.
    parked: Group,
    /// What is done to `out`.
    purpose: Purpose,
    suspend: Suspend,
    resume: ResumeOptions,
    folder: Option<File>,
    /// The arguments of the last attempt at a standstill, and how many slices have followed it.
    attempt: (u64, Duration, u32),
    /// From then on, the attempts are about the neighbours.
    is_checked: bool,
    lacks_host_memory: bool,
    is_committed: bool,
}

impl Part {
    /// Passes the guards and reserves the CUDA processes among these pids, which leaves them as they are.
    pub fn begin(host: &Arc<dyn Host>, verb: Verb, out: &[u32], incoming: &[u32], options: &Options) -> Result<Self> {
        let started = Instant::now();
        let Options { contexts, full, check, ref to, drop_cache, force, timeout, .. } = *options;
        let suspend = Suspend { contexts, full, check, to: to.clone().filter(|_| verb == Verb::Suspend), timeout };
        let (leaving, coming) = (members(out)?, members(incoming)?);
        if let Some(pid) = leaving.pids().intersection(&coming.pids()).next() {
            return Err(Kind::WrongState.because(format_args!("process {pid} cannot both leave and come")));
        }
        let (mut leaving, coming) = (reserve(leaving)?, reserve(coming)?);
        let (purpose, arrival) = match verb {
            Verb::Switch => (Purpose::Suspend(contexts), Purpose::SwitchIn),
            _ => (suspend.purpose(&leaving), Purpose::Resume { force }),
        };
        let is_parked = |member: &mut Member| purpose.takes_off() && member.status.state == State::Suspended;
        let mut parked = Group { root: leaving.root, members: leaving.members.extract_if(.., is_parked).collect() };
        parked.set_timeout(timeout);
        let begin = |group: Group, purpose| -> Result<(Side, Option<Operation>)> {
            let found = group.members.len();
            if !guard::concerns(&group, purpose) {
                return Ok((Side { found, moving: 0 }, None));
            }
            let operation = Operation::begin(host, group, purpose, timeout, started)?;
            Ok((Side { found, moving: operation.group.members.len() }, Some(operation)))
        };
        let ((leaving, out), (coming, incoming)) = (begin(leaving, purpose)?, begin(coming, arrival)?);
        let mut part = Self {
            found: Found { out: Side { found: leaving.found + parked.members.len(), ..leaving }, incoming: coming },
            folder: suspend.to.as_deref().filter(|_| out.is_some()).map(suspend::open_folder).transpose()?,
            out,
            incoming,
            parked,
            purpose,
            suspend,
            resume: ResumeOptions { check, drop_cache, force, room_checked: false },
            attempt: Default::default(),
            is_checked: false,
            lacks_host_memory: false,
            is_committed: false,
        };
        part.operations().try_for_each(Operation::lease)?;
        Ok(part)
    }

    /// What it has to do.
    pub fn found(&self) -> Found {
        self.found
    }

    /// Whether it finishes if it is left alone.
    pub fn is_committed(&self) -> bool {
        self.is_committed
    }

    fn operations(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.incoming.iter_mut().chain(&mut self.out)
    }

    /// The outgoing processes, unless they are suspended already and only go further away.
    fn running(&mut self) -> Option<&mut Operation> {
        self.out.as_mut().filter(|_| self.purpose.takes_off())
    }

    /// Tries for `patience` to pause the outgoing processes. All nodes try together, in rounds that count from 0.
    pub fn pause(&mut self, round: u64, patience: Duration) -> Result<Attempt> {
        self.attempt = (round, patience, 0);
        self.running().map_or(Ok(Attempt::Paused(())), |out| out.try_pause(round, patience))
    }

    /// Lets those run for a moment that the last attempt has stopped, since a rank on another node may be waiting for
    /// them, and stops them again.
    pub fn slice(&mut self) -> Result<Attempt> {
        self.attempt.2 += 1;
        let (round, patience, slices) = self.attempt;
        self.unpause()?;
        std::thread::sleep(pause::slice(slices));
        match self.is_checked {
            true => self.hold(round, patience),
            false => self.running().map_or(Ok(Attempt::Paused(())), |out| out.try_pause(round, patience)),
        }
    }

    /// Lets them run until the next round.
    pub fn unpause(&mut self) -> Result<()> {
        if self.is_checked {
            self.operations().for_each(Operation::release_neighbours);
            return Ok(());
        }
        self.running().map_or(Ok(()), |out| out.group.unpause())
    }

    /// With all nodes at a standstill: whatever can refuse before any of them has moved anything. It ends with an attempt
    /// to hold the neighbours. Those may span nodes too, so this goes in rounds as the pause does.
    pub fn check(&mut self, round: u64, patience: Duration) -> Result<Attempt> {
        self.attempt = (round, patience, 0);
        if !std::mem::replace(&mut self.is_checked, true) {
            self.operations().for_each(Operation::share_neighbours);
            self.check_once()?;
        }
        self.hold(round, patience)
    }

    /// One operation holds the neighbours for both.
    fn hold(&mut self, round: u64, patience: Duration) -> Result<Attempt> {
        let uses_gpu = self.purpose != Purpose::Sink(Contexts::Keep);
        match (self.out.as_mut().filter(|_| uses_gpu), &mut self.incoming) {
            (Some(out), Some(incoming)) => {
                incoming.share_neighbours();
                out.try_hold_neighbours(incoming.group.gpus(), round, patience)
            }
            (Some(only), None) | (None, Some(only)) => only.try_hold_neighbours(BTreeSet::new(), round, patience),
            (None, None) => Ok(Attempt::Paused(())),
        }
    }

    fn check_once(&mut self) -> Result<()> {
        match (self.out.as_mut().filter(|_| self.purpose.takes_off()), &mut self.incoming) {
            (Some(out), Some(incoming)) => {
                out.pair_with(incoming);
                out.check_paused()?;
                switch::line_up(incoming, out)
            }
            (Some(out), None) => {
                out.check_paused()?;
                // An undo needs the room back.
                out.claim = out.gpus.claim_all(out.group.gpus())?;
                Ok(())
            }
            (None, Some(incoming)) if !self.resume.force => {
                let room = incoming.gpus.check(incoming.group.needs(), None);
                room.map_err(|(Shortage::Full(failure) | Shortage::Claimed(failure))| failure)
            }
            (None, _) => Ok(()),
        }
    }

    /// Takes the outgoing processes off the GPU, and brings the others onto it, paused.
    pub fn transfer(&mut self) -> Result<Moved> {
        self.move_both().inspect_err(|failure| self.lacks_host_memory = failure.kind == Kind::NoHostMemory)
    }

    fn move_both(&mut self) -> Result<Moved> {
        let folder = self.folder.as_ref().map(File::as_fd);
        let (out, incoming) = match (&mut self.out, &mut self.incoming, self.purpose) {
            (Some(out), Some(incoming), _) => {
                let switched = switch::exchange(out, incoming, Instant::now())?;
                (Some(switched.out), Some(switched.incoming))
            }
            (Some(out), None, Purpose::Sink(contexts)) => (Some(suspend::sink(out, contexts, folder)?), None),
            (Some(out), None, _) => (Some(out.report("suspended", out.unload(&self.suspend.options(), folder)?)), None),
            (None, Some(incoming), _) => {
                let parts = incoming.load(self.resume, Duration::ZERO)?;
                // It has its memory, and another node may take long yet.
                incoming.claim = Claim::default();
                (None, Some(incoming.report("resumed", parts)))
            }
            (None, None, _) => (None, None),
        };
        Ok(Moved { out: out.map(Into::into), incoming: incoming.map(Into::into) })
    }

    /// Decides to finish if it is left alone. No process runs yet, so it can still be undone.
    pub fn commit(&mut self) -> Result<()> {
        self.operations().try_for_each(|operation| operation.end_lease())?;
        self.parked.lease(None)?;
        self.is_committed = true;
        Ok(())
    }

    /// Lets the incoming processes run.
    pub fn finish(mut self) -> Result<()> {
        self.incoming.as_mut().map_or(Ok(()), Operation::unpause)
    }

    /// Takes every process back to where it was. One that finds no room keeps trying by itself.
    ///
    /// If it has lacked host memory, other jobs then spill. Returns whether any has, so that another try may succeed.
    pub fn undo(mut self) -> Result<bool> {
        let _ = self.parked.lease(Some(State::Suspended));
        // A process that is stuck or gone must not keep the others from going back.
        self.operations().for_each(|operation| {
            operation.group.refresh();
            let _ = operation.lease();
        });
        // If the incoming processes cannot be put back, they stay paused until the others have their memory.
        let left = self.incoming.as_mut().map_or(Ok(()), |incoming| {
            incoming.claim = Claim::default();
            incoming.undo_resume()
        });
        self.running().map_or(Ok(()), Operation::undo_suspend).and(left)?;
        let short = self.out.take().filter(|_| self.lacks_host_memory);
        let short = short.map(|out| (out.gpus.host.clone(), Vec::from_iter(out.group.pids())));
        drop(self);
        Ok(short.is_some_and(|(host, pids)| members(&pids).is_ok_and(|it| spill::make_room_for(&*host, it.members))))
    }

    /// Does what is right once the coordinator has vanished.
    pub fn settle(self) -> Result<()> {
        if self.is_committed { self.finish() } else { self.undo().map(drop) }
    }
}

/// Keeps other commands away, so that the states which the guards see are those that an undo goes back to.
fn reserve(mut group: Group) -> Result<Group> {
    let is_at_rest = |state| matches!(state, State::Running | State::Paused | State::Suspended);
    for member in group.members.iter_mut().filter(|it| it.has(Feature::Lease) && is_at_rest(it.status.state)) {
        retry(TRIES, Kind::Busy, || member.ask::<()>(&Request::Lease(Some(member.status.state))))?;
        member.refresh()?;
    }
    Ok(group)
}

/// Makes up to `tries` attempts, while they fail in this way.
pub(super) fn retry<T>(tries: usize, kind: Kind, attempt: impl Fn() -> Result<T>) -> Result<T> {
    for _ in 1..tries {
        match attempt() {
            Err(failure) if failure.kind == kind => std::thread::sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
    attempt()
}

/// The CUDA processes among these, each once.
pub(super) fn members(pids: &[u32]) -> Result<Group> {
    let mut group = Group::among(0, BTreeSet::from_iter(pids.iter().copied()))?;
    group.root = group.members.first().map_or(0, |member| member.pid);
    Ok(group)
}

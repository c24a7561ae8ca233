//! One process on its way off the GPU and back. `state` has the states, and the other modules the work between them.

mod away;
mod contexts;
pub mod drain;
mod drained;
pub mod ending;
mod external;
mod fence;
mod host_copy;
mod keeper;
mod residence;
mod resume;
pub mod sink;
mod snapshot;
pub mod spares;
pub mod staging;
mod state;
pub mod survey;
mod suspend;
mod timing;

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use gpunap_os::descriptors::RaisedLimit;
use gpunap_os::threads::catch;
use gpunap_protocol::job::{self, Paused, Sharing, Tied};
use gpunap_protocol::{Channel, Failure, Kind, Result};

use crate::memory::{is_alive, memory};
use crate::sharing::held;
use crate::{log, status};
use away::Away;
use contexts::Route;
use drain::Patience;
use drained::Drained;
use host_copy::Cache;
use state::{State, Variant};

/// Held by the connection that is at work on the process.
pub static PROCESS: LazyLock<Mutex<Process>> = LazyLock::new(Mutex::default);

/// See the module.
#[derive(Default)]
pub struct Process {
    state: State<Drained, Away>,
    /// The seed of the fingerprint key, from the first checkpoint on.
    seed: Option<[u32; 8]>,
    /// The number of the last save that was started. It starts at random, since a keeper takes the next program in this
    /// process for the same.
    generation: u64,
    cache: Cache,
    spill_failed: Option<Instant>,
}

/// The deadline for a time limit of any length.
pub fn deadline(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(365 * 86400))
}

impl Process {
    /// Does a piece of work, and then publishes where that has left the process, whatever its outcome.
    pub fn act<T>(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let _limit = RaisedLimit::raise();
        let outcome = catch(|| work(self));
        let state = self.publish();
        match &outcome {
            Ok(_) => log::note(format_args!("{name}: done; it is {state}")),
            Err(failure) => log::note(format_args!("{name}: {failure}; it is {state}")),
        }
        outcome
    }

    fn publish(&mut self) -> job::State {
        if self.away().is_ok_and(|(_, away)| away.contexts.have_failed()) {
            self.state.fail();
        }
        if let State::Suspended(_, away) | State::Failed(_, away) = &mut self.state {
            away.watch.get_or_insert_with(ending::Watch::start);
        }
        let (mut needs, mut context_stays, mut disk_bytes) = (Vec::new(), false, 0);
        if let State::Suspended(drained, away) | State::Snapshotting(drained, away) | State::Locked(drained, away) =
            &self.state
        {
            // One that has lent its host copies needs no room to take them back.
            needs = if away.copies.is_lent() { needs } else { away.needs(drained, &memory()) };
            (context_stays, disk_bytes) = (away.contexts.route == Route::Keep, away.copies.disk_bytes());
        }
        let state = self.shown();
        let mut published = status::published();
        (published.needs, published.context_stays, published.disk_bytes) = (needs, context_stays, disk_bytes);
        drop(published);
        status::set_state(state);
        state
    }

    /// The state as others see it.
    fn shown(&self) -> job::State {
        match &self.state {
            State::Running => job::State::Running,
            State::Paused(_) | State::Resumed(..) => job::State::Paused,
            State::Suspended(..) => job::State::Suspended,
            State::Snapshotting(..) => job::State::Snapshotting,
            State::Locked(_, away) if away.contexts.are_running() => job::State::Resuming,
            State::Locked(..) => job::State::Locked,
            State::Failed(..) => job::State::Failed,
        }
    }

    fn wrong_state(&self) -> Failure {
        Kind::WrongState.because(format_args!("it is {}", self.shown()))
    }

    fn drained(&mut self) -> Result<&mut Drained> {
        let refusal = self.wrong_state();
        self.state.held().map(|(drained, _)| drained).ok_or(refusal)
    }

    fn away(&mut self) -> Result<(&mut Drained, &mut Away)> {
        let refusal = self.wrong_state();
        self.state.held().and_then(|(drained, away)| Some((drained, away?))).ok_or(refusal)
    }

    fn begin_to_leave(&mut self, to: Variant<Drained, Away>, route: Route) {
        self.state.leave(to, Away::new(route, std::mem::take(&mut self.cache)));
    }

    /// Closes the gate and waits for the GPU's work. Unless it `may_keep_context`, a blocker is a refusal.
    pub fn pause(&mut self, timeout: Duration, may_keep_context: bool, caller: &Channel) -> Result<Paused> {
        if let State::Running = self.state {
            // Before the gate closes as well as after, so that a refusal does not disturb the job.
            survey::refresh().map_or(Ok(()), |blockers| blockers.refuse(may_keep_context))?;
            let (gate, contexts) = drain::drain(Patience { deadline: deadline(timeout), caller })?;
            self.state.pause(Drained::new(gate, contexts));
            status::set_state(job::State::Paused);
            let blockers = survey::note(&memory());
            let ready = blockers.refuse(may_keep_context).and_then(|()| catch(|| self.drained()?.take_stock()));
            ready.inspect_err(|_| self.open())?;
        }
        let (State::Paused(drained) | State::Resumed(drained, _)) = &self.state else { return Err(self.wrong_state()) };
        let peers = drained.peers.iter().copied().filter(is_alive).collect();
        let tied = memory().tied_imports().into_iter();
        Ok(Paused {
            sharing: Sharing { own_pid: std::process::id(), peers },
            blockers: status::published().blockers.clone(),
            tied: tied.map(|((pid, id), tie)| Tied { pid, id, tie: tie.name().into() }).collect(),
        })
    }

    /// Maps what a paused process imports from others again.
    pub fn reshare(&mut self) -> Result<()> {
        match &mut self.state {
            State::Running => {}
            State::Paused(drained) | State::Resumed(drained, _) => {
                residence::import_again()?;
                held::put_back();
                drained.reshared = true;
            }
            _ => return Err(self.wrong_state()),
        }
        Ok(())
    }

    /// Lets a paused process run.
    pub fn unpause(&mut self) -> Result<()> {
        if !matches!(&self.state, State::Paused(it) | State::Resumed(it, _) if it.reshared) {
            self.reshare()?;
        }
        self.settle()?;
        self.open();
        Ok(())
    }

    /// Makes a resume final, after which it cannot be undone without another save.
    fn settle(&mut self) -> Result<()> {
        if let State::Resumed(_, away) = &mut self.state {
            away.contexts.fence = None;
            // Their room was there at the resume. Without them the driver makes stacks as kernels need them.
            away.contexts.restore_stacks(true).or_else(|_| away.contexts.restore_stacks(true))?;
        }
        match self.state.settle() {
            Some(Away { drop_cache: true, .. }) => keeper::forget(),
            Some(away) => self.cache = away.copies.into_cache(),
            None => {}
        }
        if let State::Paused(_) = self.state {
            memory().unpin();
        }
        Ok(())
    }

    fn open(&mut self) {
        let Some(Drained { gate, gpus, .. }) = self.state.unpause() else { return };
        held::put_back();
        drop(gpus);
        status::set_state(job::State::Running);
        memory().collect_all();
        gate.open();
    }

    /// Lets the process run if it can: its caller has gone away.
    pub fn abandon(&mut self) -> Result<()> {
        self.roll_back_context();
        if self.shown() != job::State::Paused {
            return Ok(());
        }
        // An exporter may be a moment behind.
        let is_final = |outcome: &Result<()>| outcome.as_ref().err().is_none_or(|it| it.kind == Kind::Damaged);
        let outcome = crate::poll(deadline(Duration::from_secs(5)), || Some(self.unpause()).filter(is_final));
        outcome.unwrap_or_else(|| Err(Kind::Timeout.because("its shared memory has not come back")))
    }
}

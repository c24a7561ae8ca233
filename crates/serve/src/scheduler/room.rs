//! Bringing a model to the GPU, and making room for it.

use std::collections::BTreeSet;
use std::time::Duration;

use gpunap_control::{Failure, Kind, Result};
use tokio::time::{Instant, sleep, timeout_at};

use super::steps;
use crate::backend::Depth;
use crate::board::{Board, Slot, State};
use crate::metrics;
use crate::refusal::Refusal;

/// Wakes or starts a model, or tells those who wait for it why not.
pub async fn bring(board: &Board, group: &[usize], model: usize) {
    let mut room = Room { board, group, model, spared: BTreeSet::new(), passed: BTreeSet::new(), closed_at: None };
    let is_start = board.with(|slots| slots[model].state == State::Stopped);
    let outcome = if is_start { room.start().await } else { room.wake().await };
    group.iter().for_each(|&other| board.change(other, |slot| slot.is_closed = false));
    let Err(failure) = outcome else { return };
    let (name, verb) = (board.name(model), if is_start { "start" } else { "wake" });
    board.note(model, format_args!("cannot {verb}: {failure}"));
    let code = if failure.kind == Kind::NoGpuMemory { "no_gpu_memory" } else { "model_unavailable" };
    let refusal = Refusal::unavailable(code, format_args!("{name} cannot {verb}: {failure}"));
    let is_stuck = board.change(model, |slot| {
        slot.refuse_all(&refusal);
        if is_start {
            let until = Instant::now() + slot.back_off().max(Duration::from_secs(1));
            // One that has run before may lack only room, or its port, for a moment.
            slot.start_at = (slot.target.port != 0 && slot.failures < 5).then_some(until);
            slot.failed = Some((refusal, until));
        }
        slot.waited_for().is_some()
    });
    if is_stuck {
        sleep(Duration::from_secs(1)).await;
    }
}

/// One model's turn to get room.
struct Room<'a> {
    board: &'a Board,
    group: &'a [usize],
    model: usize,
    /// Those that could not be parked.
    spared: BTreeSet<usize>,
    /// Those that have had their one chance to go ahead.
    passed: BTreeSet<usize>,
    /// When a busy model was last closed to new requests.
    closed_at: Option<Instant>,
}

enum Choice {
    /// This awake model is idle, and marked as parking.
    Idle(usize),
    /// This one has its context on the GPU, and is marked too.
    Context(usize),
    /// This one's requests need not wait for the busy ones, if it fits as things are.
    Pass(usize),
    WaitUntil(Instant),
    Nobody,
    Unwanted,
}

impl Room<'_> {
    async fn fits(&self, model: usize, leaving: Option<usize>) -> Option<bool> {
        self.board.call(move |backend| Ok(backend.fits(model, leaving))).await.ok().flatten()
    }

    async fn wake(&mut self) -> Result<()> {
        let (board, model, mut has_waited) = (self.board, self.model, false);
        loop {
            if self.fits(model, None).await != Some(false) {
                match steps::wake(board, model).await {
                    Err(failure) if failure.kind == Kind::NoGpuMemory => {}
                    outcome => return outcome,
                }
            }
            match self.choose(State::is_settled).await {
                Choice::Idle(leaving) => {
                    if self.fits(model, Some(leaving)).await == Some(false) {
                        self.evict(leaving, Depth::ContextKept).await;
                    } else if steps::switch(board, leaving, model).await {
                        return Ok(());
                    } else if board.with(|slots| take(&mut slots[leaving])) {
                        self.evict(leaving, Depth::ContextKept).await;
                    }
                }
                Choice::Context(leaving) => self.evict(leaving, Depth::OffGpu).await,
                Choice::Unwanted => return Ok(()),
                // A job that has just ended may still be giving its memory back.
                _ if !std::mem::replace(&mut has_waited, true) => sleep(Duration::from_millis(500)).await,
                // The estimate may be too careful, and the resume's own refusal has the figures.
                _ => return steps::wake(board, model).await.map_err(|failure| self.explain(failure)),
            }
        }
    }

    /// A server whose size is not known gets the GPU to itself, and so does one that has failed beside others.
    async fn start(&mut self) -> Result<()> {
        let (board, model) = (self.board, self.model);
        let entry = &board.config.models[model];
        let (mut wants_all, mut has_second_way) = (false, entry.snapshot.is_some() && !entry.command.is_empty());
        loop {
            let has_all = loop {
                if !wants_all && self.fits(model, None).await == Some(true) {
                    break false;
                }
                match self.choose(|state| state == State::Stopped).await {
                    Choice::Idle(leaving) => self.evict(leaving, Depth::ContextKept).await,
                    Choice::Context(leaving) => self.evict(leaving, Depth::OffGpu).await,
                    Choice::Unwanted => return Ok(()),
                    _ => break true,
                }
            };
            let Err(failure) = steps::start(board, model).await else { return Ok(()) };
            board.metrics.crashes.get_or_create(&metrics::of(&entry.name)).inc();
            let has_neighbours = !has_all && board.with(|slots| self.others(slots).next().is_some());
            if failure.kind == Kind::Timeout || !has_neighbours && !std::mem::take(&mut has_second_way) {
                return Err(failure.and("its log has more"));
            }
            board.note(model, format_args!("{failure}; trying once more"));
            wants_all = true;
        }
    }

    fn explain(&self, failure: Failure) -> Failure {
        match failure.kind {
            Kind::NoGpuMemory => failure.and("no other model can leave"),
            _ => failure,
        }
    }

    async fn evict(&mut self, leaving: usize, depth: Depth) {
        if !steps::park(self.board, leaving, depth).await {
            self.spared.insert(leaving);
        }
    }

    /// The models whose leaving could help.
    fn others<'s>(&self, slots: &'s [Slot]) -> impl Iterator<Item = (usize, &'s Slot)> {
        let (models, own) = (&self.board.config.models, &slots[self.model].seen.gpus);
        self.group.iter().map(|&it| (it, &slots[it])).filter(move |&(it, slot)| {
            let meets = match own.is_empty() {
                true => !slot.seen.gpus.is_empty() && models[it].may_meet(&models[self.model]),
                false => !own.is_disjoint(&slot.seen.gpus),
            };
            it != self.model && meets && !models[it].pinned && !self.spared.contains(&it)
        })
    }

    /// Waits until a model can leave, or none ever can. This one is wanted only in the states that `is_due` picks.
    async fn choose(&mut self, is_due: fn(State) -> bool) -> Choice {
        let board = self.board;
        loop {
            let changed = board.changed.notified();
            match board.with(|slots| self.choice(slots, is_due)) {
                Choice::WaitUntil(then) => _ = timeout_at(then, changed).await,
                Choice::Pass(other) if self.fits(other, None).await == Some(true) => {
                    _ = steps::wake(board, other).await
                }
                Choice::Pass(_) => {}
                choice => return choice,
            }
        }
    }

    fn choice(&mut self, slots: &mut [Slot], is_due: fn(State) -> bool) -> Choice {
        let own = &slots[self.model];
        let is_wanted = own.waited_for().is_some() || own.state == State::Stopped && own.start_at.is_some();
        if !is_wanted || !is_due(own.state) || own.state == State::Awake {
            return Choice::Unwanted;
        }
        let least_used = |picks: fn(&Slot) -> bool| {
            self.others(slots).filter(|(_, slot)| picks(slot)).min_by_key(|(_, slot)| slot.last_used).map(|(it, _)| it)
        };
        if let Some(idle) = least_used(is_idle) {
            slots[idle].set(State::Parking);
            return Choice::Idle(idle);
        }
        let is_busy = |slot: &Slot| matches!(slot.state, State::Awake | State::Parking | State::Starting);
        if least_used(is_busy).is_none() {
            let kept =
                least_used(|slot| matches!(slot.state, State::Parked(_)) && slot.tried == Some(Depth::ContextKept));
            kept.into_iter().for_each(|kept| slots[kept].set(State::Parking));
            return kept.map_or(Choice::Nobody, Choice::Context);
        }
        let may_pass = |&&it: &&usize| {
            let is_waited_for = matches!(slots[it].state, State::Parked(_)) && slots[it].waited_for().is_some();
            it != self.model && is_waited_for && !self.passed.contains(&it)
        };
        if let Some(&other) = self.group.iter().find(may_pass) {
            self.passed.insert(other);
            return Choice::Pass(other);
        }
        // One more is closed for each turn that passes, in case the first has a long stream.
        let (now, turn) = (Instant::now(), self.board.config.turn);
        let open = self.others(slots).filter(|(_, slot)| slot.state == State::Awake && !slot.is_closed);
        match open.map(|(it, slot)| (slot.since.max(self.closed_at.unwrap_or(slot.since)) + turn, slot.since, it)).min()
        {
            Some((due, _, longest)) if due <= now => {
                (slots[longest].is_closed, self.closed_at) = (true, Some(now));
                Choice::WaitUntil(now + turn)
            }
            Some((due, ..)) => Choice::WaitUntil(due),
            None => Choice::WaitUntil(now + Duration::from_secs(1)),
        }
    }
}

fn is_idle(slot: &Slot) -> bool {
    slot.state == State::Awake && slot.in_flight == 0
}

/// Marks a model as parking, if it is idle.
fn take(slot: &mut Slot) -> bool {
    is_idle(slot).then(|| slot.set(State::Parking)).is_some()
}

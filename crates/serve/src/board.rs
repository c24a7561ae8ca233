//! What each model is doing, who waits for it, and who is using it.
//!
//! A request gets a [`Lease`] only while its model is awake, and the scheduler takes only a model without leases. Both
//! happen under one lock, so no model is parked with a request in flight.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use gpunap_control::{Failure, Kind};
use hyper::StatusCode;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::backend::{Backend, Depth, Seen};
use crate::config::Config;
use crate::metrics::{self, Metrics};
use crate::refusal::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Stopped,
    Starting,
    Awake,
    Parking,
    Parked(Depth),
    Waking,
}

const STATES: [(State, &str); 8] = [
    (State::Stopped, "stopped"),
    (State::Starting, "starting"),
    (State::Awake, "awake"),
    (State::Parking, "parking"),
    (State::Parked(Depth::ContextKept), "context_kept"),
    (State::Parked(Depth::OffGpu), "off_gpu"),
    (State::Parked(Depth::OnDisk), "on_disk"),
    (State::Waking, "waking"),
];

impl State {
    pub fn name(self) -> &'static str {
        STATES.iter().find(|(state, _)| *state == self).map_or("", |(_, name)| name)
    }

    /// Whether it has a job that the scheduler is not at work on.
    pub fn is_settled(self) -> bool {
        matches!(self, Self::Awake | Self::Parked(_))
    }
}

/// Where an admitted request goes.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub port: u16,
    /// What the server calls the model, if that is something else.
    pub alias: Option<Arc<str>>,
}

struct Waiter {
    since: Instant,
    answer: oneshot::Sender<Result<Target, Refusal>>,
}

/// One model.
pub struct Slot {
    pub state: State,
    /// When it got into that state.
    pub since: Instant,
    /// Counts its changes, so that what was seen before one is not believed after it.
    pub version: u64,
    pub target: Target,
    /// What its server listed under `/v1/models`.
    pub listed: Vec<Value>,
    pub seen: Seen,
    pub in_flight: usize,
    waiters: VecDeque<Waiter>,
    pub last_used: Instant,
    /// Another model needs its room, so new requests wait.
    pub is_closed: bool,
    /// It has refused a connection, so new requests wait until it has been looked at.
    pub is_doubted: bool,
    /// The deepest step that has been tried since it was last awake.
    pub tried: Option<Depth>,
    /// It is not parked for idleness before this, since a try has failed.
    pub rests_until: Instant,
    /// When it is to be started even without a request.
    pub start_at: Option<Instant>,
    pub started: Instant,
    /// Crashes and failed starts in a row.
    pub failures: u32,
    /// Why its start has failed, and until when requests are told so instead of trying again.
    pub failed: Option<(Refusal, Instant)>,
}

impl Slot {
    fn new(now: Instant) -> Self {
        Self {
            state: State::Stopped,
            since: now,
            version: 0,
            target: Target::default(),
            listed: Vec::new(),
            seen: Seen::default(),
            in_flight: 0,
            waiters: VecDeque::new(),
            last_used: now,
            is_closed: false,
            is_doubted: false,
            tried: None,
            rests_until: now,
            start_at: Some(now),
            started: now,
            failures: 0,
            failed: None,
        }
    }

    pub fn set(&mut self, state: State) {
        (self.state, self.since, self.version) = (state, Instant::now(), self.version + 1);
        self.is_closed = false;
        match state {
            State::Awake => (self.tried, self.last_used) = (None, self.since),
            State::Parked(depth) => self.tried = self.tried.max(Some(depth)),
            State::Stopped => (self.seen, self.is_doubted) = (Seen::default(), false),
            _ => {}
        }
    }

    /// Follows what its job says, which another command may have moved.
    pub fn believe(&mut self, seen: Seen) {
        let state = seen.parked.map_or(State::Awake, State::Parked);
        if state != self.state && (self.state != State::Parked(Depth::OnDisk) || state == State::Awake) {
            self.set(state);
        }
        self.seen = seen;
    }

    /// Since when its oldest request has waited.
    pub fn waited_for(&self) -> Option<Instant> {
        // Requests in flight wait too, if another command has suspended the job.
        let is_stuck = self.in_flight > 0 && matches!(self.state, State::Parked(_));
        self.waiters.front().map(|waiter| waiter.since).or(is_stuck.then_some(self.since))
    }

    pub fn refuse_all(&mut self, refusal: &Refusal) {
        self.waiters.drain(..).for_each(|waiter| _ = waiter.answer.send(Err(refusal.clone())));
    }

    /// How long to wait before the next start, after one more failure.
    pub fn back_off(&mut self) -> Duration {
        self.failures += 1;
        (Duration::from_millis(250) * ((1 << (self.failures - 1).min(8)) - 1)).min(Duration::from_secs(60))
    }

    fn is_open(&self) -> bool {
        self.state == State::Awake && !self.is_closed && !self.is_doubted
    }

    /// All at once, so that every wake serves those who have waited for it.
    fn admit_waiters(&mut self) {
        while let Some(waiter) = self.is_open().then(|| self.waiters.pop_front()).flatten() {
            self.in_flight += usize::from(waiter.answer.send(Ok(self.target.clone())).is_ok());
        }
    }
}

/// See the module.
pub struct Board {
    pub config: Arc<Config>,
    pub backend: Arc<dyn Backend>,
    pub metrics: Metrics,
    slots: Mutex<Vec<Slot>>,
    /// For the schedulers.
    pub changed: Notify,
    /// For each model's watcher: a request has gone wrong.
    pub alarms: Vec<Notify>,
}

impl Board {
    pub fn new(config: Arc<Config>, backend: Arc<dyn Backend>) -> Arc<Self> {
        let now = Instant::now();
        let (slots, alarms) = config.models.iter().map(|_| (Slot::new(now), Notify::new())).unzip();
        let (metrics, changed) = (Metrics::new(), Notify::new());
        Arc::new(Self { config, backend, metrics, slots: Mutex::new(slots), changed, alarms })
    }

    pub fn name(&self, model: usize) -> &str {
        &self.config.models[model].name
    }

    pub fn note(&self, model: usize, text: impl Display) {
        self.backend.note(&format_args!("{}: {text}", self.name(model)));
    }

    /// Makes a call of the backend's, on another thread.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Backend) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let backend = self.backend.clone();
        let done = tokio::task::spawn_blocking(move || work(&*backend)).await;
        done.unwrap_or_else(|error| Err(Kind::Failed.because(format_args!("internal error: {error}"))))
    }

    /// Looks at the slots, or changes them in a way that lets no request in and gives no scheduler work.
    pub fn with<T>(&self, work: impl FnOnce(&mut [Slot]) -> T) -> T {
        work(&mut self.slots.lock())
    }

    /// Changes a slot, and lets its waiters in if it is open then.
    pub fn change<T>(&self, model: usize, work: impl FnOnce(&mut Slot) -> T) -> T {
        let slot = &mut self.slots.lock()[model];
        let outcome = work(slot);
        slot.admit_waiters();
        self.changed.notify_waiters();
        outcome
    }

    /// Waits until a model is awake, and keeps it so. `arrived` is when the request began to wait.
    pub async fn lease(self: &Arc<Self>, model: usize, arrived: Instant) -> Result<Lease, Refusal> {
        let (name, Config { max_waiting, max_wait, .. }) = (self.name(model), &*self.config);
        let (answer, receiver) = oneshot::channel();
        let mut ticket = Ticket { board: self, model, receiver };
        let has_to_wait = self.change(model, |slot| match &slot.failed {
            Some((refusal, until)) if Instant::now() < *until => Err(refusal.clone()),
            _ if slot.waiters.len() >= *max_waiting => Err(Refusal::new(
                StatusCode::TOO_MANY_REQUESTS,
                "too_many_waiting",
                format_args!("{max_waiting} requests are waiting for {name} already"),
            )),
            _ => {
                slot.waiters.push_back(Waiter { since: Instant::now(), answer });
                Ok(!slot.is_open())
            }
        })?;
        let outcome = tokio::time::timeout_at(arrived + *max_wait, &mut ticket.receiver).await;
        if has_to_wait {
            self.metrics.wait_seconds.get_or_create(&metrics::of(name)).observe(arrived.elapsed().as_secs_f64());
        }
        let Ok(Ok(answer)) = outcome else {
            let state = self.with(|slots| slots[model].state.name());
            let message = format!("{name} was not ready within {max_wait:?}; its state is {state}");
            return Err(Refusal::unavailable("wait_timeout", message));
        };
        Ok(Lease { target: answer?, board: self.clone(), model })
    }

    /// The metrics, with the slots as they are now.
    pub fn metrics_text(&self) -> String {
        let all = &self.metrics;
        for (slot, model) in self.slots.lock().iter().zip(&self.config.models) {
            for (state, name) in STATES {
                all.state.get_or_create(&metrics::with(&model.name, "state", name)).set((slot.state == state).into());
            }
            let gauges = [
                (&all.in_flight, slot.in_flight as u64),
                (&all.waiting, slot.waiters.len() as u64),
                (&all.gpu_bytes, slot.seen.gpu_bytes),
                (&all.host_bytes, slot.seen.host_bytes),
            ];
            for (gauge, value) in gauges {
                gauge.get_or_create(&metrics::of(&model.name)).set(value as i64);
            }
        }
        all.text()
    }
}

/// A place among the waiters, which is given up if the client leaves.
struct Ticket<'a> {
    board: &'a Board,
    model: usize,
    receiver: oneshot::Receiver<Result<Target, Refusal>>,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        if !self.receiver.is_terminated() {
            self.board.change(self.model, |slot| {
                self.receiver.close();
                slot.in_flight -= usize::from(matches!(self.receiver.try_recv(), Ok(Ok(_))));
                slot.waiters.retain(|waiter| !waiter.answer.is_closed());
            });
        }
    }
}

/// Keeps a model awake.
pub struct Lease {
    pub board: Arc<Board>,
    pub model: usize,
    pub target: Target,
}

impl Lease {
    /// Has the model looked at. If it seems to be `down`, requests wait for that.
    pub fn raise_alarm(&self, down: bool) {
        self.board.with(|slots| {
            let slot = &mut slots[self.model];
            slot.is_doubted |= down && slot.state == State::Awake;
        });
        self.board.alarms[self.model].notify_one();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.board.change(self.model, |slot| (slot.in_flight, slot.last_used) = (slot.in_flight - 1, Instant::now()));
    }
}

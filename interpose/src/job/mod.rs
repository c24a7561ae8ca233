//! The state machine of one process.
//!
//! ```text
//! running ⇄ paused → suspending → suspended → resuming → paused
//!                  → snapshotting ───────────↗
//!                  → suspending → locked ↗
//! ```
//!
//! At every moment a buffer's contents are in its physical memory, behind a descriptor, or whole in a host copy.
//! So one routine, [`Machine::come_back`], both resumes and undoes a failed suspend, and can be tried again.

mod control;
mod drain;
mod external;
mod gpu;
mod hand_off;
mod leave;
mod residence;
mod revive;
pub mod staging;
pub mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};

use gpunap_driver::{Context, Device};
use gpunap_engine::{Shelf, host};
use gpunap_protocol::job::{Phase, Report, Sharing, State};
use gpunap_protocol::{Channel, Kind, Result, Transfer, keeper};

use crate::gate;
use crate::memory::{is_alive, memory};
use crate::sharing::held;
use control::Control;
use drain::Drain;
use gpu::Gpu;
use hand_off::Saved;

/// Held by the connection that is at work on the process.
pub static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);

/// See the module.
#[derive(Default)]
pub struct Machine {
    drain: Drain,
    control: Control,
    /// The seed of the fingerprint key, drawn at the first checkpoint.
    seed: Option<[u32; 8]>,
    /// The number of the last save that was started.
    generation: u64,
    /// The host copies that this process holds itself.
    shelves: BTreeMap<Device, Shelf>,
    /// While the gate is closed: the application's contexts, its GPUs, and the processes that share its memory.
    contexts: Vec<(Context, Device)>,
    gpus: Vec<Gpu>,
    sharers: BTreeSet<u32>,
    /// Whether borrowed memory has been mapped again since the process last began to leave.
    reshared: bool,
    /// Whether the next resume has to check the data.
    check_due: bool,
    /// If the driver has been brought back ahead of the buffers: the loads that began beside it, by their GPUs' indexes.
    entered: Option<BTreeMap<usize, Channel>>,
}

impl Machine {
    /// Closes the gate and waits for the GPU's work.
    pub fn pause(&mut self, timeout: Duration, caller: &Channel) -> Result<Sharing> {
        expect(&[State::Running, State::Paused])?;
        let deadline = Instant::now() + timeout.min(Duration::from_secs(365 * 86400));
        if status::state() == State::Running {
            // Before the gate closes as well as after, so that a refusal does not disturb the job.
            status::current().blockers.into_iter().next().map_or(Ok(()), Err)?;
            self.contexts = self.drain.run(deadline, caller)?;
            status::set_state(State::Paused);
            if let Err(failure) = self.take_stock() {
                self.open();
                return Err(failure);
            }
        }
        Ok(Sharing { own_pid: std::process::id(), peers: self.sharers.iter().copied().filter(is_alive).collect() })
    }

    fn take_stock(&mut self) -> Result<()> {
        let memory = memory();
        status::note(&memory).into_iter().next().map_or(Ok(()), Err)?;
        self.sharers = memory.sharers();
        let with_context = self.contexts.iter().map(|&(_, device)| device);
        let buffers = memory.buffers.values().filter(|buffer| !buffer.imported);
        for device in with_context.chain(buffers.map(|buffer| buffer.device)).collect::<BTreeSet<_>>() {
            let context = self.contexts.iter().find(|(_, on)| *on == device).map(|&(context, _)| context);
            let gpu = Gpu::new(device, context)?;
            self.contexts.extend(context.is_none().then_some((gpu.context, device)));
            self.gpus.push(gpu);
        }
        drop(memory);
        self.sharers.extend(held::set_aside()?);
        Ok(())
    }

    /// Maps what a paused process borrows from others again.
    pub fn reshare(&mut self) -> Result<()> {
        if expect(&[State::Paused, State::Running])? == State::Paused {
            residence::borrow_again()?;
            held::put_back();
            self.reshared = true;
        }
        Ok(())
    }

    /// Lets a paused process run.
    pub fn proceed(&mut self) -> Result<()> {
        if expect(&[State::Paused, State::Running])? == State::Paused {
            if !std::mem::take(&mut self.reshared) {
                residence::borrow_again()?;
            }
            self.open();
        }
        Ok(())
    }

    fn open(&mut self) {
        held::put_back();
        self.gpus.clear();
        self.contexts.clear();
        status::set_state(State::Running);
        memory().collect_all();
        gate::open();
    }

    /// Lets the process run if it can: its caller has gone away.
    pub fn abandon(&mut self) {
        self.withdraw();
        if status::state() == State::Paused {
            // A lender may be a moment behind.
            let is_final = |outcome: &Result<()>| outcome.as_ref().err().is_none_or(|it| it.kind == Kind::Damaged);
            crate::poll(Instant::now() + Duration::from_secs(5), || Some(self.proceed()).filter(is_final));
        }
    }

    /// Tells by id whether a host copy holds a buffer's contents.
    fn shelved(&self) -> impl Fn(u64) -> bool + use<> {
        let orders = self.gpus.iter().filter_map(|gpu| gpu.shelved.as_ref());
        let shelved: BTreeSet<u64> = orders.flat_map(|order| &order.items).map(|item| item.id).collect();
        move |id| shelved.contains(&id)
    }
}

/// The state, if it is one of `allowed`.
fn expect(allowed: &[State]) -> Result<State> {
    match status::state() {
        state if allowed.contains(&state) => Ok(state),
        state => Err(Kind::WrongState.because(format_args!("it is {state}"))),
    }
}

/// Runs one step, and notes its time in the report.
fn timed<T>(report: &mut Report, name: &str, step: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = step();
    let seconds = started.elapsed().as_secs_f64();
    match report.phases.last_mut().filter(|last| last.name == name) {
        Some(last) => last.seconds += seconds,
        None => report.phases.push(Phase { name: name.into(), seconds }),
    }
    outcome
}

/// The end of a keeper's save or load, with the descriptors that came along.
type Finished = Result<(Transfer, Vec<std::os::fd::OwnedFd>)>;

/// Runs `work` while keepers copy, and then waits for them. Each channel comes with the index of its GPU. `work` can
/// listen to piecemeal saves until they end.
fn beside_keepers<'a, T>(
    channels: &'a [(usize, Channel)],
    report: &mut Report,
    work: impl FnOnce(&mut Report, mpsc::Receiver<Saved>) -> T,
) -> (T, Vec<(usize, Finished)>) {
    std::thread::scope(|scope| {
        let (news, saved) = mpsc::channel();
        let follow = |&(gpu, ref channel): &'a (usize, Channel)| {
            let news = news.clone();
            let tell = move |count, shelf| _ = news.send(Saved { gpu, count, shelf });
            host::worker().spawn_scoped(scope, move || keeper::finish_piecemeal(channel, &status::advance, &tell))
        };
        let followers: Vec<_> = channels.iter().map(follow).collect();
        drop(news);
        let outcome = work(report, saved);
        let finished = channels.iter().zip(followers).map(|((index, channel), follower)| {
            let joined = follower.ok().and_then(|follower| follower.join().ok());
            (*index, joined.unwrap_or_else(|| keeper::finish(channel, &status::advance)))
        });
        let finished =
            if channels.is_empty() { Vec::new() } else { timed(report, "wait for keeper", || finished.collect()) };
        (outcome, finished)
    })
}

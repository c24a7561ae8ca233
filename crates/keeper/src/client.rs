//! What the keeper holds for one process on one GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpunap_chunk::ChunkSource;
use gpunap_engine::{GpuCopier, Heap, HostCopy, Pinner, Pool, Tier};
use gpunap_os::threads::catch;
use gpunap_protocol::{Failure, Result, SaveSpec, Transfer};
use parking_lot::{Mutex, MutexGuard};

use crate::gpu::{Gpu, Gpus};
use crate::sizing::{NAP, SCARCE, STEP, Sizing, TRIM_STEP, headroom, is_worth_pinning};

struct ClientState {
    copy: HostCopy<Pool>,
    gpu: Option<Arc<Gpu>>,
}

impl Drop for ClientState {
    fn drop(&mut self) {
        self.copy.clear();
    }
}

pub struct Client {
    uuid: String,
    pub heap: Arc<Heap>,
    state: Mutex<Option<ClientState>>,
    notes: Notes,
}

/// What can be read and written while the state is in use.
#[derive(Default)]
struct Notes {
    /// Saves and loads that wait for the state. Maintenance gives way to them.
    waiting: AtomicUsize,
    /// Those and the one that has it.
    transfers: AtomicUsize,
    saves: AtomicU64,
    /// What the first save is expected to need, by the process's word and by a snapshot's.
    expected: AtomicU64,
    for_snapshot: AtomicU64,
    /// Whether preparing for that has ended: by a first save, a failure or a request to let go.
    is_past_preparing: AtomicBool,
    /// The [`headroom`] for its zeros, and what its last save found changed.
    headroom: AtomicU64,
    changed_bytes: AtomicU64,
    /// Whether the process is on the GPU. Only then is headroom added, so that a parked job holds only its data.
    is_running: AtomicBool,
    /// When it was last suspended after it had been on the GPU again.
    left_again: Mutex<Option<Instant>>,
    /// How often something has happened that bears on the pool's size, and how much of that maintenance has dealt with.
    changes: AtomicU64,
    settled: AtomicU64,
    /// The pool's size, the part of it that is empty slabs, and what it holds in other pools.
    host_bytes: AtomicU64,
    spare_bytes: AtomicU64,
    shared_bytes: AtomicU64,
}

impl Client {
    pub fn new(uuid: &str, heap: Arc<Heap>) -> Self {
        Self {
            uuid: uuid.to_owned(),
            heap,
            state: Mutex::new(None),
            notes: Notes { changes: 1.into(), ..Notes::default() },
        }
    }

    pub fn shared_bytes(&self) -> u64 {
        self.notes.shared_bytes.load(SeqCst)
    }

    /// Has maintenance look at it again.
    pub fn unsettle(&self) {
        self.notes.changes.fetch_add(1, SeqCst);
    }

    pub fn host_bytes(&self) -> u64 {
        self.notes.host_bytes.load(SeqCst)
    }

    /// Whether maintenance has more to do.
    pub fn is_unsettled(&self) -> bool {
        self.notes.settled.load(SeqCst) != self.notes.changes.load(SeqCst)
    }

    /// Whether maintenance has more to do for its first save.
    pub fn is_preparing(&self) -> bool {
        self.preparing_for().is_some() && self.is_unsettled()
    }

    /// Whether a save of so many bytes would find its memory there. That is taken for granted while it holds an earlier one.
    pub fn is_ready_for(&self, bytes: u64) -> bool {
        self.saves() > 0 && self.host_bytes() + self.shared_bytes() > 0 || self.host_bytes() >= bytes
    }

    /// Whether its pool would shrink or grow if the host's available memory did.
    pub fn follows_host_memory(&self) -> bool {
        self.notes.spare_bytes.load(SeqCst) > 0 || self.preparing_for() > Some(self.host_bytes())
    }

    /// Notes what to prepare for its first save.
    pub fn expect(&self, bytes: u64) {
        self.notes.expected.store(bytes, SeqCst);
        self.unsettle();
    }

    /// The same for a snapshot that is about to begin, and with 0 for its end.
    pub fn expect_snapshot(&self, bytes: u64) {
        self.notes.for_snapshot.store(bytes, SeqCst);
        self.unsettle();
    }

    /// Whether a save or load is under way, or waits for its turn.
    pub fn has_transfer(&self) -> bool {
        self.notes.transfers.load(SeqCst) > 0
    }

    /// Returns once a save or load that has begun is over.
    pub fn await_transfer(&self) {
        drop(self.state.lock());
    }

    pub fn note_save(&self, transfer: &Transfer, runs_on: bool) {
        self.notes.headroom.store(headroom(transfer.tracked_bytes, transfer.zero_bytes), SeqCst);
        self.notes.changed_bytes.store(transfer.changed_bytes, SeqCst);
        *self.notes.left_again.lock() = self.notes.is_running.swap(runs_on, SeqCst).then(Instant::now);
    }

    pub fn note_load(&self) {
        self.notes.is_running.store(true, SeqCst);
    }

    /// Lets other clients find its chunks, unless it is in a transfer. A client that is alone saves itself that work.
    pub fn offer(&self) {
        // Maintenance is soon done.
        while !self.has_transfer() {
            if let Some(mut state) = self.state.try_lock_for(Duration::from_millis(5)) {
                return state.iter_mut().for_each(|state| state.copy.offer());
            }
        }
    }

    /// Whether a save or load would find its context there.
    pub fn is_on_gpu(&self) -> bool {
        self.claim().as_ref().is_some_and(|state| state.gpu.is_some())
    }

    /// How many saves have begun.
    pub fn saves(&self) -> u64 {
        self.notes.saves.load(SeqCst)
    }

    /// Drops the host copy, unless a save has begun since there were so many. That one may be the only copy.
    pub fn forget(&self, saves: u64) {
        let mut state = self.claim();
        state.take_if(|_| self.saves() == saves);
        self.publish(&state);
    }

    /// Keeps the host copy, but neither its pins nor the context.
    pub fn leave_gpu(&self) {
        if let Some(state) = &mut *self.claim() {
            state.copy.tier.unpin();
            state.gpu = None;
        }
        self.unsettle();
    }

    /// Runs a load or, for the buffers of `saving`, a save.
    pub fn using<T>(
        &self,
        gpus: &Gpus,
        saving: Option<&SaveSpec>,
        work: impl FnOnce(&GpuCopier, &mut HostCopy<Pool>) -> Result<T>,
    ) -> Result<T> {
        self.notes.transfers.fetch_add(1, SeqCst);
        let mut state = self.claim();
        self.notes.saves.fetch_add(saving.is_some().into(), SeqCst);
        let outcome = catch(|| {
            let gpu = state.as_ref().and_then(|state| state.gpu.clone()).map_or_else(|| gpus.get(&self.uuid), Ok)?;
            let copy = self.ready(&mut state, &gpu)?;
            let new = saving.iter().flat_map(|spec| &spec.buffers).filter(|it| copy.index().get(it).is_none());
            let lacking = new.map(|buffer| buffer.size).sum::<u64>().saturating_sub(copy.tier.spare_bytes());
            if !is_worth_pinning(copy.tier.unpinned_bytes(), lacking) {
                copy.tier.go_indirect();
            } else if let Err(error) = copy.tier.go_direct(&pinner(&gpu)) {
                tracing::warn!(gpu = self.uuid, %error, "cannot pin the pool, so threads will copy");
            }
            tracing::debug!(gpu = self.uuid, direct = copy.tier.is_pinned(), "chose a route");
            work(&gpu.copier, copy)
        });
        self.publish(&state);
        self.notes.transfers.fetch_sub(1, SeqCst);
        self.unsettle();
        outcome
    }

    /// One step towards the right pool size, taking at most `budget` more. Returns whether it did anything.
    pub fn maintain(&self, gpus: &Gpus, budget: u64, available: u64) -> bool {
        let changes = self.notes.changes.load(SeqCst);
        // Before the state is taken, so that no save waits for the neighbours.
        let gpu = match (self.preparing_for() > Some(0)).then(|| gpus.get_in_background(&self.uuid)) {
            Some(None) => return false,
            gpu => gpu.flatten(),
        };
        let Some(mut state) = (self.notes.waiting.load(SeqCst) == 0).then(|| self.state.try_lock()).flatten() else {
            return false;
        };
        let headroom = state.as_ref().and_then(|state| self.headroom_for(&state.copy.tier));
        let sizing = Sizing { expected: self.preparing_for(), headroom, budget, available };
        let worked = catch(|| self.resize(&mut state, gpu, sizing)).unwrap_or_else(|failure| {
            tracing::warn!(gpu = self.uuid, %failure, "cannot prepare host memory");
            [&self.notes.headroom, &self.notes.changed_bytes].into_iter().for_each(|bytes| bytes.store(0, SeqCst));
            // The next step trims what has been prepared so far.
            !self.notes.is_past_preparing.swap(true, SeqCst)
        });
        self.publish(&state);
        if !worked {
            self.notes.settled.store(changes, SeqCst);
        }
        worked
    }

    fn headroom_for(&self, pool: &Pool) -> Option<u64> {
        let for_zeros = self.notes.headroom.load(SeqCst);
        if !self.notes.is_running.load(SeqCst) {
            let is_napping = self.notes.left_again.lock().is_some_and(|at| at.elapsed() < NAP);
            return Some(for_zeros.min(pool.spare_bytes())).filter(|&kept| is_napping && kept > 0);
        }
        // Chunks that are shared cannot be overwritten, so those that change need room beside them.
        let (borrowed, lent) = pool.borrowed_and_lent();
        Some(for_zeros + self.notes.changed_bytes.load(SeqCst).min(borrowed + lent))
    }

    fn resize(&self, state: &mut Option<ClientState>, gpu: Option<Result<Arc<Gpu>>>, sizing: Sizing) -> Result<bool> {
        let prepare = |pool: &mut Pool, bytes, gpu| {
            tracing::trace!(gpu = self.uuid, bytes, "preparing host memory");
            pool.prepare(bytes, SCARCE, Some(&pinner(gpu))).map(|()| true).map_err(gpunap_engine::Error::cast)
        };
        let gpu = gpu.filter(|_| sizing.expected.is_some()).transpose()?;
        if let Some(gpu) = &gpu {
            let pool = &mut self.ready(state, gpu)?.tier;
            let growth = sizing.growth(pool.host_bytes());
            if growth > 0 {
                return prepare(pool, growth, gpu);
            }
        }
        let Some(ClientState { copy: HostCopy { tier: pool, .. }, gpu }) = state else { return Ok(false) };
        if pool.trim(sizing.spare(), TRIM_STEP) > 0 {
            return Ok(true);
        }
        let Some(gpu) = gpu else { return Ok(false) };
        if pool.pin(&pinner(gpu), STEP).map_err(gpunap_engine::Error::cast::<Failure>)? > 0 {
            return Ok(true);
        }
        match sizing.refill(pool.spare_bytes()) {
            0 => Ok(false),
            refill => prepare(pool, refill, gpu),
        }
    }

    fn preparing_for(&self) -> Option<u64> {
        (!self.notes.is_past_preparing.load(SeqCst))
            .then(|| self.notes.expected.load(SeqCst).max(self.notes.for_snapshot.load(SeqCst)))
    }

    /// Takes the state ahead of maintenance, and ends preparing.
    fn claim(&self) -> MutexGuard<'_, Option<ClientState>> {
        self.notes.waiting.fetch_add(1, SeqCst);
        let state = self.state.lock();
        self.notes.waiting.fetch_sub(1, SeqCst);
        self.notes.is_past_preparing.store(true, SeqCst);
        state
    }

    fn ready<'a>(&self, state: &'a mut Option<ClientState>, gpu: &Arc<Gpu>) -> Result<&'a mut HostCopy<Pool>> {
        let state = match state {
            Some(state) => state,
            None => {
                let pool = Pool::shared(self.heap.clone(), gpu.copier.device().numa_node());
                let copy = HostCopy::new(pool.map_err(gpunap_engine::Error::cast::<Failure>)?);
                state.insert(ClientState { copy, gpu: None })
            }
        };
        state.gpu = Some(gpu.clone());
        Ok(&mut state.copy)
    }

    fn publish(&self, state: &Option<ClientState>) {
        let pool = state.as_ref().map(|state| &state.copy.tier);
        self.notes.host_bytes.store(pool.map_or(0, Pool::host_bytes), SeqCst);
        self.notes.spare_bytes.store(pool.map_or(0, Pool::spare_bytes), SeqCst);
        self.notes.shared_bytes.store(pool.map_or(0, |pool| pool.borrowed_and_lent().0), SeqCst);
    }
}

fn pinner(gpu: &Arc<Gpu>) -> Pinner {
    Pinner::new(gpu.copier.context(), gpu.clone())
}

#[cfg(test)]
mod tests {
    use gpunap_protocol::Kind;

    use super::*;

    fn client() -> Client {
        Client::new("GPU-1", Heap::plain().unwrap())
    }

    fn without_a_driver() -> Gpus {
        Gpus::new(false, || Err(Kind::Unsupported.because("no driver")))
    }

    #[test]
    fn a_client_that_cannot_be_prepared_for_settles_and_is_left_alone() {
        let (client, gpus) = (client(), without_a_driver());
        client.expect(1 << 30);
        assert!(client.is_unsettled() && client.follows_host_memory());
        let steps = [(); 2].map(|()| client.maintain(&gpus, u64::MAX, u64::MAX));
        assert_eq!((steps, client.is_unsettled(), client.follows_host_memory()), ([true, false], false, false));
    }

    #[test]
    fn maintenance_gives_way_to_a_transfer_and_is_due_after_it() {
        let (client, gpus) = (client(), without_a_driver());
        let in_use = client.claim();
        assert!(!client.maintain(&gpus, 0, 0) && client.is_unsettled());
        drop(in_use);
        assert!(!client.maintain(&gpus, 0, 0) && !client.is_unsettled());
    }

    #[test]
    fn a_late_request_to_forget_spares_a_newer_save() {
        let client = client();
        *client.claim() = Some(ClientState { copy: HostCopy::new(Pool::private(None)), gpu: None });
        let (asked_at, seed, method) = (client.saves(), [0; 8], Default::default());
        let spec = SaveSpec { gpu: String::new(), seed, generation: 1, method, packed: true, buffers: Vec::new() };
        assert!(client.using(&without_a_driver(), Some(&spec), |_, _| Ok(())).is_err());
        client.forget(asked_at);
        assert!(client.claim().is_some());
        client.forget(client.saves());
        assert!(client.claim().is_none());
    }

    #[test]
    fn headroom_outlasts_a_short_nap_but_not_a_first_or_a_long_one() {
        let save = Transfer { tracked_bytes: 1 << 30, zero_bytes: 1 << 30, ..Transfer::default() };
        let kept = |has_come_back: bool, nap: Duration| {
            let (client, mut pool) = (client(), Pool::private(None));
            pool.prepare(2 << 20, 0, None).unwrap();
            *client.claim() = Some(ClientState { copy: HostCopy::new(pool), gpu: None });
            has_come_back.then(|| client.note_load());
            client.note_save(&save, false);
            client.notes.left_again.lock().iter_mut().for_each(|at| *at -= nap);
            client.maintain(&without_a_driver(), 0, SCARCE);
            client.host_bytes()
        };
        assert_eq!([kept(true, Duration::ZERO), kept(false, Duration::ZERO), kept(true, NAP)], [2 << 20, 0, 0]);
    }

    #[test]
    fn a_first_save_is_ready_only_once_all_of_it_is_prepared() {
        let (client, mut pool) = (client(), Pool::private(None));
        assert!(!client.is_ready_for(1));
        pool.prepare(2 << 20, 0, None).unwrap();
        client.publish(&Some(ClientState { copy: HostCopy::new(pool), gpu: None }));
        assert_eq!([2 << 20, 4 << 20].map(|bytes| client.is_ready_for(bytes)), [true, false]);
    }

    #[test]
    fn spare_memory_goes_back_when_the_host_runs_short() {
        let (client, gpus, mut pool) = (client(), without_a_driver(), Pool::private(None));
        pool.prepare(2 << 20, 0, None).unwrap();
        client.note_load();
        *client.claim() = Some(ClientState { copy: HostCopy::new(pool), gpu: None });
        assert!(!client.maintain(&gpus, 0, SCARCE) && client.follows_host_memory());
        assert_eq!(client.host_bytes(), 2 << 20);
        assert!(client.maintain(&gpus, 0, SCARCE - 1) && !client.follows_host_memory());
        assert_eq!(client.host_bytes(), 0);
    }
}

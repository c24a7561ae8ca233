//! What the keeper holds for one process on one GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use gpunap_engine::{GpuCopier, HostCopy, Pool, Tier};
use gpunap_os::threads::catch;
use gpunap_protocol::{Failure, Result, Transfer};
use parking_lot::{Mutex, MutexGuard};

use crate::gpu::{Gpu, Gpus};
use crate::sizing::{SCARCE, STEP, Sizing, headroom};

/// The copy is declared first so that its pins go before their context.
struct ClientState {
    copy: HostCopy<Pool>,
    gpu: Option<Arc<Gpu>>,
}

#[derive(Default)]
pub struct Client {
    uuid: String,
    state: Mutex<Option<ClientState>>,
    /// Saves and loads that wait for the state. Maintenance gives way to them.
    waiting: AtomicUsize,
    /// What the first save is expected to need.
    expected: AtomicU64,
    /// Whether preparing for that has ended: by a first save, a failure or a request to let go.
    is_past_preparing: AtomicBool,
    headroom: AtomicU64,
    /// Whether its last transfer was a load. Only then is headroom refilled, so that no resume waits for that.
    is_loaded: AtomicBool,
    /// How often something has happened that bears on the pool's size, and how much of that maintenance has dealt with.
    changes: AtomicU64,
    settled: AtomicU64,
    /// The pool's size and the part of it that is empty slabs, to be read while the state is in use.
    host_bytes: AtomicU64,
    spare_bytes: AtomicU64,
}

impl Client {
    pub fn new(uuid: &str) -> Self {
        Self { uuid: uuid.to_owned(), changes: 1.into(), ..Self::default() }
    }

    pub fn host_bytes(&self) -> u64 {
        self.host_bytes.load(SeqCst)
    }

    /// Whether maintenance has more to do.
    pub fn is_unsettled(&self) -> bool {
        self.settled.load(SeqCst) != self.changes.load(SeqCst)
    }

    /// Whether its pool would shrink or grow if the host's available memory did.
    pub fn follows_host_memory(&self) -> bool {
        self.spare_bytes.load(SeqCst) > 0 || self.preparing_for() > Some(self.host_bytes())
    }

    /// Notes the process's tracked bytes.
    pub fn expect(&self, bytes: u64) {
        self.expected.store(bytes, SeqCst);
        self.changes.fetch_add(1, SeqCst);
    }

    pub fn note_save(&self, transfer: &Transfer) {
        self.headroom.store(headroom(transfer.tracked_bytes, transfer.zero_bytes), SeqCst);
        self.is_loaded.store(false, SeqCst);
    }

    pub fn note_load(&self) {
        self.is_loaded.store(true, SeqCst);
    }

    /// Whether a save or load would find its context there.
    pub fn is_on_gpu(&self) -> bool {
        self.claim().as_ref().is_some_and(|state| state.gpu.is_some())
    }

    /// Drops the host copy.
    pub fn forget(&self) {
        let mut state = self.claim();
        *state = None;
        self.publish(&state);
    }

    /// Keeps the host copy, but neither its pins nor the context.
    pub fn leave_gpu(&self) {
        if let Some(state) = &mut *self.claim() {
            state.copy.tier.unpin();
            state.gpu = None;
        }
        self.changes.fetch_add(1, SeqCst);
    }

    /// Runs a save or load, with the pool pinned if it can be.
    ///
    /// A `streaming` save that fails may leave the only copy of some buffers in the pool. That pool is then left to
    /// the process as it is, since trimming it would wipe them.
    pub fn using<T>(
        &self,
        gpus: &Gpus,
        streaming: bool,
        work: impl FnOnce(&GpuCopier, &mut HostCopy<Pool>) -> Result<T>,
    ) -> Result<T> {
        let mut state = self.claim();
        let gpu = state.as_ref().and_then(|state| state.gpu.clone()).map_or_else(|| gpus.get(&self.uuid), Ok)?;
        let copy = self.ready(&mut state, &gpu)?;
        let outcome = catch(|| work(&gpu.copier, copy));
        state.take_if(|_| streaming && outcome.is_err());
        self.publish(&state);
        self.changes.fetch_add(1, SeqCst);
        outcome
    }

    /// One step towards the right pool size, taking at most `budget` more. Returns whether it did anything.
    pub fn maintain(&self, gpus: &Gpus, budget: u64, available: u64) -> bool {
        let changes = self.changes.load(SeqCst);
        // Before the state is taken, so that no save waits for the neighbours.
        let gpu = match (self.preparing_for() > Some(0)).then(|| gpus.get_in_background(&self.uuid)) {
            Some(None) => return false,
            gpu => gpu.flatten(),
        };
        let Some(mut state) = (self.waiting.load(SeqCst) == 0).then(|| self.state.try_lock()).flatten() else {
            return false;
        };
        let sizing = Sizing { expected: self.preparing_for(), headroom: self.headroom.load(SeqCst), budget, available };
        let worked = catch(|| self.resize(&mut state, gpu, sizing)).unwrap_or_else(|failure| {
            tracing::warn!(gpu = self.uuid, %failure, "cannot prepare host memory");
            self.headroom.store(0, SeqCst);
            // The next step trims what has been prepared so far.
            !self.is_past_preparing.swap(true, SeqCst)
        });
        self.publish(&state);
        if !worked {
            self.settled.store(changes, SeqCst);
        }
        worked
    }

    fn resize(&self, state: &mut Option<ClientState>, gpu: Option<Result<Arc<Gpu>>>, sizing: Sizing) -> Result<bool> {
        if let Some(gpu) = gpu.filter(|_| sizing.expected.is_some()) {
            let pool = &mut self.ready(state, &gpu?)?.tier;
            let growth = sizing.growth(pool.host_bytes());
            if growth > 0 {
                tracing::trace!(gpu = self.uuid, growth, "preparing host memory");
                return pool.prepare(growth, SCARCE).map(|()| true).map_err(gpunap_engine::Error::cast);
            }
        }
        let Some(ClientState { copy: HostCopy { tier: pool, .. }, gpu }) = state else { return Ok(false) };
        let refill = sizing.refill(pool.spare_bytes());
        if refill > 0 && gpu.is_some() && self.is_loaded.load(SeqCst) {
            tracing::trace!(gpu = self.uuid, refill, "refilling headroom");
            return pool.prepare(refill, SCARCE).map(|()| true).map_err(gpunap_engine::Error::cast);
        }
        Ok(pool.trim(sizing.spare(), STEP) > 0)
    }

    fn preparing_for(&self) -> Option<u64> {
        (!self.is_past_preparing.load(SeqCst)).then(|| self.expected.load(SeqCst))
    }

    /// Takes the state ahead of maintenance, and ends preparing.
    fn claim(&self) -> MutexGuard<'_, Option<ClientState>> {
        self.waiting.fetch_add(1, SeqCst);
        let state = self.state.lock();
        self.waiting.fetch_sub(1, SeqCst);
        self.is_past_preparing.store(true, SeqCst);
        state
    }

    fn ready<'a>(&self, state: &'a mut Option<ClientState>, gpu: &Arc<Gpu>) -> Result<&'a mut HostCopy<Pool>> {
        let copy = match state.take() {
            Some(state) => state.copy,
            None => HostCopy::new(
                Pool::shared(gpu.copier.device().numa_node()).map_err(gpunap_engine::Error::cast::<Failure>)?,
            ),
        };
        let copy = &mut state.insert(ClientState { copy, gpu: Some(gpu.clone()) }).copy;
        if let Err(error) = copy.tier.pin(gpu.copier.context()) {
            tracing::warn!(gpu = self.uuid, %error, "cannot pin the pool, so threads will copy");
        }
        Ok(copy)
    }

    fn publish(&self, state: &Option<ClientState>) {
        let pool = state.as_ref().map(|state| &state.copy.tier);
        self.host_bytes.store(pool.map_or(0, Pool::host_bytes), SeqCst);
        self.spare_bytes.store(pool.map_or(0, Pool::spare_bytes), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use gpunap_protocol::Kind;

    use super::*;

    fn without_a_driver() -> Gpus {
        Gpus::new(false, || Err(Kind::Unsupported.because("no driver")))
    }

    #[test]
    fn a_client_that_cannot_be_prepared_for_settles_and_is_left_alone() {
        let (client, gpus) = (Client::new("GPU-1"), without_a_driver());
        client.expect(1 << 30);
        assert!(client.is_unsettled() && client.follows_host_memory());
        let steps = [(); 2].map(|()| client.maintain(&gpus, u64::MAX, u64::MAX));
        assert_eq!((steps, client.is_unsettled(), client.follows_host_memory()), ([true, false], false, false));
    }

    #[test]
    fn maintenance_gives_way_to_a_transfer_and_is_due_after_it() {
        let (client, gpus) = (Client::new("GPU-1"), without_a_driver());
        let in_use = client.claim();
        assert!(!client.maintain(&gpus, 0, 0) && client.is_unsettled());
        drop(in_use);
        assert!(!client.maintain(&gpus, 0, 0) && !client.is_unsettled());
    }

    #[test]
    fn spare_memory_goes_back_when_the_host_runs_short() {
        let (client, gpus, mut pool) = (Client::new("GPU-1"), without_a_driver(), Pool::shared(None).unwrap());
        pool.prepare(2 << 20, 0).unwrap();
        *client.claim() = Some(ClientState { copy: HostCopy::new(pool), gpu: None });
        assert!(!client.maintain(&gpus, 0, SCARCE) && client.follows_host_memory());
        assert_eq!(client.host_bytes(), 2 << 20);
        assert!(client.maintain(&gpus, 0, SCARCE - 1) && !client.follows_host_memory());
        assert_eq!(client.host_bytes(), 0);
    }
}

//! What the keeper holds for one process on one GPU.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use gpunap_engine::{Backing, Pool, SLAB, Shelf, host};
use gpunap_protocol::{Kind, Result};

use super::gpu::{Gpu, Gpus};
use super::lock;

/// Slabs that are added or removed in one step of housekeeping, which a save or load may have to wait for.
const STEP: usize = 8;
/// Empty slabs that stay after a save, for data that grows a little.
const SPARE: usize = 2;
/// With less available host memory than this, nothing is prepared, and what is only prepared goes back.
const SCARCE: u64 = 4 << 30;

/// The shelf is declared first so that its pins go before their context.
pub struct Stock {
    pub shelf: Shelf,
    pub gpu: Option<Arc<Gpu>>,
}

pub struct Tenant {
    uuid: String,
    stock: Mutex<Option<Stock>>,
    /// Saves and loads that wait for the stock. Housekeeping gives way to them.
    waiting: AtomicUsize,
    /// What the first save is expected to need.
    expected: AtomicU64,
    /// Whether to prepare for that. Not after a first save, a failure or a request to let go.
    eager: AtomicBool,
    unsettled: AtomicBool,
    host_bytes: AtomicU64,
}

impl Tenant {
    pub fn new(uuid: &str) -> Self {
        Self {
            uuid: uuid.to_owned(),
            stock: Mutex::new(None),
            waiting: AtomicUsize::new(0),
            expected: AtomicU64::new(0),
            eager: AtomicBool::new(true),
            unsettled: AtomicBool::new(true),
            host_bytes: AtomicU64::new(0),
        }
    }

    pub fn host_bytes(&self) -> u64 {
        self.host_bytes.load(Relaxed)
    }

    /// Whether housekeeping has more to do.
    pub fn is_unsettled(&self) -> bool {
        self.unsettled.load(Relaxed)
    }

    /// Notes the process's tracked bytes.
    pub fn expect(&self, bytes: u64) {
        self.expected.store(bytes, Relaxed);
        self.unsettled.store(true, Relaxed);
    }

    /// Whether a save or load would find its context there.
    pub fn is_on_gpu(&self) -> bool {
        self.claim().as_ref().is_some_and(|stock| stock.gpu.is_some())
    }

    /// Drops the host copy.
    pub fn forget(&self) {
        *self.claim() = None;
        self.host_bytes.store(0, Relaxed);
    }

    /// Keeps the host copy, but neither its pins nor the context.
    pub fn leave_gpu(&self) {
        if let Some(stock) = &mut *self.claim() {
            stock.shelf.pool.unpin();
            stock.gpu = None;
        }
    }

    /// Runs a save or load, with the pool pinned if it can be.
    ///
    /// A `piecemeal` save that fails may leave the only copy of some buffers in the pool. That pool is then left to
    /// the process as it is, since trimming it would wipe them.
    pub fn using<T>(
        &self,
        gpus: &Gpus,
        piecemeal: bool,
        work: impl FnOnce(&Gpu, &mut Shelf) -> Result<T>,
    ) -> Result<T> {
        let mut stock = self.claim();
        let (gpu, shelf) = self.ready(&mut stock, gpus)?;
        let outcome = host::catch(|| work(&gpu, shelf));
        stock.take_if(|_| piecemeal && outcome.is_err());
        self.host_bytes.store(stock.as_ref().map_or(0, |stock| stock.shelf.pool.bytes()), Relaxed);
        self.unsettled.store(true, Relaxed);
        outcome
    }

    /// Takes the stock ahead of housekeeping, and ends preparing.
    fn claim(&self) -> MutexGuard<'_, Option<Stock>> {
        self.waiting.fetch_add(1, Relaxed);
        let stock = lock(&self.stock);
        self.waiting.fetch_sub(1, Relaxed);
        self.eager.store(false, Relaxed);
        stock
    }

    fn ready<'a>(&self, stock: &'a mut Option<Stock>, gpus: &Gpus) -> Result<(Arc<Gpu>, &'a mut Shelf)> {
        let gpu = stock.as_ref().and_then(|stock| stock.gpu.clone()).map_or_else(|| gpus.get(&self.uuid), Ok)?;
        if stock.is_none() {
            let pool = Pool::new(Backing::shared()?, gpu.lane.device().numa_node());
            *stock = Some(Stock { shelf: Shelf::new(pool), gpu: None });
        }
        let stock = stock.as_mut().ok_or_else(|| Kind::Failed.because("no shelf"))?;
        stock.gpu = Some(gpu.clone());
        // Unpinned, the data goes through the ring.
        let _ = stock.shelf.pool.pin(gpu.lane.context());
        Ok((gpu, &mut stock.shelf))
    }

    /// One step towards the right pool size, taking at most `budget` more. Returns whether it did anything.
    pub fn tend(&self, gpus: &Gpus, budget: u64) -> Result<bool> {
        let Some(mut stock) = (self.waiting.load(Relaxed) == 0).then(|| self.stock.try_lock().ok()).flatten() else {
            return Ok(false);
        };
        let (eager, available) = (self.eager.load(Relaxed), host::available());
        let expected = self.expected.load(Relaxed).div_ceil(SLAB) as usize;
        let mut step = || {
            let affordable = (budget.min(available.saturating_sub(2 * SCARCE)) / SLAB) as usize;
            if eager && expected > 0 {
                let pool = &mut self.ready(&mut stock, gpus)?.1.pool;
                let missing = expected.saturating_sub((pool.bytes() / SLAB) as usize).min(affordable).min(STEP);
                if missing > 0 {
                    pool.allow(SCARCE);
                    return pool.grow(missing).map(|()| true);
                }
            }
            let keep = if available < SCARCE {
                0
            } else if eager {
                expected
            } else {
                SPARE
            };
            Ok(stock.as_mut().is_some_and(|stock| stock.shelf.pool.trim(keep, STEP) > 0))
        };
        let worked = step().inspect_err(|_| self.eager.store(false, Relaxed));
        self.host_bytes.store(stock.as_ref().map_or(0, |stock| stock.shelf.pool.bytes()), Relaxed);
        let moved_on = self.expected.load(Relaxed).div_ceil(SLAB) as usize != expected;
        self.unsettled.store(worked == Ok(true) || moved_on, Relaxed);
        worked
    }
}

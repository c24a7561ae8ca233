//! The keeper's contexts. Each lives for as long as a client uses it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use gpunap_control::{neighbours, room};
use gpunap_driver::{Primary, attribute, nvml};
use gpunap_engine::GpuCopier;
use gpunap_protocol::job::Driver;
use gpunap_protocol::{Failure, Kind, Result};
use parking_lot::Mutex;

/// How long preparing waits for the work of restored jobs on a GPU to end.
const NEIGHBOUR_WAIT: Duration = Duration::from_millis(500);
/// The pause after that was in vain. It doubles up to the second of these, since each attempt holds those jobs up.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// A context with the engine's kernels. The copier is declared first so that it is dropped first.
pub struct Gpu {
    pub copier: GpuCopier,
    _primary: Primary,
    /// How much GPU memory was taken while it was made.
    bytes: u64,
}

/// The contexts, by their GPUs' UUIDs.
pub struct Gpus {
    load_driver: Box<dyn Fn() -> Result<()> + Send + Sync>,
    simulated: bool,
    open: Mutex<HashMap<String, Weak<Gpu>>>,
    /// Held while one is made, which takes too long to hold `open` for.
    opening: Mutex<()>,
    /// When making one in the background was last put off, and for how long.
    put_off: Mutex<HashMap<String, (Instant, Duration)>>,
}

impl Gpus {
    pub fn new(simulated: bool, load_driver: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self {
            load_driver: Box::new(load_driver),
            simulated,
            open: Mutex::default(),
            opening: Mutex::default(),
            put_off: Mutex::default(),
        }
    }

    /// The GPU memory that they hold.
    pub fn bytes(&self) -> u64 {
        let open: Vec<Arc<Gpu>> = self.open.lock().values().filter_map(Weak::upgrade).collect();
        open.iter().map(|gpu| gpu.bytes).sum()
    }

    /// The context on a GPU for preparing, which no command covers. It is made only while restored jobs there are idle,
    /// since their kernels cannot be preempted. `None`: try again later.
    pub fn get_in_background(&self, uuid: &str) -> Option<Result<Arc<Gpu>>> {
        if let Some(gpu) = self.existing(uuid) {
            return Some(Ok(gpu));
        }
        let last = self.put_off.lock().get(uuid).copied();
        if last.is_some_and(|(at, pause)| at.elapsed() < pause) {
            return None;
        }
        let driver = Driver { simulated: self.simulated, environment: Driver::own_environment(), ..Driver::default() };
        // Loading the driver does no work on the GPU, so the jobs need not wait for it.
        let held = (self.load_driver)()
            .and_then(|()| neighbours::hold(&driver, &[uuid.into()].into(), &BTreeSet::new(), NEIGHBOUR_WAIT));
        match held {
            Err(failure) if failure.kind == Kind::Timeout => {
                let pause = last.map_or(PAUSES[0], |(_, pause)| PAUSES[1].min(2 * pause));
                tracing::info!(gpu = uuid, %failure, ?pause, "preparing is put off");
                self.put_off.lock().insert(uuid.into(), (Instant::now(), pause));
                None
            }
            held => {
                self.put_off.lock().remove(uuid);
                Some(held.and_then(|_held| self.get(uuid)))
            }
        }
    }

    fn existing(&self, uuid: &str) -> Option<Arc<Gpu>> {
        self.open.lock().get(uuid).and_then(Weak::upgrade)
    }

    /// The context on a GPU, made now if need be.
    pub fn get(&self, uuid: &str) -> Result<Arc<Gpu>> {
        let _opening = self.opening.lock();
        if let Some(gpu) = self.existing(uuid) {
            return Ok(gpu);
        }
        (self.load_driver)()?;
        let device = room::device(uuid)?;
        if device.has(attribute::COMPUTE_MODE) {
            return Err(Kind::Unsupported.because("the GPU's compute mode allows no second process"));
        }
        let free = || device.uuid().ok().filter(|_| !self.simulated).and_then(nvml::free_memory).unwrap_or(0);
        let before = free();
        let primary = Primary::retain(device)?;
        // The engine's kernels use no stack, and the stacks are half of a context.
        let _ = primary.context().enter()?.set_stack_limit(0);
        let copier = GpuCopier::open(device, primary.context()).map_err(gpunap_engine::Error::cast::<Failure>)?;
        let bytes = nvml::used_by_this_process(device.uuid()?).unwrap_or_else(|| before.saturating_sub(free()));
        tracing::info!(gpu = uuid, bytes, "opened a context");
        let gpu = Arc::new(Gpu { copier, _primary: primary, bytes });
        self.open.lock().insert(uuid.to_owned(), Arc::downgrade(&gpu));
        Ok(gpu)
    }
}

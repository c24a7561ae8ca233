//! The keeper's contexts. Each lives for as long as a tenant uses it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use gpunap_control::{Host, room};
use gpunap_driver::{Primary, attribute, nvml};
use gpunap_engine::Lane;
use gpunap_protocol::{Kind, Result};

use super::lock;

/// A context with the engine's kernels. The lane is declared first so that it is dropped first.
pub struct Gpu {
    pub lane: Lane,
    _primary: Primary,
    /// How much GPU memory was taken while it was made.
    bytes: u64,
}

/// The contexts, by their GPUs' UUIDs.
pub struct Gpus {
    host: Arc<dyn Host>,
    simulated: bool,
    open: Mutex<HashMap<String, Weak<Gpu>>>,
    /// Held while one is made, which takes too long to hold `open` for.
    opening: Mutex<()>,
}

impl Gpus {
    pub fn new(host: Arc<dyn Host>, simulated: bool) -> Self {
        Self { host, simulated, open: Mutex::default(), opening: Mutex::default() }
    }

    /// The GPU memory that they hold.
    pub fn bytes(&self) -> u64 {
        let open: Vec<Arc<Gpu>> = lock(&self.open).values().filter_map(Weak::upgrade).collect();
        open.iter().map(|gpu| gpu.bytes).sum()
    }

    /// The context on a GPU, made now if need be.
    pub fn get(&self, uuid: &str) -> Result<Arc<Gpu>> {
        let _opening = lock(&self.opening);
        if let Some(gpu) = lock(&self.open).get(uuid).and_then(Weak::upgrade) {
            return Ok(gpu);
        }
        room::load_driver(&*self.host, self.simulated)?;
        let device = room::device(uuid)?;
        if device.has(attribute::COMPUTE_MODE) {
            return Err(Kind::Unsupported.because("the GPU's compute mode allows no second process"));
        }
        let free = || device.uuid().ok().filter(|_| !self.simulated).and_then(nvml::free_memory).unwrap_or(0);
        let before = free();
        let primary = Primary::retain(device)?;
        // The engine's kernels use no stack, and the stacks are half of a context.
        let _ = primary.context().enter()?.set_stack_limit(0);
        let lane = Lane::open(device, primary.context())?;
        let bytes = nvml::used_by_this_process(device.uuid()?).unwrap_or_else(|| before.saturating_sub(free()));
        let gpu = Arc::new(Gpu { lane, _primary: primary, bytes });
        lock(&self.open).insert(uuid.to_owned(), Arc::downgrade(&gpu));
        Ok(gpu)
    }
}

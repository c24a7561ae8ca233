//! What can be done to a model. Models go by their place in the settings.

use std::collections::BTreeSet;
use std::fmt::Display;

use gpunap_control::{Failure, Result};

/// How far a parked model has sunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    ContextKept,
    OffGpu,
    OnDisk,
}

/// What a model's job says about itself.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// `None` while it runs. A job cannot tell the disk from host memory.
    pub parked: Option<Depth>,
    /// The UUIDs of its GPUs. It has none until it uses CUDA.
    pub gpus: BTreeSet<String>,
    pub gpu_bytes: u64,
    pub host_bytes: u64,
}

/// A job that an earlier `serve` has left.
pub struct Found {
    pub port: u16,
    pub was_ready: bool,
}

/// The models' jobs. Calls block, and those that move a job return the bytes that they have copied.
pub trait Backend: Send + Sync {
    fn find(&self, model: usize) -> Option<Found>;

    /// Starts its job, and returns the port on which that will listen.
    fn start(&self, model: usize) -> Result<u16>;

    /// Takes note that its server answers.
    fn ready(&self, model: usize);

    /// Why its job is gone, if it is.
    fn ended(&self, model: usize) -> Option<Failure>;

    /// Fails with `Damaged` if the job has lost its GPU state, and otherwise if it cannot say now.
    fn look(&self, model: usize) -> Result<Seen>;

    /// Whether it could wake or start now, or once `leaving` is parked. `None` if its size is not known.
    fn fits(&self, model: usize, leaving: Option<usize>) -> Option<bool>;

    /// Also returns how far it has got, which is further if it cannot keep its context.
    fn park(&self, model: usize, depth: Depth) -> Result<(Depth, u64)>;

    fn wake(&self, model: usize) -> Result<u64>;

    /// Parks `leaving` with its context kept, while `model` wakes.
    fn switch(&self, leaving: usize, model: usize) -> Result<(u64, u64)>;

    /// Ends all of its processes. If it is `for_good`, they get a moment to do so themselves, and it never starts again.
    fn stop(&self, model: usize, for_good: bool);

    /// Tells the user something.
    fn note(&self, text: &dyn Display);
}

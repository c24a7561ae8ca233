//! What `gpunap status` shows, kept where it can be read while a checkpoint holds everything else.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use gpunap_driver::{Device, MIN_DRIVER, attribute};
use gpunap_protocol::job::{Driver, Sharing, State, Status};
use gpunap_protocol::{Failure, Kind, keeper};

use crate::dirty::forecast;
use crate::memory::{MEMORY, Memory, is_alive};
use crate::route::real;
use crate::{lock, lock_within};

static BOARD: LazyLock<Mutex<Status>> = LazyLock::new(|| {
    let driver = Driver {
        version: gpunap_driver::version().unwrap_or(0),
        simulated: gpunap_driver::is_simulated(),
        path: real::library().map(|(path, _)| path).unwrap_or_default(),
        environment: Driver::own_environment(),
    };
    let keeper = std::env::var(keeper::VARIABLE).ok().filter(|name| !name.is_empty());
    Mutex::new(Status { driver, keeper, ..Status::default() })
});
static PROGRESS: AtomicU64 = AtomicU64::new(0);

/// The status as it was last noted. Never held for long.
pub fn board() -> MutexGuard<'static, Status> {
    lock(&BOARD)
}

/// The process's state.
pub fn state() -> State {
    board().state
}

/// Notes a new state.
pub fn set_state(state: State) {
    set_state_with(state, false);
}

/// [`set_state`], with whether only the buffers are off the GPU.
pub fn set_state_with(state: State, context_stays: bool) {
    PROGRESS.store(0, Ordering::Relaxed);
    let mut board = board();
    (board.state, board.context_stays) = (state, context_stays);
}

/// Notes that more bytes have been dealt with.
pub fn advance(bytes: u64) {
    PROGRESS.fetch_add(bytes, Ordering::Relaxed);
}

/// Notes what the ledger says, and returns what rules a checkpoint out.
pub fn note(memory: &Memory) -> Vec<Failure> {
    let mut blockers = memory.blockers();
    let version = board().driver.version;
    if version < MIN_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let reason = format!("its driver (CUDA {major}.{minor}) cannot checkpoint; install NVIDIA driver 570 or later");
        blockers.insert(0, Kind::Unsupported.because(reason));
    }
    let devices: Vec<Device> = memory.tracked().into_keys().collect();
    let devices = if devices.is_empty() { Device::all().unwrap_or_default() } else { devices };
    if devices.iter().any(|device| device.has(attribute::MPS)) {
        blockers.push(Kind::Unsupported.because("it runs under MPS, which the driver cannot checkpoint"));
    }
    if may_use_peer_memory() {
        let reason =
            "it uses InfiniBand while nvidia-peermem is loaded, so a network card may be holding its GPU memory";
        blockers.push(Kind::Unsupported.because(reason));
    }
    if devices.iter().any(|device| device.is_mig()) {
        blockers.push(Kind::Unsupported.because("it runs on a MIG instance, which the driver cannot checkpoint"));
    }
    let sharing = Sharing { own_pid: std::process::id(), peers: memory.sharers().into_iter().collect() };
    let mut board = board();
    board.tracked_bytes = memory.own().map(|(_, buffer)| buffer.size).sum();
    board.buffers = memory.own().count() as u64;
    board.driver_bytes = memory.untracked.values().map(|entry| entry.size).sum();
    board.sharing = sharing;
    board.blockers.clone_from(&blockers);
    blockers
}

/// Registering GPU memory for RDMA through that module takes no CUDA call, so no hook sees it.
fn may_use_peer_memory() -> bool {
    let open = || {
        std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().flat_map(|entry| entry.path().read_link())
    };
    ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"].iter().any(|module| std::path::Path::new(module).exists())
        && open().any(|target| target.to_string_lossy().starts_with("/dev/infiniband/uverbs"))
}

/// The status now.
pub fn current() -> Status {
    forecast::catch_up();
    // In every other state the ledger is as it was noted when the gate closed.
    if let Some(memory) = (state() == State::Running).then(|| lock_within(&MEMORY, Duration::from_millis(50))).flatten()
        && state() == State::Running
    {
        note(&memory);
        let predicted = forecast::predicted_bytes(&memory);
        board().dirty.predicted_bytes = Some(predicted);
    }
    let mut noted = board().clone();
    noted.sharing.peers.retain(is_alive);
    let dirty = forecast::summary(noted.dirty.predicted_bytes);
    Status { progress_bytes: PROGRESS.load(Ordering::Relaxed), dirty, ..noted }
}

//! The driver's own checkpoint of a process.

use std::time::Duration;

use crate::sys::{self, out};
use crate::{Error, Result, Uuid, code};

/// The CUDA version of driver 570, the first with the checkpoint calls.
pub const MIN_DRIVER: i32 = 12080;

/// Where the driver has a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessState {
    /// Its CUDA calls run.
    Running,
    /// Its CUDA calls wait.
    Locked,
    /// Its GPU state is in host memory.
    Checkpointed,
    /// A checkpoint or restore failed for good.
    Failed,
    /// Its GPU state is on its way to host memory.
    Checkpointing,
    /// Its GPU state is on its way back.
    Restoring,
}

impl ProcessState {
    /// The state with this `CUprocessState`, unless it is newer than this program.
    pub fn from_raw(raw: i32) -> Option<Self> {
        let all = [Self::Running, Self::Locked, Self::Checkpointed, Self::Failed, Self::Checkpointing, Self::Restoring];
        all.get(usize::try_from(raw).ok()?).copied()
    }
}

/// A CUDA process, this one included, by pid.
#[derive(Clone, Copy, Debug)]
pub struct Process(pub i32);

impl Process {
    /// This process.
    pub fn this() -> Self {
        Self(std::process::id() as i32)
    }

    /// Its state.
    pub fn state(self) -> Result<ProcessState> {
        // SAFETY: `out` gives a valid place.
        let raw = out(|state| unsafe { sys::cuCheckpointProcessGetState(self.0, state) })?;
        ProcessState::from_raw(raw).ok_or(Error { call: "cuCheckpointProcessGetState", code: code::NOT_SUPPORTED })
    }

    /// The thread that does the driver's work, which has to stay awake for it.
    pub fn restore_thread(self) -> Result<i32> {
        // SAFETY: `out` gives a valid place.
        out(|thread| unsafe { sys::cuCheckpointProcessGetRestoreThreadId(self.0, thread) })
    }

    /// Running to locked. A zero timeout waits for ever.
    pub fn lock(self, timeout: Duration) -> Result<()> {
        let milliseconds = timeout.as_millis().min(u32::MAX.into()) as u64;
        // SAFETY: the arguments are 64 bytes: the timeout, then reserved zeros.
        unsafe { sys::cuCheckpointProcessLock(self.0, &[milliseconds, 0, 0, 0, 0, 0, 0, 0]) }
    }

    /// Locked to checkpointed.
    pub fn checkpoint(self) -> Result<()> {
        // SAFETY: the arguments are 64 reserved zero bytes.
        unsafe { sys::cuCheckpointProcessCheckpoint(self.0, &[0; 8]) }
    }

    /// Checkpointed to locked, moving from the first GPU of each pair to the second.
    pub fn restore(self, device_map: &[(Uuid, Uuid)]) -> Result<()> {
        let pairs: Vec<[[u8; 16]; 2]> = device_map.iter().map(|(old, new)| [old.0, new.0]).collect();
        let list = if pairs.is_empty() { 0 } else { pairs.as_ptr() as u64 };
        // SAFETY: the arguments are 64 bytes: the list, which outlives the call, its length, then reserved zeros.
        unsafe { sys::cuCheckpointProcessRestore(self.0, &[list, pairs.len() as u64, 0, 0, 0, 0, 0, 0]) }
    }

    /// Locked to running.
    pub fn unlock(self) -> Result<()> {
        // SAFETY: the arguments are 64 reserved zero bytes.
        unsafe { sys::cuCheckpointProcessUnlock(self.0, &[0; 8]) }
    }
}

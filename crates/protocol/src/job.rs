//! What a CUDA process under the preload can be asked. Every answer is a `Result` of the type that the request names.
//!
//! `Pause`, `Resume` and `Attach` reserve the process for their connection. If that closes while the process has its
//! GPU state, the process runs on.

use serde::{Deserialize, Serialize};

use crate::{BufferSpec, Failure, Hello, SaveSpec, Transfer};

/// The environment variable that names the folder for [`Request::Spill`].
pub const SPILL_VARIABLE: &str = "GPUNAP_SPILL";

/// A request to a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answers with a [`Status`], at once.
    Status,
    /// Answers with a [`crate::dirty::Explanation`], without pausing the process.
    Explain,
    /// Asks the driver what the status does not show. Answers with a [`Diagnosis`].
    Diagnose {
        /// Whether it may try the driver's lock, which holds the process up for a moment.
        try_lock: bool,
    },
    /// Answers with the lines of the process's log.
    Log,
    /// For measuring what tracking costs: with `true`, launches, copies and replays go unnoted until this
    /// connection's next request or its end. The next checkpoint then fingerprints everything. Answers with `()`.
    #[serde(rename = "mute")]
    DisableTracking(bool),
    /// Closes the gate and waits for the GPU's work, or fails with the gate open. Answers with [`Paused`].
    Pause {
        /// How long to try.
        timeout_ms: u64,
        /// Whether to pause despite [`Status::blockers`].
        #[serde(default)]
        may_keep_context: bool,
    },
    /// Reserves the process, and names the state that it returns to if this connection ends. To `Running` it has its
    /// keeper resume it, and to `Suspended` it undoes a resume. `None` ends any lease, also an earlier one under which
    /// it is still waiting for room. Answers with `()`.
    Lease(Option<State>),
    /// Keeps a process idle while gpunap works on a GPU where the driver has restored it, or is going to. Answers at
    /// once with whether that is so. If it is, it answers again with `()` once its GPU work has ended, and starts no
    /// more until the connection closes. It stays open to other commands.
    Hold {
        /// The GPUs' UUIDs.
        gpus: Vec<String>,
        /// The [`Driver::machine`] that they are in.
        machine: String,
        /// How long to try.
        timeout_ms: u64,
    },
    /// Takes a paused process off the GPU. Answers with a [`Report`]. One descriptor may come along: a folder that is
    /// to hold the data in place of memory.
    Suspend(SuspendOptions),
    /// Takes a suspended process further away. Answers with a [`Report`]. One descriptor may come along: a folder that
    /// its host copy is to move to.
    Sink {
        /// Whether contexts that it has kept leave the GPU now.
        free_context: bool,
    },
    /// Moves a suspended process's host copy to its [`Status::spill`] folder. Answers with a [`Report`]. A command that
    /// comes meanwhile waits for that.
    Spill,
    /// Brings a suspended process back, paused. Answers with a [`Report`]. After `RestoreContext`, one descriptor may
    /// come along: a pipe that stays open while another job is making room. Its keeper then takes the room as it appears.
    Resume(ResumeOptions),
    /// Has the driver bring a suspended process back ahead of its buffers. The caller has seen room for the driver's
    /// state. Answers with `()`. Unless `Resume` follows on this connection, the process leaves again.
    ///
    /// If the pipe of `Resume` comes along already, its keeper starts to load meanwhile. Only for a job of one
    /// process, since loads do not know of each other's room.
    #[serde(rename = "enter")]
    RestoreContext {
        /// What that load leaves free for the driver, on each GPU.
        reserve: u64,
    },
    /// Undoes `RestoreContext`. Answers with `()`.
    #[serde(rename = "withdraw")]
    RollBackContext,
    /// Has a paused process map what it imports again, while the exporters are still paused and cannot free it. Answers
    /// with `()`.
    Reshare,
    /// Lets a paused process run. Answers with `()`.
    #[serde(rename = "proceed")]
    Unpause,
    /// Hands a paused process's buffers to the caller. Answers with an [`Exported`], then sends the descriptors of
    /// its specs' buffers. A suspended process sends the two of each spec's host copy instead.
    Export,
    /// Takes a process that has exported its buffers off the GPU without saving them. Answers with [`Detached`], then
    /// closes every socket, this one last, until a byte arrives on its wake pipe.
    #[serde(rename = "park")]
    Detach,
    /// Brings a detached process back, paused. The descriptors follow in the order of `Export`. Answers with a [`Report`].
    /// One that was suspended takes its host copies back and stays so, unless it is a restored copy.
    #[serde(rename = "unpark")]
    Attach(Attach),
    /// For `cuda-checkpoint`: pauses, saves the buffers in the process itself, releases them and has the driver lock
    /// it. It loads them again by itself once the driver has been told to unlock. Answers with `()`.
    Lock {
        /// How long to try to pause.
        timeout_ms: u64,
    },
    /// For CUDA IPC: shares a buffer with the caller. Answers with `()` and its descriptor.
    #[serde(rename = "borrow")]
    Fetch {
        /// The buffer.
        id: u64,
    },
    /// Asks which buffer the descriptor that comes along was exported from. Answers with its id.
    Identify {
        /// Whether the caller imports it, and so becomes its importer.
        claim: bool,
    },
    /// For CUDA IPC: the caller no longer maps a buffer. Answers with `()`.
    Return {
        /// The buffer.
        id: u64,
    },
}

/// Options of [`Request::Suspend`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SuspendOptions {
    /// Copy every chunk.
    pub full: bool,
    /// Fingerprint every chunk, and have the next resume check them.
    pub check: bool,
    /// Give each buffer up as soon as a keeper has saved it. Others may take that room, so after a later failure stay
    /// suspended, for the caller to resume.
    #[serde(rename = "piecemeal")]
    pub streaming: bool,
    /// Another job is taking the room: stay suspended after any failure.
    pub hand_off: bool,
    /// Skip the driver's checkpoint, and leave on the GPU what cannot move safely.
    pub keep_context: Option<KeepContext>,
    /// Fail where the driver refuses a profiled process, which otherwise keeps its context.
    pub free_context: bool,
    /// This undoes a resume: go back to the host copy that it loaded, in the way that the process was suspended.
    pub undo: bool,
}

/// What a process that keeps its context cannot know by itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KeepContext {
    /// Those of its [`Sharing::peers`] that are not being suspended with it.
    pub outsiders: Vec<u32>,
    /// Its buffers that their importers have tied.
    pub tied: Vec<Tied>,
}

/// An imported buffer that cannot move, because of what the importer has done with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tied {
    /// Its exporter.
    pub pid: u32,
    /// Its id there.
    pub id: u64,
    /// The library's name for the cause.
    pub tie: String,
}

/// The answer to [`Request::Pause`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Paused {
    /// The processes that it shares GPU memory with.
    #[serde(flatten)]
    pub sharing: Sharing,
    /// What rules the driver's checkpoint out.
    pub blockers: Vec<Failure>,
    /// What has to stay in other processes for its sake.
    pub tied: Vec<Tied>,
}

/// The answer to [`Request::Diagnose`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    /// The error that one of its contexts answers every call with.
    pub sticky_error: Option<Failure>,
    /// What rules the driver's checkpoint out.
    pub blockers: Vec<Failure>,
}

/// GPU memory that a suspend leaves where it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stayed {
    /// Why.
    pub reason: String,
    /// How much.
    pub bytes: u64,
}

/// Options of [`Request::Resume`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ResumeOptions {
    /// Prove that every chunk is as it was.
    pub check: bool,
    /// Give the host copy back afterwards.
    pub drop_cache: bool,
    /// Do not insist on room for the driver's own state.
    pub force: bool,
    /// The caller has seen that the GPUs have room. Otherwise a keeper has to secure it.
    pub room_checked: bool,
}

/// The contents of [`Request::Attach`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attach {
    /// How many descriptors follow.
    pub descriptors: usize,
    /// The [`Exported::generation`] that they belong to.
    pub generation: u64,
    /// Whether this is a copy that CRIU has brought back, and not the process that was dumped.
    pub restored: bool,
    /// The caller has seen room for the driver's state. Otherwise the process takes its buffers and stays suspended.
    pub room_checked: bool,
    /// Pairs of old and new GPU UUIDs.
    pub device_map: Vec<(String, String)>,
    /// The keeper to use from now on.
    pub keeper: Option<String>,
}

/// Where a process is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its CUDA calls run.
    #[default]
    Running,
    /// It is on the GPU, and its CUDA calls wait.
    Paused,
    /// It is leaving the GPU.
    Suspending,
    /// It is off the GPU, with its data in a host copy.
    Suspended,
    /// It is coming back.
    Resuming,
    /// It is off the GPU for a snapshot, whose taker holds its GPU memory.
    Snapshotting,
    /// `cuda-checkpoint` has locked it, and may have checkpointed it. It holds its data itself.
    Locked,
    /// The driver has lost its state.
    Failed,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What a process says about itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// What its library understands.
    pub hello: Hello,
    /// Where it is.
    pub state: State,
    /// GPU memory that gpunap moves itself.
    pub tracked_bytes: u64,
    /// The number of buffers in that.
    pub buffers: u64,
    /// The application's GPU allocations that are left to the driver's checkpoint.
    pub driver_bytes: u64,
    /// Host memory that holds its copy of GPU data.
    pub host_bytes: u64,
    /// What it has of that copy in the host memory of other processes.
    pub shared_bytes: u64,
    /// What it has of that copy on disk.
    pub disk_bytes: u64,
    /// The folder that the copy may move to when host memory runs short.
    pub spill: Option<String>,
    /// For how long it has been suspended.
    pub suspended_seconds: Option<f64>,
    /// What it predicts to have changed since the last checkpoint.
    pub dirty: crate::dirty::Summary,
    /// How many of the tracked bytes the operation in progress has dealt with.
    pub progress_bytes: u64,
    /// Completed suspends and snapshots.
    pub checkpoints: u64,
    /// How often it has been brought back from a snapshot.
    pub restores: u64,
    /// What rules the driver's checkpoint out, and with it snapshots and freeing the context.
    pub blockers: Vec<Failure>,
    /// The first of those that also rules out a suspend that keeps the context.
    pub suspend_blocker: Option<Failure>,
    /// What such a suspend leaves on the GPU beside the context.
    pub stays: Vec<Stayed>,
    /// The UUIDs of the GPUs that it uses.
    pub gpus: Vec<String>,
    /// Whether the driver has restored it, after which its kernels cannot be preempted.
    pub driver_restored: bool,
    /// The processes that it shares GPU memory with.
    pub sharing: Sharing,
    /// Why it has not got its buffers back since `cuda-checkpoint` unlocked it. It keeps trying.
    pub stalled: Option<Failure>,
    /// Whether it is suspended with only its buffers off the GPU.
    pub context_stays: bool,
    /// While it is off the GPU, what it needs to come back.
    pub needs: Vec<MemoryRequirement>,
    /// The name of its keeper, if it was given one.
    pub keeper: Option<String>,
    /// The driver that it runs on.
    pub driver: Driver,
}

/// The memory that a process needs on one GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryRequirement {
    /// The GPU's UUID.
    pub gpu: String,
    /// The GPU's model.
    pub model: String,
    /// For those of its buffers that are not on the GPU.
    pub tracked_bytes: u64,
    /// For the driver's state, by estimate.
    pub driver_bytes: u64,
    /// For the thread stacks of contexts that are on the GPU. Those of the others are among `driver_bytes`.
    pub stack_bytes: u64,
    /// The part of `driver_bytes` that is only a margin for error. One margin does for all processes on a GPU.
    pub margin_bytes: u64,
    /// Whether a keeper has the data, and so will secure the memory.
    pub kept: bool,
}

/// What another process needs to see the same GPUs through the same driver.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Driver {
    /// The CUDA version that it implements.
    pub version: i32,
    /// Whether it is the simulated one.
    pub simulated: bool,
    /// The library's path.
    pub path: String,
    /// The environment variables for which [`Driver::reads`] holds.
    pub environment: Vec<(String, String)>,
}

impl Driver {
    /// Whether an environment variable decides which GPUs a process sees.
    pub fn reads(name: &str) -> bool {
        ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"].contains(&name) || name.starts_with("GPUNAP_SIM_")
    }

    /// Which machine's GPUs a process with this environment sees: each simulated one has a folder.
    pub fn machine(&self) -> &str {
        self.environment.iter().find(|(name, _)| name == "GPUNAP_SIM_DIR").map_or("", |(_, folder)| folder)
    }

    /// This process's variables for which [`Driver::reads`] holds, sorted.
    pub fn own_environment() -> Vec<(String, String)> {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok().filter(|name| Self::reads(name))?, value.into_string().ok()?))
        };
        let mut variables: Vec<_> = std::env::vars_os().filter_map(text).collect();
        variables.sort();
        variables
    }
}

/// The processes that share GPU memory with a paused one. They have to leave the GPU together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sharing {
    /// The process's pid in its own namespace.
    pub own_pid: u32,
    /// The others' pids in that namespace.
    pub peers: Vec<u32>,
}

/// One step of an operation. Steps may overlap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Phase {
    /// What was done.
    pub name: String,
    /// How long it took.
    pub seconds: f64,
}

/// The account of one process's suspend or resume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The bulk data.
    pub transfer: Transfer,
    /// Whether a keeper moved it.
    pub keeper: bool,
    /// The host memory that the driver took for its own state.
    pub driver_staging_bytes: u64,
    /// Whether only the buffers have left the GPU.
    pub context_stays: bool,
    /// What has then stayed beside the context.
    pub stayed: Vec<Stayed>,
    /// The steps, in order.
    pub phases: Vec<Phase>,
}

/// The answer to [`Request::Export`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exported {
    /// What a keeper needs to save the buffers, one for each GPU.
    #[serde(rename = "orders")]
    pub specs: Vec<SaveSpec>,
    /// The number of this save among the process's.
    pub generation: u64,
    /// A descriptor in the process. Writing a byte to it has a detached process listen again.
    #[serde(rename = "doorbell")]
    pub wake_pipe: i32,
}

impl Exported {
    /// The buffers, in the order of their descriptors.
    pub fn buffers(&self) -> impl Iterator<Item = &BufferSpec> {
        self.specs.iter().flat_map(|spec| &spec.buffers)
    }
}

/// The answer to [`Request::Detach`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detached {
    /// The steps.
    pub report: Report,
    /// What the process needs to come back.
    pub needs: Vec<MemoryRequirement>,
}

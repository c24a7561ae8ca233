//! What the keeper can be asked. Each request has a connection of its own.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use crate::{Channel, Hello, Kind, Result, SaveSpec, Transfer, socket};

/// The environment variable that names a job's keeper.
pub const VARIABLE: &str = "GPUNAP_KEEPER";

/// Its process name.
pub const NAME: &str = "gpunap-keeper";

/// A request to the keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answers with a [`Status`].
    Status,
    /// Stay alive as long as the caller does. Answers with `()`.
    Attach,
    /// Serve the socket that comes along, which has the keeper's name in a job's network namespace. Answers with `()`.
    Listen {
        /// A process with whose end that ends.
        pid: u32,
    },
    /// Get ready, in the background, for a first save of this much of the caller's. Answers with `()`.
    Prepare {
        /// Another process, whose snapshot is about to begin. The keeper then prepares all of it, and answers when it
        /// has, or after a few seconds, with whether it has. That holds until the caller hangs up.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pid: Option<u32>,
        /// The GPU's UUID.
        gpu: String,
        /// The process's tracked bytes there.
        bytes: u64,
        /// As in [`SaveSpec`].
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        packed: bool,
    },
    /// Answers with the seed for a new job's fingerprints. Only chunks under the same seed are shared.
    Seed,
    /// The caller may be asked to spill from now on. Answers with `()`.
    Watch,
    /// Takes now the GPU memory that a save of a process's will need. Answers with `()`.
    Open {
        /// The process.
        pid: u32,
    },
    /// Saves buffers. Answers with `()`, receives their descriptors, then sends [`Event`]s. The host copy stays as
    /// it is until the connection closes. A caller that saves for another process then confirms with `()` that the
    /// process was paused all along; otherwise the host copy is dropped.
    Save {
        /// Whose they are, if not the caller's.
        pid: Option<u32>,
        /// The buffers.
        #[serde(rename = "order")]
        spec: SaveSpec,
        /// Whether to send [`Event::Saved`].
        #[serde(rename = "piecemeal")]
        streaming: bool,
    },
    /// Allocates the caller's buffers anew and loads them. Sends [`Event`]s. If a pipe comes along, a lack of room is
    /// waited out until that closes.
    Load {
        /// The buffers, as they were saved.
        #[serde(rename = "order")]
        spec: SaveSpec,
        /// How much more must be free, for the driver's state.
        headroom: u64,
        /// If the caller's driver is coming back meanwhile: how much more stays free until the caller has sent `()`.
        reserve: Option<u64>,
        /// Whether to prove that every chunk is as it was.
        check: bool,
    },
    /// Holds a process's descriptors, which follow, during a snapshot, and answers with `()`. If the connection
    /// closes before the caller has sent `()`, the keeper gives them back to the process and lets it run.
    Guard {
        /// The process.
        pid: u32,
        /// All that are being saved with it. It runs only once their work on the GPU has ended.
        #[serde(default)]
        job: Vec<u32>,
        /// Its wake pipe.
        wake_pipe: i32,
        /// The save that the descriptors were exported for.
        generation: u64,
        /// How many descriptors follow.
        descriptors: usize,
    },
    /// Holds connections to processes, which follow, until the caller sends `()`. If it hangs up instead, they stay open
    /// for as long as the work that it has set off lasts. There is no answer.
    KeepOpen {
        /// The processes whose work that is.
        pids: Vec<u32>,
        /// How many descriptors follow.
        descriptors: usize,
    },
    /// Resumes the caller, which has been told to end, with the processes that share its memory. Answers with `()`.
    Resume,
    /// Drops the caller's host copies, and prepares no more for it. Answers with `()`.
    Forget,
    /// Gives up the keeper's own GPU memory until it is next needed. Answers with `()`.
    Release,
}

/// News of a save or load, each wrapped in a `Result`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// This many more bytes have been dealt with.
    Progress(u64),
    /// So many of the first buffers of a save are in the host copy, and stay there even if the save fails. Its two
    /// descriptors come with this.
    Saved(usize),
    /// The descriptors of the next buffers of a load come with this. With the last, all memory is secured.
    Buffers,
    /// The end. After a save, two descriptors come with this: the host copy's pool and its index.
    Done(Transfer),
}

/// What the keeper says about itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// What it understands.
    pub hello: Hello,
    /// Its log file.
    pub log: Option<std::path::PathBuf>,
    /// Its pid.
    pub pid: u32,
    /// GPU memory that its contexts hold.
    pub gpu_bytes: u64,
    /// The most host memory that it prepares ahead of need.
    pub budget_bytes: u64,
    /// Whether it is still preparing.
    pub preparing: bool,
    /// The host memory that it holds for each process.
    pub host_bytes: Vec<(u32, u64)>,
    /// What each has of its chunks in the host memory of others.
    pub shared_bytes: Vec<(u32, u64)>,
}

/// Connects to the keeper called `name`, which must be this user's or root's.
pub fn connect(name: &str) -> Result<Channel> {
    connect_for(name, socket::user())
}

/// Connects to the keeper of a job of `user`'s, which must be that user's or root's.
pub fn connect_for(name: &str, user: u32) -> Result<Channel> {
    let stream = socket::connect(name).map_err(|_| Kind::Failed.because("the keeper is not running"))?;
    let peer = socket::peer(&stream)?;
    if ![0, user].contains(&peer.uid) {
        return Err(Kind::Failed.because("the keeper's socket belongs to another user"));
    }
    if is_stopped(peer.pid) {
        return Err(Kind::Failed.because(format_args!("the keeper, process {}, is stopped", peer.pid)));
    }
    Ok(stream.into())
}

/// The kernel accepts connections for a stopped process, which would then keep a paused job waiting.
fn is_stopped(pid: i32) -> bool {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" T"))
}

/// Reads the next event that is not progress.
pub fn next_event(channel: &Channel, progress: &dyn Fn(u64)) -> Result<(Event, Vec<OwnedFd>)> {
    loop {
        let (event, descriptors) = channel.receive_with::<Result<Event>>().map_err(|lost| lost.during("the keeper"))?;
        match event? {
            Event::Progress(bytes) => progress(bytes),
            event => return Ok((event, descriptors)),
        }
    }
}

/// Reads events up to the end of a save or load.
pub fn finish(channel: &Channel, progress: &dyn Fn(u64)) -> Result<(Transfer, Vec<OwnedFd>)> {
    finish_streaming(channel, progress, &|_, _| {})
}

/// The same, and passes each [`Event::Saved`] on.
pub fn finish_streaming(
    channel: &Channel,
    progress: &dyn Fn(u64),
    saved: &dyn Fn(usize, Vec<OwnedFd>),
) -> Result<(Transfer, Vec<OwnedFd>)> {
    loop {
        match next_event(channel, progress)? {
            (Event::Saved(count), descriptors) => saved(count, descriptors),
            (Event::Done(transfer), descriptors) => return Ok((transfer, descriptors)),
            _ => return Err(Kind::Failed.because("the keeper sent more buffers than it was asked for")),
        }
    }
}

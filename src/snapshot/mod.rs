//! Snapshots: a whole job, CPU and GPU, in a store.

pub mod bring_back;
mod fill;
mod mailbox;
mod parked;
pub mod record;
pub mod supervise;
pub mod take;
pub mod undertaker;

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use gpunap_criu::{Criu, Tree};
use gpunap_protocol::job::{Driver, Need};
use gpunap_protocol::keeper::Order;
use gpunap_protocol::{Failure, Item, Kind, Result};
use gpunap_store::{BufferKey, Store, Writer};
use serde::{Deserialize, Serialize};

use crate::output;
pub use record::Record;

/// What a snapshot records besides CRIU's files and the GPU buffers. `docs/format.md` describes it.
#[derive(Serialize, Deserialize)]
pub struct Metadata {
    /// The root process's command line.
    pub command: Vec<String>,
    /// `None` if no process had begun to use CUDA.
    pub driver: Option<Driver>,
    pub libraries: Vec<Library>,
    pub processes: Vec<Process>,
    pub tree: Tree,
    /// Whether the job was to be ended after this snapshot.
    #[serde(default)]
    pub stop: bool,
    /// The root process.
    #[serde(default)]
    pub root: Option<record::Run>,
}

/// A `libgpunap.so` that the job has loaded.
#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Library {
    pub path: String,
    /// XXH3-128 of its content.
    pub hash: String,
}

/// A CUDA process. Its place in the list is its number in the store.
#[derive(Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub doorbell: i32,
    pub generation: u64,
    pub has_keeper: bool,
    pub orders: Vec<Order>,
    pub needs: Vec<Need>,
}

impl Metadata {
    /// Reads it from a snapshot's JSON.
    pub fn parse(value: &serde_json::Value) -> Result<Self> {
        Self::deserialize(value)
            .map_err(|error| Kind::Damaged.because(format_args!("its metadata cannot be read: {error}")))
    }
}

impl Library {
    fn at(path: String) -> Result<Self> {
        let bytes = std::fs::read(&path).map_err(|error| {
            Kind::Unsupported.because(format_args!("cannot read the job's library {path}: {error}"))
        })?;
        Ok(Self { path, hash: format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&bytes)) })
    }
}

fn key(process: usize, item: &Item) -> BufferKey {
    BufferKey { process: process as u32, id: item.id }
}

/// A store's error as a failure.
pub fn store_failure(error: gpunap_store::Error) -> Failure {
    use gpunap_store::Error;
    match error {
        Error::Damaged(_) => Kind::Damaged,
        Error::Locked(_) | Error::Busy(_) => Kind::Busy,
        Error::NewerVersion { .. } | Error::NotPrivate { .. } => Kind::Unsupported,
        _ => Kind::Failed,
    }
    .because(error)
}

/// One of CRIU's errors, with the kind that decides the exit status.
pub fn criu_failure(error: gpunap_criu::Error) -> Failure {
    use gpunap_criu::Error;
    match error {
        Error::Unavailable(_) | Error::Unsupported(_) => Kind::Unsupported,
        Error::Transient(_) | Error::Occupied(_) => Kind::Busy,
        Error::Damaged(_) => Kind::Damaged,
        _ => Kind::Failed,
    }
    .because(error)
}

/// A CRIU that can work here.
pub fn find_criu() -> Result<Criu> {
    let criu = Criu::find().and_then(|criu| criu.check().map(|()| criu)).map_err(criu_failure)?;
    criu.warning().into_iter().for_each(output::note);
    Ok(criu)
}

/// Opens a store to restore from. Restoring runs its code, so nobody else may have been able to write it.
pub fn open_private(folder: &Path) -> Result<Store> {
    Store::open(folder).and_then(|store| store.check_private().map(|()| store)).map_err(store_failure)
}

/// Opens or makes a store to add to. A writer starts by clearing up, which it must not do where others can write.
pub fn open_writer(folder: &Path) -> Result<Writer> {
    let open = || {
        Store::open(folder).map_or(Ok(()), |store| store.check_private())?;
        Store::open_for_writing(folder).and_then(|writer| writer.check_private().map(|()| writer))
    };
    open().map_err(store_failure)
}

/// Runs CRIU's part with a folder for its log, which is kept if the failure names it.
fn with_work_folder<T>(work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let mut folder = tempfile::Builder::new().prefix("gpunap-criu-").tempdir()?;
    let outcome = work(folder.path());
    let is_named = outcome.as_ref().is_err_and(|failure| failure.message.contains(&*folder.path().to_string_lossy()));
    folder.disable_cleanup(is_named);
    outcome
}

/// A job's exit status as a shell reports it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

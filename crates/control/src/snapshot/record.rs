//! Whose a store is. It holds the snapshots of one job, since a restore takes the newest and pruning the oldest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpunap_os::process;
use gpunap_protocol::{Kind, Result};
use gpunap_s3::Location;
use gpunap_store::Store;
use serde::{Deserialize, Serialize};

use super::history::History;
use super::metadata::{Metadata, Run, run_of};
use super::stores::store_failure;
use crate::recognise;

/// What a store records of its job as a whole.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The command that `gpunap run` was given.
    pub command: Vec<String>,
    /// Whether it has ended with status 0.
    pub finished: bool,
    /// The root process that last ran it.
    pub running: Option<Run>,
    /// The working folder in which it was started.
    pub directory: Option<String>,
    /// A hash of each variable that it was started with.
    pub(super) environment: Option<BTreeMap<String, String>>,
    /// The name by which its processes know their supervisor, whichever that is.
    pub(super) token: String,
    pub(super) history: History,
}

impl Record {
    /// The record of a store, if it has one.
    pub fn of(store: &Store) -> Result<Option<Self>> {
        let parse = |value| {
            serde_json::from_value(value)
                .map_err(|error| Kind::Damaged.because(format_args!("the job record cannot be read: {error}")))
        };
        store.job_record().map_err(store_failure)?.map(parse).transpose()
    }

    /// Fails if the job still runs, so that no second copy takes its files.
    pub fn check_ended(&self, store: &Store) -> Result<()> {
        match &self.running {
            Some((root, _)) if run_of(root.pid) == self.running => Err(Kind::WrongState.because(format_args!(
                "the job of {} still runs as process {}",
                store.name(),
                root.pid
            ))),
            _ => Ok(()),
        }
    }
}

/// The metadata of a store's newest readable snapshot.
pub fn newest(store: &Store) -> Result<Option<Metadata>> {
    let mut summaries = store.list().map_err(store_failure)?.into_iter().rev().filter_map(|info| info.summary);
    Ok(summaries.find_map(|summary| Metadata::parse(&summary.metadata).ok()))
}

/// Whether a process runs below a `gpunap restore` of this store.
fn is_restored_from(store: &Store, pid: u32) -> bool {
    let Ok(folder) = store.path().canonicalize() else { return false };
    process::ancestors(pid).filter(|&above| recognise::is_supervisor(above)).any(|above| {
        let (words, start) = (process::command(above), PathBuf::from(format!("/proc/{above}/cwd")));
        let is_store = |word: &String| match Location::parse(word.as_ref()) {
            Ok(url) => url.to_string() == store.name(),
            Err(_) => start.join(word).canonicalize().is_ok_and(|path| path == folder),
        };
        words.get(1).is_some_and(|verb| verb == "restore") && words.iter().skip(2).any(is_store)
    })
}

/// Fails if a store is another job's than that at `root`. A process may change its command line as it runs.
pub fn check_owner(store: &Store, root: u32) -> Result<()> {
    let recorded = Record::of(store).unwrap_or_default().map(|record| (record.command, record.running));
    let owners: Vec<_> = recorded.into_iter().chain(newest(store)?.map(|it| (it.command, it.root))).collect();
    let (command, run) = (process::command(root), run_of(root));
    let is_known = owners.iter().any(|owner| owner.0 == command || run.is_some() && owner.1 == run);
    match owners.first() {
        Some((other, _)) if !is_known && !is_restored_from(store, root) => {
            let (folder, other) = (store.name(), other.join(" "));
            Err(Kind::WrongState
                .because(format_args!("{folder} is the folder of another command ({other}); use a new one")))
        }
        _ => Ok(()),
    }
}

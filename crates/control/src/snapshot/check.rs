//! Whether a store's snapshots could be restored here and now.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use gpunap_criu::{Criu, RestoreOptions};
use gpunap_os::descriptors::RaisedLimit;
use gpunap_protocol::{Failure, Kind, Result};
use gpunap_store::{Snapshot, Store};
use serde::Serialize;

use super::machine;
use super::open::{open_to_check, read_mending};
use super::record::Record;
use super::restore::Options;
use super::saved_files::Source;
use super::stores::{criu_failure, find_criu, store_failure};
use crate::host::Host;

/// The answer for a store.
#[derive(Serialize)]
pub struct Check {
    /// The snapshot that a restore would take.
    pub chosen: Option<u64>,
    /// Each snapshot, the oldest first.
    pub snapshots: Vec<Verdict>,
    /// How a restore would fail, if none is chosen.
    #[serde(rename = "error", skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
}

/// The answer for one snapshot.
#[derive(Serialize)]
pub struct Verdict {
    /// Its number in the store.
    pub id: u64,
    /// Whether it could be restored.
    pub restorable: bool,
    /// Why not.
    pub reason: Option<String>,
    /// What its restore would do to files and sockets.
    pub notes: Vec<String>,
}

/// Checks each snapshot that [`start`](super::restore::start) might try. It changes no file of the job, and disturbs no
/// process. Damage that it finds is marked in the store, as by any reader.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn check(host: &Arc<dyn Host>, folder: &Path, options: &Options) -> Result<Check> {
    let (store, criu, _limit) = (open_to_check(host, folder)?, find_criu(&**host)?, RaisedLimit::raise());
    let has_ended = Record::of(&store).unwrap_or_default().unwrap_or_default().check_ended(&store);
    let mut check = Check { chosen: None, snapshots: Vec::new(), failure: None };
    let mut is_decided = false;
    for id in options.candidates(&store)? {
        let mut is_final = false;
        // SAFETY: the caller vouches for the environment.
        let run = |snapshot: &Snapshot| unsafe { check_one(host, &criu, &store, snapshot, options) };
        let outcome = has_ended.clone().and_then(|()| read_mending(&**host, &store, id, &mut is_final, run));
        if !is_decided {
            check.chosen = outcome.is_ok().then_some(id);
            check.failure = outcome.clone().err().map(|it| it.during(format_args!("cannot restore snapshot {id}")));
            is_decided = is_final || check.failure.as_ref().is_none_or(|failure| failure.kind == Kind::WrongState);
        }
        let reason = outcome.as_ref().err().map(ToString::to_string);
        check.snapshots.push(Verdict { id, restorable: reason.is_none(), reason, notes: outcome.unwrap_or_default() });
    }
    check.snapshots.sort_by_key(|verdict| verdict.id);
    Ok(check)
}

unsafe fn check_one(
    host: &Arc<dyn Host>,
    criu: &Criu,
    store: &Store,
    snapshot: &Snapshot,
    options: &Options,
) -> Result<Vec<String>> {
    // SAFETY: the caller vouches for the environment.
    let metadata = unsafe { machine::open(snapshot) }?;
    metadata.check_kind(options.replica.is_some())?;
    let (images, replaced) = (snapshot.verified_files_dir().map_err(store_failure)?, store.path().join("replaced"));
    let libraries = machine::library_folder(&**host);
    let files = RestoreOptions {
        libraries: libraries.as_deref(),
        files: Some(&Source(snapshot)),
        leave: &options.leave,
        replaced: Some(&replaced),
        ..RestoreOptions::default()
    };
    let notes = criu.check_restore(&images, &metadata.tree, files).map_err(criu_failure)?;
    machine::place(host, &metadata, &options.device_map)?.check()?;
    // Those of the saved files that a restore needs have been read by now.
    let damage = snapshot.verify(None).map_err(store_failure)?.into_iter().find(|damage| damage.buffer.is_some());
    damage.map_or(Ok(notes), |damage| Err(Kind::Damaged.because(damage)))
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Verdict { id, reason, notes, .. } in &self.snapshots {
            match reason {
                Some(reason) => writeln!(f, "snapshot {id}: cannot be restored: {reason}")?,
                None => writeln!(f, "snapshot {id}: can be restored")?,
            }
            notes.iter().try_for_each(|note| writeln!(f, "    {note}"))?;
        }
        match self.chosen {
            Some(id) => write!(f, "a restore would take snapshot {id}"),
            None => f.write_str("a restore would fail"),
        }
    }
}

//! Opening a store in a bucket to read it.

use std::fmt;
use std::sync::Arc;

use gpunap_store::{Damage, Error, Origin, Result, Snapshot, Store};
use parking_lot::Mutex;

use crate::bucket::Bucket;
use crate::copy::LocalCopy;
use crate::errors::failed;
use crate::head::Head;
use crate::{Settings, download, import};

/// How often a store is read anew whose snapshots are pruned under the reader.
const ATTEMPTS: usize = 3;

/// What a store is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It uses this machine's copy, with the data and the snapshots that are there already.
    Restore,
    /// The same, but of the snapshots that it downloads, only the first stays.
    Check,
    /// It shows the bucket alone, through a copy of its own that holds one snapshot's data at a time.
    Examine,
}

/// Opens a store, and gives the damage found on the way. [`Store::fetch`] downloads; no thread is left in between.
pub fn open(settings: &Settings, purpose: Purpose) -> Result<(Store, Vec<Damage>)> {
    let bucket = Bucket::connect(settings)?;
    let (copy, opening) = LocalCopy::open(settings, purpose == Purpose::Examine)?;
    // Asked first: without a writer, the head that is read next is not behind the copy.
    let attempts = if copy.has_writer()? { 0 } else { ATTEMPTS };
    let (mut found, mut damage) = (Head::read(&bucket).map_err(|error| with_unsent(error, &copy))?, Vec::new());
    if attempts == 0 {
        import::check_current(&bucket, &copy, &found.head)?;
    }
    for _ in 0..attempts {
        damage = import::import(&bucket, &copy, &found.head)?;
        if damage.is_empty() {
            break;
        }
        let before = std::mem::replace(&mut found, Head::read(&bucket)?);
        if before.head.snapshots == found.head.snapshots {
            break;
        }
    }
    let store = copy.store()?;
    if purpose == Purpose::Examine {
        import::mark_damage(&bucket, &store, &found.head)?;
    }
    let of_head = found.damage(&bucket);
    drop(opening);
    let store = store.with_origin(Arc::new(Source::new(settings, copy.into(), damage.clone(), purpose)));
    Ok((store, damage.into_iter().chain(of_head).collect()))
}

/// Adds to an error where the snapshots are that the bucket lacks.
pub(crate) fn with_unsent(error: Error, copy: &LocalCopy) -> Error {
    let newest = copy.state().and_then(|state| state.unsent(&copy.store()?)).unwrap_or_default().pop();
    let Some(id) = newest else { return error };
    let add = |line| format!("{line}; snapshot {id} waits in {} for `gpunap upload`", copy.store_path().display());
    match error {
        Error::Leased(line) => Error::Leased(format!("{line}; snapshot {id} stays in {}", copy.store_path().display())),
        Error::Remote(line) => Error::Remote(add(line)),
        other => other,
    }
}

/// The bucket as its copy's origin. It keeps the copy from being removed.
pub(crate) struct Source {
    settings: Settings,
    copy: Arc<LocalCopy>,
    /// Why some snapshots have no manifest.
    damage: Vec<Damage>,
    /// For [`Purpose::Check`].
    checked: Option<Mutex<Checked>>,
}

#[derive(Default)]
struct Checked {
    first: Option<u64>,
    /// The later ones whose data was not here before.
    passing: Vec<u64>,
}

impl Source {
    pub fn new(settings: &Settings, copy: Arc<LocalCopy>, damage: Vec<Damage>, purpose: Purpose) -> Self {
        Self { settings: settings.clone(), copy, damage, checked: (purpose == Purpose::Check).then(Mutex::default) }
    }

    /// Frees the data that has only been downloaded for a look, except what snapshot `next` needs.
    fn make_way(&self, next: u64) -> Result<()> {
        let Some(mut checked) = self.checked.as_ref().map(Mutex::lock) else {
            return if self.copy.is_scratch { self.copy.trim(next, |_| true) } else { Ok(()) };
        };
        if !checked.passing.is_empty() {
            self.copy.trim(next, |id| checked.passing.contains(&id))?;
        }
        if *checked.first.get_or_insert(next) != next && self.copy.state()?.hollow.contains(&next) {
            checked.passing.push(next);
        }
        Ok(())
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Some(first) = self.checked.as_mut().and_then(|checked| checked.get_mut().first) {
            let _ = self.make_way(first);
        }
    }
}

impl Origin for Source {
    fn name(&self) -> &str {
        &self.settings.url
    }

    fn fetch(&self, id: u64) -> Result<Snapshot> {
        if let Some(damage) = self.damage.iter().find(|damage| damage.snapshot == Some(id)) {
            return Err(damage.clone().into());
        }
        self.make_way(id).and_then(|()| download::fetch(&self.settings, &self.copy, id)).map_err(|error| match error {
            // A fault of this machine says as little of the snapshot as one of the server.
            Error::Io { .. } => failed(error),
            Error::NoSuchSnapshot { id, .. } => Error::NoSuchSnapshot { store: self.name().into(), id },
            other => other,
        })
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

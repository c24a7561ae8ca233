//! Opening a store in a bucket to read it.

use std::fmt;
use std::sync::Arc;

use gpunap_store::{Damage, Error, Origin, Result, Snapshot, Store};

use crate::bucket::Bucket;
use crate::copy::LocalCopy;
use crate::head::Head;
use crate::{Settings, download, import};

/// How often a store is read anew whose snapshots are pruned under the reader.
const ATTEMPTS: usize = 3;

/// What a store is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It uses this machine's copy, with the data and the snapshots that are there already.
    Restore,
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
    let store =
        store.with_origin(Arc::new(Source { settings: settings.clone(), copy: copy.into(), damage: damage.clone() }));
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
    pub settings: Settings,
    pub copy: Arc<LocalCopy>,
    /// Why some snapshots have no manifest.
    pub damage: Vec<Damage>,
}

impl Origin for Source {
    fn name(&self) -> &str {
        &self.settings.url
    }

    fn fetch(&self, id: u64) -> Result<Snapshot> {
        if let Some(damage) = self.damage.iter().find(|damage| damage.snapshot == Some(id)) {
            return Err(damage.clone().into());
        }
        if self.copy.is_scratch {
            self.copy.trim(id)?;
        }
        download::fetch(&self.settings, &self.copy, id).map_err(|error| match error {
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

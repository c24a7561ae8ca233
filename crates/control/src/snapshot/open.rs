//! Opening a store to read it, be it a folder or in a bucket.

use std::path::Path;
use std::sync::Arc;

use gpunap_protocol::{Kind, Result};
use gpunap_s3::Purpose;
use gpunap_store::{Damage, Error, Snapshot, Store};

use super::bucket;
use super::stores::{own_io, store_failure};
use crate::host::Host;

/// Opens a store to restore from. Restoring runs its code, so nobody else may have been able to write it.
pub fn open_private(host: &Arc<dyn Host>, folder: &Path) -> Result<Store> {
    open_trusted(host, folder, Purpose::Restore)
}

/// The same, to try each snapshot in turn.
pub fn open_to_check(host: &Arc<dyn Host>, folder: &Path) -> Result<Store> {
    open_trusted(host, folder, Purpose::Check)
}

fn open_trusted(host: &Arc<dyn Host>, folder: &Path, purpose: Purpose) -> Result<Store> {
    let (store, damage) = open(host, folder, purpose)?;
    damage.iter().filter(|damage| damage.snapshot.is_none()).for_each(|damage| host.note(damage));
    store.check_private().map(|()| store).map_err(store_failure)
}

/// Opens a store to look at, and gives the damage that has been found on the way.
pub fn open_to_examine(host: &Arc<dyn Host>, folder: &Path) -> Result<(Store, Vec<Damage>)> {
    open(host, folder, Purpose::Examine)
}

fn open(host: &Arc<dyn Host>, folder: &Path, purpose: Purpose) -> Result<(Store, Vec<Damage>)> {
    match bucket::settings(host, folder)? {
        Some(settings) => gpunap_s3::open(&settings, purpose),
        None => Store::open(folder).map(|store| (store, Vec::new())),
    }
    .map_err(store_failure)
}

/// [`Store::fetch`], with the progress of any download.
pub fn fetch(host: &dyn Host, store: &Store, id: u64) -> gpunap_store::Result<Snapshot> {
    let before = own_io().1;
    let _progress =
        store.is_copy().then(|| host.progress("downloading", Box::new(move || (own_io().1 - before, None))));
    store.fetch(id)
}

/// Whether the snapshot that [`fetch`] has failed to open may well be whole, so that no older one may take its place.
fn rules_out_older(error: &Error) -> bool {
    matches!(error, Error::NewerVersion { .. } | Error::Remote(_) | Error::Untrusted(_) | Error::Full { .. })
}

/// Calls `read` with a snapshot. If that finds damage in a bucket's local copy, it is called again after a new download.
/// `is_final` is set by a failure after which no older snapshot may be taken.
pub fn read_mending<T>(
    host: &dyn Host,
    store: &Store,
    id: u64,
    is_final: &mut bool,
    mut read: impl FnMut(&Snapshot) -> Result<T>,
) -> Result<T> {
    let mut open =
        || fetch(host, store, id).inspect_err(|error| *is_final = rules_out_older(error)).map_err(store_failure);
    let snapshot = open()?;
    match read(&snapshot) {
        Err(failure) if failure.kind == Kind::Damaged && store.is_copy() => {
            host.note(&failure.and("downloading it again"));
            read(&open()?)
        }
        outcome => outcome,
    }
}

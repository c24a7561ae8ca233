//! Deleting the objects that no snapshot and no reader needs.
//!
//! A writer lists, then commits, and then deletes only what it has listed. The commit proves that it still had the
//! lease, so nothing in the list is a later writer's, however late the deletion comes.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use gpunap_store::Result;
use parking_lot::Mutex;

use crate::bucket::{Bucket, Condition};
use crate::head::Head;
use crate::index::{self, DAMAGED, Index, Listing};
use crate::seal::{is_name, new_name};
use crate::settings::LONGEST_REQUEST;

const READERS: &str = "readers";
const RENEWAL: Duration = Duration::from_secs(60);
/// A pin that is older was left by a reader that died.
const LIFETIME: Duration = LONGEST_REQUEST.saturating_add(RENEWAL.saturating_mul(5));

/// Keeps the objects of some indexes from being deleted, if this reader may write.
pub struct Pins<'a> {
    bucket: &'a Bucket,
    names: Vec<String>,
    renewed: Mutex<Instant>,
}

impl<'a> Pins<'a> {
    pub fn new<'b>(bucket: &'a Bucket, indexes: impl Iterator<Item = &'b str>) -> Result<Self> {
        let reader = new_name()?;
        let names = indexes.map(|index| format!("{READERS}/{index}.{reader}"));
        let names = names.take_while(|name| bucket.put(name, Bytes::new(), Condition::Always).is_ok()).collect();
        Ok(Self { bucket, names, renewed: Mutex::new(Instant::now()) })
    }

    /// Renews them if that is due.
    pub fn renew(&self) {
        if let Some(mut renewed) = self.renewed.try_lock().filter(|last| last.elapsed() > RENEWAL) {
            self.names.iter().for_each(|name| _ = self.bucket.put(name, Bytes::new(), Condition::Always));
            *renewed = Instant::now();
        }
    }
}

impl Drop for Pins<'_> {
    fn drop(&mut self) {
        if !self.bucket.has_failed() {
            let _ = self.bucket.delete(&self.names);
        }
    }
}

/// Deletes what is not needed of `listing`, which was made before `head` was committed. `indexes` has that head's.
pub fn sweep(bucket: &Bucket, head: &Head, indexes: &BTreeMap<String, Index>, listing: &Listing) -> Result<()> {
    let mut live = HashSet::new();
    for entry in &head.snapshots {
        // A snapshot whose index cannot be read could use any object.
        let Some(index) = indexes.get(&entry.index) else { return Ok(()) };
        live.extend(index.objects.iter().map(|object| &object.name).chain([&entry.index]));
    }
    let now = Head::read(bucket)?.status.map(|status| status.written);
    let (mut pinned, mut garbage) = (HashSet::new(), Vec::new());
    for (name, status) in bucket.list(READERS)? {
        let Some((index, _)) = name.split_once('.').filter(|(index, _)| is_name(index)) else { continue };
        match now.is_some_and(|now| now > status.written + LIFETIME) {
            true => garbage.push(format!("{READERS}/{name}")),
            false => _ = pinned.insert(index.to_owned()),
        }
    }
    let pinned = Index::read_all(bucket, pinned.iter().filter(|name| !live.contains(name)).map(String::as_str))?;
    live.extend(pinned.iter().flat_map(|(name, index)| index.objects.iter().map(|it| &it.name).chain([name])));
    let is_dead = |name: &&String| is_name(name) && !live.contains(name);
    garbage.extend(listing.objects.keys().filter(is_dead).map(|name| index::path(name)));
    garbage.extend(listing.marked.iter().filter(is_dead).map(|name| format!("{DAMAGED}/{name}")));
    tracing::info!(objects = garbage.len(), "deleting");
    bucket.delete(&garbage)
}

//! Making the bucket hold what the copy holds.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use gpunap_os::threads::try_in_parallel;
use gpunap_store::{Error, Result, Snapshot, Store};
use parking_lot::Mutex;

use crate::bucket::{Bucket, Condition};
use crate::copy::{LocalCopy, stamps};
use crate::errors::{at, damage, failed};
use crate::head::{Entry, Head, Races};
use crate::index::{self, Index, Listing, Object};
use crate::ranges::Ranges;
use crate::seal::{OVERHEAD, SALT, new_name};
use crate::{News, import, lease, sweep};

/// The size of a transfer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moved {
    /// The bytes that crossed the network.
    pub bytes: u64,
    /// How long it took, with all requests.
    pub seconds: f64,
}

impl std::ops::Add for Moved {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, seconds: self.seconds + other.seconds }
    }
}

/// What an upload has sent and not committed. The next one goes on from there, unless another has come between.
#[derive(Default)]
pub struct Uncommitted {
    turn: Option<String>,
    objects: Vec<Object>,
}

/// One turn at changing the bucket.
pub struct Upload<'a> {
    pub bucket: &'a Bucket,
    pub copy: &'a LocalCopy,
    pub uncommitted: &'a Mutex<Uncommitted>,
    /// The id of a snapshot for which an older one is given up, unless that is half done.
    pub urgent: &'a AtomicU64,
}

impl Upload<'_> {
    /// Sends the snapshots that the bucket lacks, the newest first. Each commit also carries the job record, and removes
    /// the snapshots that the copy has lost to pruning.
    pub fn run(&self) -> Result<Moved> {
        let (_alone, store, started) = (self.copy.lock("send")?, self.copy.store()?, Instant::now());
        let mut bytes = 0;
        loop {
            let (begun, head) = (Instant::now(), self.begin(&store)?);
            let mut due = self.due(&store, &head)?;
            // While it is open, pruning leaves it alone.
            let next = match due.pop().map(|(id, stamp)| store.snapshot(id).map(|it| (stamp, it))).transpose() {
                Err(Error::NoSuchSnapshot { .. }) => continue,
                next => next?,
            };
            if next.is_none() && remaining(head.snapshots.clone(), &store.ids()?) == head.snapshots {
                if store.job_record().unwrap_or_default().is_some_and(|record| Some(record) != head.record) {
                    self.commit(&store, &head, None)?;
                } else {
                    // The last commit may not have got that far.
                    Head::renew_spare(self.bucket)?;
                }
                break;
            }
            let mut indexes = Index::read_all(self.bucket, head.snapshots.iter().map(|entry| entry.index.as_str()))?;
            let (listing, mut added) = (Listing::read(self.bucket)?, None);
            if let Some((stamp, snapshot)) = &next {
                let newest = head.snapshots.last().map_or(0, |entry| entry.id).max(snapshot.id());
                let is_overtaken = || self.urgent.load(Relaxed) > newest;
                let Some((index, sent)) = self.send(&store, snapshot, &indexes, &listing, &is_overtaken)? else {
                    self.urgent.store(0, Relaxed);
                    continue;
                };
                let entry = Entry { id: snapshot.id(), stamp: *stamp, index: new_name()? };
                let path = index::path(&entry.index);
                self.bucket.put(&path, self.bucket.seal_json(&path, &index)?, Condition::Always)?;
                indexes.insert(entry.index.clone(), index);
                added = Some((entry, sent));
            }
            let head = self.commit(&store, &head, added.as_ref().map(|(entry, _)| entry))?;
            if let Some((entry, sent)) = added {
                let moved = Moved { bytes: sent, seconds: begun.elapsed().as_secs_f64() };
                (self.bucket.settings.listener)(News::Uploaded(entry.id, moved));
                bytes += sent;
            }
            if let Err(error) = sweep::sweep(self.bucket, &head, &indexes, &listing) {
                self.bucket.settings.note(format!("cannot remove old snapshots' data: {error}"));
            }
            if due.is_empty() {
                break;
            }
        }
        Ok(Moved { bytes, seconds: started.elapsed().as_secs_f64() })
    }

    /// Takes the turn from any earlier upload, and the lease again if it was lost to a writer that changed nothing.
    fn begin(&self, store: &Store) -> Result<Head> {
        let (state, local, turn) = (self.copy.state()?, stamps(store)?, Some(new_name()?));
        let (holder, url) = (state.holder(), &self.bucket.settings.url);
        let check = |head: &Head| match head.store == state.store && import::foreign(head, &state, &local).is_empty() {
            true => Ok(()),
            false => Err(Error::Leased(format!("another writer has taken over {url}"))),
        };
        let (mut uncommitted, mut races) = (self.uncommitted.lock(), Races::default());
        loop {
            let mut found = Head::read(self.bucket)?;
            check(&found.head)?;
            if found.head.turn != uncommitted.turn {
                uncommitted.objects.clear();
            }
            found.head.turn = turn.clone();
            if !found.head.is_held_by(&holder) {
                lease::acquire(self.bucket, &holder, check)?;
            } else if races.write(self.bucket, &found)? {
                uncommitted.turn = turn;
                // An earlier commit may have happened without its answer.
                self.note_sent(&found.head, &local)?;
                return Ok(found.head);
            }
        }
    }

    fn note_sent(&self, head: &Head, local: &BTreeMap<u64, u64>) -> Result<()> {
        self.copy.change(|state| {
            state.sent.retain(|stamp| local.values().any(|it| it == stamp));
            state.sent.extend(head.snapshots.iter().map(|entry| entry.stamp));
            (state.record, state.offered) = (head.record.clone(), None);
        })
    }

    /// The ids and stamps of the snapshots to send, oldest first.
    fn due(&self, store: &Store, head: &Head) -> Result<Vec<(u64, u64)>> {
        let (state, newest) = (self.copy.state()?, head.snapshots.last().map_or(0, |entry| entry.id));
        if store.ids()?.last().is_none_or(|&last| last < newest) && newest > 0 {
            let path = store.path().display();
            return Err(failed(format_args!("the local copy {path} has lost snapshots; the next start renews it")));
        }
        // An old one that has been in the bucket was pruned there.
        let is_due = |&(id, stamp): &(u64, u64)| !head.has(stamp) && (id > newest || !state.sent.contains(&stamp));
        Ok(stamps(store)?.into_iter().filter(is_due).collect())
    }

    /// Sends what the bucket lacks of a snapshot, and gives its index and the bytes sent, unless it has been given up.
    fn send(
        &self,
        store: &Store,
        snapshot: &Snapshot,
        indexes: &BTreeMap<String, Index>,
        listing: &Listing,
        is_overtaken: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<(Index, u64)>> {
        let (state, earlier) = (self.copy.state()?, self.uncommitted.lock().objects.clone());
        let parts = state.parts(snapshot)?;
        let used = Ranges::used(&parts);
        let known = indexes.values().flat_map(|index| &index.objects).chain(&earlier).filter(|it| listing.is_sound(it));
        let mut objects: Vec<Object> = index::holding(known.clone(), &used).into_iter().cloned().collect();
        let wanted = used.minus(&index::spans(&objects));
        let lost = wanted.common(&state.missing);
        lost.files().for_each(|file| store.mark_damaged(file));
        if let Some(file) = lost.files().next() {
            let problem = "the bucket has lost older data that the snapshot builds on; take another";
            return Err(damage(self.bucket.url(file), Some(snapshot.id()), problem).into());
        }
        let by_hash: HashMap<_, _> = known.filter_map(|it| Some((it.hash.as_deref()?, it.name.as_str()))).collect();
        let (all, sent) = (wanted.bytes(), AtomicU64::new(0));
        let is_given_up = || is_overtaken() && sent.load(Relaxed) < all / 2;
        let send = |buffer: &mut Vec<u8>, (mut object, is_shared): (Object, bool)| {
            if is_given_up() {
                return Ok(None);
            }
            gather(store, &object, buffer)?;
            object.hash = (!is_shared).then(|| blake3::hash(&buffer[SALT..]).to_hex().to_string());
            if let Some(&name) = object.hash.as_deref().and_then(|hash| by_hash.get(hash)) {
                return Ok(Some(Object { name: name.into(), ..object }));
            }
            object.name = new_name()?;
            let path = index::path(&object.name);
            self.bucket.settings.key.seal(&path, buffer).map_err(failed)?;
            let bytes = Bytes::from(std::mem::take(buffer));
            self.bucket.put(&path, bytes.clone(), Condition::Always)?;
            *buffer = bytes.try_into_mut().map(Vec::from).unwrap_or_default();
            sent.fetch_add(object.length() as u64, Relaxed);
            self.uncommitted.lock().objects.push(object.clone());
            Ok::<_, Error>(Some(object))
        };
        let new = try_in_parallel(index::cut(&parts, &wanted), self.bucket.settings.connections, send)?;
        let Some(new) = new.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
        objects.extend(new);
        Ok(Some((Index { parts, objects }, sent.into_inner())))
    }

    /// Changes the store in one write, which fails unless this upload has had the turn since `begun`.
    fn commit(&self, store: &Store, begun: &Head, added: Option<&Entry>) -> Result<Head> {
        let mut snapshots = begun.snapshots.clone();
        snapshots.retain(|entry| added.is_none_or(|added| added.id != entry.id));
        snapshots.extend(added.cloned());
        snapshots.sort_by_key(|entry| entry.id);
        let snapshots = remaining(snapshots, &store.ids()?);
        let record = store.job_record().unwrap_or_default().or_else(|| begun.record.clone());
        self.copy.change(|state| state.offered = added.map(|entry| entry.stamp))?;
        let head = Head::update(self.bucket, |head| {
            if head.turn != begun.turn {
                return Err(Error::Leased(format!("another writer has taken over {}", self.bucket.settings.url)));
            }
            (head.snapshots, head.record) = (snapshots.clone(), record.clone());
            Ok(true)
        })?;
        self.uncommitted.lock().objects.clear();
        self.note_sent(&head, &stamps(store)?)?;
        Head::renew_spare(self.bucket).map(|()| head)
    }
}

/// The entries that stay. Those that the copy has pruned go, the oldest first, but the bucket keeps as many as it does.
fn remaining(mut entries: Vec<Entry>, local: &[u64]) -> Vec<Entry> {
    let mut excess = entries.len().saturating_sub(local.len());
    entries.retain(|entry| {
        let goes = excess > 0 && !local.contains(&entry.id) && local.last() > Some(&entry.id);
        excess -= usize::from(goes);
        !goes
    });
    entries
}

/// Reads an object's content into `buffer`, after room for the salt.
fn gather(store: &Store, object: &Object, buffer: &mut Vec<u8>) -> Result<()> {
    buffer.reserve_exact((object.length() + OVERHEAD).saturating_sub(buffer.len()));
    buffer.resize(SALT + object.length(), 0);
    let mut start = SALT;
    for spans in object.spans.chunk_by(|(file, _), (next, _)| file == next) {
        let path = store.path().join(&spans[0].0);
        let file = File::open(&path).map_err(at("open", &path))?;
        for (_, range) in spans {
            let end = start + (range.end - range.start) as usize;
            file.read_exact_at(&mut buffer[start..end], range.start).map_err(at("read", &path))?;
            start = end;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_that_lags_loses_only_what_has_been_replaced() {
        let left = |ids: &[u64], local: &[u64]| {
            let entries = ids.iter().map(|&id| Entry { id, stamp: id, index: String::new() }).collect();
            remaining(entries, local).iter().map(|entry| entry.id).collect::<Vec<_>>()
        };
        assert_eq!(left(&[1, 2], &[5, 6]), [1, 2]);
        assert_eq!(left(&[1, 2, 6], &[5, 6]), [2, 6]);
        assert_eq!(left(&[1, 2, 5, 6], &[1, 5, 6]), [1, 5, 6]);
        assert_eq!(left(&[1, 2], &[]), [1, 2]);
    }
}

//! Bringing a copy up to date with the bucket: its job record, and its snapshots without their data.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use gpunap_store::{Damage, Error, Result, Store, Writer};

use crate::bucket::Bucket;
use crate::copy::{LocalCopy, State, stamps};
use crate::errors::{at, failed};
use crate::head::{Entry, Head};
use crate::index::{self, Index, Listing};
use crate::ranges::Ranges;

/// The snapshots in the head that some other copy has put there.
pub fn foreign<'a>(head: &'a Head, state: &State, stamps: &BTreeMap<u64, u64>) -> Vec<&'a Entry> {
    let is_known = |it: &Entry| {
        state.sent.contains(&it.stamp) || state.offered == Some(it.stamp) || stamps.get(&it.id) == Some(&it.stamp)
    };
    head.snapshots.iter().filter(|entry| !is_known(entry)).collect()
}

/// Fails if the copy, which a writer is using, has been overtaken by another machine's writer.
pub fn check_current(bucket: &Bucket, copy: &LocalCopy, head: &Head) -> Result<()> {
    let mut head = head.clone();
    loop {
        let state = copy.state()?;
        let unknown = foreign(&head, &state, &stamps(&copy.store()?)?);
        if state.store == head.store && unknown.is_empty() {
            return Ok(());
        }
        // The copy forgets its own snapshots once they have left the head.
        let now = Head::read(bucket)?.head;
        if state.store != head.store || unknown.iter().any(|entry| now.has(entry.stamp)) {
            return Err(Error::Leased(format!(
                "another writer has taken over {}, and a gpunap here still writes to the old local copy; end that first",
                bucket.settings.url
            )));
        }
        head = now;
    }
}

/// Gives the copy every snapshot of the head, and returns the damage of those whose manifests could not be had.
pub fn import(bucket: &Bucket, copy: &LocalCopy, head: &Head) -> Result<Vec<Damage>> {
    let (state, local) = (copy.state()?, stamps(&copy.store()?)?);
    let first_new = foreign(head, &state, &local).first().map(|entry| entry.id);
    // Two copies that went on from the same snapshot have used the same names for different files.
    let clashes = |(id, stamp): (&u64, &u64)| {
        first_new.is_some_and(|first| !head.has(*stamp) && (*id >= first || !state.sent.contains(stamp)))
    };
    if state.store != head.store || local.iter().any(clashes) {
        copy.reset(&bucket.settings, &head.store)?;
    }
    let writer = Store::open_for_writing(copy.store_path())?;
    let local = stamps(&writer)?;
    if let Some(record) = &head.record
        && (copy.state()?.record != head.record || !matches!(writer.job_record(), Ok(Some(_))))
    {
        writer.set_job_record(record)?;
    }
    copy.change(|state| {
        state.missing.retain(|file| writer.path().join(file).exists());
        state.sent.retain(|stamp| local.values().any(|it| it == stamp));
        state.sent.extend(head.snapshots.iter().map(|entry| entry.stamp));
        state.hollow.retain(|id| local.contains_key(id));
        state.record = head.record.clone();
    })?;
    let absent: Vec<_> = head.snapshots.iter().filter(|it| local.get(&it.id) != Some(&it.stamp)).collect();
    let mut held =
        if absent.is_empty() { Ranges::default() } else { copy.state()?.used(&writer, local.keys().copied())? };
    let mut found = Vec::new();
    for entry in absent {
        match add(bucket, copy, &writer, entry, &mut held) {
            Err(Error::Damaged(damage)) => {
                // With an empty manifest it is listed as damaged, and its id is taken.
                writer.import(entry.id, &[], |_| Ok(()))?;
                found.push(Damage { snapshot: Some(entry.id), ..*damage });
            }
            outcome => outcome?,
        }
    }
    if let Some(newest) = head.snapshots.last() {
        let unsent = copy.state()?.unsent(&writer)?;
        let is_pruned =
            |id: &u64| *id < newest.id && !unsent.contains(id) && head.snapshots.iter().all(|entry| entry.id != *id);
        let pruned: Vec<_> = writer.ids()?.into_iter().filter(is_pruned).collect();
        if !pruned.is_empty() {
            writer.remove(&pruned)?;
        }
    }
    Ok(found)
}

/// `held` is what the copy's snapshots use. That is there, or is known to be missing.
fn add(bucket: &Bucket, copy: &LocalCopy, writer: &Writer, entry: &Entry, held: &mut Ranges) -> Result<()> {
    let Index { parts, objects } = Index::read(bucket, &entry.index)?;
    let (manifest, others) = parts.split_at_checked(1).ok_or_else(|| failed("an index has no manifest"))?;
    let (manifest, used) = (Ranges::used(manifest), Ranges::used(others));
    held.retain(|file| writer.path().join(file).exists());
    copy.change(|state| {
        state.missing = state.missing.plus(&used.minus(held));
        state.hollow.insert(entry.id);
    })?;
    writer.import(entry.id, &parts, |file| {
        let objects = index::holding(&objects, &manifest);
        let write =
            |_: &str, offset, bytes: &[u8]| file.write_all_at(bytes, offset).map_err(at("write to", writer.path()));
        crate::download::each(bucket, objects, &manifest, write).into_iter().try_for_each(|(_, outcome)| outcome)
    })?;
    *held = held.plus(&used);
    Ok(())
}

/// Marks the copy's files whose objects are missing or damaged, so that no snapshot builds on them and pruning does not
/// count on them.
pub fn mark_damage(bucket: &Bucket, store: &Store, head: &Head) -> Result<()> {
    let listing = Listing::read(bucket)?;
    let indexes = Index::read_all(bucket, head.snapshots.iter().map(|entry| entry.index.as_str()))?;
    for entry in &head.snapshots {
        let Some(index) = indexes.get(&entry.index) else {
            store.mark_damaged(&format!("snapshots/{}/manifest", entry.id));
            continue;
        };
        let sound = index::spans(index.objects.iter().filter(|object| listing.is_sound(object)));
        Ranges::used(&index.parts).minus(&sound).files().for_each(|file| store.mark_damaged(file));
    }
    Ok(())
}

//! Removing old snapshots and freeing the chunks that only they used.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpunap_chunk::PAGE;
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::Serialize;

use crate::error::Context;
use crate::fsutil::Locked;
use crate::layout::{self, Layout, PackId};
use crate::{Result, Snapshot, Store, fsutil, parallel};

/// The outcome of pruning. Both lists are oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Pruned {
    /// The snapshots that are gone.
    pub removed: Vec<u64>,
    /// Those that were due but that a reader has open. A later prune takes them.
    pub in_use: Vec<u64>,
}

/// What the snapshots that stay need of the packs.
#[derive(Default)]
struct Needs {
    /// For each pack, a bit for each page, up to the last one in use.
    live: HashMap<PackId, Vec<u64>>,
    /// The newest of them whose manifest cannot be read. It could use any pack up to its own.
    unreadable: Option<u64>,
}

impl Needs {
    /// Notes the chunks of a snapshot that stays, and says whether it is free of known damage.
    fn add(&mut self, id: u64, snapshot: Result<Snapshot>) -> Result<bool> {
        let snapshot = match snapshot {
            Ok(snapshot) => snapshot,
            Err(error) => {
                error.into_damage()?;
                self.unreadable = self.unreadable.max(Some(id));
                return Ok(false);
            }
        };
        let packs = &snapshot.manifest.packs;
        let mut live: Vec<_> = packs.iter().map(|pack| self.live.remove(&pack.id).unwrap_or_default()).collect();
        for at in snapshot.manifest.extents() {
            let (bits, end) = (&mut live[usize::from(at.segment)], (at.end() as usize).div_ceil(PAGE));
            bits.resize(bits.len().max(end.div_ceil(64)), 0);
            (at.offset as usize / PAGE..end).for_each(|page| bits[page / 64] |= 1 << (page % 64));
        }
        self.live.extend(packs.iter().map(|pack| pack.id).zip(live));
        Ok(snapshot.quick_check()?.is_empty() && !snapshot.is_suspect()?)
    }
}

/// Removes the snapshots that are due. `is_due` is given an id, and how many newer ones without known damage stay.
pub fn prune(store: &Store, is_due: impl Fn(u64, usize) -> bool) -> Result<Pruned> {
    let layout = &store.layout;
    let (mut pruned, mut needs, mut good) = (Pruned::default(), Needs::default(), 0);
    for id in store.ids()?.into_iter().rev() {
        if !is_due(id, good) {
            good += usize::from(needs.add(id, store.snapshot(id))?);
        } else if retire(layout, id)? {
            pruned.removed.insert(0, id);
        } else {
            needs.add(id, store.snapshot(id))?;
            pruned.in_use.insert(0, id);
        }
    }
    // No chunk goes before the snapshots that used it are durably gone.
    fsutil::sync(&layout.join(layout::SNAPSHOTS))?;
    let mut packs = layout.pack_ids()?;
    packs.retain(|pack| needs.unreadable.is_none_or(|id| pack.snapshot > id));
    parallel::for_each(&packs, |pack| match needs.live.get(pack) {
        Some(live) => free_dead_pages(&layout.pack(*pack), live),
        None => layout.remove_pack(*pack),
    })?;
    // These go last: they tell the next writer that pruning was interrupted.
    parallel::for_each(&layout.unfinished(layout::REMOVED)?, |folder| fsutil::remove(folder))?;
    Ok(pruned)
}

/// Frees what a prune that was killed had still to free.
pub fn finish_interrupted(store: &Store) -> Result<()> {
    if !store.layout.unfinished(layout::REMOVED)?.is_empty() {
        prune(store, |_, _| false)?;
    }
    Ok(())
}

/// Takes a snapshot out of the store in one step, unless a reader has it open.
fn retire(layout: &Layout, id: u64) -> Result<bool> {
    let (folder, manifest) = (layout.snapshot(id), layout.manifest(id));
    let mut _lock = None;
    // Nobody has a snapshot open whose manifest is not a file.
    if fs::symlink_metadata(&manifest).is_ok_and(|status| status.is_file()) {
        // NFS grants an exclusive lock only on a file that is open for writing.
        let open = |write| fsutil::options(write, OFlags::empty()).open(&manifest);
        let file = open(true).or_else(|_| open(false)).doing("open", &manifest)?;
        _lock = Locked::exclusive(file, &manifest)?;
        if _lock.is_none() {
            return Ok(false);
        }
    }
    fs::rename(&folder, folder.with_extension(layout::REMOVED)).doing("remove", &folder)?;
    Ok(true)
}

/// Punches holes where the pack's pages are not in `live`.
fn free_dead_pages(path: &Path, live: &[u64]) -> Result<()> {
    let Some(status) = fsutil::unless_missing(fs::symlink_metadata(path)).doing("look at", path)? else {
        return Ok(());
    };
    let live_bytes = live.iter().map(|word| u64::from(word.count_ones()) * PAGE as u64).sum();
    // A pack with another hard link is also part of a copy of the store, which may need all of it.
    if !status.is_file() || status.nlink() > 1 || status.len() <= live_bytes {
        return Ok(());
    }
    let file = fsutil::options(true, OFlags::empty()).open(path).doing("open", path)?;
    let is_live = |page: &usize| live[page / 64] >> (page % 64) & 1 == 1;
    let mut start = 0;
    for end in (0..live.len() * 64).filter(is_live).map(|page| (page * PAGE) as u64).chain([status.len()]) {
        if start < end {
            match fsutil::punch_hole(&file, start, end - start) {
                // Without holes, later snapshots give up a mostly dead pack. A hole can also need space for bookkeeping.
                Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::NOSPC) => break,
                result => result.doing("free space in", path)?,
            }
        }
        start = end + PAGE as u64;
    }
    Ok(())
}

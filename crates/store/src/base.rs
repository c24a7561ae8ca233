//! Choosing the snapshot that a new one builds on, and which of its chunks may be reused.

use std::cmp::Reverse;

use gpunap_chunk::{Extent, Fingerprint};

use crate::manifest::Manifest;
use crate::new_packs::NEW_PACKS;
use crate::{Error, Result, Snapshot, Store, fsutil};

/// A snapshot reuses chunks from at most so many packs, so that its reader's open files do not grow with its history.
const MAX_INHERITED_PACKS: usize = 192;

/// The snapshot whose unchanged chunks a new one reuses. Packs in which a reader found damage are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Base {
    /// The newest whose manifest is whole and whose packs are all there, if there is one.
    #[default]
    Newest,
    /// This one. It is an error if it is damaged in that way.
    Snapshot(u64),
    /// None: every chunk is written.
    None,
}

/// The base's index, and for each of its packs whether chunks may stay in it.
#[derive(Debug)]
pub struct Inheritance {
    pub manifest: Manifest,
    usable: Vec<bool>,
}

impl Inheritance {
    pub fn choose(store: &Store, base: Base, punches_holes: bool) -> Result<Option<Self>> {
        let whole = |snapshot: Result<Snapshot>| {
            let snapshot = snapshot?;
            snapshot.pack_checks().collect::<Result<()>>()?;
            Ok(snapshot.manifest)
        };
        let manifest: Option<Result<Manifest>> = match base {
            Base::None => None,
            Base::Snapshot(id) => Some(whole(store.snapshot(id))),
            Base::Newest => {
                store.newest_first()?.map(|(_, opened)| whole(opened)).find(|m| !matches!(m, Err(Error::Damaged(_))))
            }
        };
        let Some(manifest) = manifest.transpose()? else { return Ok(None) };
        let mut usage: Vec<_> = manifest.packs.iter().map(|pack| Usage { live: 0, size: pack.size }).collect();
        manifest.extents().for_each(|at| usage[usize::from(at.segment)].live += u64::from(at.len));
        let mut usable = worth_keeping(&usage, punches_holes);
        for (usable, pack) in usable.iter_mut().zip(&manifest.packs) {
            *usable &= !fsutil::exists(&store.layout.damage_mark(pack.id))?;
        }
        Ok(Some(Self { manifest, usable }))
    }

    /// One of the base's extents as a pending snapshot refers to it, if a chunk may stay there.
    pub fn inherit(&self, at: Extent) -> Option<Extent> {
        self.usable[usize::from(at.segment)].then_some(Extent { segment: at.segment + NEW_PACKS, ..at })
    }

    /// The chunks of its saved files that can be inherited, by their hashes.
    pub fn file_chunks(&self) -> impl Iterator<Item = (Fingerprint, Extent)> {
        let chunks = self.manifest.saved_files.values().flat_map(|file| file.chunks.iter().zip(file.extents()));
        chunks.filter_map(|(chunk, at)| Some((chunk.hash, self.inherit(*at)?)))
    }
}

#[derive(Clone, Copy)]
struct Usage {
    live: u64,
    size: u64,
}

/// Gives up the emptiest packs beyond the limit and, where dead chunks cannot be freed in place, those that are mostly dead.
fn worth_keeping(packs: &[Usage], punches_holes: bool) -> Vec<bool> {
    let mut ranking: Vec<usize> = (0..packs.len()).collect();
    ranking.retain(|&index| punches_holes || packs[index].live * 2 >= packs[index].size);
    ranking.sort_by_key(|&index| Reverse(packs[index].live));
    let mut keep = vec![false; packs.len()];
    ranking.into_iter().take(MAX_INHERITED_PACKS).for_each(|index| keep[index] = true);
    keep
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mostly_dead_packs_are_given_up_only_where_holes_cannot_be_punched() {
        let packs = [49, 50, 100].map(|live| Usage { live, size: 100 });
        assert_eq!(worth_keeping(&packs, true), [true, true, true]);
        assert_eq!(worth_keeping(&packs, false), [false, true, true]);
    }

    #[test]
    fn the_emptiest_packs_beyond_the_limit_are_given_up() {
        let packs: Vec<_> = (1..=MAX_INHERITED_PACKS as u64 + 3).map(|live| Usage { live, size: 1000 }).collect();
        let keep = worth_keeping(&packs, true);
        assert_eq!(keep[..3], [false; 3]);
        assert_eq!(keep[3..], [true; MAX_INHERITED_PACKS]);
    }
}

//! The chunks of a heap that can be found by their fingerprints, and how many holders each has.
//!
//! A save lets go of its chunks in the order of their places, and the link waits for it. So holds are kept in that
//! order, and the table of fingerprints, in which each step misses the cache, is put right later and all at once.

use std::collections::btree_map::{Entry, OccupiedEntry};
use std::collections::{BTreeMap, HashMap};

use gpunap_chunk::{ChunkRef, Extent, Fingerprint};

use super::space::file_offset;

struct Listed {
    fingerprint: Fingerprint,
    at: Extent,
    holds: u64,
}

#[derive(Default)]
pub(crate) struct Listing {
    /// By place: the offset in the heap.
    chunks: BTreeMap<u64, Listed>,
    /// An entry counts only while `chunks` agrees.
    places: HashMap<Fingerprint, u64>,
    added: u64,
}

impl Listing {
    /// How many chunks have ever been listed.
    pub(crate) fn added(&self) -> u64 {
        self.added
    }

    /// Whether an equal chunk is listed that lies elsewhere.
    pub(crate) fn has_twin(&self, chunk: &ChunkRef) -> bool {
        chunk.at.is_some_and(|at| self.find(&chunk.fingerprint).is_some_and(|listed| listed != at))
    }

    /// Where the listed chunk with this fingerprint lies.
    fn find(&self, fingerprint: &Fingerprint) -> Option<Extent> {
        let listed = self.chunks.get(self.places.get(fingerprint)?)?;
        (listed.fingerprint == *fingerprint).then_some(listed.at)
    }

    /// The same, and it has one more holder then.
    pub(super) fn hold(&mut self, fingerprint: &Fingerprint) -> Option<Extent> {
        let listed = self.chunks.get_mut(self.places.get(fingerprint)?).filter(|it| it.fingerprint == *fingerprint)?;
        listed.holds += 1;
        Some(listed.at)
    }

    /// Lists those of these chunks that have no equal there. Each has one holder.
    pub(crate) fn add(&mut self, chunks: &[ChunkRef]) {
        self.prune();
        let known = chunks.iter().filter(|chunk| chunk.fingerprint != Fingerprint::UNKNOWN);
        for (fingerprint, at) in known.filter_map(|chunk| Some((chunk.fingerprint, chunk.at?))) {
            let place = file_offset(&at);
            if !self.chunks.contains_key(&place) && self.find(&fingerprint).is_none() {
                self.chunks.insert(place, Listed { fingerprint, at, holds: 1 });
                self.places.insert(fingerprint, place);
                self.added += 1;
            }
        }
    }

    /// Whether a chunk has a single holder. It is not listed then.
    pub(super) fn withdraw(&mut self, chunk: &ChunkRef) -> bool {
        self.entry(chunk).is_none_or(|entry| entry.get().holds == 1 && entry.remove().holds == 1)
    }

    /// Ends one hold on a chunk, and returns whether that was the last.
    pub(super) fn let_go(&mut self, chunk: &ChunkRef) -> bool {
        let is_last = self.withdraw(chunk);
        if !is_last {
            self.entry(chunk).into_iter().for_each(|mut entry| entry.get_mut().holds -= 1);
        }
        is_last
    }

    /// Drops the places that no longer count, once they are the majority.
    pub(super) fn prune(&mut self) {
        if self.places.len() > 2 * self.chunks.len() {
            self.places.clear();
            self.places.extend(self.chunks.iter().map(|(&place, listed)| (listed.fingerprint, place)));
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty() && self.places.is_empty()
    }

    fn entry(&mut self, chunk: &ChunkRef) -> Option<OccupiedEntry<'_, u64, Listed>> {
        match self.chunks.entry(file_offset(&chunk.at?)) {
            Entry::Occupied(entry) if entry.get().fingerprint == chunk.fingerprint => Some(entry),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(contents: u64, slot: u32) -> ChunkRef {
        ChunkRef { fingerprint: Fingerprint([contents; 4]), at: Some(Extent::raw(0, slot)) }
    }

    #[test]
    fn a_chunk_is_not_found_where_it_once_lay() {
        let (mut listing, old) = (Listing::default(), chunk(1, 0));
        listing.add(&[old, chunk(2, 1), chunk(3, 2)]);
        assert!(listing.withdraw(&old));
        assert_eq!(listing.hold(&old.fingerprint), None);
        listing.add(&[chunk(4, 0)]);
        assert_eq!((listing.find(&old.fingerprint), listing.hold(&old.fingerprint)), (None, None));
        listing.add(&[chunk(1, 3)]);
        assert_eq!(listing.hold(&old.fingerprint), chunk(1, 3).at);
    }

    #[test]
    fn a_chunk_stays_until_its_last_holder_lets_go() {
        let (mut listing, shared) = (Listing::default(), chunk(1, 0));
        listing.add(&[shared]);
        listing.hold(&shared.fingerprint);
        listing.add(&[shared, chunk(1, 1)]);
        assert_eq!([listing.withdraw(&shared), listing.let_go(&chunk(1, 1))], [false, true]);
        assert_eq!([listing.let_go(&shared), listing.let_go(&shared)], [false, true]);
        assert_eq!((listing.find(&shared.fingerprint), listing.added()), (None, 1));
    }

    #[test]
    fn data_that_keeps_changing_does_not_grow_the_table() {
        let mut listing = Listing::default();
        listing.add(&[chunk(1, 100)]);
        for save in 1..50 {
            let chunks: Vec<_> = (0..10).map(|slot| chunk(10 * save + u64::from(slot), slot)).collect();
            listing.add(&chunks);
            assert!(listing.places.len() <= 22 && chunks.iter().all(|chunk| listing.let_go(chunk)));
        }
        assert_eq!(listing.find(&chunk(1, 100).fingerprint), chunk(1, 100).at);
    }
}

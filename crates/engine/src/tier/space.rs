//! Which parts of a tier's slabs are free.
//!
//! An extent goes into the smallest hole that it fits, and those after it follow for as long as they fit too. So
//! neighbours stay neighbours, and empty slabs stay empty for as long as they can.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use gpunap_chunk::{Error, Extent, Result};
use rustix::fs::{FallocateFlags, fallocate};

/// The most bytes in one segment of a tier, and so the step by which a large one grows and shrinks. A copy of this
/// size runs at the link's full rate.
pub const SLAB: u64 = 64 << 20;

/// An extent's offset in a file that has the slabs in a row, each in the space of a whole one.
pub(super) fn file_offset(at: &Extent) -> u64 {
    u64::from(at.segment) * SLAB + at.offset
}

/// Frees a slab's space in such a file, where that can be done.
pub(super) fn punch(file: &File, number: u16) {
    let _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, u64::from(number) * SLAB, SLAB);
}

/// The lowest `count` slab numbers that are vacant.
pub(super) fn vacancies(count: usize, is_vacant: impl Fn(u16) -> bool) -> Result<Vec<u16>> {
    let found: Vec<u16> = (0..=u16::MAX).filter(|&number| is_vacant(number)).take(count).collect();
    (found.len() == count).then_some(found).ok_or_else(|| Error::Failed("host copies hold at most 4 TiB".into()))
}

/// A slab's number and an offset in it.
type Place = (u16, u64);

pub(super) struct Space {
    /// Every extent takes a multiple of this.
    grain: u64,
    /// Each slab's size.
    slabs: BTreeMap<u16, u64>,
    /// The holes' lengths. No two touch.
    holes: BTreeMap<Place, u64>,
    by_length: BTreeSet<(u64, Place)>,
    bytes: u64,
}

impl Space {
    pub(super) fn new(grain: usize) -> Self {
        let (slabs, holes, by_length) = Default::default();
        Self { grain: grain as u64, slabs, holes, by_length, bytes: 0 }
    }

    /// The size of all slabs.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn has(&self, number: u16) -> bool {
        self.slabs.contains_key(&number)
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = u16> {
        self.slabs.keys().copied()
    }

    /// What extents of these lengths take.
    pub(super) fn needed(&self, lens: &[u32]) -> u64 {
        lens.iter().map(|&len| self.padded(len)).sum()
    }

    /// Adds an empty slab of `bytes`.
    pub(super) fn add(&mut self, number: u16, bytes: u64) {
        self.slabs.insert(number, bytes);
        self.bytes += bytes;
        self.open((number, 0), bytes);
    }

    /// The number and the size of each empty slab.
    pub(super) fn empty(&self) -> impl Iterator<Item = (u16, u64)> {
        let slabs = self.slabs.iter().map(|(&number, &bytes)| (number, bytes));
        slabs.filter(|&(number, bytes)| self.holes.get(&(number, 0)) == Some(&bytes))
    }

    /// Removes up to `most` empty slabs, the highest first, but leaves the lowest that add up to `keep` bytes.
    pub(super) fn trim(&mut self, keep: u64, most: usize) -> Vec<u16> {
        let mut kept = 0;
        let spare = self.empty().skip_while(|(_, bytes)| {
            kept += bytes;
            kept - bytes < keep
        });
        let mut numbers: Vec<u16> = spare.map(|(number, _)| number).collect();
        numbers.drain(..numbers.len().saturating_sub(most));
        for &number in &numbers {
            self.bytes -= self.slabs.remove(&number).unwrap_or(0);
            self.close((number, 0));
        }
        numbers
    }

    /// Takes over another's slab as it is.
    pub(super) fn inherit(&mut self, number: u16, from: &Self) {
        let Some(&bytes) = from.slabs.get(&number) else { return };
        self.slabs.insert(number, bytes);
        self.bytes += bytes;
        from.holes.range((number, 0)..=(number, SLAB)).for_each(|(&place, &len)| self.open(place, len));
    }

    /// Adds to `taken` an extent for each length that has none yet, until one fits nowhere.
    pub(super) fn take(&mut self, lens: &[u32], taken: &mut Vec<Extent>) {
        while let Some(&next) = lens.get(taken.len()) {
            let Some(&(_, place)) = self.by_length.range((self.padded(next), (0, 0))..).next() else { return };
            let (number, mut offset) = place;
            let end = offset + self.close(place);
            while let Some(&len) = lens.get(taken.len()).filter(|&&len| offset + self.padded(len) <= end) {
                taken.push(Extent::new(number, offset, len));
                offset += self.padded(len);
            }
            self.open((number, offset), end - offset);
        }
    }

    /// Frees extents that were taken here.
    pub(super) fn give(&mut self, extents: &[Extent]) {
        let grain = self.grain;
        let end = |at: &Extent| at.end().next_multiple_of(grain);
        for run in extents.chunk_by(|at, next| at.segment == next.segment && end(at) == next.offset) {
            let (number, mut start, end) = (run[0].segment, run[0].offset, end(&run[run.len() - 1]));
            if self.has(number) {
                let before = self.holes.range((number, 0)..(number, start)).next_back();
                if let Some((&place, _)) = before.filter(|&(&(_, offset), len)| offset + len == start) {
                    start -= self.close(place);
                }
                let after = self.close((number, end));
                self.open((number, start), end + after - start);
            }
        }
    }

    fn padded(&self, len: u32) -> u64 {
        u64::from(len).next_multiple_of(self.grain)
    }

    fn open(&mut self, place: Place, len: u64) {
        if len > 0 {
            self.holes.insert(place, len);
            self.by_length.insert((len, place));
        }
    }

    /// Removes the hole that starts there, if any, and returns its length.
    fn close(&mut self, place: Place) -> u64 {
        let len = self.holes.remove(&place).unwrap_or(0);
        self.by_length.remove(&(len, place));
        len
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn take(space: &mut Space, lens: &[u32]) -> Vec<Extent> {
        let mut taken = Vec::new();
        space.take(lens, &mut taken);
        taken
    }

    fn places(extents: &[Extent]) -> Vec<Place> {
        extents.iter().map(|at| (at.segment, at.offset)).collect()
    }

    #[test]
    fn holes_are_filled_before_an_empty_slab_is_begun() {
        let mut space = Space::new(256);
        space.add(0, 2048);
        space.add(1, SLAB);
        let first = take(&mut space, &[512, 512, 300]);
        assert_eq!(places(&first), [(0, 0), (0, 512), (0, 1024)]);
        space.give(&first[..1]);
        assert_eq!(places(&take(&mut space, &[256, 256, 512, 256])), [(0, 0), (0, 256), (0, 1536), (1, 0)]);
    }

    #[test]
    fn only_empty_slabs_beyond_those_to_keep_are_trimmed() {
        let mut space = Space::new(256);
        (0..5).for_each(|number| space.add(number, SLAB));
        take(&mut space, &[256]);
        assert_eq!([space.trim(1, 2), space.trim(1, 2), space.trim(0, 2)], [vec![3, 4], vec![2], vec![1]]);
        assert_eq!((space.bytes(), vacancies(2, |number| !space.has(number))), (SLAB, Ok(vec![1, 2])));
        assert!(vacancies(1 << 16, |number| !space.has(number)).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..Default::default() })]

        #[test]
        fn extents_never_overlap_and_all_space_comes_back(
            steps in prop::collection::vec((prop::collection::vec(1..=65536u32, 0..12), any::<u32>()), 1..20),
        ) {
            let (mut space, mut held) = (Space::new(256), Vec::<Extent>::new());
            (0..3).for_each(|number| space.add(number, 1 << 19));
            for (lens, mut choice) in steps {
                held.extend(take(&mut space, &lens));
                held.sort_by_key(file_offset);
                prop_assert!(held.windows(2).all(|it| file_offset(&it[0]) + u64::from(it[0].len) <= file_offset(&it[1])));
                prop_assert!(held.iter().all(|at| at.offset % 256 == 0 && at.end() <= 1 << 19));
                let is_given = |_: &mut Extent| {
                    choice = choice.rotate_left(1);
                    choice & 1 == 1
                };
                space.give(&held.extract_if(.., is_given).collect::<Vec<_>>());
            }
            let mut heir = Space::new(256);
            (0..3).for_each(|number| heir.inherit(number, &space));
            heir.give(&held);
            prop_assert_eq!((heir.empty().count(), heir.holes.len()), (3, 3));
        }
    }
}

//! Which slots of a tier are free. The lowest go first, so neighbours stay neighbours.

use std::fs::File;

use gpunap_chunk::{Error, Extent, Result};
use rustix::fs::{FallocateFlags, fallocate};

use crate::CHUNK;

/// The most bytes in one segment of a tier, and so the step by which a large one grows and shrinks. A copy of this
/// size runs at the link's full rate.
pub const SLAB: u64 = 64 << 20;
pub(super) const SLOTS: usize = (SLAB / CHUNK) as usize;

/// An extent's offset in a file that has the slabs in a row, each in the space of a whole one.
pub(super) fn file_offset(at: &Extent) -> u64 {
    u64::from(at.segment) * SLAB + at.offset
}

/// Frees a slab's space in such a file, where that can be done.
pub(super) fn punch(file: &File, number: u16) {
    let _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, u64::from(number) * SLAB, SLAB);
}

/// A slab without slots is a vacancy.
#[derive(Clone, Default)]
struct Slab {
    /// A set bit for each free slot.
    free: [u64; SLOTS / 64],
    free_slots: usize,
    slots: usize,
}

#[derive(Default)]
pub(super) struct Slots {
    slabs: Vec<Slab>,
    free: usize,
    total: usize,
}

impl Slots {
    pub(super) fn bytes(&self) -> u64 {
        self.total as u64 * CHUNK
    }

    /// How many more bytes it needs for extents of these lengths, which take a slot each.
    pub(super) fn shortage(&self, lens: &[u32]) -> u64 {
        lens.len().saturating_sub(self.free) as u64 * CHUNK
    }

    /// The lowest `count` numbers that no slab has.
    pub(super) fn vacancies(&self, count: usize) -> Result<Vec<u16>> {
        let is_vacant = |number: &u16| self.slabs.get(usize::from(*number)).is_none_or(|slab| slab.slots == 0);
        let found: Vec<u16> = (0..=u16::MAX).filter(is_vacant).take(count).collect();
        if found.len() < count {
            return Err(Error::Failed("a host copy holds at most 4 TiB".into()));
        }
        Ok(found)
    }

    /// Fills a vacancy with a slab of `bytes`.
    pub(super) fn add(&mut self, number: u16, bytes: u64) {
        let slots = (bytes / CHUNK) as usize;
        self.slabs.resize(self.slabs.len().max(usize::from(number) + 1), Slab::default());
        let word = |word: usize| u64::MAX.unbounded_shr((64 * (word + 1)).saturating_sub(slots) as u32);
        self.slabs[usize::from(number)] = Slab { free: std::array::from_fn(word), free_slots: slots, slots };
        self.free += slots;
        self.total += slots;
    }

    /// The number and the size of each empty slab.
    pub(super) fn empty(&self) -> impl Iterator<Item = (u16, u64)> {
        let empty = (0..=u16::MAX).zip(&self.slabs).filter(|(_, slab)| slab.slots > 0 && slab.free_slots == slab.slots);
        empty.map(|(number, slab)| (number, slab.slots as u64 * CHUNK))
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
            let slab = std::mem::take(&mut self.slabs[usize::from(number)]);
            self.free -= slab.slots;
            self.total -= slab.slots;
        }
        numbers
    }

    /// Takes a slot for each length. There must be no [`Self::shortage`].
    pub(super) fn take(&mut self, lens: &[u32]) -> Vec<Extent> {
        let mut taken = Vec::with_capacity(lens.len());
        for (number, slab) in (0..=u16::MAX).zip(&mut self.slabs).filter(|(_, slab)| slab.free_slots > 0) {
            for (index, word) in (0..).zip(&mut slab.free) {
                while *word != 0 && taken.len() < lens.len() {
                    taken.push(Extent {
                        len: lens[taken.len()],
                        ..Extent::raw(number, index * 64 + word.trailing_zeros())
                    });
                    *word &= *word - 1;
                    slab.free_slots -= 1;
                }
            }
        }
        self.free -= taken.len();
        taken
    }

    /// Frees a slot that was taken here.
    pub(super) fn give(&mut self, at: Extent) {
        if let Some(slab) = self.slabs.get_mut(usize::from(at.segment)) {
            slab.free[at.slot() as usize / 64] |= 1 << (at.slot() % 64);
            slab.free_slots += 1;
            self.free += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(slots: &mut Slots, count: usize) -> Vec<(u16, u32)> {
        slots.take(&vec![CHUNK as u32; count]).iter().map(|at| (at.segment, at.slot())).collect()
    }

    #[test]
    fn the_lowest_slots_go_first_and_a_short_slab_ends_early() {
        let mut slots = Slots::default();
        slots.add(0, 65 * CHUNK);
        slots.add(1, SLAB);
        assert_eq!(take(&mut slots, 67)[63..], [(0, 63), (0, 64), (1, 0), (1, 1)]);
        slots.give(Extent::raw(0, 7));
        assert_eq!(take(&mut slots, 2), [(0, 7), (1, 2)]);
        assert_eq!(slots.shortage(&[0; SLOTS]), 3 * CHUNK);
    }

    #[test]
    fn only_empty_slabs_beyond_those_to_keep_are_trimmed_and_their_numbers_are_used_again() {
        let mut slots = Slots::default();
        (0..5).for_each(|number| slots.add(number, SLAB));
        take(&mut slots, 1);
        assert_eq!(slots.trim(1, 2), [3, 4]);
        assert_eq!(slots.trim(1, 2), [2]);
        assert_eq!(slots.trim(0, 2), [1]);
        assert_eq!((slots.bytes(), slots.vacancies(2)), (SLAB, Ok(vec![1, 2])));
        assert!(slots.vacancies(1 << 16).is_err());
    }
}

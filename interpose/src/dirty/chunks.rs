//! A mark for every chunk of every mapping.

use std::collections::BTreeMap;
use std::ops::Range;

use gpunap_engine::CHUNK;
use gpunap_shadow::Write;

use super::sieve::{self, Span};

/// The most ranges of one write that are walked. One with more is marked from its first byte to its last.
const RANGES: u64 = 1 << 16;

/// The marks, by the address of their mapping. Writes to other addresses are none of gpunap's business.
pub struct Chunks {
    regions: BTreeMap<u64, Region>,
}

struct Region {
    size: u64,
    /// Whether the application has mapped it itself, so that an array may go on in the next region.
    is_piece: bool,
    bits: Vec<u64>,
    /// The number of the last guess that pointed into it, or 0. A guess marks all of it.
    guess: u64,
}

impl Chunks {
    pub const fn new() -> Self {
        Self { regions: BTreeMap::new() }
    }

    pub fn add(&mut self, address: u64, size: u64, is_piece: bool) {
        let bits = vec![0; size.div_ceil(CHUNK).div_ceil(64) as usize];
        self.regions.insert(address, Region { size, is_piece, bits, guess: 0 });
        sieve::widen(address..address + size);
    }

    pub fn remove(&mut self, address: u64) {
        self.regions.remove(&address);
    }

    pub fn clear(&mut self) {
        for region in self.regions.values_mut() {
            region.bits.fill(0);
            region.guess = 0;
        }
    }

    /// Marks a write, and returns the size of the chunks under it.
    pub fn mark(&mut self, write: &Write) -> u64 {
        let write = if write.is_contiguous() { *write } else { write.coarsened(CHUNK) };
        if write.is_contiguous() || write.range_count() > RANGES {
            return self.mark_range(write.hull());
        }
        write.ranges().map(|range| self.mark_range(range)).sum()
    }

    fn mark_range(&mut self, range: Range<u64>) -> u64 {
        let mut marked = 0;
        for (&start, region) in self.regions.range_mut(..range.end).rev() {
            let (from, to) = (range.start.saturating_sub(start), (range.end - start).min(region.size));
            if from >= to {
                break;
            }
            let (first, end) = (from / CHUNK, to.div_ceil(CHUNK));
            for word in first / 64..end.div_ceil(64) {
                let (low, high) = (first.saturating_sub(word * 64), (end - word * 64).min(64));
                region.bits[word as usize] |= u64::MAX >> (64 - (high - low)) << low;
            }
            marked += (end - first) * CHUNK;
        }
        marked
    }

    /// Marks the regions that `words` point into, and returns their size. No two guesses may have the
    /// same `number`.
    pub fn guess(&mut self, words: impl Iterator<Item = u64>, number: u64) -> u64 {
        let (span, mut marked) = (Span::now(), 0);
        for address in words.filter(|&word| span.holds(word)) {
            let Some((&start, region)) = self.regions.range_mut(..=address).next_back() else { continue };
            if address - start >= region.size || region.guess == number {
                continue;
            }
            marked += region.size;
            let mut end = start + region.size;
            if std::mem::replace(&mut region.guess, number) == 0 && region.is_piece {
                while let Some(next) = self.regions.get_mut(&end).filter(|next| next.is_piece && next.guess == 0) {
                    next.guess = number;
                    end += next.size;
                }
            }
        }
        marked
    }

    /// The runs of marked chunks in the mapping at `address`.
    pub fn runs(&self, address: u64) -> Option<Vec<Range<u32>>> {
        let region = self.regions.get(&address)?;
        let mut runs: Vec<Range<u32>> = Vec::new();
        if region.guess != 0 {
            runs.push(0..region.size.div_ceil(CHUNK) as u32);
            return Some(runs);
        }
        for (base, mut word) in (0..).step_by(64).zip(region.bits.iter().copied()) {
            while word != 0 {
                let low = word.trailing_zeros();
                let high = low + (word >> low).trailing_ones();
                word &= u64::MAX.checked_shl(high).unwrap_or(0);
                match runs.last_mut().filter(|run| run.end == base + low) {
                    Some(run) => run.end = base + high,
                    None => runs.push(base + low..base + high),
                }
            }
        }
        Some(runs)
    }
}

//! The short way to note a launch that can never be proved, which is every launch of PyTorch's and cuBLAS's.
//!
//! All that counts of it are the words of its parameters that may point into a buffer. Those are a few words of what
//! is often a kilobyte, and every cache line that the journal takes has to come back from the worker's core.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpunap_shadow::Tier;

use super::read;

/// The most words that one launch adds to a page.
pub const MOST_WORDS: usize = 1024;
/// The most parameters of more than one word.
const STRUCTS: usize = 4;
/// Words that are ruled out together.
const BLOCK: usize = 16;

/// The first and last address of all mappings there have been. A mapping is made before a launch can use it.
static FIRST: AtomicU64 = AtomicU64::new(u64::MAX);
static LAST: AtomicU64 = AtomicU64::new(0);

/// Lets pointers into `range` through.
pub fn widen(range: Range<u64>) {
    FIRST.fetch_min(range.start, Relaxed);
    LAST.fetch_max(range.end.saturating_sub(1), Relaxed);
}

/// The addresses that may be in a mapping.
#[derive(Clone, Copy)]
pub struct Span {
    first: u64,
    /// The last less the first.
    reach: u64,
}

impl Span {
    #[inline]
    pub fn now() -> Self {
        let first = FIRST.load(Relaxed);
        Self { first, reach: LAST.load(Relaxed).saturating_sub(first) }
    }

    #[inline]
    pub fn holds(self, word: u64) -> bool {
        word.wrapping_sub(self.first) <= self.reach
    }

    /// Appends those of `words` that it holds.
    #[inline]
    fn sift(self, words: &[[u8; 8]], kept: &mut Vec<u64>) {
        let mut keep = |words: &[[u8; 8]]| {
            words.iter().map(|&word| u64::from_ne_bytes(word)).filter(|&it| self.holds(it)).for_each(|it| kept.push(it))
        };
        let (blocks, rest) = words.as_chunks::<BLOCK>();
        for block in blocks {
            // A held word makes neither difference negative. Without a comparison this becomes vector code.
            let outside = |word: u64| word.wrapping_sub(self.first) | (self.first + self.reach).wrapping_sub(word);
            if block.iter().fold(u64::MAX, |all, &word| all & outside(u64::from_ne_bytes(word))) >> 63 == 0 {
                keep(block);
            }
        }
        keep(rest);
    }
}

/// Where a kernel's parameters have room for pointers, and how its launches count.
#[derive(Clone, Copy)]
pub struct Sieve {
    /// The word that begins each of its launches in a page, less their length.
    header: u64,
    /// A bit for each parameter of one word.
    words: u64,
    /// The index and the number of words of each longer one.
    structs: [(u16, u16); STRUCTS],
}

/// A launch that has been through a [`Sieve`].
pub struct Sifted<'a> {
    pub row: usize,
    pub tier: Tier,
    pub pointers: &'a [u64],
}

impl Sieve {
    /// For a kernel whose launches all have `tier` and count in `row`. `None` if it has too many parameters.
    pub fn new(row: usize, tier: Tier, params: impl Iterator<Item = Range<usize>>) -> Option<Self> {
        let header = u64::from(u32::try_from(row).ok()?) << 32 | u64::from(tier == Tier::Unknown) << 31;
        let mut sieve = Self { header, words: 0, structs: [(0, 0); STRUCTS] };
        let (mut structs, mut total) = (sieve.structs.iter_mut(), 1);
        // What holds a pointer is aligned like one. An unknown launch marks nothing in particular.
        for (index, param) in (0..).zip(params).filter(|(_, it)| tier == Tier::Guessed && it.start % 8 == 0) {
            total += param.len() / 8;
            match param.len() / 8 {
                0 => {}
                1 => sieve.words |= 1u64.checked_shl(index)?,
                words => *structs.next()? = (index.try_into().ok()?, words.try_into().ok()?),
            }
        }
        (total <= MOST_WORDS).then_some(sieve)
    }

    /// Appends a launch to `page`, given its `kernelParams`.
    ///
    /// # Safety
    /// The driver must have accepted them for this kernel, and they must still be valid.
    #[inline]
    pub unsafe fn note(&self, pointers: u64, page: &mut Vec<u64>) {
        let (span, start, mut words) = (Span::now(), page.len(), self.words);
        page.push(self.header);
        // SAFETY: the driver has read a pointer for each parameter, and that parameter's size from it.
        unsafe {
            let param = |index: u32| Some(read::<u64>(pointers + 8 * u64::from(index))).filter(|&from| from != 0);
            while words != 0 {
                page.extend(param(words.trailing_zeros()).map(|from| read(from)).filter(|&word| span.holds(word)));
                words &= words - 1;
            }
            for &(index, count) in self.structs.iter().take_while(|&&(_, count)| count > 0) {
                if let Some(from) = param(index.into()) {
                    span.sift(std::slice::from_raw_parts(from as *const [u8; 8], count.into()), page);
                }
            }
        }
        page[start] |= (page.len() - start - 1) as u64;
    }
}

/// The launches that sieves have appended to `page`.
pub fn launches(mut page: &[u64]) -> impl Iterator<Item = Sifted<'_>> {
    std::iter::from_fn(move || {
        let header = *page.split_off_first()?;
        let tier = if header >> 31 & 1 == 0 { Tier::Guessed } else { Tier::Unknown };
        Some(Sifted { row: (header >> 32) as usize, tier, pointers: page.split_off(..header as u16 as usize)? })
    })
}

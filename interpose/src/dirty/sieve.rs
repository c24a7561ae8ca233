//! The short way to note a launch that can never be proved, which is every launch of PyTorch's and cuBLAS's.
//!
//! All that counts of it are the words of its parameters that may point into a buffer. Those are a few words of what
//! is often a kilobyte, and every cache line that the journal takes has to come back from the worker's core.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpunap_shadow::Tier;

use super::arguments::Launch;
use super::prefetch::{prefetch, prefetch_code};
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

/// Starts to fetch what every [`Sieve::note`] needs.
#[inline(always)]
pub fn expect() {
    prefetch_code(Span::sift as *const () as usize);
    prefetch(&raw const FIRST as usize, 1);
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
    #[inline(never)]
    fn sift(self, words: &[[u8; 8]], kept: &mut Vec<u64>) {
        let mut keep = |words: &[[u8; 8]]| {
            kept.extend(words.iter().map(|&word| u64::from_ne_bytes(word)).filter(|&word| self.holds(word)));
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
    /// How many words hold all those when the parameters come packed.
    packed: usize,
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
        let mut sieve = Self { header, words: 0, structs: [(0, 0); STRUCTS], packed: 0 };
        let (mut structs, mut total) = (sieve.structs.iter_mut(), 0);
        // What holds a pointer is aligned like one. An unknown launch marks nothing in particular.
        for (index, param) in (0..).zip(params).filter(|(_, it)| tier == Tier::Guessed && it.start % 8 == 0) {
            total += param.len() / 8;
            sieve.packed = sieve.packed.max(param.end / 8);
            match param.len() / 8 {
                0 => {}
                1 => sieve.words |= 1u64.checked_shl(index)?,
                words => *structs.next()? = (index.try_into().ok()?, words.try_into().ok()?),
            }
        }
        (total.max(sieve.packed) < MOST_WORDS).then_some(sieve)
    }

    /// Appends a launch to `page`, unless its parameters cannot be found.
    ///
    /// # Safety
    /// The driver must have accepted it as one of this kernel, and its pointers must still be valid.
    #[inline(always)]
    pub unsafe fn note(&self, launch: &Launch, page: &mut Vec<u64>) -> bool {
        let (span, start, mut words) = (Span::now(), page.len(), self.words);
        // SAFETY: the driver has read a pointer for each parameter and that parameter's size from it, or else as much
        // of the packed buffer as that has.
        unsafe {
            let from_memory = |from: u64, count| std::slice::from_raw_parts(from as *const [u8; 8], count);
            if launch.pointers == 0 {
                let Some((buffer, size)) = launch.packed() else { return false };
                page.push(self.header);
                span.sift(from_memory(buffer, self.packed.min(size / 8)), page);
            } else {
                page.push(self.header);
                let param =
                    |index: u32| Some(read::<u64>(launch.pointers + 8 * u64::from(index))).filter(|&it| it != 0);
                while words != 0 {
                    page.extend(param(words.trailing_zeros()).map(|from| read(from)).filter(|&word| span.holds(word)));
                    words &= words - 1;
                }
                for &(index, count) in self.structs.iter().take_while(|&&(_, count)| count > 0) {
                    if let Some(from) = param(index.into()) {
                        span.sift(from_memory(from, count.into()), page);
                    }
                }
            }
        }
        page[start] |= (page.len() - start - 1) as u64;
        true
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

//! What precedes the planes of a compressed chunk.

use super::{GRAIN, LONGEST, PLANE};

/// The bytes before the list of exponents.
pub(super) const HEADER: usize = 20;
/// The GPU holds the header and the list in 16 KiB of shared memory.
pub(super) const MOST_ESCAPES: usize = (16 << 10) - HEADER;

/// What a chunk's numbers are taken for. It decides only which bits count as exponents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    Fp16,
    /// IEEE single precision.
    Fp32,
}

impl Format {
    /// In the order of their numbers in a header.
    pub const ALL: [Self; 3] = [Self::Bf16, Self::Fp16, Self::Fp32];

    /// The bits in an exponent.
    pub(super) fn width(self) -> u32 {
        if self == Self::Fp16 { 5 } else { 8 }
    }

    pub(super) fn mask(self) -> u32 {
        (1 << self.width()) - 1
    }

    /// The lowest bit of each exponent in a 32-bit word, the upper one first.
    pub(super) fn shifts(self) -> impl Iterator<Item = u32> {
        (0..if self == Self::Fp32 { 1 } else { 2 }).map(move |field| 31 - self.width() - 16 * field)
    }
}

pub(super) struct Head {
    /// Of the chunk's own words, so it vouches for the decoder as well as for the bytes.
    pub checksum: u64,
    /// The bits that have a plane.
    pub varying: u32,
    /// The bits that are set in every coded word.
    pub ones: u32,
    pub format: Format,
    /// The exponent whose code is 0.
    pub base: u8,
    /// The length of the list.
    pub escapes: usize,
}

impl Head {
    /// The head of a compressed chunk, if it is a possible one for a chunk of that length.
    pub fn read(stored: &[u8]) -> Option<Self> {
        let (checksum, rest) = stored.split_first_chunk()?;
        let (varying, rest) = rest.split_first_chunk()?;
        let (ones, rest) = rest.split_first_chunk()?;
        let &[format, base, low, high] = rest.first_chunk()?;
        let head = Self {
            checksum: u64::from_le_bytes(*checksum),
            varying: u32::from_le_bytes(*varying),
            ones: u32::from_le_bytes(*ones),
            format: *Format::ALL.get(usize::from(format))?,
            base,
            escapes: u16::from_le_bytes([low, high]).into(),
        };
        (head.escapes <= MOST_ESCAPES && head.chunk_len() == stored.len() && stored.len() <= LONGEST).then_some(head)
    }

    /// Appends the header.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.checksum.to_le_bytes());
        out.extend(self.varying.to_le_bytes());
        out.extend(self.ones.to_le_bytes());
        out.extend([self.format as u8, self.base]);
        out.extend((self.escapes as u16).to_le_bytes());
    }

    /// The bytes of the header, the list and the zeros after it.
    pub fn len(&self) -> usize {
        (HEADER + self.escapes).next_multiple_of(GRAIN)
    }

    pub fn chunk_len(&self) -> usize {
        self.len() + PLANE * self.varying.count_ones() as usize
    }

    /// The bit that each plane holds.
    pub fn planes(&self) -> impl Iterator<Item = usize> {
        (0..32).filter(|bit| self.varying >> bit & 1 == 1)
    }
}

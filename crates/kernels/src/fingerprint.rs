//! The chunk fingerprint: UMAC's NH hash over 32-bit words, four times with a Toeplitz-shifted key.
//!
//! Two different chunks collide with probability at most 2^-128 over the choice of key (Black, Halevi, Krawczyk,
//! Krovetz and Rogaway, "UMAC", CRYPTO 1999). The key is expanded from a random seed with ChaCha20.

use crate::{CHUNK, THREADS};

const LANES: usize = 4;
const THREAD_WORDS: usize = CHUNK / 4 / THREADS as usize;

/// Words in an expanded key.
pub(crate) const KEY_WORDS: usize = CHUNK / 4 + 2 * (LANES - 1);

/// The random secret that a [`Key`] is expanded from.
pub type Seed = [u32; 8];

/// What a chunk's bytes hash to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub [u64; LANES]);

impl Fingerprint {
    /// The fingerprint of a chunk of zeros, under every key.
    pub const ZERO: Self = Self([0; LANES]);
    /// Stands for a chunk that was copied without being scanned.
    pub const UNKNOWN: Self = Self([u64::MAX; LANES]);

    /// The little-endian form.
    pub fn to_bytes(self) -> [u8; 32] {
        std::array::from_fn(|i| self.0[i / 8].to_le_bytes()[i % 8])
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8; 32]) -> Self {
        let (words, _) = bytes.as_chunks::<8>();
        Self(std::array::from_fn(|lane| u64::from_le_bytes(words[lane])))
    }
}

/// An expanded key.
pub struct Key {
    words: Vec<u32>,
    of_zeros: [u64; LANES],
}

impl Key {
    /// Expands `seed`.
    pub fn new(seed: &Seed) -> Self {
        let words: Vec<u32> = (0..).flat_map(|block| chacha20(seed, block)).take(KEY_WORDS).collect();
        let of_zeros = sums(&words, &vec![0; CHUNK]);
        Self { words, of_zeros }
    }

    /// The key as `gpunap_fingerprint` reads it.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// Turns the kernel's sums into a fingerprint, by the offset that takes zeros to [`Fingerprint::ZERO`].
    pub fn finish(&self, sums: [u64; LANES]) -> Fingerprint {
        Fingerprint(std::array::from_fn(|lane| sums[lane].wrapping_sub(self.of_zeros[lane])))
    }

    /// Fingerprints one whole chunk on the CPU.
    pub fn fingerprint(&self, chunk: &[u8]) -> Fingerprint {
        self.finish(sums(&self.words, chunk))
    }
}

/// NH over the chunk's words in the order in which the kernel's threads read them.
pub(crate) fn sums(key: &[u32], chunk: &[u8]) -> [u64; LANES] {
    let mut sums = [0u64; LANES];
    for (index, vector) in chunk.as_chunks::<16>().0.iter().enumerate() {
        let (row, thread) = (index / THREADS as usize, index % THREADS as usize);
        let key = &key[thread * THREAD_WORDS + 4 * row..][..4 + 2 * (LANES - 1)];
        let (words, _) = vector.as_chunks::<4>();
        let term =
            |word: usize, lane: usize| u64::from(u32::from_le_bytes(words[word]).wrapping_add(key[2 * lane + word]));
        let lane = |lane: usize| (term(0, lane) * term(1, lane)).wrapping_add(term(2, lane) * term(3, lane));
        sums = [
            sums[0].wrapping_add(lane(0)),
            sums[1].wrapping_add(lane(1)),
            sums[2].wrapping_add(lane(2)),
            sums[3].wrapping_add(lane(3)),
        ];
    }
    sums
}

/// One block of the ChaCha20 stream (RFC 8439) with a zero nonce.
fn chacha20(seed: &Seed, block: u32) -> [u32; 16] {
    const QUARTERS: [[usize; 4]; 8] = [
        [0, 4, 8, 12],
        [1, 5, 9, 13],
        [2, 6, 10, 14],
        [3, 7, 11, 15],
        [0, 5, 10, 15],
        [1, 6, 11, 12],
        [2, 7, 8, 13],
        [3, 4, 9, 14],
    ];
    let mut start = [0; 16];
    start[..4].copy_from_slice(&[0x6170_7865, 0x3320_646e, 0x7962_2d32, 0x6b20_6574]);
    start[4..12].copy_from_slice(seed);
    start[12] = block;
    let mut x = start;
    for [a, b, c, d] in (0..10).flat_map(|_| QUARTERS) {
        for (sum, added, mixed, turn) in [(a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)] {
            x[sum] = x[sum].wrapping_add(x[added]);
            x[mixed] = (x[mixed] ^ x[sum]).rotate_left(turn);
        }
    }
    std::array::from_fn(|i| x[i].wrapping_add(start[i]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_stream_is_chacha20() {
        assert_eq!(chacha20(&[0; 8], 0)[..2], [0xade0_b876, 0x903d_f1a0]);
        assert_eq!(chacha20(&[0; 8], 1)[0], 0xbee7_079f);
    }

    #[test]
    fn only_zeros_give_the_zero_fingerprint() {
        let key = Key::new(&[7; 8]);
        let mut chunk = vec![0; CHUNK];
        assert_eq!(key.fingerprint(&chunk), Fingerprint::ZERO);
        let mut seen = std::collections::HashSet::new();
        for at in (0..CHUNK).step_by(61).chain([CHUNK - 1]) {
            chunk[at] = 0x80;
            let print = key.fingerprint(&chunk);
            assert!(print.0.iter().all(|&lane| lane != 0), "byte {at} escapes a lane");
            assert!(seen.insert(print.0), "byte {at} looks like another position");
            assert_eq!(Fingerprint::from_bytes(&print.to_bytes()), print);
            chunk[at] = 0;
        }
    }

    #[test]
    fn another_seed_gives_other_values() {
        let chunk = vec![3; CHUNK];
        assert_ne!(Key::new(&[1; 8]).fingerprint(&chunk), Key::new(&[2; 8]).fingerprint(&chunk));
    }
}

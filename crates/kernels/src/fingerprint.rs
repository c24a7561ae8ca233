//! The chunk fingerprint: UMAC's NH hash over 32-bit words, four times with a Toeplitz-shifted key.
//!
//! Two different chunks collide with probability at most 2^-128 over the choice of key (Black, Halevi, Krawczyk,
//! Krovetz and Rogaway, "UMAC", CRYPTO 1999). The key is expanded from a random seed with ChaCha20.

use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};

use crate::{CHUNK, Fingerprint, Seed, THREADS};

const LANES: usize = 4;
const THREAD_WORDS: usize = CHUNK / 4 / THREADS as usize;

/// Words in an expanded key.
pub(crate) const KEY_WORDS: usize = CHUNK / 4 + 2 * (LANES - 1);

/// An expanded key.
pub struct Key {
    words: Vec<u32>,
    of_zeros: [u64; LANES],
}

impl Key {
    /// Expands `seed`.
    pub fn new(seed: &Seed) -> Self {
        let mut stream = vec![[0; 4]; KEY_WORDS];
        ChaCha20::new(seed.map(u32::to_le_bytes).as_flattened().into(), &[0; 12].into())
            .apply_keystream(stream.as_flattened_mut());
        let words: Vec<u32> = stream.into_iter().map(u32::from_le_bytes).collect();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_stream_is_chacha20() {
        let words = Key::new(&[0; 8]).words;
        assert_eq!([words[0], words[1], words[16]], [0xade0_b876, 0x903d_f1a0, 0xbee7_079f]);
        // The fourth test vector of RFC 8439, appendix A.1: the second byte of the key is 0xff, and this is block 2.
        assert_eq!(Key::new(&[0xff00, 0, 0, 0, 0, 0, 0, 0]).words[32], 0xfb4d_d572);
    }

    #[test]
    fn only_zeros_give_the_zero_fingerprint() {
        let key = Key::new(&[7; 8]);
        let mut chunk = vec![0; CHUNK];
        assert_eq!(key.fingerprint(&chunk), Fingerprint::ZERO);
        let mut seen = std::collections::HashSet::new();
        for at in (0..CHUNK).step_by(61).chain([CHUNK - 1]) {
            chunk[at] = 0x80;
            let found = key.fingerprint(&chunk);
            assert!(found.0.iter().all(|&lane| lane != 0), "byte {at} escapes a lane");
            assert!(seen.insert(found.0), "byte {at} looks like another position");
            chunk[at] = 0;
        }
    }

    #[test]
    fn another_seed_gives_other_values() {
        let chunk = vec![3; CHUNK];
        assert_ne!(Key::new(&[1; 8]).fingerprint(&chunk), Key::new(&[2; 8]).fingerprint(&chunk));
    }
}

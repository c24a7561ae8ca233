//! What tells chunks apart.

/// The random secret that a process's fingerprint key is expanded from.
pub type Seed = [u32; 8];

/// What a chunk's bytes hash to. Only fingerprints under the same key can be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub [u64; 4]);

impl Fingerprint {
    /// The fingerprint of a chunk of zeros, under every key.
    pub const ZERO: Self = Self([0; 4]);
    /// Stands for a chunk that was copied without being scanned.
    pub const UNKNOWN: Self = Self([u64::MAX; 4]);

    /// Whether the two prove their chunks equal. [`Self::UNKNOWN`] matches nothing.
    #[inline]
    pub fn matches(self, other: Self) -> bool {
        self == other && self != Self::UNKNOWN
    }

    /// The little-endian form.
    #[inline]
    pub fn to_bytes(self) -> [u8; 32] {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.0.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// The inverse of [`Self::to_bytes`].
    #[inline]
    pub fn from_bytes(bytes: &[u8; 32]) -> Self {
        let (words, _) = bytes.as_chunks::<8>();
        Self(std::array::from_fn(|lane| u64::from_le_bytes(words[lane])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_form_is_little_endian() {
        let (fingerprint, mut bytes) = (Fingerprint([1, 0, 0, 2 << 56]), [0; 32]);
        (bytes[0], bytes[31]) = (1, 2);
        assert_eq!((fingerprint.to_bytes(), Fingerprint::from_bytes(&bytes)), (bytes, fingerprint));
    }

    #[test]
    fn an_unknown_fingerprint_matches_nothing() {
        assert!(Fingerprint::ZERO.matches(Fingerprint::ZERO));
        assert!(!Fingerprint::UNKNOWN.matches(Fingerprint::UNKNOWN));
    }
}

//! Every object is encrypted and authenticated, so that only who has the key can read a store or make one.

use std::io;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

/// The random bytes that an object starts with.
pub const SALT: usize = 16;
/// How much longer an object is than its content.
pub const OVERHEAD: usize = SALT + 16;

#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(secret: &str) -> Self {
        Self(blake3::derive_key("gpunap s3 objects 1", secret.as_bytes()))
    }

    /// Each object has a key of its own, so one nonce serves all.
    fn cipher(&self, salt: &[u8]) -> Option<(LessSafeKey, Nonce)> {
        let key = UnboundKey::new(&AES_256_GCM, blake3::keyed_hash(&self.0, salt).as_bytes()).ok()?;
        Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
    }

    /// Makes the object `name` of a buffer whose content follows [`SALT`] spare bytes.
    pub fn seal(&self, name: &str, buffer: &mut Vec<u8>) -> io::Result<()> {
        let (salt, content) = buffer.split_at_mut(SALT);
        salt.copy_from_slice(&random()?);
        let seal =
            |(key, nonce): (LessSafeKey, _)| key.seal_in_place_separate_tag(nonce, Aad::from(name), content).ok();
        let tag = self.cipher(salt).and_then(seal).ok_or_else(|| io::Error::other("cannot encrypt"))?;
        buffer.extend(tag.as_ref());
        Ok(())
    }

    /// An object's content, if it was sealed with this key and this name.
    pub fn open<'a>(&self, name: &str, object: &'a mut [u8]) -> Option<&'a [u8]> {
        let (salt, rest) = object.split_at_mut_checked(SALT)?;
        let (key, nonce) = self.cipher(salt)?;
        Some(key.open_in_place(nonce, Aad::from(name), rest).ok()?)
    }
}

pub fn random() -> io::Result<[u8; SALT]> {
    let mut bytes = [0; SALT];
    SystemRandom::new().fill(&mut bytes).map_err(|_| io::Error::other("the system gives no random numbers"))?;
    Ok(bytes)
}

/// 32 hexadecimal digits that nobody has had before.
pub fn new_name() -> gpunap_store::Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(random().map_err(crate::errors::failed)?)))
}

pub fn is_name(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_opens_only_whole_and_with_its_key_and_name() {
        let sealed = || {
            let mut object = [&[0; SALT][..], b"the job's memory"].concat();
            Key::new("one").seal("a", &mut object).map(|()| object).unwrap()
        };
        let object = sealed();
        let open = |key, name, mut object: Vec<u8>| Key::new(key).open(name, &mut object).map(<[u8]>::to_vec);
        assert_eq!(open("one", "a", object.clone()).unwrap(), b"the job's memory");
        assert_eq!((open("two", "a", object.clone()), open("one", "b", object.clone())), (None, None));
        assert_eq!(object.len(), 16 + OVERHEAD);
        assert_ne!(object[SALT..], sealed()[SALT..]);
        for at in 0..object.len() {
            let mut changed = object.clone();
            changed[at] ^= 1;
            assert_eq!((open("one", "a", changed), open("one", "a", object[..at].to_vec())), (None, None));
        }
    }
}

//! CPU stand-ins for whole launches of the kernels, for the simulated driver.

use crate::CHUNK;
use crate::fingerprint::{KEY_WORDS, sums};

/// A kernel touched this address and may not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(pub u64);

/// Maps (device address, length, whether it is written) to host memory. No range crosses a multiple of [`CHUNK`].
pub type Resolve<'a> = dyn Fn(u64, usize, bool) -> Option<*mut u8> + 'a;

/// Does a whole launch, given the kernel's parameters.
///
/// # Safety
/// Every pointer that the resolver returns must be valid for that length and access until the twin returns.
pub type Twin = unsafe fn(args: &[u64], resolve: &Resolve) -> Result<(), Fault>;

/// The twin of the kernel called `name`.
pub fn twin(name: &str) -> Option<Twin> {
    Some(match name {
        "gpunap_fingerprint" => |args, resolve| fingerprint(args, &Memory(resolve)),
        "gpunap_copy" => |args, resolve| copy(args, &Memory(resolve)),
        "gpunap_fill" => |args, resolve| fill(args, &Memory(resolve)),
        "gpunap_verify" => |args, resolve| verify(args, &Memory(resolve)),
        "gpunap_nop" => |_, _| Ok(()),
        _ => return None,
    })
}

/// The word that `gpunap_fill` writes at index `word` of its buffer.
pub fn pattern(seed: u64, word: u64) -> u64 {
    let mix = |x: u64| (x ^ (x >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    let x = mix(mix(seed.wrapping_add((word + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15))));
    x ^ (x >> 32)
}

/// Device memory. Made only inside a [`Twin`], whose caller vouches for the resolver.
struct Memory<'a>(&'a Resolve<'a>);

impl Memory<'_> {
    fn pieces(
        &self,
        at: u64,
        len: usize,
        write: bool,
        mut each: impl FnMut(*mut u8, usize, usize),
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < len {
            let address = at.wrapping_add(done as u64);
            let part = (len - done).min(CHUNK - address as usize % CHUNK);
            each(self.0(address, part, write).ok_or(Fault(address))?, done, part);
            done += part;
        }
        Ok(())
    }

    fn read(&self, at: u64, out: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the resolver's pointer is readable for `part` bytes, and `out` is a buffer of our own.
        self.pieces(at, out.len(), false, |from, done, part| unsafe { from.copy_to(out[done..].as_mut_ptr(), part) })
    }

    fn write(&self, at: u64, data: &[u8]) -> Result<(), Fault> {
        // SAFETY: the resolver's pointer is writable for `part` bytes, and `data` is a buffer of our own.
        self.pieces(at, data.len(), true, |to, done, part| unsafe { to.copy_from(data[done..].as_ptr(), part) })
    }

    fn word(&self, list: u64, index: u64) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        self.read(list.wrapping_add(8 * index), &mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }
}

fn parameters<const N: usize>(args: &[u64]) -> Result<[u64; N], Fault> {
    args.try_into().map_err(|_| Fault(0))
}

fn fingerprint(args: &[u64], memory: &Memory) -> Result<(), Fault> {
    let [list, count, key, out] = parameters(args)?;
    let mut bytes = vec![0; 4 * KEY_WORDS];
    memory.read(key, &mut bytes)?;
    let key: Vec<u32> = bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    (0..count).try_for_each(|index| {
        memory.read(memory.word(list, index)?, &mut bytes[..CHUNK])?;
        memory.write(out + 32 * index, sums(&key, &bytes[..CHUNK]).map(u64::to_le_bytes).as_flattened())
    })
}

fn copy(args: &[u64], memory: &Memory) -> Result<(), Fault> {
    let [pairs, count] = parameters(args)?;
    let mut chunk = vec![0; CHUNK];
    (0..count).try_for_each(|pair| {
        memory.read(memory.word(pairs, 2 * pair)?, &mut chunk)?;
        memory.write(memory.word(pairs, 2 * pair + 1)?, &chunk)
    })
}

/// Calls `each` with the first word, the seed and room for the bytes of every chunk of a buffer.
fn seeded_chunks(
    words: u64,
    seeds: u64,
    memory: &Memory,
    mut each: impl FnMut(u64, u64, &mut [[u8; 8]]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut chunk = vec![[0; 8]; CHUNK / 8];
    (0..words).step_by(CHUNK / 8).zip(0..).try_for_each(|(first, index)| {
        let len = (words - first).min(CHUNK as u64 / 8) as usize;
        each(first, memory.word(seeds, index)?, &mut chunk[..len])
    })
}

fn fill(args: &[u64], memory: &Memory) -> Result<(), Fault> {
    let [data, words, seeds] = parameters(args)?;
    seeded_chunks(words, seeds, memory, |first, seed, chunk| {
        if seed == 0 {
            return Ok(());
        }
        chunk.iter_mut().zip(first..).for_each(|(word, index)| *word = pattern(seed, index).to_le_bytes());
        memory.write(data + 8 * first, chunk.as_flattened())
    })
}

fn verify(args: &[u64], memory: &Memory) -> Result<(), Fault> {
    let [data, words, seeds, counter] = parameters(args)?;
    let mut wrong = memory.word(counter, 0)?;
    seeded_chunks(words, seeds, memory, |first, seed, chunk| {
        memory.read(data + 8 * first, chunk.as_flattened_mut())?;
        let expected = |index| if seed == 0 { 0 } else { pattern(seed, index) };
        wrong += chunk.iter().zip(first..).filter(|&(word, index)| u64::from_le_bytes(*word) != expected(index)).count()
            as u64;
        Ok(())
    })?;
    memory.write(counter, &wrong.to_le_bytes())
}

//! CPU stand-ins for whole launches of the kernels, for the simulated driver.

use gpunap_chunk::codec::samples::{pattern, weight};
use gpunap_chunk::codec::{self, Format, LONGEST};

use crate::fingerprint::{KEY_WORDS, sums};
use crate::{CHUNK, Task};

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
        "gpunap_compress" => |args, resolve| do_tasks(args, &Memory(resolve), compress),
        "gpunap_decompress" => |args, resolve| do_tasks(args, &Memory(resolve), decompress),
        "gpunap_fill" => |args, resolve| fill(args, &Memory(resolve), pattern),
        "gpunap_verify" => |args, resolve| verify(args, &Memory(resolve), pattern),
        "gpunap_fill_bf16" => |args, resolve| fill(args, &Memory(resolve), weights),
        "gpunap_verify_bf16" => |args, resolve| verify(args, &Memory(resolve), weights),
        "gpunap_nop" => |_, _| Ok(()),
        _ => return None,
    })
}

/// The word that `gpunap_fill_bf16` writes at index `word` of its buffer.
fn weights(seed: u64, word: u64) -> u64 {
    (0..4).map(|part| u64::from(weight(Format::Bf16, seed, 4 * word + part)) << (16 * part)).sum()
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

/// Does one task with room for a chunk, and gives its result.
type Work = fn(Task, &mut [u8; CHUNK], &Memory) -> Result<u32, Fault>;

fn do_tasks(args: &[u64], memory: &Memory, work: Work) -> Result<(), Fault> {
    let ([list, count], mut chunk) = (parameters(args)?, Box::new([0; CHUNK]));
    (0..count).map(|index| list + index * size_of::<Task>() as u64).try_for_each(|at| {
        let (from, to, len) = (memory.word(at, 0)?, memory.word(at, 1)?, memory.word(at, 2)? as u32);
        if let Some(misaligned) = [from, to].into_iter().find(|address| address % 16 != 0) {
            return Err(Fault(misaligned));
        }
        let result = work(Task { from, to, len, result: 0 }, &mut chunk, memory)?;
        memory.write(at + std::mem::offset_of!(Task, result) as u64, &result.to_le_bytes())
    })
}

fn compress(task: Task, chunk: &mut [u8; CHUNK], memory: &Memory) -> Result<u32, Fault> {
    memory.read(task.from, chunk)?;
    let Some(stored) = codec::compress(chunk) else { return Ok(CHUNK as u32) };
    if stored.len() == task.len as usize {
        memory.write(task.to, &stored)?;
    }
    Ok(stored.len() as u32)
}

fn decompress(task: Task, chunk: &mut [u8; CHUNK], memory: &Memory) -> Result<u32, Fault> {
    if task.len as usize > LONGEST {
        return Ok(0);
    }
    let mut stored = vec![0; task.len as usize];
    memory.read(task.from, &mut stored)?;
    codec::decompress(&stored, chunk).map_or(Ok(0), |()| memory.write(task.to, chunk).map(|()| task.len))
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

fn fill(args: &[u64], memory: &Memory, pattern: impl Fn(u64, u64) -> u64) -> Result<(), Fault> {
    let [data, words, seeds] = parameters(args)?;
    seeded_chunks(words, seeds, memory, |first, seed, chunk| {
        if seed == 0 {
            return Ok(());
        }
        chunk.iter_mut().zip(first..).for_each(|(word, index)| *word = pattern(seed, index).to_le_bytes());
        memory.write(data + 8 * first, chunk.as_flattened())
    })
}

fn verify(args: &[u64], memory: &Memory, pattern: impl Fn(u64, u64) -> u64) -> Result<(), Fault> {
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

//! gpunap's own kernels, interpreted, must leave memory exactly as their CPU twins do.

use gpunap_kernels::{CHUNK, COMPRESS_PTX, Key, PTX, THREADS, pattern, twin};
use gpunap_ptxrun::{Module, Region};

const BASE: u64 = 0x7f00_0000_0000;
const CHUNKS: u64 = 8;
const WORDS: u64 = CHUNK as u64 / 8;

fn chunk(index: u64) -> u64 {
    BASE + index * CHUNK as u64
}

fn random_memory(seed: u64) -> Region {
    Region { base: BASE, bytes: (0..CHUNKS * WORDS).flat_map(|word| pattern(seed, word).to_le_bytes()).collect() }
}

fn append(memory: &mut Region, bytes: impl IntoIterator<Item = u8>) -> u64 {
    let address = BASE + memory.bytes.len() as u64;
    memory.bytes.extend(bytes);
    memory.bytes.resize(memory.bytes.len().next_multiple_of(16), 0);
    address
}

fn list(memory: &mut Region, words: &[u64]) -> u64 {
    append(memory, words.iter().flat_map(|word| word.to_le_bytes()))
}

/// Runs the twin, and the kernel with fewer and with more blocks than there is work. Returns what all left behind.
fn agreed(name: &str, args: &[u64], before: &Region) -> Region {
    let mut expected = before.clone();
    let (start, size) = (expected.bytes.as_mut_ptr(), expected.bytes.len());
    let resolve = |address: u64, len: usize, _| {
        let offset = address.checked_sub(BASE)? as usize;
        (offset + len <= size).then(|| start.wrapping_add(offset))
    };
    // SAFETY: the resolver only hands out ranges of `expected.bytes`, which nothing else touches meanwhile.
    unsafe { twin(name).unwrap()(args, &resolve) }.unwrap();

    let kernel = Module::parse(PTX).unwrap().kernel(name).unwrap();
    let params: Vec<_> = args.iter().flat_map(|arg| arg.to_le_bytes()).collect();
    assert_eq!(params.len(), kernel.params_size());
    for blocks in [1, 2, 7] {
        let mut memory = before.clone();
        kernel.launch_strictly(blocks, THREADS, &params, &mut memory, blocks.into()).unwrap();
        let difference = memory.bytes.iter().zip(&expected.bytes).position(|(got, wanted)| got != wanted);
        assert_eq!(difference, None, "{name} with {blocks} blocks differs from its twin at this offset");
    }
    expected
}

#[test]
fn every_kernel_has_a_twin() {
    let modules = [PTX, COMPRESS_PTX].map(|ptx| Module::parse(ptx).unwrap());
    let names: Vec<_> = modules.iter().flat_map(Module::kernels).map(|kernel| kernel.name().to_owned()).collect();
    assert!(names.len() >= 9 && names.iter().all(|name| twin(name).is_some()), "{names:?}");
}

#[test]
fn fingerprint() {
    let mut memory = random_memory(1);
    memory.bytes[2 * CHUNK..3 * CHUNK].fill(0);
    memory.bytes[4 * CHUNK..5 * CHUNK].fill(0xff);
    let chunks = list(&mut memory, &[5, 0, 2, 7, 4].map(chunk));
    let key = append(&mut memory, Key::new(&[3; 8]).words().iter().flat_map(|word| word.to_le_bytes()));
    let out = list(&mut memory, &[0; 5 * 4]);
    assert!(agreed("gpunap_fingerprint", &[chunks, 5, key, out], &memory) != memory);
    assert!(agreed("gpunap_fingerprint", &[chunks, 0, key, out], &memory) == memory);
}

#[test]
fn copy() {
    let mut memory = random_memory(2);
    let pairs = list(&mut memory, &[0, 7, 3, 1, 3, 4].map(chunk));
    let after = agreed("gpunap_copy", &[pairs, 3], &memory);
    assert!(after.bytes[7 * CHUNK..8 * CHUNK] == memory.bytes[..CHUNK]);
}

#[test]
fn fill_and_verify() {
    ["", "_bf16"].into_iter().for_each(fill_and_verify_as);
}

fn fill_and_verify_as(kind: &str) {
    let mut memory = random_memory(3);
    let (data, words) = (chunk(1), 3 * WORDS + 1001);
    let seeds = list(&mut memory, &[11, 0, u64::MAX, 12]);
    let counter = list(&mut memory, &[5]);
    let mut filled = agreed(&format!("gpunap_fill{kind}"), &[data, words, seeds], &memory);
    filled.bytes[CHUNK + 77] ^= 1;
    let verified = agreed(&format!("gpunap_verify{kind}"), &[data, words, seeds, counter], &filled);
    // The chunk with seed 0 was left random but should be zero, and one other word is damaged.
    assert_eq!(verified.bytes[(counter - BASE) as usize..][..8], (5 + WORDS + 1).to_le_bytes());
}

#[test]
fn nop() {
    let memory = random_memory(4);
    assert!(agreed("gpunap_nop", &[], &memory) == memory);
}

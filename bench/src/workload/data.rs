//! Buffers of random words or weights, each chunk a function of a seed that the host remembers.

use std::time::{Duration, Instant};

use gpunap_driver::{DeviceBuffer, Function, Module, Result, Stream};
use gpunap_kernels::{CHUNK, PTX, THREADS, pattern};
use rustix::rand::{GetRandomFlags, getrandom};

use super::memory::Buffer;
use crate::{Doing, MIB};

const MAX_BLOCKS: u64 = 4096;

pub struct Data {
    stream: Stream,
    buffers: Vec<Buffer>,
    /// One for each chunk of each buffer, in order.
    seeds: Vec<u64>,
    /// A counter of wrong words, then a seed for each chunk.
    table: DeviceBuffer,
    random: Random,
    fill: Function,
    verify: Function,
    nop: Function,
    _module: Module,
}

impl Data {
    pub fn new(size: u64, count: u64, mapped: bool, bf16: bool, given: Option<u64>) -> crate::Result<Self> {
        let sizes = split(size, count)?;
        let mut seed = [0; 8];
        getrandom(&mut seed, GetRandomFlags::empty()).doing("seeding")?;
        Self::allocate(&sizes, mapped, bf16, Random::new(given.unwrap_or(u64::from_ne_bytes(seed))))
            .doing("filling the GPU")
    }

    fn allocate(sizes: &[u64], mapped: bool, bf16: bool, random: Random) -> Result<Self> {
        let module = Module::load(PTX)?;
        let chunks: u64 = sizes.iter().map(|&size| chunks(size)).sum();
        let mut data = Self {
            stream: Stream::new()?,
            buffers: sizes.iter().map(|&size| Buffer::new(size, mapped)).collect::<Result<_>>()?,
            seeds: vec![0; chunks as usize],
            table: DeviceBuffer::new(8 + 8 * chunks)?,
            random,
            fill: module.function(if bf16 { c"gpunap_fill_bf16" } else { c"gpunap_fill" })?,
            verify: module.function(if bf16 { c"gpunap_verify_bf16" } else { c"gpunap_verify" })?,
            nop: module.function(c"gpunap_nop")?,
            _module: module,
        };
        data.dirty(100.0, false)?;
        Ok(data)
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.iter().map(|buffer| buffer.size).sum()
    }

    /// Rewrites a share of the chunks, and returns their size.
    pub fn dirty(&mut self, percent: f64, scattered: bool) -> Result<u64> {
        let count = (self.seeds.len() as f64 * percent / 100.0).ceil() as usize;
        let mut fresh = vec![0; self.seeds.len()];
        for chunk in self.random.choose(count.min(fresh.len()), fresh.len(), scattered) {
            fresh[chunk] = self.random.next() | 1;
            self.seeds[chunk] = fresh[chunk];
        }
        // SAFETY: these are the kernel's parameters, and it reaches only device memory.
        self.each_buffer(&fresh, |blocks, args| unsafe { self.stream.launch(self.fill, blocks, THREADS, args) })?;
        Ok(self.bytes().min((count * CHUNK) as u64))
    }

    /// The number of words that are not what was written.
    pub fn verify(&self) -> Result<u64> {
        self.each_buffer(&self.seeds, |blocks, [data, words, seeds]| {
            // SAFETY: these are the kernel's parameters, and it reaches only device memory.
            unsafe { self.stream.launch(self.verify, blocks, THREADS, [data, words, seeds, self.table.address()]) }
        })?;
        let mut wrong = [0; 8];
        self.table.read(0, &mut wrong)?;
        Ok(u64::from_le_bytes(wrong))
    }

    /// Flips a bit in the last byte.
    pub fn damage(&self) -> Result<()> {
        self.buffers.last().map_or(Ok(()), Buffer::flip_last_bit)
    }

    /// The time that the caller spends in `count` launches. Short bursts keep the GPU's queue from filling up, which
    /// would hide the cost of the call.
    pub fn launch(&self, count: u32) -> Result<Duration> {
        const BURST: u32 = 100;
        let mut spent = Duration::ZERO;
        for first in (0..count).step_by(BURST as usize) {
            let start = Instant::now();
            for _ in 0..BURST.min(count - first) {
                // SAFETY: the kernel has no parameters and does nothing.
                unsafe { self.stream.launch(self.nop, 1, 1, []) }?;
            }
            spent += start.elapsed();
            self.stream.synchronize()?;
        }
        Ok(spent)
    }

    /// Uploads `seeds`, clears the counter, and runs `launch` with a grid and each buffer's data, words and seeds.
    fn each_buffer(&self, seeds: &[u64], launch: impl Fn(u32, [u64; 3]) -> Result<()>) -> Result<()> {
        let table: Vec<u8> = [0].iter().chain(seeds).flat_map(|seed: &u64| seed.to_le_bytes()).collect();
        self.table.write(0, &table)?;
        let mut first = 0;
        for buffer in &self.buffers {
            let count = chunks(buffer.size);
            if seeds[first as usize..][..count as usize].iter().any(|&seed| seed != 0) {
                let args = [buffer.address, buffer.size / 8, self.table.address() + 8 + 8 * first];
                launch(count.min(MAX_BLOCKS) as u32, args)?;
            }
            first += count;
        }
        self.stream.synchronize()
    }
}

fn chunks(size: u64) -> u64 {
    size.div_ceil(CHUNK as u64)
}

/// Buffer sizes that add up to `size` in whole words: whole GPU pages where they are large enough, so that no peer
/// moves padding.
fn split(size: u64, count: u64) -> crate::Result<Vec<u64>> {
    if size / count < 8 {
        return Err(format!("{size} bytes are too few for {count} buffers"));
    }
    let unit = if size / count >= 2 * MIB { 2 * MIB } else { 8 };
    let units = size / unit;
    let rest = |index| if index == count - 1 { size % unit / 8 * 8 } else { 0 };
    Ok((0..count).map(|index| (units / count + u64::from(index < units % count)) * unit + rest(index)).collect())
}

struct Random {
    seed: u64,
    drawn: u64,
}

impl Random {
    fn new(seed: u64) -> Self {
        Self { seed, drawn: 0 }
    }

    fn next(&mut self) -> u64 {
        self.drawn += 1;
        pattern(self.seed, self.drawn)
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    /// `count` distinct numbers below `total`: anywhere, or in a row.
    fn choose(&mut self, count: usize, total: usize, scattered: bool) -> Vec<usize> {
        if !scattered {
            let first = self.below(total - count + 1);
            return (first..first + count).collect();
        }
        let mut all: Vec<usize> = (0..total).collect();
        for index in 0..count {
            all.swap(index, index + self.below(total - index));
        }
        all.truncate(count);
        all
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::GIB;

    #[test]
    fn buffers_add_up() {
        let many = split(32 * GIB, 1600).unwrap();
        assert_eq!((many.len(), many.iter().sum()), (1600, 32 * GIB));
        assert!(many.iter().all(|size| [20 * MIB, 22 * MIB].contains(size)));
        assert_eq!(split(5 * MIB + 13, 2).unwrap(), [2 * MIB, 3 * MIB + 8]);
        assert_eq!(split(40, 3).unwrap(), [16, 16, 8]);
        assert!(split(15, 2).is_err());
    }

    #[test]
    fn chosen_chunks_are_distinct_and_laid_out_as_asked() {
        let mut random = Random::new(1);
        for (count, scattered) in [(0, false), (100, false), (1000, false), (0, true), (100, true), (1000, true)] {
            let chosen: BTreeSet<usize> = random.choose(count, 1000, scattered).into_iter().collect();
            assert_eq!(chosen.len(), count);
            assert!(chosen.iter().all(|&chunk| chunk < 1000));
            if count == 100 {
                assert_eq!(chosen.last().unwrap() - chosen.first().unwrap() > 99, scattered);
            }
        }
    }
}

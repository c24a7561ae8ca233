//! Chunks of every length, by both routes.

use std::process::Command;

use gpunap_chunk::codec::{self, Format, samples};
use gpunap_chunk::{ChunkRef, ChunkSink, ChunkSource, Error, Extent, Method};
use gpunap_engine::{CHUNK, DiskFile, HostCopy, Pool, Tier};

use super::{Gpu, LEN, pinned_pool};

fn copies() -> [Box<HostCopy>; 3] {
    [
        Box::new(HostCopy::new(pinned_pool())),
        Box::new(HostCopy::new(Pool::private(None))),
        Box::new(HostCopy::new(DiskFile::new(tempfile::tempfile().unwrap()))),
    ]
}

/// The codec's edges, then a raw run that is long enough for DMA and starts at an odd offset, then mixtures.
fn data(seed: u64) -> Vec<u8> {
    let edges = samples::edges().into_iter().map(|(_, chunk, _)| chunk).filter(|chunk| **chunk != [0; _]);
    let rest = (0..70).map(|n| samples::noise(100 + n)).chain((1000 * seed..).map(samples::mixture));
    edges.chain(rest).take(2 * LEN).flat_map(|chunk| chunk.to_vec()).collect()
}

fn weights(seed: u64) -> Vec<u8> {
    (0..2 * LEN as u64).flat_map(|n| samples::weights(Format::Bf16, 1000 * seed + n).to_vec()).collect()
}

#[test]
fn each_chunk_crosses_in_the_length_that_the_codec_gives_it() {
    let rounds = [(data(1), Method::ScanAndCopyAll), (weights(1), Method::Scan), (data(2), Method::CopyAll)];
    for mut copy in copies() {
        let mut gpu = Gpu::new();
        for (data, method) in &rounds {
            let len = |chunk| codec::compress(chunk).map_or(CHUNK, |stored| stored.len() as u64);
            let (stored, fresh) = (data.as_chunks().0.iter().map(len).sum(), Gpu::new());
            gpu.upload(data);
            gpu.spec.method = *method;
            assert_eq!(gpu.save(&mut copy).unwrap().link_bytes, stored);
            assert_eq!(fresh.load(&mut copy, true).unwrap().link_bytes, stored);
            assert!(fresh.download() == *data);
        }
    }
}

#[test]
fn neighbours_stay_together_when_their_lengths_change() {
    let (mut copy, mut gpu) = (HostCopy::new(pinned_pool()), Gpu::new());
    for round in 0..4 {
        let format = |n: u64| if (n + round).is_multiple_of(3) { Format::Fp32 } else { Format::Bf16 };
        let chunk = |n| samples::weights(format(n), 1000 * round + n).to_vec();
        gpu.upload(&(0..2 * LEN as u64).flat_map(chunk).collect::<Vec<u8>>());
        gpu.save(&mut copy).unwrap();
        let extents: Vec<Extent> = copy.index().extents().collect();
        let runs = extents.chunk_by(Extent::precedes).count();
        assert!(runs <= 4, "{runs} runs in round {round}");
    }
}

#[test]
fn damage_is_named_without_a_check_and_never_reaches_the_gpu() {
    let data = weights(2);
    for mut copy in copies() {
        let (mut gpu, fresh) = (Gpu::new(), Gpu::with(&[7; 2 * LEN]));
        gpu.upload(&data);
        gpu.save(&mut copy).unwrap();
        for (chunk, byte) in [(40, 18), (3, 30_000)] {
            let at = copy.index().buffers[&2][chunk].at.unwrap();
            let mut stored = vec![0; at.len as usize];
            copy.tier.read(&[at], &mut stored).unwrap();
            stored[byte] ^= 1;
            // SAFETY: no transfer is under way.
            unsafe { copy.tier.write(&[at], &stored) }.unwrap();
        }
        let message = fresh.load(&mut copy, false).unwrap_err().to_string();
        assert_eq!(message, "128.0 KiB differ from what was saved, first in buffer 2 at offset 196608");
        assert!(fresh.download()[(LEN + 3) * CHUNK as usize..][..CHUNK as usize] == [7; CHUNK as usize]);
    }
}

/// A pool that has noise written to an address after the chunks have been measured.
struct Meddling(Pool, u64);

impl ChunkSource for Meddling {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> Result<(), Error> {
        self.0.read(at, out)
    }
}

impl ChunkSink for Meddling {
    fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>, Error> {
        let (noise, stream) = (samples::noise(1), gpunap_driver::Stream::new().unwrap());
        // SAFETY: the noise outlives the copy.
        unsafe { stream.upload(self.1, noise.as_ptr(), CHUNK) }.and_then(|()| stream.synchronize()).unwrap();
        self.0.reserve(lens)
    }

    unsafe fn write(&self, at: &[Extent], data: &[u8]) -> Result<(), Error> {
        // SAFETY: the caller vouches for the extents.
        unsafe { self.0.write(at, data) }
    }
}

impl Tier for Meddling {
    fn host_bytes(&self) -> u64 {
        self.0.host_bytes()
    }

    fn takes_compressed(&self) -> bool {
        true
    }

    fn expect(&mut self, bytes: u64) {
        self.0.expect(bytes);
    }

    fn release(&self, chunks: &[ChunkRef]) {
        self.0.release(chunks);
    }

    fn shrink(&mut self) {}
}

#[test]
fn a_chunk_that_outgrows_its_extent_fails_the_save_and_the_next_is_raw() {
    // In a process of its own, since it turns compression off there.
    if std::env::var_os("GPUNAP_TEST_ALONE").is_none() {
        let (mut alone, test) = (Command::new(std::env::current_exe().unwrap()), std::thread::current());
        let output = alone.args([test.name().unwrap(), "--exact"]).env("GPUNAP_TEST_ALONE", "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    let mut gpu = Gpu::with(&[1; 2 * LEN]);
    let mut copy = HostCopy::new(Meddling(Pool::private(None), gpu.addresses.address()));
    assert!(gpu.save(&mut copy).unwrap_err().to_string().starts_with("a chunk has changed while it was saved"));
    assert!(!copy.holds(&gpu.spec.seed, 1));
    assert_eq!(gpu.save(&mut copy).unwrap().link_bytes, 2 * LEN as u64 * CHUNK);
}

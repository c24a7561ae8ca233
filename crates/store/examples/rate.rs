//! Measures how fast a store is written and read: `rate NEW_FOLDER MIB`. The folder is removed afterwards.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use gpunap_chunk::{ChunkIndex, ChunkRef, ChunkSource, Extent, Fingerprint};
use gpunap_os::threads::try_in_parallel;
use gpunap_store::{BATCH, Buffers, CHUNK, PageBuffer, Store};
use serde_json::Value;

const THREADS: usize = 16;

type Outcome = Result<(), Box<dyn Error>>;

struct Memory(PageBuffer);

impl ChunkSource for Memory {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> gpunap_chunk::Result<()> {
        for (run, bytes) in gpunap_chunk::runs(at) {
            out[bytes.clone()].copy_from_slice(&self.0[run[0].offset as usize..][..bytes.len()]);
        }
        Ok(())
    }

    fn mapped(&self, at: Extent) -> Option<&[u8]> {
        self.0.get(at.offset as usize..at.end() as usize)
    }
}

fn measure(folder: &str, size: usize) -> Outcome {
    let report =
        |what, start: Instant| println!("{what:6} {:6.2} GB/s", size as f64 / 1e9 / start.elapsed().as_secs_f64());
    let writer = Store::open_for_writing(folder)?;
    let mut memory = Memory(PageBuffer::new(size));
    for (word, number) in memory.0.chunks_mut(8).zip(1_u64..) {
        word.copy_from_slice(&number.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes());
    }
    let chunk = |slot: usize| ChunkRef {
        fingerprint: Fingerprint::UNKNOWN,
        at: Some(Extent::new(0, (slot * CHUNK) as u64, CHUNK as u32)),
    };
    let index = ChunkIndex { buffers: [(0, (0..size / CHUNK).map(chunk).collect())].into() };

    let start = Instant::now();
    let pending = writer.begin()?;
    pending.write_buffers(&[Buffers { process: 0, index: &index, source: &memory }])?;
    let id = pending.commit(Value::Null)?.id;
    report("write", start);

    let start = Instant::now();
    let snapshot = writer.snapshot(id)?;
    let extents: Vec<Extent> = snapshot.chunk_index(0).extents().collect();
    let batches = extents.chunks(BATCH).zip(memory.0.chunks_mut(BATCH * CHUNK)).collect();
    try_in_parallel(batches, THREADS, |(), (at, out)| snapshot.read_extents(at, out))?;
    report("read", start);
    Ok(())
}

fn main() -> Outcome {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [folder, mib] = &arguments[..] else { return Err("usage: rate NEW_FOLDER MIB".into()) };
    let size = mib.parse::<usize>()? << 20;
    fs::create_dir(folder)?;
    let outcome = measure(folder, size);
    fs::remove_dir_all(folder)?;
    outcome
}

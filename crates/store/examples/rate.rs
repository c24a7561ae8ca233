//! Measures how fast a store is written and read: `rate NEW_FOLDER MIB`. The folder is removed afterwards.

use std::error::Error;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, thread};

use gpunap_store::{BATCH, BufferKey, CHUNK, PageBuffer, Store, UNKNOWN_TAG};
use serde_json::Value;

const KEY: BufferKey = BufferKey { process: 0, id: 0 };
const THREADS: usize = 16;

type Outcome = Result<(), Box<dyn Error>>;

/// Hands each batch of chunks, with its part of `memory`, to one of a few threads.
fn in_batches(memory: &mut [u8], work: impl Fn(&[u32], &mut [u8]) -> gpunap_store::Result<()> + Sync) -> Outcome {
    let chunks: Vec<u32> = (0..(memory.len() / CHUNK) as u32).collect();
    let batches = Mutex::new(chunks.chunks(BATCH).zip(memory.chunks_mut(BATCH * CHUNK)));
    let worker =
        || std::iter::from_fn(|| batches.lock().unwrap().next()).try_for_each(|(batch, part)| work(batch, part));
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(worker)).collect();
        Ok(threads.into_iter().try_for_each(|thread| thread.join().unwrap())?)
    })
}

fn measure(folder: &str, size: usize) -> Outcome {
    let report =
        |what, start: Instant| println!("{what:18} {:6.2} GB/s", size as f64 / 1e9 / start.elapsed().as_secs_f64());
    let writer = Store::open_for_writing(folder)?;
    let mut memory = PageBuffer::new(size);
    for (word, number) in memory.chunks_mut(8).zip(1_u64..) {
        word.copy_from_slice(&number.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes());
    }
    for streamed in [false, true] {
        let start = Instant::now();
        let mut pending = writer.begin()?;
        pending.add_buffer(KEY, vec![UNKNOWN_TAG; size / CHUNK])?;
        if streamed {
            in_batches(&mut memory, |batch, part| pending.write_chunks(KEY, batch, part))?;
        } else {
            pending.write_from_memory(|_, chunk| &memory[chunk as usize * CHUNK..][..CHUNK])?;
        }
        let id = pending.commit(Value::Null)?.id;
        report(if streamed { "write, streamed" } else { "write from memory" }, start);

        let start = Instant::now();
        let snapshot = writer.snapshot(id)?;
        in_batches(&mut memory, |batch, part| snapshot.read_chunks(KEY, batch, part))?;
        report("read", start);
    }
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

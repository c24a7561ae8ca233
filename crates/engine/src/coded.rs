//! Chunks that cross the link compressed. The kernels read and write pinned host memory themselves, so this takes no
//! GPU memory.
//!
//! Nothing rests on the kernels being right. A chunk counts as saved only if it has come back exactly as it was written,
//! and the CPU decodes samples of what arrives. At a load, the CPU has the last word on each chunk that the GPU refuses.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use gpunap_chunk::codec;
use gpunap_driver::{Function, Stream};
use gpunap_kernels::{CHUNK, CODEC_THREADS, Task};

use crate::{Error, Result};

/// How long a process saves raw after compression has failed. Not for ever, since a job that runs on during a save looks
/// the same as a faulty kernel, and a keeper serves many jobs.
const DISTRUST_SECONDS: u64 = 3600;

/// In seconds since 1970. It is the process's, since a job opens a copier for each save.
static RAW_UNTIL: AtomicU64 = AtomicU64::new(0);

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Whether saves may compress.
pub(crate) fn is_trusted() -> bool {
    now() >= RAW_UNTIL.load(Relaxed)
}

/// Tasks in pinned memory that a kernel has been given.
#[derive(Clone, Copy)]
pub(crate) struct Tasks {
    start: *mut Task,
    count: usize,
}

impl Tasks {
    /// Queues `gpunap_compress` or its inverse.
    ///
    /// # Safety
    /// `list` must be pinned and have room for the tasks. It and the host memory that they name must stay valid and
    /// otherwise unused until the stream has been waited for.
    pub(crate) unsafe fn start(
        (kernel, blocks): (Function, usize),
        stream: &Stream,
        tasks: impl Iterator<Item = Task>,
        list: *mut Task,
    ) -> Result<Self> {
        let mut count = 0;
        for task in tasks {
            // SAFETY: the caller vouches for the list.
            unsafe { list.add(count).write(task) };
            count += 1;
        }
        if count > 0 {
            // SAFETY: the copier that has the kernel keeps it loaded, and the caller vouches for the memory.
            unsafe { stream.launch(kernel, count.min(blocks) as u32, CODEC_THREADS, [list as u64, count as u64]) }?;
        }
        Ok(Self { start: list, count })
    }

    /// # Safety
    /// The kernel must have ended, and the memory that [`Self::start`] was given must be as it left it.
    pub(crate) unsafe fn done(&self) -> &[Task] {
        // SAFETY: the caller vouches for the list.
        unsafe { std::slice::from_raw_parts(self.start, self.count) }
    }

    /// Fails unless all chunks are on the host. With `sample`, the CPU decodes one of them.
    ///
    /// # Safety
    /// As for [`Self::done`].
    pub(crate) unsafe fn check_saved(&self, sample: bool) -> Result<()> {
        // SAFETY: the caller vouches for the list.
        let tasks = unsafe { self.done() };
        // SAFETY: and for the host memory that it names.
        let is_readable = |task: &Task| unsafe { on_the_cpu(task.to, task.len) }.is_some();
        let problem = if tasks.iter().any(|task| task.result != task.len) {
            "a chunk has changed while it was saved, or the GPU has failed to compress it"
        } else if sample && !tasks.last().is_none_or(is_readable) {
            "the GPU has compressed a chunk wrongly"
        } else {
            return Ok(());
        };
        RAW_UNTIL.store(now() + DISTRUST_SECONDS, Relaxed);
        Err(Error::failed(format_args!("{problem}; the next attempt will not compress")))
    }

    /// Loads the chunks that the GPU has refused but the CPU can decode, and gives the device addresses of the others.
    ///
    /// # Safety
    /// As for [`Self::done`].
    pub(crate) unsafe fn finish_loading(&self) -> Result<Vec<u64>> {
        let mut damaged = Vec::new();
        // SAFETY: the caller vouches for the list.
        for task in unsafe { self.done() }.iter().filter(|task| task.result != task.len) {
            // SAFETY: and for the host memory that it names.
            let Some(chunk) = (unsafe { on_the_cpu(task.from, task.len) }) else {
                damaged.push(task.to);
                continue;
            };
            let stream = Stream::new()?;
            // SAFETY: the chunk outlives the stream, whose drop waits.
            unsafe { stream.upload(task.to, chunk.as_ptr(), CHUNK as u64) }?;
            stream.synchronize()?;
        }
        Ok(damaged)
    }
}

/// # Safety
/// `len` bytes at `host` must be readable, and nobody may be writing them.
unsafe fn on_the_cpu(host: u64, len: u32) -> Option<Box<[u8; CHUNK]>> {
    let mut chunk = Box::new([0; CHUNK]);
    // SAFETY: the caller vouches for the range.
    let stored = unsafe { std::slice::from_raw_parts(host as *const u8, len as usize) };
    codec::decompress(stored, &mut chunk).ok().map(|()| chunk)
}

#[cfg(test)]
mod tests {
    use gpunap_chunk::codec::{Format, samples};
    use gpunap_driver::{Device, DeviceBuffer, Primary};

    use super::*;

    fn tasks(list: &mut [Task]) -> Tasks {
        Tasks { start: list.as_mut_ptr(), count: list.len() }
    }

    #[test]
    fn a_save_fails_for_a_chunk_that_was_not_written_or_that_the_cpu_cannot_read() {
        let mut stored = codec::compress(&samples::weights(Format::Bf16, 1)).unwrap();
        let check = |stored: &[u8], result: usize| {
            let task = Task { from: 0, to: stored.as_ptr() as u64, len: stored.len() as u32, result: result as u32 };
            // SAFETY: no kernel is running, and the task names live memory.
            unsafe { tasks(&mut [task]).check_saved(true) }.map_err(|error| error.to_string())
        };
        assert_eq!(check(&stored, stored.len()), Ok(()));
        assert!(is_trusted() && check(&stored, CHUNK).unwrap_err().contains("failed to compress") && !is_trusted());
        RAW_UNTIL.fetch_sub(DISTRUST_SECONDS, Relaxed);
        assert!(is_trusted());
        stored[9999] ^= 1;
        assert!(check(&stored, stored.len()).unwrap_err().contains("wrongly") && !is_trusted());
    }

    #[test]
    fn the_cpu_loads_a_whole_chunk_that_the_gpu_has_refused() {
        let folder = tempfile::tempdir().unwrap();
        // SAFETY: the other tests here read the environment only through the standard library, which locks it.
        unsafe { std::env::set_var("GPUNAP_SIM_DIR", folder.path()) };
        gpunap_driver::load(Some(&std::env::current_exe().unwrap().with_file_name("libcuda_sim.so"))).unwrap();
        gpunap_driver::init().unwrap();
        let primary = Primary::retain(Device(0)).unwrap();
        let (_current, buffer) = (primary.context().enter().unwrap(), DeviceBuffer::new(2 * CHUNK as u64).unwrap());
        let (chunk, mut found) = (samples::weights(Format::Fp32, 1), vec![0; 2 * CHUNK]);
        buffer.write(0, &found).unwrap();
        let mut stored = [0; 2].map(|_| codec::compress(&chunk).unwrap());
        stored[1][9999] ^= 1;
        let mut list = [0, 1].map(|index| {
            let (from, to) = (stored[index].as_ptr() as u64, buffer.address() + (index * CHUNK) as u64);
            Task { from, to, len: stored[index].len() as u32, result: 0 }
        });
        // SAFETY: no kernel is running, and the tasks name live memory.
        assert_eq!(unsafe { tasks(&mut list).finish_loading() }.unwrap(), [list[1].to]);
        buffer.read(0, &mut found).unwrap();
        assert!(found[..CHUNK] == *chunk && found[CHUNK..] == [0; CHUNK]);
    }
}

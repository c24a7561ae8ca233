//! Chunks that cross the link compressed. The kernels read and write pinned host memory themselves, so this takes no
//! GPU memory.
//!
//! Nothing rests on the kernels being right. A chunk is compressed only if it has come back exactly in a trial, and it
//! counts as saved only if it has done so again as it was written. The CPU decodes samples of what arrives. At a load,
//! the CPU has the last word on each chunk that the GPU refuses.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpunap_chunk::codec;
use gpunap_driver::{Function, Stream};
use gpunap_kernels::{CHUNK, CODEC_THREADS, Task};

use crate::{Error, Result};

/// For the rest of the process's life, since a job opens a copier for each save.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether saves may compress.
pub(crate) fn is_trusted() -> bool {
    !HAS_FAILED.load(Relaxed)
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
        if tasks.iter().any(|task| task.result != task.len) {
            return Err(Error::failed("a chunk has changed while it was saved, or the GPU has failed to compress it"));
        }
        if sample && !tasks.last().is_none_or(is_readable) {
            HAS_FAILED.store(true, Relaxed);
            return Err(Error::failed("the GPU has compressed a chunk wrongly; the next attempt will not compress"));
        }
        Ok(())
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

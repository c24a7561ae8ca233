//! Chunks on their way between the GPU and pinned host memory.

use std::sync::{Mutex, PoisonError};

use gpunap_chunk::{ChunkSource, Codec, Extent, GRAIN};
use gpunap_driver::Stream;
use gpunap_kernels::{THREADS, Task};

use crate::coded::Tasks;
use crate::{CHUNK, Error, GpuCopier, Result, Tier};

/// A run this long goes by DMA. Shorter copies waste up to a third of the link, so a kernel gathers those.
const DMA_RUN: usize = 32;
/// Enough blocks of the gathering kernel to fill the link, and few enough to leave the GPU to the fingerprints.
const GATHER_BLOCKS: usize = 32;
/// The same for the codec's kernels, of which a block takes a whole multiprocessor. They never get more than two
/// fifths, so that a save and a load together leave some to the scans.
const SAVING_BLOCKS: usize = 48;
/// Loads fill the link with fewer. More would only lengthen its queue, behind which the job's driver calls wait.
const LOADING_BLOCKS: usize = 28;
/// The room that a move needs in a list.
pub(crate) const LISTED: usize = size_of::<Task>();

/// One chunk to move.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    pub(crate) device: u64,
    pub(crate) at: Extent,
}

/// Is told of each further amount of bytes that has been dealt with.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// Starts up to a group of moves, and does not wait for them.
pub(crate) type Submit<'a> = &'a mut dyn FnMut(&[Move]) -> Result<()>;

/// The direction of a transfer, and its end on the host.
#[derive(Clone, Copy)]
pub(crate) enum Flow<'a> {
    ToHost(&'a dyn Tier),
    /// With the device addresses of the chunks that were too damaged to be loaded.
    ToDevice(&'a dyn ChunkSource, &'a Mutex<Vec<u64>>),
}

impl<'a> Flow<'a> {
    pub(crate) fn host(self) -> &'a dyn ChunkSource {
        match self {
            Self::ToHost(tier) => tier,
            Self::ToDevice(source, _) => source,
        }
    }

    /// Sees to the outcome of what [`enqueue`] has returned. Only then have its moves happened. With `sample`, a save
    /// has the CPU decode one chunk.
    ///
    /// # Safety
    /// The streams must have got past those moves, and the memory that `enqueue` was given must be as they left it.
    pub(crate) unsafe fn settle(self, tasks: Tasks, sample: bool) -> Result<()> {
        match self {
            // SAFETY: the caller vouches for the tasks.
            Self::ToHost(_) => unsafe { tasks.check_saved(sample) },
            Self::ToDevice(_, damaged) => {
                // SAFETY: as above.
                let found = unsafe { tasks.finish_loading() }?;
                damaged.lock().unwrap_or_else(PoisonError::into_inner).extend(found);
                Ok(())
            }
        }
    }
}

/// Cuts the raw moves into runs that are contiguous at both ends. None spans two segments: the driver refuses a copy that spans
/// two pinned ranges.
fn runs(moves: &[Move]) -> impl Iterator<Item = &[Move]> {
    let joins = |a: &Move, b: &Move| a.at.codec == b.at.codec && a.device + CHUNK == b.device && a.at.precedes(&b.at);
    moves.chunk_by(joins).filter(|run| run[0].at.codec == Codec::Raw)
}

/// Queues moves: long raw runs on `copies`, and the rest on `kernels`. `locate` gives the host address of a run's extent.
///
/// # Safety
/// What `locate` finds, and `list` with room for [`LISTED`] bytes per move, must be pinned memory that stays valid and
/// otherwise unused until both streams have been waited for.
pub(crate) unsafe fn enqueue(
    copier: &GpuCopier,
    [copies, kernels]: [&Stream; 2],
    flow: Flow,
    moves: &[Move],
    locate: impl Fn(Extent) -> Result<u64>,
    list: *mut u8,
) -> Result<Tasks> {
    if let Some(Move { at, .. }) = moves.iter().find(|Move { at, .. }| !is_movable(at)) {
        let problem = format!("a chunk cannot be stored in {} bytes at offset {}", at.len, at.offset);
        return Err(Error::Chunk(gpunap_chunk::Error::Damaged(problem)));
    }
    let ends = |device, host| if matches!(flow, Flow::ToHost(_)) { [device, host] } else { [host, device] };
    let (list, mut gathered) = (list.cast::<[u64; 2]>(), 0);
    for run in runs(moves) {
        let (device, len) = (run[0].device, run.len() as u64 * CHUNK);
        let host = locate(Extent { len: len as u32, ..run[0].at })?;
        // SAFETY: the caller vouches for the host's memory and the list.
        unsafe {
            match flow {
                _ if run.len() < DMA_RUN.min(moves.len()) => {
                    for chunk in 0..run.len() as u64 {
                        list.add(gathered).write(ends(device, host).map(|end| end + chunk * CHUNK));
                        gathered += 1;
                    }
                }
                Flow::ToHost(_) => copies.download(host as *mut u8, device, len)?,
                Flow::ToDevice(..) => copies.upload(device, host as *const u8, len)?,
            }
        }
    }
    if gathered > 0 {
        let blocks = gathered.min(GATHER_BLOCKS) as u32;
        // SAFETY: the copier keeps the module loaded, and the caller vouches for the list and what it names.
        unsafe { kernels.launch(copier.copy, blocks, THREADS, [list as u64, gathered as u64]) }?;
    }
    let task = |&Move { device, at }: &Move| {
        let [from, to] = ends(device, locate(at)?);
        Ok(Task { from, to, len: at.len, result: 0 })
    };
    let tasks: Vec<_> = moves.iter().filter(|it| it.at.codec == Codec::Compressed).map(task).collect::<Result<_>>()?;
    // A copier that cannot compress has measured every chunk as raw, and so has no task.
    let kernel = match copier.compress.filter(|_| matches!(flow, Flow::ToHost(_))) {
        Some(compress) => (compress, saving_blocks(copier)),
        None => (copier.decompress, saving_blocks(copier).min(LOADING_BLOCKS)),
    };
    // SAFETY: the rest of the list has room for the rest of the moves, and the caller vouches for what they name.
    unsafe { Tasks::start(kernel, kernels, tasks.into_iter(), list.add(gathered).cast()) }
}

/// The multiprocessors that a save's compressed moves take.
pub(crate) fn saving_blocks(copier: &GpuCopier) -> usize {
    SAVING_BLOCKS.min((2 * copier.multiprocessors).div_ceil(5))
}

/// Whether the kernels stay within an extent, and are aligned there, whatever it holds.
fn is_movable(at: &Extent) -> bool {
    Extent::is_possible(at.len)
        && at.offset.is_multiple_of(GRAIN as u64)
        && (at.codec == Codec::Raw) == (u64::from(at.len) == CHUNK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_a_gap_on_either_side_and_at_a_segment() {
        let chunks = [(0, 0, 0), (1, 0, 1), (3, 0, 2), (4, 0, 4), (5, 0, 5), (6, 1, 6)];
        let moves = chunks.map(|(chunk, segment, slot)| Move { device: chunk * CHUNK, at: Extent::raw(segment, slot) });
        assert!(runs(&moves).map(<[_]>::len).eq([2, 1, 2, 1]));
    }

    #[test]
    fn a_compressed_neighbour_is_no_part_of_a_run() {
        let extents = [(0, 512), (512, CHUNK), (512 + CHUNK, CHUNK), (512 + 2 * CHUNK, 256)];
        let at = extents.map(|(offset, len)| Extent::new(0, offset, len as u32));
        let moves: Vec<_> = (0..).zip(at).map(|(chunk, at)| Move { device: chunk * CHUNK, at }).collect();
        assert!(runs(&moves).map(|run| (run[0].device, run.len())).eq([(CHUNK, 2)]));
    }
}

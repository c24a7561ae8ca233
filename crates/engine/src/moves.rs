//! Chunks on their way between the GPU and pinned host memory.

use gpunap_chunk::{ChunkSource, Codec, Extent};
use gpunap_driver::Stream;
use gpunap_kernels::THREADS;

use crate::{CHUNK, GpuCopier, Result, Tier};

/// A run this long goes by DMA. Shorter copies waste up to a third of the link, so a kernel gathers those.
const DMA_RUN: usize = 32;
/// Enough blocks of the gathering kernel to fill the link, and few enough to leave the GPU to the fingerprints.
const GATHER_BLOCKS: usize = 32;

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
    ToDevice(&'a dyn ChunkSource),
}

impl<'a> Flow<'a> {
    pub(crate) fn host(self) -> &'a dyn ChunkSource {
        match self {
            Self::ToHost(tier) => tier,
            Self::ToDevice(source) => source,
        }
    }
}

/// Cuts moves into runs that are contiguous at both ends. None spans two segments: the driver refuses a copy that spans
/// two pinned ranges.
fn runs(moves: &[Move]) -> impl Iterator<Item = &[Move]> {
    moves.chunk_by(|a, b| a.device + CHUNK == b.device && a.at.precedes(&b.at))
}

/// Queues moves: long runs on `copies`, and the rest on `gathers`. `locate` gives the host address of a run's extent.
///
/// # Safety
/// What `locate` finds, and `list` with room for two words per move, must be pinned memory that stays valid and
/// otherwise unused until both streams have been waited for.
pub(crate) unsafe fn enqueue(
    copier: &GpuCopier,
    [copies, gathers]: [&Stream; 2],
    flow: Flow,
    moves: &[Move],
    locate: impl Fn(Extent) -> Result<u64>,
    list: *mut [u64; 2],
) -> Result<()> {
    let mut gathered = 0;
    for run in runs(moves) {
        let Codec::Raw = run[0].at.codec;
        let (device, len) = (run[0].device, run.len() as u64 * CHUNK);
        let host = locate(Extent { len: len as u32, ..run[0].at })?;
        // SAFETY: the caller vouches for the host's memory and the list.
        unsafe {
            match flow {
                _ if run.len() < DMA_RUN.min(moves.len()) => {
                    let ends = if matches!(flow, Flow::ToHost(_)) { [device, host] } else { [host, device] };
                    for chunk in 0..run.len() as u64 {
                        list.add(gathered).write(ends.map(|end| end + chunk * CHUNK));
                        gathered += 1;
                    }
                }
                Flow::ToHost(_) => copies.download(host as *mut u8, device, len)?,
                Flow::ToDevice(_) => copies.upload(device, host as *const u8, len)?,
            }
        }
    }
    if gathered > 0 {
        let blocks = gathered.min(GATHER_BLOCKS) as u32;
        // SAFETY: the copier keeps the module loaded, and the caller vouches for the list and what it names.
        unsafe { gathers.launch(copier.copy, blocks, THREADS, [list as u64, gathered as u64]) }?;
    }
    Ok(())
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
}

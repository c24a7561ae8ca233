//! Chunks on their way, and the two routes that they can take.

use gpunap_driver::Stream;
use gpunap_kernels::THREADS;
use gpunap_protocol::Result;

use crate::{CHUNK, Lane, SLAB, Window, direct, ring};

/// A run this long goes by DMA. Shorter copies waste up to a third of the link, so a kernel gathers those.
const DMA_RUN: usize = 32;
/// Enough blocks of the gathering kernel to fill the link, and few enough to leave the GPU to the fingerprints.
const GATHER_BLOCKS: usize = 32;

/// One chunk to move.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    /// Its device address.
    pub device: u64,
    /// Where it lies on the host, in terms that its [`Endpoint`] understands.
    pub place: u64,
}

/// The host's end of a transfer through the ring. Many threads call it at once, with page-aligned data.
pub trait Endpoint: Sync {
    /// Stores the chunks of `moves`, which lie back to back in `data`.
    fn put(&self, moves: &[Move], data: &[u8]) -> Result<()>;
    /// Fetches the chunks of `moves` into `data`, back to back.
    fn get(&self, moves: &[Move], data: &mut [u8]) -> Result<()>;
}

/// Is told of each further amount of bytes that has been dealt with.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// Starts up to a group of moves, and does not wait for them.
pub(crate) type Submit<'a> = &'a mut dyn FnMut(&[Move]) -> Result<()>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

pub(crate) enum Route<'a> {
    /// The places are addresses in pinned slabs.
    Direct,
    /// Threads pass the chunks through small pinned slots.
    Ring(Box<dyn Endpoint + 'a>),
}

impl Route<'_> {
    /// Runs `plan`, which submits moves in the order of their addresses, and returns when none is in flight any more, also after a failure.
    ///
    /// # Safety
    /// On the direct route, every submitted place must be a chunk of a pinned slab that stays there until this
    /// returns, and that nobody else uses meanwhile.
    pub(crate) unsafe fn carry(
        &self,
        lane: &Lane,
        direction: Direction,
        window: &mut Window,
        progress: Progress,
        plan: impl FnOnce(&mut Window, Submit) -> Result<()>,
    ) -> Result<()> {
        match self {
            // SAFETY: the caller vouches for the places.
            Self::Direct => unsafe { direct::carry(lane, direction, window, progress, plan) },
            Self::Ring(endpoint) => ring::carry(lane, direction, &**endpoint, progress, |submit| plan(window, submit)),
        }
    }
}

/// Splits moves where their places stop being neighbours, or where `joined` says no.
pub(crate) fn runs(moves: &[Move], joined: impl Fn(&Move, &Move) -> bool) -> impl Iterator<Item = &[Move]> {
    moves.chunk_by(move |a, b| a.place + CHUNK == b.place && joined(a, b))
}

/// Queues moves whose places are pinned host addresses: long runs on `copies`, and the rest on `gathers`.
///
/// # Safety
/// The places, and `list` with room for two words per move, must be pinned memory that stays valid and otherwise
/// unused until both streams have been waited for.
pub(crate) unsafe fn enqueue(
    lane: &Lane,
    [copies, gathers]: [&Stream; 2],
    direction: Direction,
    moves: &[Move],
    list: *mut [u64; 2],
) -> Result<()> {
    let mut gathered = 0;
    // The driver refuses a copy that spans two pinned ranges.
    for run in runs(moves, |a, b| a.device + CHUNK == b.device && b.place % SLAB != 0) {
        let (first, len) = (run[0], run.len() as u64 * CHUNK);
        // SAFETY: the caller vouches for the places and the list.
        unsafe {
            match direction {
                _ if run.len() < DMA_RUN.min(moves.len()) => {
                    for &Move { device, place } in run {
                        list.add(gathered).write(if direction == Direction::ToHost {
                            [device, place]
                        } else {
                            [place, device]
                        });
                        gathered += 1;
                    }
                }
                Direction::ToHost => copies.download(first.place as *mut u8, first.device, len)?,
                Direction::ToDevice => copies.upload(first.device, first.place as *const u8, len)?,
            }
        }
    }
    if gathered > 0 {
        let blocks = gathered.min(GATHER_BLOCKS) as u32;
        // SAFETY: the lane keeps the module loaded, and the caller vouches for the list and what it names.
        unsafe { gathers.launch(lane.copy, blocks, THREADS, [list as u64, gathered as u64]) }?;
    }
    Ok(())
}

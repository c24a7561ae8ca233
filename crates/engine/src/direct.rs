//! The route for pinned pools: the GPU reads and writes the slots itself, and no core copies a byte.

use gpunap_driver::Stream;
use gpunap_protocol::Result;

use crate::lane::Staging;
use crate::moves::{Direction, Progress, Submit, enqueue};
use crate::{CHUNK, GROUP, Lane};

/// One of two streams that take groups in turn, so that the link has work while the other is refilled.
/// The stream is declared first: dropping it waits for the kernel that reads the list.
struct Turn {
    stream: Stream,
    list: Staging,
    in_flight: u64,
}

impl Turn {
    fn new(lane: &Lane) -> Result<Self> {
        Ok(Self { stream: Stream::new()?, list: lane.staging(GROUP * 16)?, in_flight: 0 })
    }

    fn finish(&mut self, progress: Progress) -> Result<()> {
        self.stream.synchronize()?;
        progress(std::mem::take(&mut self.in_flight));
        Ok(())
    }
}

/// # Safety
/// See [`crate::moves::Route::carry`].
pub(crate) unsafe fn carry(
    lane: &Lane,
    direction: Direction,
    progress: Progress,
    plan: impl FnOnce(Submit) -> Result<()>,
) -> Result<()> {
    let mut turns = [Turn::new(lane)?, Turn::new(lane)?];
    plan(&mut |moves| {
        moves.chunks(GROUP).try_for_each(|moves| {
            turns.swap(0, 1);
            let turn = &mut turns[0];
            turn.finish(progress)?;
            turn.in_flight = moves.len() as u64 * CHUNK;
            // SAFETY: the list is idle and holds a group; the caller vouches for the places.
            unsafe { enqueue(lane, &turn.stream, direction, moves, turn.list.start().cast()) }
        })
    })?;
    turns.iter_mut().try_for_each(|turn| turn.finish(progress))
}

//! The route for pinned pools: the GPU reads and writes the slots itself, and no core copies a byte.
//!
//! Everything is queued as soon as it is planned. The backlog keeps the link busy while the job's driver checkpoint
//! holds the locks that mapping needs.

use gpunap_driver::{Event, Stream};
use gpunap_protocol::{Kind, Result};

use crate::moves::{Direction, Progress, Submit, enqueue};
use crate::{CHUNK, Lane, Window};

/// # Safety
/// See [`crate::moves::Route::carry`].
pub(crate) unsafe fn carry(
    lane: &Lane,
    direction: Direction,
    window: &mut Window,
    progress: Progress,
    plan: impl FnOnce(&mut Window, Submit) -> Result<()>,
) -> Result<()> {
    let capacity = (window.bytes() / CHUNK) as usize;
    let list = lane.scratch(16 * capacity)?;
    // Declared after the list, so that they are dropped, and waited for, before it. All DMA goes on one: of two, the
    // GPU would serve one to its end first, and no buffer could be given up until then.
    let streams = [Stream::new()?, Stream::new()?];
    let (mut queued, mut listed) = (Vec::new(), 0);
    plan(window, &mut |moves| {
        let Some(last) = moves.last() else { return Ok(()) };
        if listed + moves.len() > capacity {
            return Err(Kind::Failed.because("internal error: more moves than chunks"));
        }
        // SAFETY: this part of the list is unused; the caller vouches for the places.
        unsafe { enqueue(lane, streams.each_ref(), direction, moves, list.start().cast::<[u64; 2]>().add(listed)) }?;
        listed += moves.len();
        queued.push(([streams[0].mark()?, streams[1].mark()?], moves.len() as u64 * CHUNK, last.device + CHUNK));
        Ok(())
    })?;
    for (marks, bytes, end) in queued {
        marks.iter().try_for_each(Event::synchronize)?;
        progress(bytes);
        window.retire(end);
    }
    window.retire(u64::MAX);
    lane.put_by(list);
    Ok(())
}

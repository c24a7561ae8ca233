//! The route for pinned memory: the GPU reads and writes the extents itself, and no core copies a byte.
//!
//! Everything is queued as soon as it is planned. The backlog keeps the link busy while the job's driver checkpoint
//! holds the locks that mapping needs.

use gpunap_chunk::HostAddress;
use gpunap_driver::{Event, Stream};

use crate::moves::{Flow, LISTED, Progress, Submit, enqueue};
use crate::{CHUNK, Error, GpuCopier, Result, Window};

/// # Safety
/// See [`crate::route::carry`].
pub(crate) unsafe fn carry(
    copier: &GpuCopier,
    flow: Flow,
    window: &mut Window,
    progress: Progress,
    plan: impl FnOnce(&mut Window, Submit) -> Result<()>,
) -> Result<()> {
    let capacity = (window.bytes() / CHUNK) as usize;
    let list = copier.scratch(LISTED * capacity)?;
    // Declared after the list, so that they are dropped, and waited for, before it. All DMA goes on one: of two, the
    // GPU would serve one to its end first, and no buffer could be given up until then.
    let streams = [Stream::new()?, Stream::new()?];
    let (mut queued, mut listed) = (Vec::new(), 0);
    let lost = || Error::failed("internal error: a chunk is not in pinned memory");
    let locate = |at| flow.host().pinned(at).map(HostAddress::get).ok_or_else(lost);
    plan(window, &mut |moves| {
        let Some(last) = moves.last() else { return Ok(()) };
        if listed + moves.len() > capacity {
            return Err(Error::failed("internal error: more moves than chunks"));
        }
        // SAFETY: this part of the list is unused; the host's end stays pinned while it is borrowed, and the caller
        // vouches for its extents.
        let tasks =
            unsafe { enqueue(copier, streams.each_ref(), flow, moves, locate, list.start().add(LISTED * listed)) }?;
        listed += moves.len();
        queued.push(([streams[0].mark()?, streams[1].mark()?], tasks, moves.len() as u64 * CHUNK, last.device + CHUNK));
        Ok(())
    })?;
    for (marks, tasks, bytes, end) in queued {
        marks.iter().try_for_each(Event::synchronize)?;
        // SAFETY: both streams have got past these moves, whose part of the list and extents no other move has.
        unsafe { flow.settle(tasks, true) }?;
        progress(bytes);
        window.retire(end);
    }
    window.retire(u64::MAX);
    copier.put_by(list);
    Ok(())
}

//! The choice between the two routes that chunks can take.

use crate::moves::{Flow, Progress, Submit};
use crate::{GpuCopier, Result, Window, direct, ring};

/// Runs `plan`, which submits moves in the order of their addresses, and returns when none is in flight any more, also
/// after a failure.
///
/// # Safety
/// On the way to the host, each extent must be submitted once at most, and nobody else may use it meanwhile.
pub(crate) unsafe fn carry(
    copier: &GpuCopier,
    flow: Flow,
    window: &mut Window,
    progress: Progress,
    plan: impl FnOnce(&mut Window, Submit) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller vouches for the extents.
    unsafe {
        if flow.host().is_pinned() {
            direct::carry(copier, flow, window, progress, plan)
        } else {
            ring::carry(copier, flow, progress, |submit| plan(window, submit))
        }
    }
}

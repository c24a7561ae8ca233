//! Taking a suspended process further away, without bringing its buffers back.

use std::os::fd::BorrowedFd;

use gpunap_protocol::job::{self, Report};
use gpunap_protocol::{Kind, Result};

use super::contexts::Route;
use super::state::State;
use super::suspend::unmap_and_leave;
use super::timing::timed;
use super::{Process, spares};
use crate::memory::memory;
use crate::status;

impl Process {
    /// Frees the contexts if it has kept them, and moves the host copies into `folder`. After a failure it is still
    /// suspended.
    pub fn sink(&mut self, free_context: bool, folder: Option<BorrowedFd>) -> Result<Report> {
        let State::Suspended(drained, away) = &mut self.state else { return Err(self.wrong_state()) };
        let (memory, mut report) = (&mut *memory(), Report::default());
        status::set_state(job::State::Suspending);
        spares::release_all();
        let open_before = spares::count_open();
        if free_context && away.contexts.route == Route::Keep {
            if let Some(tie) = memory.buffers.values().find_map(|buffer| buffer.stays) {
                return Err(Kind::Unsupported.because(format_args!("it has memory that is {}", tie.reason())));
            }
            (away.contexts.fence, away.contexts.route) = (None, Route::Free);
            if let Err(failure) = unmap_and_leave(drained, away, memory, &mut report) {
                if !away.contexts.are_checkpointed() && away.contexts.restore().is_ok() {
                    away.contexts.route = Route::Keep;
                    let _ = away.contexts.fence(&drained.contexts);
                }
                return Err(failure);
            }
        }
        if let Some(folder) = folder {
            report.transfer = timed(&mut report, "move to disk", || away.copies.move_to_disk(folder))?;
            (away.check_due, status::published().host_bytes) = (true, 0);
        }
        spares::keep(open_before);
        Ok(away.with_what_stays(report))
    }
}

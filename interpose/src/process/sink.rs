//! Taking a suspended process further away, without bringing its buffers back.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpunap_os::files;
use gpunap_os::threads::catch;
use gpunap_protocol::job::{self, Report};
use gpunap_protocol::{Kind, Result};

use super::contexts::Route;
use super::state::State;
use super::suspend::unmap_and_leave;
use super::timing::timed;
use super::{Process, spares};
use crate::memory::memory;
use crate::status;

/// How long after a spill has failed another may be tried.
const RETRY: Duration = Duration::from_secs(60);

static IS_SPILLING: AtomicBool = AtomicBool::new(false);

/// Whether the process is moving to disk at no user's bidding, so that a command should wait for that.
pub fn is_spilling() -> bool {
    IS_SPILLING.load(SeqCst)
}

impl Process {
    /// Moves the host copies into the folder that the process was given for that.
    pub fn spill(&mut self) -> Result<Report> {
        let is_pointless =
            self.away()?.1.copies.is_on_disk() || self.spill_failed.is_some_and(|at| at.elapsed() < RETRY);
        let path = status::published().spill.clone().filter(|_| !is_pointless);
        let path = path.ok_or_else(|| Kind::WrongState.because("it has nowhere to spill to now"))?;
        self.spill_failed = Some(Instant::now());
        let folder = files::private_folder(path.as_ref())
            .map_err(|error| Kind::Failed.because(format_args!("cannot use {path} as a folder: {error}")))?;
        IS_SPILLING.store(true, SeqCst);
        let outcome = catch(|| self.sink(false, Some(folder.as_fd())));
        IS_SPILLING.store(false, SeqCst);
        self.spill_failed = outcome.is_err().then(Instant::now);
        outcome
    }

    /// Frees the contexts if it has kept them, and moves the host copies into `folder`. After a failure it is still
    /// suspended.
    pub fn sink(&mut self, free_context: bool, folder: Option<BorrowedFd>) -> Result<Report> {
        let State::Suspended(drained, away) = &mut self.state else { return Err(self.wrong_state()) };
        let (memory, mut report) = (&mut *memory(), Report::default());
        // To others, a process that spills is simply suspended.
        if !is_spilling() {
            status::set_state(job::State::Suspending);
        }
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

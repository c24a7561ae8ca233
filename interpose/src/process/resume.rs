//! From off the GPU to paused, and back again if that is undone.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use gpunap_driver::Device;
use gpunap_os::threads::catch;
use gpunap_protocol::job::{self, Report, ResumeOptions};
use gpunap_protocol::keeper::Request;
use gpunap_protocol::{Channel, Failure, Kind, Result};

use super::away::Away;
use super::contexts::Route;
use super::drained::{Drained, Gpu};
use super::state::State;
use super::timing::timed;
use super::{Process, keeper, residence, spares};
use crate::memory::{Memory, memory};
use crate::status;

impl Process {
    /// Brings a suspended process back. After a failure it is suspended as before. `vacating` is the pipe of
    /// [`job::Request::Resume`].
    pub fn resume(&mut self, options: ResumeOptions, vacating: Option<BorrowedFd>) -> Result<Report> {
        let mut report = Report::default();
        match &mut self.state {
            State::Paused(_) | State::Resumed(..) => {}
            State::Suspended(_, away) => {
                status::set_state(job::State::Resuming);
                spares::release_all();
                let vacating = vacating.filter(|_| away.loads.is_some());
                let check = options.check || away.check_due && !options.force;
                away.drop_cache = options.drop_cache;
                let memory = &mut *memory();
                let loaded = self.load(memory, ResumeOptions { check, ..options }, vacating);
                report = loaded.inspect_err(|_| _ = self.leave_again(memory))?;
                report.transfer.host_bytes *= u64::from(!options.drop_cache);
                status::published().host_bytes = report.transfer.host_bytes;
            }
            _ => return Err(self.wrong_state()),
        }
        if options.force && residence::has_lost(&memory()) {
            // The zeros are written in the application's context.
            self.settle()?;
            let context = self.drained()?.gpus.first().map(|gpu| gpu.context);
            context.map_or(Ok(()), |context| residence::replace_lost(&mut memory(), context))?;
        }
        Ok(report)
    }

    /// Does whatever is still needed to have the process on the GPU, and leaves it resumed.
    pub(super) fn load(
        &mut self,
        memory: &mut Memory,
        options: ResumeOptions,
        vacating: Option<BorrowedFd>,
    ) -> Result<Report> {
        let (drained, away) = self.away()?;
        let report = catch(|| load(drained, away, memory, options, vacating))?;
        memory.tracked().into_keys().for_each(|device| memory.set_aside(device));
        self.state.resume();
        Ok(report)
    }

    /// Undoes a failed attempt to leave, and says in the failure if that did not work either.
    pub(super) fn roll_back(&mut self, memory: &mut Memory, failure: Failure) -> Failure {
        // The process has not told a snapshot's taker that it has left, so it still holds its own descriptors.
        self.state.suspend();
        let mut attempt = || self.load(memory, ResumeOptions { room_checked: true, ..ResumeOptions::default() }, None);
        match attempt().or_else(|_| attempt()) {
            Ok(_) => failure,
            Err(second) => {
                self.state.abandon_lock();
                let _ = self.leave_again(memory);
                failure.and(format_args!("going back failed too: {second}"))
            }
        }
    }

    /// Takes a process that has not run since its resume off the GPU again. Nothing has to be copied.
    pub(super) fn undo_resume(&mut self) -> Result<Report> {
        self.state.suspend();
        self.drained()?.reshared = false;
        self.leave_again(&mut memory()).map(|()| Report::default())
    }

    /// Leaves the GPU as far as that goes, so that another resume can follow.
    fn leave_again(&mut self, memory: &mut Memory) -> Result<()> {
        let (drained, away) = self.away()?;
        if away.contexts.route == Route::Lock {
            away.contexts.route = Route::Free;
        }
        away.contexts.shrink_stacks(&drained.contexts, true);
        let saved = away.copies.ids();
        let mut unmap = || !away.contexts.are_running() || residence::unmap(memory, &saved).is_ok();
        let _ = unmap() || unmap();
        residence::release_all(memory, &saved);
        away.contexts.leave(&drained.contexts)
    }

    /// Has the driver bring a suspended process back, without its buffers. See [`job::Request::RestoreContext`].
    ///
    /// A driver restore that lacks memory fails for good. So loads that begin now leave room for it.
    pub fn restore_context(&mut self, reserve: u64, vacating: Option<BorrowedFd>) -> Result<()> {
        let (drained, away) = match &mut self.state {
            State::Suspended(drained, away) => (drained, away),
            State::Paused(_) | State::Resumed(..) => return Ok(()),
            _ => return Err(self.wrong_state()),
        };
        spares::release_all();
        // The resume makes up for any that fail to start.
        let start = |gpu: &Gpu| {
            let memory = &mut *memory();
            let (spec, headroom) = (away.copies.loadable(gpu.device, memory)?, away.contexts.stack_bytes(gpu.device));
            let request = Request::Load { spec, headroom, reserve: Some(reserve), check: away.check_due };
            Some((gpu.device, keeper::start_load(gpu.device, memory, &request, Some(vacating?)).ok()?))
        };
        away.loads = Some(drained.gpus.iter().filter_map(start).collect());
        catch(|| away.contexts.restore()).inspect_err(|_| self.roll_back_context())
    }

    /// Undoes [`Self::restore_context`], unless a resume has followed.
    pub fn roll_back_context(&mut self) {
        if self.away().is_ok_and(|(_, away)| away.loads.take().is_some()) {
            let _ = self.leave_again(&mut memory());
        }
    }
}

fn load(
    drained: &Drained,
    away: &mut Away,
    memory: &mut Memory,
    options: ResumeOptions,
    vacating: Option<BorrowedFd>,
) -> Result<Report> {
    let mut report = Report::default();
    let channels = secure(drained, away, memory, options, vacating, &mut report)?;
    if channels.len() < drained.gpus.len() && !(options.room_checked || options.force || away.contexts.are_running()) {
        return Err(Kind::NoGpuMemory.because("no room on the GPU has been made sure of"));
    }
    // Before the buffers, which may leave no room for them.
    side_contexts(drained, away, channels.iter().map(|(device, _)| *device).collect(), options.force)?;
    let (mapped, finished) = keeper::beside(&channels, &mut report, |report, _| {
        if away.contexts.route != Route::Keep {
            timed(report, "driver restore", || away.contexts.restore())?;
        }
        timed(report, "map", || residence::map(memory, &away.copies.ids()))
    });
    mapped?;
    let mut loaded = Vec::new();
    for (device, outcome) in finished {
        match outcome {
            Ok((transfer, _)) => {
                report.transfer = report.transfer.beside(transfer);
                loaded.push(device);
            }
            // A keeper that is merely slow could still be writing to the memory.
            Err(failure) if matches!(failure.kind, Kind::Damaged | Kind::Timeout) => return Err(failure),
            Err(_) => {}
        }
    }
    report.keeper = !loaded.is_empty();
    let own = side_contexts(drained, away, loaded, options.force)?;
    if !own.is_empty() {
        let mut copy = || away.copies.load_here(memory, &own, options);
        let transfer = timed(&mut report, "copy", || match &away.contexts.fence {
            Some(fence) => fence.unless_stuck(copy),
            None => copy(),
        })?;
        report.transfer = report.transfer.beside(transfer);
    }
    if away.contexts.route != Route::Keep {
        memory.regain_abilities(&drained.contexts)?;
    }
    timed(&mut report, "restore stacks", || away.contexts.restore_stacks(options.force))?;
    Ok(report)
}

/// The context in which the process loads each GPU that the keeper does not. With `force`, a fence that leaves no room
/// for one beside it goes.
fn side_contexts(
    drained: &Drained,
    away: &mut Away,
    by_keeper: Vec<Device>,
    force: bool,
) -> Result<Vec<(Device, gpunap_driver::Context)>> {
    let saved: Vec<Device> = away.copies.devices().filter(|device| !by_keeper.contains(device)).collect();
    let gpus = || drained.gpus.iter().filter(|gpu| saved.contains(&gpu.device));
    if let Some(fence) = &mut away.contexts.fence {
        match gpus().map(|gpu| Ok((gpu.device, fence.side_context(gpu.device)?))).collect() {
            Err(_) if force => away.contexts.fence = None,
            outcome => return outcome,
        }
    }
    Ok(gpus().map(|gpu| (gpu.device, gpu.context)).collect())
}

/// Has the keeper allocate and start loading. A restore that the driver lacks memory for fails for good, so this
/// comes first.
fn secure(
    drained: &Drained,
    away: &mut Away,
    memory: &mut Memory,
    options: ResumeOptions,
    vacating: Option<BorrowedFd>,
    report: &mut Report,
) -> Result<Vec<(Device, Channel)>> {
    let mut channels = Vec::new();
    let mut begun: BTreeMap<_, _> = away.loads.take().filter(|_| options.check == away.check_due).unwrap_or_default();
    for (&Gpu { device, .. }, need) in drained.gpus.iter().zip(away.needs(drained, memory)) {
        let Some(spec) = away.copies.loadable(device, memory) else { continue };
        let headroom = if options.force { 0 } else { need.driver_bytes + need.stack_bytes };
        let request = Request::Load { spec, headroom, reserve: None, check: options.check };
        let secure = || {
            let channel = match begun.remove(&device).filter(|channel| channel.send(&()).is_ok()) {
                Some(channel) => channel,
                None => keeper::start_load(device, memory, &request, vacating)?,
            };
            keeper::receive_buffers(device, &channel, memory).map(|()| channel)
        };
        match timed(report, "secure memory", secure) {
            Ok(channel) => channels.push((device, channel)),
            Err(failure) if failure.kind == Kind::NoGpuMemory => return Err(failure),
            Err(_) => {}
        }
    }
    Ok(channels)
}

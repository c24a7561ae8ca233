//! From off the GPU to paused.

use std::os::fd::{BorrowedFd, OwnedFd};

use gpunap_driver::Uuid;
use gpunap_engine::{Backing, host};
use gpunap_protocol::descriptors::{Guarded, RaisedLimit};
use gpunap_protocol::job::{Attach, Report, ResumeOptions, State};
use gpunap_protocol::keeper::Request;
use gpunap_protocol::{Channel, Kind, Result};

use super::leave::forget_in_keeper;
use super::{Machine, beside_keepers, expect, residence, status, timed};
use crate::memory::{Memory, memory};

impl Machine {
    /// Brings a suspended process back. After a failure it is suspended as before. `vacating` is the pipe of
    /// [`gpunap_protocol::job::Request::Resume`].
    pub fn resume(&mut self, options: ResumeOptions, vacating: Option<BorrowedFd>) -> Result<Report> {
        let report = match expect(&[State::Suspended, State::Paused])? {
            State::Paused => Report::default(),
            _ => self.revive(options, vacating)?,
        };
        if let Some(gpu) = self.gpus.first().filter(|_| options.force) {
            residence::replace_lost(&mut memory(), gpu.context)?;
        }
        Ok(report)
    }

    fn revive(&mut self, options: ResumeOptions, vacating: Option<BorrowedFd>) -> Result<Report> {
        let _limit = RaisedLimit::raise();
        let memory = &mut *memory();
        status::set_state(State::Resuming);
        let vacating = vacating.filter(|_| self.entered.is_some());
        let check = options.check || self.check_due && !options.force;
        let mut report = self
            .come_back(memory, ResumeOptions { check, ..options }, vacating)
            .inspect_err(|_| self.retreat(memory))?;
        if options.drop_cache {
            timed(&mut report, "drop cache", || {
                self.shelves.clear();
                forget_in_keeper();
            });
            report.transfer.host_bytes = 0;
        }
        status::board().host_bytes = report.transfer.host_bytes;
        Ok(report)
    }

    /// Brings a parked process back, with the buffers that `channel` delivers.
    pub fn unpark(&mut self, request: Attach, channel: &Channel) -> Result<Report> {
        let limit = RaisedLimit::raise();
        let descriptors: Vec<OwnedFd> = channel.receive_descriptors(request.descriptors)?;
        expect(&[State::Snapshotting])?;
        if request.generation != self.generation {
            return Err(Kind::WrongState.because("those buffers belong to an earlier snapshot"));
        }
        let parse = |text: &String| text.parse::<Uuid>().map_err(|reason| Kind::Failed.because(reason));
        let device_map =
            request.device_map.iter().map(|(old, new)| Ok((parse(old)?, parse(new)?))).collect::<Result<Vec<_>>>()?;
        let mut ledger = memory();
        if descriptors.len() != ledger.own().count() {
            return Err(Kind::Failed.because("it was given the wrong number of buffers"));
        }
        let mut descriptors = descriptors.into_iter().map(Guarded::high);
        for gpu in &mut self.gpus {
            ledger.own_on(gpu.device).for_each(|buffer| buffer.descriptor = descriptors.next());
            gpu.uuid = device_map.iter().find(|(old, _)| *old == gpu.uuid).map_or(gpu.uuid, |&(_, new)| new);
        }
        self.control.device_map = device_map;
        if request.restored {
            crate::dirty::forecast::restored();
        }
        let mut board = status::board();
        board.restores += u64::from(request.restored);
        board.keeper = request.keeper.or(board.keeper.take());
        drop((board, ledger, limit));
        status::set_state(State::Suspended);
        self.resume(ResumeOptions { room_checked: request.room_checked, ..ResumeOptions::default() }, None)
    }

    /// Does whatever is still needed to have the process on the GPU, and leaves it paused.
    pub(super) fn come_back(
        &mut self,
        memory: &mut Memory,
        options: ResumeOptions,
        vacating: Option<BorrowedFd>,
    ) -> Result<Report> {
        let report = host::catch(|| self.load_and_enter(memory, options, vacating))?;
        for gpu in &mut self.gpus {
            (gpu.shelved, gpu.kept) = (None, None);
        }
        memory.tracked().into_keys().for_each(|device| memory.set_aside(device));
        self.shelves.retain(|_, shelf| matches!(shelf.pool.backing(), Backing::Private));
        self.check_due = false;
        status::board().needs.clear();
        status::set_state(State::Paused);
        Ok(report)
    }

    fn load_and_enter(
        &mut self,
        memory: &mut Memory,
        options: ResumeOptions,
        vacating: Option<BorrowedFd>,
    ) -> Result<Report> {
        let mut report = Report::default();
        let channels = self.secure(memory, options, vacating, &mut report)?;
        if channels.len() < self.gpus.len() && !(options.room_checked || options.force || self.control.is_running()) {
            return Err(Kind::NoGpuMemory.because("no room on the GPU has been made sure of"));
        }
        let (entered, finished) = beside_keepers(&channels, &mut report, |report, _| {
            timed(report, "driver restore", || self.control.come_back())?;
            timed(report, "map", || residence::occupy(memory, self.shelved()))
        });
        entered?;
        let mut loaded = Vec::new();
        for (index, outcome) in finished {
            match outcome {
                Ok((transfer, _)) => {
                    report.transfer = report.transfer.beside(transfer);
                    loaded.push(index);
                }
                // A keeper that is merely slow could still be writing to the memory.
                Err(failure) if matches!(failure.kind, Kind::Damaged | Kind::Timeout) => return Err(failure),
                Err(_) => {}
            }
        }
        report.keeper = !loaded.is_empty();
        self.load_here(memory, &loaded, options.check, &mut report)?;
        timed(&mut report, "restore stacks", || self.control.restore_stacks(options.force))?;
        Ok(report)
    }

    /// Has the keeper allocate and start loading. A restore that the driver lacks memory for fails for good, so this
    /// comes first.
    fn secure(
        &mut self,
        memory: &mut Memory,
        options: ResumeOptions,
        vacating: Option<BorrowedFd>,
        report: &mut Report,
    ) -> Result<Vec<(usize, Channel)>> {
        let mut channels = Vec::new();
        let mut begun = self.entered.take().filter(|_| options.check == self.check_due).unwrap_or_default();
        let Some(keeper) = status::board().keeper.clone() else { return Ok(channels) };
        for ((index, gpu), need) in self.gpus.iter().enumerate().zip(self.needs(memory)) {
            let Some(order) = gpu.loadable(memory) else { continue };
            let headroom = if options.force { 0 } else { need.driver_bytes + need.stack_bytes };
            let request = Request::Load { order, headroom, reserve: None, check: options.check };
            let secure = || {
                let channel = match begun.remove(&index).filter(|channel| channel.send(&()).is_ok()) {
                    Some(channel) => channel,
                    None => gpu.ask_to_load(&keeper, memory, &request, vacating)?,
                };
                gpu.receive_buffers(channel, memory)
            };
            match timed(report, "secure memory", secure) {
                Ok(channel) => channels.push((index, channel)),
                Err(failure) if failure.kind == Kind::NoGpuMemory => return Err(failure),
                Err(_) => {}
            }
        }
        Ok(channels)
    }

    /// Loads in this process, all GPUs at once, what no keeper has `loaded`.
    fn load_here(&mut self, memory: &Memory, loaded: &[usize], check: bool, report: &mut Report) -> Result<()> {
        let wanted = self.gpus.iter().enumerate().filter(|(index, _)| !loaded.contains(index));
        let mut own: std::collections::BTreeMap<_, _> = self.shelves.iter_mut().collect();
        let loads: Vec<_> =
            wanted.filter_map(|(_, gpu)| Some((gpu, gpu.shelved.as_ref()?, own.remove(&gpu.device)))).collect();
        if loads.is_empty() {
            return Ok(());
        }
        let outcomes = timed(report, "copy", || {
            host::in_parallel(loads, usize::MAX, |(gpu, order, own)| match (gpu.adopt(order), own) {
                (Some(adopted), _) => gpu.load(memory, &mut adopted?, order, check).map(without_host_copy),
                (None, Some(shelf)) => gpu.load(memory, shelf, order, check),
                (None, None) => Err(Kind::Damaged.because("the host copy is missing")),
            })
        });
        outcomes
            .into_iter()
            .try_for_each(|outcome| outcome.map(|transfer| report.transfer = report.transfer.beside(transfer)))
    }

    /// After a failed return: leaves the GPU as far as that goes, so that another attempt can follow.
    pub(super) fn retreat(&mut self, memory: &mut Memory) {
        let mut vacate = || !self.control.is_running() || residence::vacate(memory, self.shelved()).is_ok();
        let _ = vacate() || vacate();
        residence::let_go(memory, self.shelved());
        let _ = self.control.leave();
        self.settle_suspended(memory);
    }

    /// Notes that the process waits for a resume, if the driver still allows one.
    pub(super) fn settle_suspended(&self, memory: &Memory) {
        self.settle(memory, if self.control.has_failed() { State::Failed } else { State::Suspended });
    }
}

fn without_host_copy(transfer: gpunap_protocol::Transfer) -> gpunap_protocol::Transfer {
    gpunap_protocol::Transfer { host_bytes: 0, ..transfer }
}

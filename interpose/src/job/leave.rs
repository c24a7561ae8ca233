//! From paused to off the GPU.

use std::os::fd::BorrowedFd;

use gpunap_engine::{Backing, host};
use gpunap_protocol::descriptors::{Guarded, RaisedLimit};
use gpunap_protocol::job::{Detached, Exported, MemoryRequirement, Report, ResumeOptions, State, SuspendOptions};
use gpunap_protocol::keeper::{self, Order};
use gpunap_protocol::{Bytes, Channel, Failure, Kind, Method, Result, socket};

use super::{Machine, beside_keepers, expect, residence, status, timed};
use crate::dirty::forecast;
use crate::memory::{Memory, memory};

/// What a resume wants free beyond the estimate of the driver's state, if the GPU had that much to spare before.
const MARGIN: u64 = 256 << 20;
/// How far that estimate may be too high. It never falls below what the driver has staged.
const SLACK: u64 = 32 << 20;

/// How to save.
pub(super) struct Plan<'a> {
    pub method: Method,
    pub keeper: Option<String>,
    /// Where the data goes, if not into memory.
    pub folder: Option<BorrowedFd<'a>>,
    pub piecemeal: bool,
    pub hand_off: bool,
    /// Whether it will do that only the buffers leave, if a profiler has ruled the driver's checkpoint out.
    pub context_may_stay: bool,
}

impl Machine {
    /// Saves the buffers, in `folder` if there is one, and leaves the GPU. After a failure it is paused as before, or
    /// suspended where `options` say so.
    pub fn suspend(&mut self, options: SuspendOptions, folder: Option<BorrowedFd>) -> Result<Report> {
        let _limit = RaisedLimit::raise();
        self.prepare()?;
        let memory = &mut *memory();
        let method = match (options.full, options.check) {
            (false, false) => Method::ScanForecast,
            (false, true) => Method::Scan,
            (true, false) => Method::CopyAll,
            (true, true) => Method::ScanAndCopyAll,
        };
        let SuspendOptions { streaming: piecemeal, hand_off, .. } = options;
        let keeper = status::board().keeper.clone().filter(|_| folder.is_none());
        let mut plan = Plan { method, keeper, folder, piecemeal, hand_off, context_may_stay: true };
        let report = loop {
            status::set_state(State::Suspending);
            let mut keeper_failed = false;
            match host::catch(|| self.save_and_leave(memory, &plan, &mut keeper_failed)) {
                Ok(report) => break report,
                Err(failure) if hand_off || piecemeal && self.gpus.iter().any(|gpu| gpu.kept.is_some()) => {
                    self.stand_still(memory);
                    return Err(failure);
                }
                Err(failure) => {
                    let failure = self.roll_back(memory, failure);
                    // What the keeper could not do, this process may.
                    if plan.keeper.take().is_none() || !keeper_failed || status::state() != State::Paused {
                        return Err(failure);
                    }
                }
            }
        };
        forecast::score(&report.transfer);
        self.check_due = options.check || folder.is_some();
        self.settle(memory, State::Suspended);
        let mut board = status::board();
        board.host_bytes = report.transfer.host_bytes;
        board.checkpoints += 1;
        Ok(report)
    }

    /// Sends the buffers to the caller, which is about to take a snapshot.
    pub fn export(&mut self, channel: &Channel, doorbell: i32) -> Result<()> {
        // The limit also counts descriptors that are on their way.
        let _limit = RaisedLimit::raise();
        let export = |machine: &mut Self| {
            machine.prepare()?;
            let memory = &mut *memory();
            if !memory.own().all(|(_, buffer)| buffer.is_shareable()) {
                return Err(Kind::Unsupported.because("some of its GPU memory cannot be shared by descriptor"));
            }
            let orders = machine.orders(memory, Method::Scan)?.into_iter().map(|(_, order)| order).collect();
            for gpu in &machine.gpus {
                memory.own_on(gpu.device).try_for_each(|buffer| buffer.share().map(drop))?;
            }
            Ok(Exported { orders, generation: machine.generation, wake_pipe: doorbell })
        };
        let exported = export(self);
        channel.send(&exported)?;
        self.gpus.iter().filter(|_| exported.is_ok()).try_for_each(|gpu| gpu.send_buffers(channel, &mut memory()))
    }

    /// Leaves the GPU without saving, and tells the caller, who holds the buffers. Returns whether it has left.
    pub fn park(&mut self, channel: &Channel) -> Result<bool> {
        let memory = &mut *memory();
        if expect(&[State::Paused]).is_err() || memory.own().any(|(_, buffer)| buffer.descriptor.is_none()) {
            return channel
                .send(&Err::<(), _>(Kind::WrongState.because("it has not exported its buffers")))
                .map(|()| false);
        }
        let mut report = Report::default();
        let left = host::catch(|| {
            timed(&mut report, "shrink stacks", || self.shrink_stacks(false));
            self.vacate_and_leave(memory, false, &mut report)
        });
        // If the caller is gone, it may never have had the descriptors.
        let tell = |()| channel.send(&Ok::<_, Failure>(Detached { report, needs: self.needs_of_copy(memory) }));
        if let Err(failure) = left.and_then(tell) {
            return channel.send(&Err::<(), _>(self.roll_back(memory, failure))).map(|()| false);
        }
        residence::let_go(memory, |_| true);
        // Bulk bytes must not pass through CRIU.
        self.shelves.clear();
        self.settle(memory, State::Snapshotting);
        status::board().checkpoints += 1;
        Ok(true)
    }

    pub(super) fn prepare(&mut self) -> Result<()> {
        expect(&[State::Paused])?;
        self.reshared = false;
        residence::adopt_orphans();
        let memory = &mut *memory();
        if let Some(newcomer) = memory.sharers().difference(&self.sharers).next() {
            return Err(
                Kind::Busy.because(format_args!("process {newcomer} has just opened its GPU memory; try again"))
            );
        }
        status::note(memory).into_iter().next().map_or(Ok(()), Err)?;
        memory.await_borrowers();
        crate::sharing::held::let_go();
        memory.reserves.clear();
        residence::bury_dead(memory, &self.contexts)
    }

    /// The orders of the next save, each with the index of its GPU. [`Method::ScanForecast`] stands for whatever
    /// dirty tracking allows.
    fn orders(&mut self, memory: &Memory, method: Method) -> Result<Vec<(usize, Order)>> {
        let mut bytes = [[0; 4]; 8];
        socket::random(bytes.as_flattened_mut())?;
        let seed = *self.seed.get_or_insert(bytes.map(u32::from_ne_bytes));
        self.generation += 1;
        let order = |gpu: &super::Gpu| Order {
            gpu: gpu.uuid.to_string(),
            seed,
            generation: self.generation,
            method,
            items: memory.items(gpu.device),
        };
        let mut orders: Vec<_> =
            self.gpus.iter().map(order).enumerate().filter(|(_, it)| !it.items.is_empty()).collect();
        forecast::attach(memory, orders.iter_mut().map(|(_, order)| order));
        status::board().dirty.predicted_bytes = Some(0);
        Ok(orders)
    }

    pub(super) fn save_and_leave(
        &mut self,
        memory: &mut Memory,
        plan: &Plan,
        keeper_failed: &mut bool,
    ) -> Result<Report> {
        let mut report = Report::default();
        let mut orders: std::collections::BTreeMap<usize, Order> =
            self.orders(memory, plan.method)?.into_iter().collect();
        let mut channels = Vec::new();
        if let Some(keeper) = &plan.keeper {
            let hand_over = |(&index, order): (&usize, &Order)| {
                Some((index, self.gpus[index].hand_over(keeper, memory, order, plan.piecemeal).ok()?))
            };
            channels = timed(&mut report, "hand over", || orders.iter().filter_map(hand_over).collect());
        }
        let mut kept: std::collections::BTreeMap<usize, Order> =
            channels.iter().filter_map(|(index, _)| orders.remove_entry(index)).collect();
        if channels.is_empty() {
            // One host copy is enough.
            forget_in_keeper();
        }
        report.keeper = !channels.is_empty();
        let (left, finished) = beside_keepers(&channels, &mut report, |report, saved| {
            timed(report, "shrink stacks", || self.shrink_stacks(plan.hand_off));
            self.save_here(memory, orders.into_iter().collect(), plan.folder, report)?;
            self.vacate_and_leave(memory, plan.context_may_stay, report)?;
            if plan.piecemeal && !kept.is_empty() {
                timed(report, "wait for keeper", || self.release(memory, &kept, saved));
            }
            Ok::<(), Failure>(())
        });
        *keeper_failed = finished.iter().any(|(_, outcome)| outcome.is_err());
        let finished = finished.into_iter().map(|(index, outcome)| Ok((index, outcome?))).collect::<Result<Vec<_>>>();
        for (index, (transfer, descriptors)) in left.and(finished)? {
            report.transfer = report.transfer.beside(transfer);
            self.gpus[index].kept = Some(descriptors.into_iter().map(Guarded::high).collect());
            self.gpus[index].shelved = kept.remove(&index);
        }
        timed(&mut report, "free", || residence::let_go(memory, self.shelved()));
        Ok(report)
    }

    /// Saves in this process, all GPUs at once.
    fn save_here(
        &mut self,
        memory: &Memory,
        orders: Vec<(usize, Order)>,
        folder: Option<BorrowedFd>,
        report: &mut Report,
    ) -> Result<()> {
        let mut old = std::mem::take(&mut self.shelves);
        old.retain(|_, shelf| folder.is_none() && matches!(shelf.pool.backing(), Backing::Private));
        let mut saves = Vec::new();
        for (index, order) in orders {
            let gpu = &self.gpus[index];
            saves.push((index, order, old.remove(&gpu.device).map_or_else(|| gpu.shelf(folder), Ok)?));
        }
        drop(old);
        if saves.is_empty() {
            return Ok(());
        }
        let outcomes = timed(report, "copy", || {
            host::in_parallel(saves.iter_mut().collect(), usize::MAX, |(index, order, shelf)| {
                let transfer = self.gpus[*index].save(memory, shelf, order)?;
                shelf.pool.trim(0, usize::MAX);
                Ok(gpunap_protocol::Transfer { host_bytes: shelf.pool.bytes(), ..transfer })
            })
        });
        for (transfer, (index, order, shelf)) in
            outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().zip(saves)
        {
            report.transfer = report.transfer.beside(transfer);
            self.shelves.insert(self.gpus[index].device, shelf);
            self.gpus[index].shelved = Some(order);
        }
        Ok(())
    }

    fn shrink_stacks(&mut self, is_crowded: bool) {
        for gpu in &mut self.gpus {
            let on_it = self.contexts.iter().filter(|(_, device)| *device == gpu.device);
            gpu.stack_bytes =
                on_it.map(|&(context, device)| self.control.shrink_stacks(context, device, is_crowded)).sum();
        }
    }

    fn vacate_and_leave(&mut self, memory: &mut Memory, context_may_stay: bool, report: &mut Report) -> Result<()> {
        let (staged, available) = (status::board().driver_bytes, host::available());
        if staged > available.saturating_sub(staged.min(MARGIN)) {
            let (staged, available) = (Bytes(staged), Bytes(available));
            return Err(Kind::NoHostMemory
                .because(format_args!("the driver has {staged} to save, and the host has {available} free")));
        }
        // Again, since borrowers ask for their buffers as they prepare.
        memory.await_borrowers();
        timed(report, "unmap", || residence::vacate(memory, self.shelved()))?;
        match timed(report, "driver checkpoint", || self.control.leave()) {
            Ok(()) => report.driver_staging_bytes = self.control.staging_bytes,
            Err(failure) if context_may_stay && self.control.blames_profiler(&failure) => report.context_stays = true,
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    /// Undoes a failed attempt to leave, and says in the failure if that did not work either.
    pub(super) fn roll_back(&mut self, memory: &mut Memory, failure: Failure) -> Failure {
        let mut attempt =
            || self.come_back(memory, ResumeOptions { room_checked: true, ..ResumeOptions::default() }, None);
        match attempt().or_else(|_| attempt()) {
            Ok(_) => failure,
            Err(second) => {
                self.retreat(memory);
                failure.and(format_args!("going back failed too: {second}"))
            }
        }
    }

    /// Notes a state in which the process is off the GPU.
    pub(super) fn settle(&self, memory: &Memory, state: State) {
        status::board().needs = self.needs(memory);
        let has_left = memory.own().all(|(_, it)| it.is_absent());
        status::set_state_with(state, state == State::Suspended && self.control.is_running() && has_left);
    }

    /// What a restored copy needs. It starts with no buffer on the GPU.
    fn needs_of_copy(&self, memory: &Memory) -> Vec<MemoryRequirement> {
        let tracked = memory.tracked();
        let bytes = self.gpus.iter().map(|gpu| tracked.get(&gpu.device).copied().unwrap_or(0));
        self.needs(memory)
            .into_iter()
            .zip(bytes)
            .map(|(need, tracked_bytes)| MemoryRequirement { tracked_bytes, ..need })
            .collect()
    }

    pub(super) fn needs(&self, memory: &Memory) -> Vec<MemoryRequirement> {
        let absent = || memory.own().map(|(_, it)| it).filter(|it| it.is_absent());
        let left_on =
            |device| memory.untracked.values().filter(|it| it.device == Some(device)).map(|it| it.size).sum::<u64>();
        // Of the driver's state, only the allocations that were left to it can be put down to a GPU.
        let rest = self.control.staging_bytes.saturating_sub(self.gpus.iter().map(|gpu| left_on(gpu.device)).sum());
        let of_driver = |gpu: &super::Gpu| {
            let beyond_restore = gpu.stack_bytes + gpu.free_bytes.min(MARGIN);
            left_on(gpu.device) + rest / self.gpus.len() as u64 + beyond_restore.saturating_sub(SLACK)
        };
        let need = |gpu: &super::Gpu| MemoryRequirement {
            gpu: gpu.uuid.to_string(),
            model: gpu.model.clone(),
            tracked_bytes: absent().filter(|buffer| buffer.device == gpu.device).map(|buffer| buffer.size).sum(),
            driver_bytes: if self.control.is_running() { 0 } else { of_driver(gpu) },
            stack_bytes: if self.control.is_running() { gpu.stack_bytes } else { 0 },
            kept: gpu.is_kept(memory),
            margin_bytes: 0,
        };
        self.gpus.iter().map(need).collect()
    }
}

/// Has the keeper, if there is one, drop what it holds for this process.
pub(super) fn forget_in_keeper() {
    let name = status::board().keeper.clone();
    let _ = name.map(|name| {
        let channel = keeper::connect(&name)?;
        channel.set_timeout(Some(std::time::Duration::from_secs(10)))?;
        channel.ask::<()>(&keeper::Request::Forget)
    });
}

//! From paused to off the GPU.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use gpunap_driver::Device;
use gpunap_os::threads::catch;
use gpunap_protocol::job::{self, KeepContext, Report, SuspendOptions};
use gpunap_protocol::{Bytes, Failure, Kind, Method, Result, SaveSpec, socket};

use super::away::{Away, MARGIN};
use super::contexts::Route;
use super::drained::Drained;
use super::ending::Watch;
use super::state::State;
use super::timing::timed;
use super::{Process, keeper, residence, spares, survey};
use crate::memory::{Buffer, Memory, Tie, memory};
use crate::prediction;
use crate::sharing::held;
use crate::status;

/// How to save.
#[derive(Clone, Copy, Default)]
pub(super) struct Plan<'a> {
    pub method: Method,
    pub use_keeper: bool,
    /// Where the data goes, if not into memory.
    pub folder: Option<BorrowedFd<'a>>,
    pub streaming: bool,
    pub hand_off: bool,
}

impl Process {
    /// Saves the buffers, in `folder` if there is one, and leaves the GPU. After a failure it is paused as before, or
    /// suspended where `options` say so.
    pub fn suspend(&mut self, options: &SuspendOptions, folder: Option<BorrowedFd>) -> Result<Report> {
        if options.undo && matches!(self.state, State::Resumed(..)) {
            return self.undo_resume();
        }
        let method = match (options.full, options.check) {
            (false, false) => Method::ScanPredicted,
            (false, true) => Method::Scan,
            (true, false) => Method::CopyAll,
            (true, true) => Method::ScanAndCopyAll,
        };
        let route = match options.keep_context {
            Some(_) => Route::Keep,
            None if options.free_context => Route::Free,
            None => Route::FreeOrKeep,
        };
        let SuspendOptions { streaming, hand_off, .. } = *options;
        let use_keeper = status::published().keeper.is_some() && folder.is_none();
        let (mut plan, open_before) = (Plan { method, use_keeper, folder, streaming, hand_off }, spares::count_open());
        let report = loop {
            self.prepare(options.keep_context.as_ref())?;
            self.begin_to_leave(State::Suspended, route);
            self.away()?.1.watch = Some(Watch::start());
            let (memory, mut keeper_failed) = (&mut *memory(), false);
            match catch(|| self.save_and_leave(memory, plan, &mut keeper_failed)) {
                Ok(report) => break report,
                Err(failure) if hand_off || streaming && self.away()?.1.copies.any_is_kept() => {
                    // Others may have taken its room, so it waits for a resume from wherever it has got to.
                    let contexts = &mut self.away()?.1.contexts;
                    let _ = (!contexts.are_checkpointed()).then(|| contexts.restore());
                    return Err(failure);
                }
                Err(failure) => {
                    let failure = self.roll_back(memory, failure);
                    // What the keeper could not do, this process may.
                    let may_retry = keeper_failed && matches!(self.state, State::Resumed(..));
                    if !(std::mem::take(&mut plan.use_keeper) && may_retry) {
                        return Err(failure);
                    }
                }
            }
        };
        self.away()?.1.check_due = options.check || folder.is_some();
        keeper::offer_to_spill();
        spares::keep(open_before);
        Ok(report)
    }

    /// Gets a paused process ready to leave. With `keep`, memory that cannot move stays, and otherwise is a refusal.
    pub(super) fn prepare(&mut self, keep: Option<&KeepContext>) -> Result<()> {
        self.settle()?;
        let State::Paused(drained) = &mut self.state else { return Err(self.wrong_state()) };
        drained.reshared = false;
        residence::adopt_orphans();
        let memory = &mut *memory();
        if let Some(newcomer) = memory.sharers().difference(&drained.peers).next() {
            return Err(
                Kind::Busy.because(format_args!("process {newcomer} has just opened its GPU memory; try again"))
            );
        }
        if let Some(keep) = keep {
            pin(memory, keep);
        }
        survey::note(memory).refuse(keep.is_some())?;
        memory.await_importers();
        held::let_go();
        memory.reserves.clear();
        residence::zero_discarded(memory, &drained.contexts)
    }

    /// What to save on each GPU that has buffers. [`Method::ScanPredicted`] stands for whatever dirty tracking allows.
    pub(super) fn specs(&mut self, memory: &Memory, method: Method) -> Result<BTreeMap<Device, SaveSpec>> {
        if self.seed.is_none() {
            let mut start = [0; 4];
            socket::random(&mut start)?;
            self.generation = u64::from(u32::from_ne_bytes(start)) << 16;
        }
        let seed = *self.seed.insert(self.seed.map_or_else(keeper::seed, Ok)?);
        self.generation += 1;
        let generation = self.generation;
        let gpus = self.drained()?.gpus.iter().map(|gpu| (gpu.device, gpu.uuid.to_string(), memory.specs(gpu.device)));
        let mut specs: BTreeMap<Device, SaveSpec> = gpus
            .filter(|(_, _, buffers)| !buffers.is_empty())
            .map(|(device, gpu, buffers)| (device, SaveSpec { gpu, seed, generation, method, packed: true, buffers }))
            .collect();
        prediction::attach(memory, specs.values_mut());
        status::published().dirty.predicted_bytes = Some(0);
        Ok(specs)
    }

    pub(super) fn save_and_leave(
        &mut self,
        memory: &mut Memory,
        plan: Plan,
        keeper_failed: &mut bool,
    ) -> Result<Report> {
        status::set_state(job::State::Suspending);
        let (mut report, mut specs) = (Report::default(), self.specs(memory, plan.method)?);
        let (drained, away) = self.away()?;
        let mut channels = Vec::new();
        if plan.use_keeper {
            if away.contexts.route == Route::Keep && memory.own().all(|(_, buffer)| buffer.is_shareable()) {
                // Before the copy, which nothing may then disturb. A copy by the process itself would wait behind it.
                timed(&mut report, "fence", || {
                    away.contexts.shrink_stacks(&drained.contexts, plan.hand_off);
                    away.contexts.fence(&drained.contexts)
                })?;
            }
            let start = |(&device, spec): (&Device, &SaveSpec)| {
                Some((device, keeper::start_save(device, memory, spec, plan.streaming).ok()?))
            };
            channels = timed(&mut report, "hand over", || specs.iter().filter_map(start).collect());
        }
        let mut kept: BTreeMap<Device, SaveSpec> =
            channels.iter().filter_map(|(it, _)| specs.remove_entry(it)).collect();
        if channels.is_empty() {
            // One host copy is enough.
            keeper::forget();
        }
        report.keeper = !channels.is_empty();
        let (left, finished) = keeper::beside(&channels, &mut report, |report, progress| {
            timed(report, "shrink stacks", || away.contexts.shrink_stacks(&drained.contexts, plan.hand_off));
            let own = drained.gpus.iter().filter_map(|gpu| Some((gpu.device, gpu.context, specs.remove(&gpu.device)?)));
            let own: Vec<_> = own.collect();
            report.transfer = if own.is_empty() {
                away.copies.save_here(memory, own, plan.folder)?
            } else {
                away.contexts.fence = None;
                timed(report, "copy", || away.copies.save_here(memory, own, plan.folder))?
            };
            unmap_and_leave(drained, away, memory, report)?;
            if plan.streaming && !kept.is_empty() {
                // The buffers that remain stay behind their descriptors, so a keeper that fails halfway loses nothing.
                let free = |progress| residence::release(memory, away.copies.note_progress(progress, &kept));
                timed(report, "wait for keeper", || progress.into_iter().for_each(free));
            }
            Ok::<(), Failure>(())
        });
        *keeper_failed = finished.iter().any(|(_, outcome)| outcome.is_err());
        let finished = finished.into_iter().map(|(device, it)| Ok((device, it?))).collect::<Result<Vec<_>>>();
        for (device, (transfer, descriptors)) in left.and(finished)? {
            report.transfer = report.transfer.beside(transfer);
            kept.remove(&device)
                .into_iter()
                .zip([descriptors])
                .for_each(|(spec, it)| away.copies.note_kept(device, spec, it));
        }
        timed(&mut report, "free", || residence::release_all(memory, &away.copies.ids()));
        prediction::score(&report.transfer);
        let mut published = status::published();
        published.host_bytes = report.transfer.host_bytes;
        published.checkpoints += 1;
        drop(published);
        Ok(away.with_what_stays(report))
    }
}

/// Marks the buffers that have to stay.
fn pin(memory: &mut Memory, keep: &KeepContext) {
    let tied: BTreeMap<u64, Tie> = keep.tied.iter().map(|it| (it.id, Tie::named(&it.tie))).collect();
    memory.pin_tied(|buffer: &Buffer| {
        let mut peers = buffer.importers.iter().copied().chain(buffer.exporter.map(|(pid, _)| pid));
        tied.get(&buffer.id).copied().or(peers.any(|pid| keep.outsiders.contains(&pid)).then_some(Tie::Outsider))
    });
    held::put_back_staying(memory);
}

/// Unmaps the buffers that are safe elsewhere, and takes the contexts as far off the GPU as they go.
pub(super) fn unmap_and_leave(
    drained: &Drained,
    away: &mut Away,
    memory: &mut Memory,
    report: &mut Report,
) -> Result<()> {
    let staged = if away.contexts.route == Route::Keep { 0 } else { status::published().driver_bytes };
    let available = if staged == 0 { 0 } else { gpunap_os::memory::available() };
    if staged > available.saturating_sub(staged.min(MARGIN)) {
        let (staged, available) = (Bytes(staged), Bytes(available));
        return Err(Kind::NoHostMemory
            .because(format_args!("the driver has {staged} to save, and the host has {available} free")));
    }
    // Again, since importers ask for their buffers as they prepare.
    memory.await_importers();
    away.contexts.fence(&drained.contexts)?;
    timed(report, "unmap", || residence::unmap(memory, &away.copies.ids()))?;
    if away.contexts.route != Route::Keep {
        timed(report, "driver checkpoint", || away.contexts.leave(&drained.contexts))?;
        report.driver_staging_bytes = away.contexts.staging_bytes;
    }
    Ok(())
}

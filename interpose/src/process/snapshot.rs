//! A process's part in a snapshot: it lends its buffers to the taker, leaves the GPU for CRIU, and gets them back.
//! One that is suspended lends its host copies instead, and has no need of the GPU.

use std::os::fd::{AsFd, OwnedFd};

use gpunap_driver::Uuid;
use gpunap_os::descriptors::Guarded;
use gpunap_os::threads::catch;
use gpunap_protocol::job::{self, Attach, Detached, Exported, MemoryRequirement, Report, ResumeOptions};
use gpunap_protocol::{Channel, Failure, Kind, Method, Result};

use super::away::Away;
use super::contexts::{self, Route};
use super::drained::Drained;
use super::host_copy::{Cache, HostCopies};
use super::state::State;
use super::suspend::unmap_and_leave;
use super::timing::timed;
use super::{Process, keeper, residence};
use crate::memory::{Memory, memory};
use crate::prediction;
use crate::status;

impl Process {
    /// Sends the buffers to the caller, which is about to take a snapshot.
    pub fn export(&mut self, channel: &Channel, wake_pipe: i32) -> Result<()> {
        if let State::Suspended(_, away) = &mut self.state {
            // So that only this taker's guard can give the copies back.
            self.generation += 1;
            return match check_whole(away, &memory()).and_then(|()| away.copies.export()) {
                Ok((specs, files)) => {
                    channel.send(&Ok::<_, Failure>(Exported { specs, generation: self.generation, wake_pipe }))?;
                    channel.send_descriptors(&files.iter().map(AsFd::as_fd).collect::<Vec<_>>())
                }
                Err(failure) => channel.send(&Err::<(), _>(failure)),
            };
        }
        let mut export = || {
            self.prepare(None)?;
            let memory = &mut *memory();
            check_exportable(memory)?;
            let specs = self.specs(memory, Method::Scan)?;
            for &device in specs.keys() {
                memory.own_on(device).try_for_each(|buffer| buffer.share().map(drop))?;
            }
            Ok(specs)
        };
        let specs = match export() {
            Ok(specs) => specs,
            Err(failure) => return channel.send(&Err::<(), Failure>(failure)),
        };
        let exported = Exported { specs: specs.values().cloned().collect(), generation: self.generation, wake_pipe };
        channel.send(&Ok::<_, Failure>(exported))?;
        specs.into_keys().try_for_each(|device| keeper::send_buffers(device, channel, &mut memory()))
    }

    /// Leaves the GPU without saving, and tells the caller, who holds the buffers. After a failure it has not left.
    pub fn detach(&mut self, channel: &Channel) -> Result<()> {
        let memory = &mut *memory();
        if let State::Suspended(drained, away) = &mut self.state {
            check_whole(away, memory)?;
            away.contexts.host_gpus = contexts::host_gpus();
            status::set_state(job::State::Snapshotting);
            channel
                .send(&Ok::<_, Failure>(Detached { report: Report::default(), needs: needs(drained, away, memory) }))?;
            away.copies.lend();
            self.state.lend();
            status::published().checkpoints += 1;
            return Ok(());
        }
        if !matches!(self.state, State::Paused(_)) || memory.own().any(|(_, buffer)| buffer.descriptor.is_none()) {
            return Err(Kind::WrongState.because("it has not exported its buffers"));
        }
        // Bulk bytes must not pass through CRIU.
        self.cache = Cache::default();
        self.begin_to_leave(State::Snapshotting, Route::Free);
        status::set_state(job::State::Snapshotting);
        let (drained, away) = self.away()?;
        let left = catch(|| {
            let mut report = Report::default();
            away.contexts.host_gpus = contexts::host_gpus();
            timed(&mut report, "shrink stacks", || away.contexts.shrink_stacks(&drained.contexts, false));
            unmap_and_leave(drained, away, memory, &mut report)?;
            // If the caller is gone, it may never have had the descriptors.
            channel.send(&Ok::<_, Failure>(Detached { report, needs: needs(drained, away, memory) }))
        });
        left.map_err(|failure| self.roll_back(memory, failure))?;
        residence::release_all(memory, &memory.buffers.keys().copied().collect());
        status::published().checkpoints += 1;
        Ok(())
    }

    /// Brings a detached process back, with the buffers that `channel` delivers.
    pub fn attach(&mut self, request: Attach, channel: &Channel) -> Result<Report> {
        let descriptors: Vec<OwnedFd> = channel.receive_descriptors(request.descriptors)?;
        let State::Snapshotting(drained, away) = &mut self.state else { return Err(self.wrong_state()) };
        if request.generation != self.generation {
            return Err(Kind::WrongState.because("those buffers belong to an earlier snapshot"));
        }
        if away.copies.is_lent() && !request.restored {
            away.copies.take_back(descriptors)?;
            self.state.suspend();
            return Ok(Report::default());
        }
        let parse = |text: &String| text.parse::<Uuid>().map_err(|reason| Kind::Failed.because(reason));
        let device_map =
            request.device_map.iter().map(|(old, new)| Ok((parse(old)?, parse(new)?))).collect::<Result<Vec<_>>>()?;
        let mut ledger = memory();
        if descriptors.len() != ledger.own().count() {
            return Err(Kind::Failed.because("it was given the wrong number of buffers"));
        }
        let mut descriptors = descriptors.into_iter().map(Guarded::high);
        for gpu in &mut drained.gpus {
            ledger.own_on(gpu.device).for_each(|buffer| buffer.descriptor = descriptors.next());
            gpu.uuid = device_map.iter().find(|(old, _)| *old == gpu.uuid).map_or(gpu.uuid, |&(_, new)| new);
        }
        (away.copies, away.check_due, away.contexts.device_map) = (HostCopies::default(), false, device_map);
        if request.restored {
            prediction::restored();
        }
        let mut published = status::published();
        published.restores += u64::from(request.restored);
        published.keeper = request.keeper.or(published.keeper.take());
        published.gpus = drained.gpus.iter().map(|gpu| gpu.uuid.to_string()).collect();
        drop((published, ledger));
        self.state.suspend();
        self.resume(ResumeOptions { room_checked: request.room_checked, ..ResumeOptions::default() }, None)
    }
}

/// What a restored copy needs, which starts with no buffer on the GPU.
fn needs(drained: &Drained, away: &Away, memory: &Memory) -> Vec<MemoryRequirement> {
    let tracked = memory.tracked();
    let bytes = drained.gpus.iter().map(|gpu| tracked.get(&gpu.device).copied().unwrap_or(0));
    let needs = away.needs(drained, memory).into_iter().zip(bytes);
    needs.map(|(need, tracked_bytes)| MemoryRequirement { tracked_bytes, kept: false, ..need }).collect()
}

fn check_exportable(memory: &Memory) -> Result<()> {
    let can = memory.own().all(|(_, buffer)| buffer.is_exportable());
    can.then_some(()).ok_or_else(|| Kind::Unsupported.because("some of its GPU memory cannot be shared by descriptor"))
}

/// Fails unless a suspended process has all in its host copies, and nothing on the GPU.
fn check_whole(away: &Away, memory: &Memory) -> Result<()> {
    let saved = away.copies.ids();
    if !away.contexts.are_checkpointed() || !memory.own().all(|(id, buffer)| saved.contains(&id) && buffer.is_absent())
    {
        return Err(Kind::WrongState.because("it is suspended with a part of it on the GPU; resume it first"));
    }
    check_exportable(memory)
}

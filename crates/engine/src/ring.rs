//! The route for everything that is not pinned: threads pass chunks through small pinned slots.
//!
//! Pinning a whole pool inside the application would add 23 ms per GiB to each of the driver's steps, and pinning it
//! piece by piece stays under a third of the link. Slots of 2 MiB stay in the cache; larger ones are slower.

use std::sync::OnceLock;

use crossbeam_channel::Receiver;
use gpunap_chunk::{Extent, PAGE};
use gpunap_driver::Stream;
use gpunap_os::threads::{catch, worker, workers};

use crate::coded::Tasks;
use crate::copier::Staging;
use crate::moves::{Flow, LISTED, Move, Progress, Submit, enqueue};
use crate::{CHUNK, Error, GpuCopier, Result};

const BATCH: usize = 32;
const DATA: usize = BATCH * CHUNK as usize;
/// The kernels' lists follow the data.
const LIST: usize = (BATCH * LISTED).next_multiple_of(PAGE);
/// The CPU decodes a chunk of one in so many batches that are saved.
const SAMPLED: usize = 64;

/// The stream is declared first: dropping it waits for the copies that use the memory.
struct Slot {
    stream: Stream,
    memory: Staging,
    in_flight: Vec<Extent>,
    tasks: Option<Tasks>,
    /// How many batches it has carried.
    carried: usize,
}

struct Ring<'a> {
    copier: &'a GpuCopier,
    flow: Flow<'a>,
    progress: Progress<'a>,
    batches: Receiver<Vec<Move>>,
    failure: OnceLock<Error>,
}

/// # Safety
/// See [`crate::route::carry`].
pub(crate) unsafe fn carry(
    copier: &GpuCopier,
    flow: Flow,
    progress: Progress,
    plan: impl FnOnce(Submit) -> Result<()>,
) -> Result<()> {
    let (sender, batches) = crossbeam_channel::unbounded();
    let ring = Ring { copier, flow, progress, batches, failure: OnceLock::new() };
    let note = |outcome: Result<()>| drop(outcome.map_err(|failure| ring.failure.set(failure)));
    let work = || note(catch(|| ring.work()));
    std::thread::scope(|scope| {
        let sender = sender;
        let (mut started, most) = (0, workers());
        note(plan(&mut |moves| {
            for batch in moves.chunks(BATCH) {
                if started < most {
                    // Fewer threads will do, but not none.
                    match worker().spawn_scoped(scope, work) {
                        Err(error) if started == 0 => return Err(error.into()),
                        _ => started += 1,
                    }
                }
                let _ = sender.send(batch.to_vec());
            }
            ring.failure.get().cloned().map_or(Ok(()), Err)
        }));
    });
    ring.failure.into_inner().map_or(Ok(()), Err)
}

impl Ring<'_> {
    /// One thread's part: the GPU works on one of its two slots while the thread works on the other.
    fn work(&self) -> Result<()> {
        let _current = self.copier.enter()?;
        let slot = || {
            Ok::<_, Error>(Slot {
                stream: Stream::new()?,
                memory: self.copier.staging(DATA + LIST)?,
                in_flight: Vec::new(),
                tasks: None,
                carried: 0,
            })
        };
        let mut slots = [slot()?, slot()?];
        while let Some(batch) = self.next() {
            self.start(&mut slots[0], batch)?;
            slots.swap(0, 1);
            self.finish(&mut slots[0])?;
        }
        self.finish(&mut slots[1])
    }

    fn next(&self) -> Option<Vec<Move>> {
        self.batches.recv().ok().filter(|_| self.failure.get().is_none())
    }

    fn start(&self, slot: &mut Slot, mut batch: Vec<Move>) -> Result<()> {
        let data = slot.memory.start();
        // From here on the moves are those between the GPU and the slot.
        let mut len = 0;
        for Move { at, .. } in &mut batch {
            slot.in_flight.push(*at);
            (at.segment, at.offset) = (0, len);
            len = at.end();
        }
        if len > DATA as u64 {
            return Err(Error::failed("internal error: an extent is longer than a chunk"));
        }
        if let Flow::ToDevice(source, _) = self.flow {
            // SAFETY: the slot is idle and holds so much.
            source.read(&slot.in_flight, unsafe { std::slice::from_raw_parts_mut(data, len as usize) })?;
        }
        let locate = |at: Extent| Ok(data as u64 + at.offset);
        // SAFETY: the chunks and the list lie in the slot, which is left alone until `finish` or its drop has waited.
        slot.tasks =
            Some(unsafe { enqueue(self.copier, [&slot.stream; 2], self.flow, &batch, locate, data.add(DATA)) }?);
        Ok(())
    }

    fn finish(&self, slot: &mut Slot) -> Result<()> {
        let Some(tasks) = slot.tasks.take() else { return Ok(()) };
        slot.stream.synchronize()?;
        // SAFETY: the stream has been waited for, and the slot left alone.
        unsafe { self.flow.settle(tasks, slot.carried.is_multiple_of(SAMPLED)) }?;
        if let Flow::ToHost(tier) = self.flow {
            let len = slot.in_flight.iter().map(|at| at.len as usize).sum();
            // SAFETY: the copies into the slot have ended, and the caller of `carry` vouches for the extents.
            unsafe { tier.write(&slot.in_flight, std::slice::from_raw_parts(slot.memory.start(), len)) }?;
        }
        (self.progress)(slot.in_flight.len() as u64 * CHUNK);
        slot.in_flight.clear();
        slot.carried += 1;
        Ok(())
    }
}

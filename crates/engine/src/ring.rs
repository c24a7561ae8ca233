//! The route for everything that is not pinned: threads pass chunks through small pinned slots.
//!
//! Pinning a whole pool inside the application would add 23 ms per GiB to each of the driver's steps, and pinning it
//! piece by piece stays under a third of the link. Slots of 2 MiB stay in the cache; larger ones are slower.

use std::sync::OnceLock;

use crossbeam_channel::Receiver;
use gpunap_chunk::Extent;
use gpunap_driver::Stream;
use gpunap_os::threads::{catch, worker, workers};

use crate::copier::Staging;
use crate::moves::{Flow, Move, Progress, Submit, enqueue};
use crate::{CHUNK, Error, GpuCopier, Result};

const BATCH: usize = 32;
const DATA: usize = BATCH * CHUNK as usize;
/// The gather list follows the data.
const LIST: usize = 4096;

/// The stream is declared first: dropping it waits for the copies that use the memory.
struct Slot {
    stream: Stream,
    memory: Staging,
    in_flight: Vec<Extent>,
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
        slot.in_flight.extend(
            (0..).zip(&mut batch).map(|(index, chunk)| std::mem::replace(&mut chunk.at, Extent::raw(0, index))),
        );
        if let Flow::ToDevice(source) = self.flow {
            // SAFETY: the slot is idle and holds a batch.
            let out = unsafe { std::slice::from_raw_parts_mut(data, batch.len() * CHUNK as usize) };
            source.read(&slot.in_flight, out)?;
        }
        let locate = |at: Extent| Ok(data as u64 + at.offset);
        // SAFETY: the chunks and the list lie in the slot, which is left alone until `finish` or its drop has waited.
        unsafe { enqueue(self.copier, [&slot.stream; 2], self.flow, &batch, locate, data.add(DATA).cast()) }
    }

    fn finish(&self, slot: &mut Slot) -> Result<()> {
        let len = slot.in_flight.len() * CHUNK as usize;
        if len == 0 {
            return Ok(());
        }
        slot.stream.synchronize()?;
        if let Flow::ToHost(tier) = self.flow {
            // SAFETY: the copies into the slot have ended, and the caller of `carry` vouches for the extents.
            unsafe { tier.write(&slot.in_flight, std::slice::from_raw_parts(slot.memory.start(), len)) }?;
        }
        slot.in_flight.clear();
        (self.progress)(len as u64);
        Ok(())
    }
}

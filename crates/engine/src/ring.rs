//! The route for everything that is not pinned: threads pass chunks through small pinned slots.
//!
//! Pinning a whole pool inside the application would add 23 ms per GiB to each of the driver's steps, and pinning it
//! piece by piece stays under a third of the link. Slots of 2 MiB stay in the cache; larger ones are slower.

use std::sync::{Mutex, OnceLock, mpsc};

use gpunap_driver::Stream;
use gpunap_protocol::{Failure, Result};

use crate::lane::Staging;
use crate::moves::{Direction, Endpoint, Move, Progress, Submit, enqueue};
use crate::{CHUNK, Lane, host};

const BATCH: usize = 32;
const DATA: usize = BATCH * CHUNK as usize;
/// The gather list follows the data.
const LIST: usize = 4096;

/// The stream is declared first: dropping it waits for the copies that use the memory.
struct Slot {
    stream: Stream,
    memory: Staging,
    in_flight: Vec<Move>,
}

struct Ring<'a> {
    lane: &'a Lane,
    direction: Direction,
    endpoint: &'a dyn Endpoint,
    progress: Progress<'a>,
    batches: Mutex<mpsc::Receiver<Vec<Move>>>,
    failure: OnceLock<Failure>,
}

pub(crate) fn carry(
    lane: &Lane,
    direction: Direction,
    endpoint: &dyn Endpoint,
    progress: Progress,
    plan: impl FnOnce(Submit) -> Result<()>,
) -> Result<()> {
    let (sender, receiver) = mpsc::channel();
    let ring = Ring { lane, direction, endpoint, progress, batches: Mutex::new(receiver), failure: OnceLock::new() };
    let note = |outcome: Result<()>| drop(outcome.map_err(|failure| ring.failure.set(failure)));
    let work = || note(host::catch(|| ring.work()));
    std::thread::scope(|scope| {
        let sender = sender;
        let (mut started, most) = (0, host::workers());
        note(plan(&mut |moves| {
            for batch in moves.chunks(BATCH) {
                if started < most {
                    // Fewer threads will do, but not none.
                    match host::worker().spawn_scoped(scope, work) {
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
        let _current = self.lane.enter()?;
        let slot = || {
            Ok::<_, Failure>(Slot {
                stream: Stream::new()?,
                memory: self.lane.staging(DATA + LIST)?,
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
        self.batches.lock().ok()?.recv().ok().filter(|_| self.failure.get().is_none())
    }

    fn start(&self, slot: &mut Slot, batch: Vec<Move>) -> Result<()> {
        let data = slot.memory.start();
        if self.direction == Direction::ToDevice {
            // SAFETY: the slot is idle and holds a batch.
            self.endpoint.get(&batch, unsafe { std::slice::from_raw_parts_mut(data, batch.len() * CHUNK as usize) })?;
        }
        let in_slot =
            |(index, chunk): (usize, &Move)| Move { device: chunk.device, place: data as u64 + index as u64 * CHUNK };
        let moves: Vec<Move> = batch.iter().enumerate().map(in_slot).collect();
        slot.in_flight = batch;
        // SAFETY: the places and the list lie in the slot, which is left alone until `finish` or its drop has waited.
        unsafe { enqueue(self.lane, [&slot.stream; 2], self.direction, &moves, data.add(DATA).cast()) }
    }

    fn finish(&self, slot: &mut Slot) -> Result<()> {
        let batch = std::mem::take(&mut slot.in_flight);
        let len = batch.len() * CHUNK as usize;
        if len == 0 {
            return Ok(());
        }
        slot.stream.synchronize()?;
        if self.direction == Direction::ToHost {
            // SAFETY: the copies into the slot have ended.
            self.endpoint.put(&batch, unsafe { std::slice::from_raw_parts(slot.memory.start(), len) })?;
        }
        (self.progress)(len as u64);
        Ok(())
    }
}

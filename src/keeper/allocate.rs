//! New GPU memory for the buffers of a load.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpunap_driver::{Physical, Properties, code};
use gpunap_engine::Lane;
use gpunap_protocol::keeper::{Event, Order};
use gpunap_protocol::{Kind, MAX_DESCRIPTORS, Result};

use super::transfer::Events;
use crate::job::room;

/// The most that is left for a leaving job to finish with. A small load leaves a 64th of its size.
const ELBOW_ROOM: u64 = 256 << 20;
/// How often a job that waits for room hears that its keeper lives.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// What a load asks of the GPU's free memory.
#[derive(Clone, Copy)]
pub struct Room<'a> {
    /// How much has to stay free.
    pub headroom: u64,
    /// A pipe that stays open while another job is making room.
    pub vacating: Option<BorrowedFd<'a>>,
}

/// Allocates the buffers of `order`. Each goes to `created`, and its descriptor to the job.
pub fn all(lane: &Lane, order: &Order, room: Room, events: &Events, created: mpsc::Sender<Physical>) -> Result<()> {
    let current = lane.context().enter()?;
    let properties = Properties::ordinary(lane.device());
    let mut remaining: u64 = order.items.iter().map(|item| item.size).sum();
    let to_spare = room.headroom + ELBOW_ROOM.min(remaining / 64);
    let check_room = |remaining: u64| match current.free_memory()? {
        free if free < remaining + room.headroom => Err(room::too_full(&order.gpu, free, remaining + room.headroom)),
        _ => Ok(()),
    };
    let (mut vacating, mut free, mut heard) = (room.vacating, 0, Instant::now());
    let mut create = |size: u64, remaining: u64| -> Result<Physical> {
        // The job that was leaving may be on its way back, and need the room.
        let is_wanted = || match room.vacating.is_some() && events.are_unheard() {
            true => Err(Kind::NoJob.because("the job has hung up")),
            false => Ok(()),
        };
        while let Some(pipe) = vacating {
            is_wanted()?;
            if free < size + to_spare {
                free = current.free_memory()?;
            }
            if free >= size + to_spare {
                free -= size;
                match Physical::create(size, &properties) {
                    Err(error) if error.code == code::OUT_OF_MEMORY => free = 0,
                    created => return Ok(created?),
                }
            }
            if room::is_closed(pipe, Duration::from_millis(1)) {
                vacating = None;
                check_room(remaining)?;
            } else if heard.elapsed() > HEARTBEAT {
                events.send(Event::Progress(0), &[])?;
                heard = Instant::now();
            }
        }
        is_wanted()?;
        Ok(Physical::create(size, &properties)?)
    };
    if room.vacating.is_none() {
        check_room(remaining)?;
    }
    for batch in order.items.chunks(MAX_DESCRIPTORS) {
        let mut descriptors = Vec::new();
        for item in batch {
            let physical = create(item.size, remaining)?;
            descriptors.push(physical.export()?);
            remaining -= item.size;
            if created.send(physical).is_err() {
                // The load has failed, and will say why.
                return Ok(());
            }
        }
        if remaining == 0 {
            check_room(0)?;
        }
        events.send(Event::Buffers, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    }
    Ok(())
}

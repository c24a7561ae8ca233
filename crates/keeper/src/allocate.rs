//! New GPU memory for the buffers of a load.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpunap_control::room;
use gpunap_driver::{Current, Physical, Properties, code};
use gpunap_engine::GpuCopier;
use gpunap_os::descriptors::is_readable;
use gpunap_protocol::keeper::Event;
use gpunap_protocol::{Kind, MAX_DESCRIPTORS, Result, SaveSpec};

use crate::events::Events;

/// The most that is left for a leaving job to finish with. A small load leaves a 64th of its size.
const FOR_THE_LEAVER: u64 = 256 << 20;
/// How often a job that waits for room hears that its keeper lives.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How often a load that waits for room looks for it.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// What a load asks of the GPU's free memory.
#[derive(Clone, Copy)]
pub struct Margins<'a> {
    /// How much has to stay free.
    pub headroom: u64,
    /// How much more has to, until the job says that its driver is back.
    pub reserve: Option<u64>,
    /// A pipe that stays open while another job is making margins.
    pub vacating: Option<BorrowedFd<'a>>,
}

/// Allocates the buffers of `spec`. Each goes to `created`, and its descriptor to the job.
pub fn all(
    copier: &GpuCopier,
    spec: &SaveSpec,
    margins: Margins,
    events: &Events,
    created: mpsc::Sender<Physical>,
) -> Result<()> {
    let remaining: u64 = spec.buffers.iter().map(|buffer| buffer.size).sum();
    let mut allocator = Allocator {
        current: copier.context().enter()?,
        properties: Properties::ordinary(copier.device()),
        gpu: &spec.gpu,
        events,
        margins,
        is_switch: margins.vacating.is_some(),
        to_spare: margins.headroom + FOR_THE_LEAVER.min(remaining / 64),
        remaining,
        free: 0,
        heard: Instant::now(),
    };
    if margins.vacating.is_none() {
        allocator.check_free_memory()?;
    }
    for batch in spec.buffers.chunks(MAX_DESCRIPTORS) {
        let mut descriptors = Vec::new();
        for buffer in batch {
            let physical = allocator.create(buffer.size)?;
            descriptors.push(physical.export()?);
            allocator.remaining -= buffer.size;
            if created.send(physical).is_err() {
                // The load has failed, and will say why.
                return Ok(());
            }
        }
        if allocator.remaining == 0 {
            allocator.check_free_memory()?;
        }
        events.send(Event::Buffers, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    }
    Ok(())
}

struct Allocator<'a, 'c> {
    current: Current,
    properties: Properties,
    gpu: &'a str,
    events: &'a Events<'c>,
    /// Its reserve and its pipe go as they end.
    margins: Margins<'a>,
    is_switch: bool,
    /// What stays free while another job leaves.
    to_spare: u64,
    /// The size of the buffers that are still to come.
    remaining: u64,
    /// The free memory at the last look, less what has been taken since.
    free: u64,
    heard: Instant,
}

impl Allocator<'_, '_> {
    /// Fails unless all that remains fits. The job's driver has taken its part by then.
    fn check_free_memory(&mut self) -> Result<()> {
        while self.margins.reserve.is_some() {
            self.listen(HEARTBEAT)?;
        }
        match (self.current.free_memory()?, self.remaining + self.margins.headroom) {
            (free, needed) if free < needed => Err(room::too_full(self.gpu, free, needed)),
            _ => Ok(()),
        }
    }

    /// Ends the reserve if the job says so within `patience`.
    fn listen(&mut self, patience: Duration) -> Result<()> {
        if self.margins.reserve.is_some() && self.events.hear(patience)? {
            (self.margins.reserve, self.free) = (None, 0);
        }
        Ok(())
    }

    /// The job that was leaving may be on its way back, and need the room.
    fn check_wanted(&self) -> Result<()> {
        if self.is_switch && self.events.are_unheard() {
            Err(Kind::NoJob.because("the job has hung up"))
        } else {
            Ok(())
        }
    }

    /// Makes a buffer, and waits for its room while another job is making that.
    fn create(&mut self, size: u64) -> Result<Physical> {
        while let Some(pipe) = self.margins.vacating {
            self.check_wanted()?;
            self.listen(Duration::ZERO)?;
            let wanted = size + self.to_spare + self.margins.reserve.unwrap_or(0);
            if self.free < wanted {
                self.free = self.current.free_memory()?;
            }
            if self.free >= wanted {
                self.free -= size;
                match Physical::create(size, &self.properties) {
                    Err(error) if error.code == code::OUT_OF_MEMORY => self.free = 0,
                    created => return Ok(created?),
                }
            }
            if is_readable(pipe, LOOK_AGAIN) {
                self.margins.vacating = None;
                self.check_free_memory()?;
            } else if self.heard.elapsed() > HEARTBEAT {
                self.events.send(Event::Progress(0), &[])?;
                self.heard = Instant::now();
            }
        }
        self.check_wanted()?;
        Ok(Physical::create(size, &self.properties)?)
    }
}

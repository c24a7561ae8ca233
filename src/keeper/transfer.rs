//! The keeper's saves and loads.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, mpsc};

use gpunap_driver::{Physical, Properties};
use gpunap_engine::{Lane, Window, host};
use gpunap_protocol::keeper::{Event, Order};
use gpunap_protocol::{Channel, Failure, Kind, MAX_DESCRIPTORS, Result};

use super::gpu::Gpus;
use super::lock;
use super::tenant::Tenant;
use crate::job::room;

/// Sends events from several threads.
struct Events<'a>(Mutex<&'a Channel>);

impl Events<'_> {
    fn send(&self, event: Event, descriptors: &[BorrowedFd]) -> Result<()> {
        lock(&self.0).send_with(&Ok::<_, Failure>(event), descriptors)
    }

    fn progress(&self, bytes: u64) {
        if bytes > 0 {
            let _ = self.send(Event::Progress(bytes), &[]);
        }
    }
}

/// Saves the buffers whose descriptors arrive on `channel`. See `Request::Save`.
pub fn save(gpus: &Gpus, tenant: &Tenant, order: &Order, needs_confirming: bool, channel: &Channel) -> Result<()> {
    tenant.using(gpus, |gpu, shelf| {
        channel.send(&Ok::<(), Failure>(()))?;
        let events = Events(Mutex::new(channel));
        let mut arrived = VecDeque::new();
        let mut window = Window::new(gpu.lane.device(), &order.items, |index, address| {
            let descriptor: OwnedFd = loop {
                match arrived.pop_front() {
                    Some(descriptor) => break descriptor,
                    None => arrived.extend(channel.receive_with::<()>()?.1),
                }
            };
            let _current = gpu.lane.context().enter()?;
            Ok(Physical::import(descriptor.as_fd())?.map(address, order.items[index].size, 0)?)
        })?;
        let transfer = gpunap_engine::save(&gpu.lane, shelf, order, &mut window, &|bytes| events.progress(bytes))?;
        // Descriptors that were not needed must not stay in the socket, where they would hold their memory.
        window.reach_all()?;
        drop(window);
        let descriptors = shelf.descriptors().ok_or_else(|| Kind::Failed.because("the shelf has no index"))?;
        let told = events.send(Event::Done(transfer), &descriptors);
        if needs_confirming {
            // A process that ran on during the save has left chunks that their fingerprints do not describe.
            told.and_then(|()| channel.receive::<()>()).inspect_err(|_| shelf.clear())?;
        }
        // The caller may be reading the shelf until it hangs up.
        let _ = channel.receive::<()>();
        Ok(())
    })
}

/// Allocates buffers, sends their descriptors and loads them. See `Request::Load`.
pub fn load(gpus: &Gpus, tenant: &Tenant, order: &Order, headroom: u64, check: bool, channel: &Channel) -> Result<()> {
    let events = Events(Mutex::new(channel));
    let transfer = tenant.using(gpus, |gpu, shelf| {
        if !shelf.holds(&order.seed, order.generation) {
            return Err(Kind::WrongState.because("the keeper does not have that save"));
        }
        let (created, ready) = mpsc::channel();
        // Allocating runs ahead of copying, so that the job's driver can start on its part early.
        std::thread::scope(|scope| {
            let creator =
                host::worker().spawn_scoped(scope, || create(&gpu.lane, order, headroom, &events, created))?;
            let loaded = Window::new(gpu.lane.device(), &order.items, move |index, address| {
                let physical: Physical = ready.recv().map_err(|_| Kind::Failed.because("allocation has stopped"))?;
                Ok(physical.map(address, order.items[index].size, 0)?)
            })
            .and_then(|mut window| {
                gpunap_engine::load(&gpu.lane, shelf, &mut window, check, &|bytes| events.progress(bytes))
            });
            creator.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error while allocating"))).and(loaded)
        })
    })?;
    events.send(Event::Done(transfer), &[])
}

fn create(lane: &Lane, order: &Order, headroom: u64, events: &Events, created: mpsc::Sender<Physical>) -> Result<()> {
    let current = lane.context().enter()?;
    let properties = Properties::ordinary(lane.device());
    let mut remaining: u64 = order.items.iter().map(|item| item.size).sum();
    let check_room = |remaining: u64| match current.free_memory()? {
        free if free < remaining + headroom => Err(room::too_full(&order.gpu, free, remaining + headroom)),
        _ => Ok(()),
    };
    check_room(remaining)?;
    for batch in order.items.chunks(MAX_DESCRIPTORS) {
        let mut descriptors = Vec::new();
        for item in batch {
            let physical = Physical::create(item.size, &properties)?;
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

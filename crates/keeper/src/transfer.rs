//! The keeper's saves and loads.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use gpunap_driver::Physical;
use gpunap_engine::{Lane, Shelf, Window, host};
use gpunap_protocol::keeper::{Event, Order};
use gpunap_protocol::{Channel, Failure, Kind, Result, Transfer};

use super::allocate::{self, Room};
use super::lock;

/// Sends events from several threads.
pub struct Events<'a>(Mutex<&'a Channel>);

impl Events<'_> {
    pub fn send(&self, event: Event, descriptors: &[BorrowedFd]) -> Result<()> {
        lock(&self.0).send_with(&Ok::<_, Failure>(event), descriptors)
    }

    /// Whether the job has hung up.
    pub fn are_unheard(&self) -> bool {
        lock(&self.0).has_hung_up()
    }

    /// Whether the job has sent `()`, now or within `patience`.
    pub fn hear(&self, patience: Duration) -> Result<bool> {
        let channel = *lock(&self.0);
        if gpunap_os::descriptors::is_readable(channel.stream().as_fd(), patience) {
            channel.receive().map(|()| true)
        } else {
            Ok(false)
        }
    }

    fn progress(&self, bytes: u64) {
        if bytes > 0 {
            let _ = self.send(Event::Progress(bytes), &[]);
        }
    }
}

/// Saves the buffers whose descriptors arrive on `channel`. See `Request::Save`.
pub fn save(
    lane: &Lane,
    shelf: &mut Shelf,
    order: &Order,
    needs_confirming: bool,
    piecemeal: bool,
    channel: &Channel,
) -> Result<()> {
    channel.send(&Ok::<(), Failure>(()))?;
    let events = Events(Mutex::new(channel));
    let mut arrived = VecDeque::new();
    let mut window = Window::new(lane.device(), &order.items, |index, address| {
        let descriptor: OwnedFd = loop {
            match arrived.pop_front() {
                Some(descriptor) => break descriptor,
                None => arrived.extend(channel.receive_with::<()>()?.1),
            }
        };
        let _current = lane.context().enter()?;
        Ok(Physical::import(descriptor.as_fd())?.map(address, order.items[index].size, 0)?)
    })?;
    if piecemeal {
        let (events, copy) = (&events, shelf.next_descriptors()?);
        window.on_retire(move |count| _ = events.send(Event::Saved(count), &copy.each_ref().map(AsFd::as_fd)));
    }
    let transfer = gpunap_engine::save(lane, shelf, order, &mut window, &|bytes| events.progress(bytes))?;
    // Descriptors that were not needed must not stay in the socket, where they would hold their memory.
    window.reach_all()?;
    drop(window);
    let descriptors = shelf.descriptors().ok_or_else(|| Kind::Failed.because("the shelf has no index"))?;
    let told = events.send(Event::Done(transfer), &descriptors);
    if needs_confirming {
        // A process that ran on during the save has left chunks that their fingerprints do not describe.
        told.and_then(|()| channel.receive::<()>()).inspect_err(|_| shelf.clear())?;
    } else if piecemeal {
        // So has one that gave up waiting.
        told?;
    }
    // The caller may be reading the shelf until it hangs up.
    let _ = channel.receive::<()>();
    Ok(())
}

/// Allocates buffers, sends their descriptors and loads them. See `Request::Load`.
pub fn load(
    lane: &Lane,
    shelf: &mut Shelf,
    order: &Order,
    room: Room,
    check: bool,
    channel: &Channel,
) -> Result<Transfer> {
    if !shelf.holds(&order.seed, order.generation) {
        return Err(Kind::WrongState.because("the keeper does not have that save"));
    }
    let events = Events(Mutex::new(channel));
    let (created, ready) = mpsc::channel();
    // Allocating runs ahead of copying, so that the job's driver can start on its part early.
    std::thread::scope(|scope| {
        let creator = host::worker().spawn_scoped(scope, || allocate::all(lane, order, room, &events, created))?;
        let loaded = Window::new(lane.device(), &order.items, move |index, address| {
            let physical: Physical = ready.recv().map_err(|_| Kind::Failed.because("allocation has stopped"))?;
            Ok(physical.map(address, order.items[index].size, 0)?)
        })
        .and_then(|mut window| gpunap_engine::load(lane, shelf, &mut window, check, &|bytes| events.progress(bytes)));
        creator.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error while allocating"))).and(loaded)
    })
}

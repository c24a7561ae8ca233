//! The keeper's saves and loads.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;
use std::time::Duration;

use gpunap_driver::Physical;
use gpunap_engine::{Error, GpuCopier, HostCopy, Pool, Tier, Window};
use gpunap_os::threads::{catch, worker};
use gpunap_protocol::keeper::Event;
use gpunap_protocol::{Channel, Failure, Kind, Result, SaveSpec, Transfer};

use crate::allocate::{self, Margins};
use crate::events::Events;
use crate::keeper::Copying;

/// How long a process may take to make room for the news that its save has ended.
const TELLING: Duration = Duration::from_secs(5);

/// Saves the buffers whose descriptors arrive on `channel`. See `Request::Save`.
pub fn save(
    copier: &GpuCopier,
    copy: &mut HostCopy<Pool>,
    spec: &SaveSpec,
    needs_confirming: bool,
    streaming: bool,
    channel: &Channel,
    copying: Copying,
) -> Result<Transfer> {
    if copy.tier.takes_compressed() && !spec.packed {
        return Err(Kind::Unsupported.because("the process has changed its library"));
    }
    let files = copy.files().map_err(Error::cast::<Failure>)?;
    let files = files.ok_or_else(|| Kind::Failed.because("internal error: the pool is not shared"))?;
    let (events, files, since) = (Events::new(channel), files.each_ref().map(AsFd::as_fd), copy.listings());
    channel.send(&Ok::<(), Failure>(()))?;
    let outcome = catch(|| {
        let transfer = receive_and_save(copier, copy, spec, channel, &events, &|count| {
            tracing::trace!(count, "buffers are saved and unmapped");
            if streaming {
                let _ = events.send(Event::Saved(count), &files);
            }
        });
        drop(copying);
        let transfer = transfer.map_err(Error::cast::<Failure>)?;
        tracing::info!(spec.generation, transfer.tracked_bytes, transfer.moved_bytes, transfer.seconds, "saved");
        // A process that ran on during the save has left chunks that their fingerprints do not describe. One that
        // saves for itself hangs up before it runs.
        let tell = || events.send(Event::Done(transfer), &files);
        if needs_confirming {
            tell().and_then(|()| channel.receive::<()>())?;
            // The caller reads the copy until it hangs up.
            let _ = channel.receive::<()>();
            copy.share(since, || Ok::<(), Failure>(()))?;
            copy.release_retired();
        } else {
            // Other saves wait for their turn meanwhile.
            channel.set_timeout(Some(TELLING))?;
            copy.share(since, tell)?;
            let _ = channel.set_timeout(None);
            copy.release_retired();
            let _ = channel.receive::<()>();
        }
        Ok(transfer)
    });
    // A streaming save that fails may leave the only copy of some buffers in the pool.
    outcome.inspect_err(|_| if streaming { copy.retire() } else { copy.clear() })
}

fn receive_and_save(
    copier: &GpuCopier,
    copy: &mut HostCopy,
    spec: &SaveSpec,
    channel: &Channel,
    events: &Events,
    saved: &dyn Fn(usize),
) -> gpunap_engine::Result<Transfer> {
    let mut arrived = VecDeque::new();
    let mut window = Window::new(copier.device(), &spec.buffers, |index, address| {
        let descriptor: OwnedFd = loop {
            match arrived.pop_front() {
                Some(descriptor) => break descriptor,
                None => arrived.extend(channel.receive_with::<()>().map_err(Error::failed)?.1),
            }
        };
        if index + 1 == spec.buffers.len() {
            tracing::debug!(count = spec.buffers.len(), "mapping the last buffer");
        }
        let _current = copier.context().enter()?;
        Ok(Physical::import(descriptor.as_fd())?.map(address, spec.buffers[index].size, 0)?)
    })?;
    window.on_retire(saved);
    let transfer = copy.save(copier, spec, &mut window, &|bytes| events.progress(bytes))?;
    // Descriptors that were not needed must not stay in the socket, where they would hold their memory.
    window.reach_all().map(|()| transfer)
}

/// Allocates buffers, sends their descriptors and loads them. See `Request::Load`.
pub fn load(
    copier: &GpuCopier,
    copy: &mut HostCopy,
    spec: &SaveSpec,
    margins: Margins,
    check: bool,
    channel: &Channel,
) -> Result<Transfer> {
    if !copy.holds(&spec.seed, spec.generation) {
        return Err(Kind::WrongState.because("the keeper does not have that save"));
    }
    let events = Events::new(channel);
    let (created, ready) = mpsc::channel();
    // Allocating runs ahead of copying, so that the job's driver can start on its part early.
    let transfer = std::thread::scope(|scope| {
        let creator = worker().spawn_scoped(scope, || allocate::all(copier, spec, margins, &events, created))?;
        let loaded = Window::new(copier.device(), &spec.buffers, move |index, address| {
            let physical: Physical = ready.recv().map_err(|_| Error::failed("allocation has stopped"))?;
            Ok(physical.map(address, spec.buffers[index].size, 0)?)
        })
        .and_then(|mut window| copy.load(copier, &mut window, check, &|bytes| events.progress(bytes)));
        let allocated = creator.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error while allocating")));
        allocated.and(loaded.map_err(Error::cast))
    })?;
    tracing::info!(spec.generation, transfer.tracked_bytes, transfer.moved_bytes, transfer.seconds, "loaded");
    Ok(transfer)
}

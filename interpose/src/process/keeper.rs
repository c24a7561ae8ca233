//! What a process asks of its keeper.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::mpsc;
use std::time::Duration;

use gpunap_driver::Device;
use gpunap_os::descriptors::Guarded;
use gpunap_os::threads;
use gpunap_protocol::job::Report;
use gpunap_protocol::keeper::{self, Event, Request};
use gpunap_protocol::{Channel, Kind, MAX_DESCRIPTORS, Result, SaveSpec, Transfer, socket};
use rustix::process::{Resource, getrlimit};
use serde::de::DeserializeOwned;

use super::timing::timed;
use crate::memory::Memory;
use crate::status;

/// A keeper that is silent for this long counts as dead. It reports every GiB.
const KEEPER_SILENCE: Duration = Duration::from_secs(60);

/// A keeper's word that it has saved the first `count` buffers of a GPU.
pub struct Progress {
    pub device: Device,
    pub count: usize,
    pub descriptors: Vec<OwnedFd>,
}

/// The end of a keeper's save or load, with the descriptors that came along.
pub type Finished = Result<(Transfer, Vec<OwnedFd>)>;

fn connect(device: Device, memory: &mut Memory) -> Result<Channel> {
    let name = status::published().keeper.clone().ok_or_else(|| Kind::Failed.because("it has no keeper"))?;
    if !memory.own_on(device).all(|buffer| buffer.is_shareable()) {
        return Err(Kind::Unsupported.because("some memory cannot be shared by descriptor"));
    }
    // Finding that out by trying would cost a second save.
    if getrlimit(Resource::Nofile).maximum.is_some_and(|most| memory.own().count() as u64 >= most) {
        return Err(Kind::Unsupported.because("it has more buffers than it may have open files"));
    }
    let channel = keeper::connect(&name)?;
    channel.set_timeout(Some(KEEPER_SILENCE)).map(|()| channel)
}

/// Has the keeper start a save. Its events come over the result.
pub fn start_save(device: Device, memory: &mut Memory, spec: &SaveSpec, streaming: bool) -> Result<Channel> {
    let channel = connect(device, memory)?;
    channel.ask::<()>(&Request::Save { pid: None, spec: spec.clone(), streaming })?;
    send_buffers(device, &channel, memory).map(|()| channel)
}

/// Sends the buffers' descriptors, in batches so that the receiver can start while the rest are exported.
pub fn send_buffers(device: Device, channel: &Channel, memory: &mut Memory) -> Result<()> {
    let mut buffers = memory.own_on(device).peekable();
    while buffers.peek().is_some() {
        let batch = buffers.by_ref().take(MAX_DESCRIPTORS).map(|buffer| buffer.share());
        channel.send_descriptors(&batch.collect::<gpunap_driver::Result<Vec<_>>>()?)?;
    }
    Ok(())
}

/// Has the keeper allocate the buffers and start a load. Its events come over the result.
pub fn start_load(
    device: Device,
    memory: &mut Memory,
    request: &Request,
    vacating: Option<BorrowedFd>,
) -> Result<Channel> {
    let channel = connect(device, memory)?;
    channel.send_with(request, vacating.as_slice()).map(|()| channel)
}

/// Waits until the keeper has secured the buffers of a load, and gives each its descriptor.
pub fn receive_buffers(device: Device, channel: &Channel, memory: &mut Memory) -> Result<()> {
    let count = memory.own_on(device).count();
    let mut descriptors = Vec::new();
    while descriptors.len() < count {
        match keeper::next_event(channel, &status::advance)? {
            (Event::Buffers, batch) => descriptors.extend(batch.into_iter().map(Guarded::high)),
            _ => return Err(Kind::Failed.because("the keeper sent too few buffers")),
        }
    }
    memory.own_on(device).zip(descriptors).for_each(|(buffer, descriptor)| buffer.descriptor = Some(descriptor));
    Ok(())
}

/// Asks the keeper, if there is one and it answers in time.
fn ask<T: DeserializeOwned>(request: &Request, patience: Duration) -> Option<T> {
    let name = status::published().keeper.clone()?;
    let channel = keeper::connect(&name).ok()?;
    channel.set_timeout(Some(patience)).and_then(|()| channel.ask(request)).ok()
}

/// Has the keeper drop what it holds for this process.
pub fn forget() {
    ask::<()>(&Request::Forget, Duration::from_secs(10));
}

/// Has the keeper watch the host's memory, if this process may spill.
pub fn offer_to_spill() {
    if status::published().spill.is_some() {
        ask::<()>(&Request::Watch, Duration::from_secs(1));
    }
}

/// The seed that the keeper's jobs have in common, or else one of this process's own.
pub fn seed() -> Result<[u32; 8]> {
    let mut bytes = [[0; 4]; 8];
    socket::random(bytes.as_flattened_mut())?;
    Ok(ask(&Request::Seed, Duration::from_secs(5)).unwrap_or(bytes.map(u32::from_ne_bytes)))
}

/// Runs `work` while the keeper copies for some GPUs, and then waits for it. `work` can listen to streaming saves until
/// they end.
pub fn beside<'a, T>(
    channels: &'a [(Device, Channel)],
    report: &mut Report,
    work: impl FnOnce(&mut Report, mpsc::Receiver<Progress>) -> T,
) -> (T, Vec<(Device, Finished)>) {
    std::thread::scope(|scope| {
        let (news, saved) = mpsc::channel();
        let follow = |&(device, ref channel): &'a (Device, Channel)| {
            let news = news.clone();
            let tell = move |count, descriptors| _ = news.send(Progress { device, count, descriptors });
            threads::worker().spawn_scoped(scope, move || keeper::finish_streaming(channel, &status::advance, &tell))
        };
        let followers: Vec<_> = channels.iter().map(follow).collect();
        drop(news);
        let outcome = work(report, saved);
        let finished = channels.iter().zip(followers).map(|((device, channel), follower)| {
            let joined = follower.ok().and_then(|follower| follower.join().ok());
            (*device, joined.unwrap_or_else(|| keeper::finish(channel, &status::advance)))
        });
        let finished =
            if channels.is_empty() { Vec::new() } else { timed(report, "wait for keeper", || finished.collect()) };
        (outcome, finished)
    })
}

//! The host copies of a process's buffers, and who moves the data: the keeper, or the process itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;
use std::time::Duration;

use gpunap_driver::{Context, Device};
use gpunap_engine::{DiskFile, Error, GpuCopier, HostCopy, Pool, Window};
use gpunap_os::descriptors::Guarded;
use gpunap_os::threads::{self, in_parallel};
use gpunap_protocol::job::Report;
use gpunap_protocol::keeper::{self, Event, Request};
use gpunap_protocol::{BufferSpec, Channel, Failure, Kind, MAX_DESCRIPTORS, Result, SaveSpec, Transfer};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::{Resource, getrlimit};

use super::timing::timed;
use crate::memory::Memory;
use crate::status;

/// A keeper that is silent for this long counts as dead. It reports every GiB.
const KEEPER_SILENCE: Duration = Duration::from_secs(60);

/// The host copies that the process holds itself. They outlast a resume, so that the next save moves only changes.
#[derive(Default)]
pub struct Cache(BTreeMap<Device, Box<HostCopy>>);

/// What has been saved since the process began to leave.
#[derive(Default)]
pub struct HostCopies {
    cache: Cache,
    /// Whether those are files.
    is_on_disk: bool,
    saved: BTreeMap<Device, Saved>,
}

/// A save that holds buffers' contents.
struct Saved {
    /// While a streaming save goes on, only the buffers that it has finished.
    spec: SaveSpec,
    /// If a keeper made it: its host copy's descriptors, so that the keeper's death loses nothing.
    kept: Option<Vec<Guarded<OwnedFd>>>,
}

/// A keeper's word that it has saved the first `count` buffers of a GPU.
pub struct Progress {
    device: Device,
    count: usize,
    descriptors: Vec<OwnedFd>,
}

/// The end of a keeper's save or load, with the descriptors that came along.
pub type Finished = Result<(Transfer, Vec<OwnedFd>)>;

impl HostCopies {
    pub fn new(cache: Cache) -> Self {
        Self { cache, ..Self::default() }
    }

    /// What is worth keeping for the next save. A file is not.
    pub fn into_cache(self) -> Cache {
        if self.is_on_disk { Cache::default() } else { self.cache }
    }

    /// The ids of the buffers whose contents are in a host copy.
    pub fn ids(&self) -> BTreeSet<u64> {
        self.saved.values().flat_map(|saved| &saved.spec.buffers).map(|buffer| buffer.id).collect()
    }

    /// The GPUs that have buffers in a host copy.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        self.saved.keys().copied()
    }

    /// Whether a keeper has saved any buffer.
    pub fn any_is_kept(&self) -> bool {
        self.saved.values().any(|saved| saved.kept.is_some())
    }

    /// Whether a keeper has saved all buffers of a GPU.
    pub fn is_kept(&self, device: Device, memory: &Memory) -> bool {
        let count = memory.own().filter(|(_, buffer)| buffer.device == device).count();
        self.saved.get(&device).is_some_and(|saved| saved.kept.is_some() && saved.spec.buffers.len() == count)
    }

    /// The save that a keeper could load into new memory.
    pub fn loadable(&self, device: Device, memory: &mut Memory) -> Option<SaveSpec> {
        let is_vacant = memory.own_on(device).all(|buffer| buffer.physical.is_none());
        self.saved.get(&device).filter(|_| is_vacant && self.is_kept(device, memory)).map(|saved| saved.spec.clone())
    }

    /// Notes how far a keeper's save of `specs` has got, and returns the ids of the buffers that are new in it.
    pub fn note_progress(&mut self, progress: Progress, specs: &BTreeMap<Device, SaveSpec>) -> Vec<u64> {
        let Progress { device, count, descriptors } = progress;
        let Some(whole) = specs.get(&device).filter(|_| descriptors.len() == 2) else { return Vec::new() };
        let begun = || Saved { spec: SaveSpec { buffers: Vec::new(), ..whole.clone() }, kept: None };
        let saved = self.saved.entry(device).or_insert_with(begun);
        saved.kept = Some(descriptors.into_iter().map(Guarded::high).collect());
        let new = whole.buffers.get(saved.spec.buffers.len()..count).unwrap_or_default();
        saved.spec.buffers.extend_from_slice(new);
        new.iter().map(|buffer| buffer.id).collect()
    }

    /// Notes that a keeper has finished a save.
    pub fn note_kept(&mut self, device: Device, spec: SaveSpec, descriptors: Vec<OwnedFd>) {
        self.saved.insert(device, Saved { spec, kept: Some(descriptors.into_iter().map(Guarded::high).collect()) });
    }

    /// Saves in this process, all GPUs at once, into memory or an unnamed file in `folder`. Other copies go.
    pub fn save_here(
        &mut self,
        memory: &Memory,
        specs: Vec<(Device, Context, SaveSpec)>,
        folder: Option<BorrowedFd>,
    ) -> Result<Transfer> {
        let mut old = std::mem::take(&mut self.cache.0);
        old.retain(|_, _| !self.is_on_disk && folder.is_none());
        self.is_on_disk = folder.is_some();
        let mut saves = Vec::new();
        for (device, context, spec) in specs {
            saves.push((device, context, spec, old.remove(&device).map_or_else(|| empty(device, folder), Ok)?));
        }
        drop(old);
        let outcomes = in_parallel(saves.iter_mut().collect(), usize::MAX, |(device, context, spec, copy)| {
            let copier = GpuCopier::open(*device, *context)?;
            let transfer = copy.save(&copier, spec, &mut window(*device, memory, &spec.buffers)?, &status::advance)?;
            copy.tier.shrink();
            Ok(Transfer { host_bytes: copy.tier.host_bytes(), ..transfer })
        });
        let all = sum(outcomes)?;
        for (device, _, spec, copy) in saves {
            self.cache.0.insert(device, copy);
            self.saved.insert(device, Saved { spec, kept: None });
        }
        Ok(all)
    }

    /// Moves all that is saved to unnamed files in `folder`, with no CUDA call. After a failure nothing has changed.
    pub fn move_to_disk(&mut self, folder: BorrowedFd) -> Result<Transfer> {
        let (mut moved, mut all) = (Cache::default(), Transfer::default());
        for (&device, Saved { spec, kept }) in &self.saved {
            let file = DiskFile::new(unnamed_file(folder)?);
            let copied = match (kept, self.cache.0.get(&device)) {
                (Some(kept), _) => adopt(kept, spec).and_then(|copy| HostCopy::copy_to(&copy, file, &status::advance)),
                (None, Some(copy)) => copy.copy_to(file, &status::advance),
                (None, None) => Err(missing()),
            };
            let (copy, transfer) = copied.map_err(Error::cast::<Failure>)?;
            moved.0.insert(device, Box::new(copy));
            all = Transfer { seconds: all.seconds + transfer.seconds, ..all.beside(transfer) };
        }
        (self.cache, self.is_on_disk) = (moved, true);
        self.saved.values_mut().for_each(|saved| saved.kept = None);
        forget_in_keeper();
        Ok(all)
    }

    /// Loads in this process, all of these GPUs at once. The copy of a keeper that cannot load it is read directly.
    pub fn load_here(&mut self, memory: &Memory, gpus: &[(Device, Context)], check: bool) -> Result<Transfer> {
        let mut own: BTreeMap<_, _> = self.cache.0.iter_mut().collect();
        let with_copy = |&(device, context): &(Device, Context)| {
            Some((device, context, self.saved.get(&device)?, own.remove(&device)))
        };
        let loads = gpus.iter().filter_map(with_copy).collect();
        sum(in_parallel(loads, usize::MAX, |(device, context, Saved { spec, kept }, own)| {
            let load = |copy: &mut HostCopy| {
                let copier = GpuCopier::open(device, context)?;
                copy.load(&copier, &mut window(device, memory, &spec.buffers)?, check, &status::advance)
            };
            match (kept, own) {
                (Some(kept), _) => Ok(Transfer { host_bytes: 0, ..load(&mut adopt(kept, spec)?)? }),
                (None, Some(copy)) => load(copy),
                (None, None) => Err(missing()),
            }
        }))
    }
}

/// Opens a keeper's host copy for reading.
fn adopt(kept: &[Guarded<OwnedFd>], spec: &SaveSpec) -> gpunap_engine::Result<HostCopy<Pool>> {
    HostCopy::adopt(&kept.iter().map(|descriptor| descriptor.as_fd()).collect::<Vec<_>>(), spec.seed)
}

fn missing() -> Error {
    gpunap_chunk::Error::Damaged("the host copy is missing".into()).into()
}

fn sum(outcomes: Vec<gpunap_engine::Result<Transfer>>) -> Result<Transfer> {
    outcomes.into_iter().try_fold(Transfer::default(), |all, outcome| Ok(all.beside(outcome?))).map_err(Error::cast)
}

fn window<'a>(device: Device, memory: &'a Memory, buffers: &'a [BufferSpec]) -> gpunap_engine::Result<Window<'a>> {
    Window::new(device, buffers, |index, address| {
        let buffer = &memory.buffers[&buffers[index].id];
        Ok(buffer.physical()?.map(address, buffer.size, 0)?)
    })
}

/// An empty host copy in this process's memory, or in an unnamed file in `folder`.
fn empty(device: Device, folder: Option<BorrowedFd>) -> Result<Box<HostCopy>> {
    Ok(match folder {
        Some(folder) => Box::new(HostCopy::new(DiskFile::new(unnamed_file(folder)?))),
        None => Box::new(HostCopy::new(Pool::private(device.numa_node()))),
    })
}

/// A file that nobody can delete or replace, and that goes away with the process. Direct I/O keeps it out of memory.
fn unnamed_file(folder: BorrowedFd) -> Result<File> {
    let name = format!(".gpunap-{}", std::process::id());
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = rustix::fs::openat(folder, &name, flags, Mode::RUSR | Mode::WUSR)
        .map_err(|error| Kind::Failed.because(format_args!("cannot create a file there: {error}")))?;
    let _ = rustix::fs::unlinkat(folder, &name, AtFlags::empty());
    // Refused where the file system has none.
    let _ = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT);
    Ok(file.into())
}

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

/// Has the keeper, if there is one, drop what it holds for this process.
pub fn forget_in_keeper() {
    let name = status::published().keeper.clone();
    let _ = name.map(|name| {
        let channel = keeper::connect(&name)?;
        channel.set_timeout(Some(Duration::from_secs(10)))?;
        channel.ask::<()>(&Request::Forget)
    });
}

/// Runs `work` while the keeper copies for some GPUs, and then waits for it. `work` can listen to streaming saves until
/// they end.
pub fn beside_keeper<'a, T>(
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

//! The host copies of a process's buffers, and the saves and loads that it does itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;

use gpunap_driver::{Context, Device};
use gpunap_engine::{DiskFile, Error, GpuCopier, Heap, HostCopy, Pool, Window};
use gpunap_os::descriptors::Guarded;
use gpunap_os::threads::{in_parallel, worker};
use gpunap_protocol::job::ResumeOptions;
use gpunap_protocol::{BufferSpec, Bytes, Failure, Kind, Result, SaveSpec, Transfer};
use rustix::fs::{AtFlags, Mode, OFlags};

use super::keeper::{self, Progress};
use crate::memory::Memory;
use crate::status;

/// The host copies that the process holds itself. They outlast a resume, so that the next save moves only changes.
#[derive(Default)]
pub struct Cache(BTreeMap<Device, Box<HostCopy>>, Closing);

/// A thread that closes the files of an earlier suspend. The file system can take a third as long to free their blocks
/// as it took to read them. Dropping this waits for it.
#[derive(Default)]
struct Closing(Option<JoinHandle<()>>);

impl Drop for Closing {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

/// What has been saved since the process began to leave.
#[derive(Default)]
pub struct HostCopies {
    cache: Cache,
    /// Whether those lie in files, into which nothing more is saved.
    is_sealed: bool,
    is_on_disk: bool,
    saved: BTreeMap<Device, Saved>,
    /// While a snapshot's taker has the copies: each save, and whether a keeper made it.
    lent: Option<Vec<(Device, SaveSpec, bool)>>,
}

/// A save that holds buffers' contents.
struct Saved {
    /// While a streaming save goes on, only the buffers that it has finished.
    spec: SaveSpec,
    /// If a keeper made it: its host copy's descriptors, so that the keeper's death loses nothing.
    kept: Option<Vec<Guarded<OwnedFd>>>,
}

impl HostCopies {
    pub fn new(cache: Cache) -> Self {
        Self { cache, ..Self::default() }
    }

    /// What is worth keeping for the next save. A file is not.
    pub fn into_cache(self) -> Cache {
        if !self.is_sealed {
            return self.cache;
        }
        let closing = self.is_on_disk.then(|| worker().spawn(move || drop(self.cache)).ok());
        Cache(BTreeMap::new(), Closing(closing.flatten()))
    }

    pub fn is_on_disk(&self) -> bool {
        self.is_on_disk
    }

    /// The size of the chunks that lie on disk.
    pub fn disk_bytes(&self) -> u64 {
        self.cache.0.values().filter(|_| self.is_on_disk).map(|copy| copy.stored_bytes()).sum()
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
        if folder.is_some() {
            self.cache.1 = Closing::default();
        }
        let mut old = std::mem::take(&mut self.cache.0);
        old.retain(|_, _| !self.is_sealed && folder.is_none());
        (self.is_on_disk, self.is_sealed) = (folder.is_some(), folder.is_some());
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
        self.cache.1 = Closing::default();
        let (mut moved, mut all) = (Cache::default(), Transfer::default());
        for (&device, Saved { spec, kept }) in &self.saved {
            let adopted = kept.as_ref().map(|kept| adopt(kept, spec)).transpose().map_err(Error::cast::<Failure>)?;
            let copy = adopted.as_ref().or(self.cache.0.get(&device)).ok_or_else(|| missing().cast::<Failure>())?;
            check_room(folder, copy.stored_bytes())?;
            let copied = copy.copy_to(DiskFile::new(unnamed_file(folder)?), &status::advance);
            let (copy, transfer) = copied.map_err(Error::cast::<Failure>)?;
            moved.0.insert(device, Box::new(copy));
            all = Transfer { seconds: all.seconds + transfer.seconds, ..all.beside(transfer) };
        }
        (self.cache, self.is_on_disk, self.is_sealed) = (moved, true, true);
        self.saved.values_mut().for_each(|saved| saved.kept = None);
        keeper::forget();
        Ok(all)
    }

    /// The saves, and two descriptors for each in which another process finds it. What is in private memory moves first.
    pub fn export(&mut self) -> Result<(Vec<SaveSpec>, Vec<OwnedFd>)> {
        let mut all = Vec::new();
        for (device, Saved { kept, .. }) in &self.saved {
            if let Some(kept) = kept {
                all.extend(kept.iter().map(|it| it.try_clone()).collect::<std::io::Result<Vec<_>>>()?);
                continue;
            }
            let mut export = || {
                let copy = self.cache.0.get_mut(device).ok_or_else(missing)?;
                if copy.files()?.is_none() {
                    *copy = Box::new(copy.copy_to(Pool::shared(Heap::plain()?, None)?, &status::advance)?.0);
                    self.is_sealed = true;
                }
                copy.files()?.ok_or_else(missing)
            };
            all.extend(export().map_err(Error::cast::<Failure>)?.map(OwnedFd::from));
        }
        Ok((self.saved.values().map(|saved| saved.spec.clone()).collect(), all))
    }

    /// Closes what it has exported, which must not pass through CRIU.
    pub fn lend(&mut self) {
        let saved = std::mem::take(&mut self.saved).into_iter();
        self.lent = Some(saved.map(|(device, Saved { spec, kept })| (device, spec, kept.is_some())).collect());
        self.cache = Cache::default();
    }

    /// Whether [`Self::take_back`] is due.
    pub fn is_lent(&self) -> bool {
        self.lent.is_some()
    }

    /// Undoes [`Self::lend`], or changes nothing.
    pub fn take_back(&mut self, descriptors: Vec<OwnedFd>) -> Result<()> {
        let lent = self.lent.as_deref().unwrap_or_default();
        if descriptors.len() != 2 * lent.len() {
            return Err(Kind::Failed.because("it was given the wrong number of host copies"));
        }
        let (mut descriptors, mut cache, mut saved) = (descriptors.into_iter(), Cache::default(), BTreeMap::new());
        for (device, spec, is_kept) in lent {
            let files: Vec<_> = descriptors.by_ref().take(2).map(Guarded::high).collect();
            if !is_kept {
                cache.0.insert(*device, adopt(&files, spec).map_err(Error::cast::<Failure>)?);
            }
            saved.insert(*device, Saved { spec: spec.clone(), kept: is_kept.then_some(files) });
        }
        (self.cache, self.saved, self.lent, self.is_sealed) = (cache, saved, None, true);
        Ok(())
    }

    /// Loads in this process, all of these GPUs at once. The copy of a keeper that cannot load it is read directly, and
    /// is checked unless the resume is forced.
    pub fn load_here(
        &mut self,
        memory: &Memory,
        gpus: &[(Device, Context)],
        options: ResumeOptions,
    ) -> Result<Transfer> {
        let mut own: BTreeMap<_, _> = self.cache.0.iter_mut().collect();
        let with_copy = |&(device, context): &(Device, Context)| {
            Some((device, context, self.saved.get(&device)?, own.remove(&device)))
        };
        let loads = gpus.iter().filter_map(with_copy).collect();
        sum(in_parallel(loads, usize::MAX, |(device, context, Saved { spec, kept }, own)| {
            let check = options.check || kept.is_some() && !options.force;
            let load = |copy: &mut HostCopy| {
                let copier = GpuCopier::open_for_loading(device, context)?;
                copy.load(&copier, &mut window(device, memory, &spec.buffers)?, check, &status::advance)
            };
            match (kept, own) {
                (Some(kept), _) => Ok(Transfer { host_bytes: 0, ..load(&mut *adopt(kept, spec)?)? }),
                (None, Some(copy)) => load(copy),
                (None, None) => Err(missing()),
            }
        }))
    }
}

/// Opens a host copy for reading.
fn adopt(kept: &[Guarded<OwnedFd>], spec: &SaveSpec) -> gpunap_engine::Result<Box<HostCopy>> {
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

/// Filling the disk in vain would harm its other users.
fn check_room(folder: BorrowedFd, bytes: u64) -> Result<()> {
    let disk = rustix::fs::fstatvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
    match disk.map(|disk| disk.f_bavail * disk.f_frsize).filter(|&free| free < bytes) {
        Some(free) => Err(Kind::Failed.because(format_args!("the disk has {} free for {}", Bytes(free), Bytes(bytes)))),
        None => Ok(()),
    }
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

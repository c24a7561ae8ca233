//! Creating a store, being its one writer, and cleaning up after a writer that crashed.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use serde_json::Value;

use crate::envelope::{self, Kind};
use crate::error::Context;
use crate::fsutil::Locked;
use crate::layout::{self, Layout};
use crate::{Error, FORMAT_VERSION, Pruned, Result, Store, fsutil, parallel, prune};

/// The one writer of a store; it dereferences to the [`Store`] for reading. The lock lasts until the writer and its
/// pending snapshot are both dropped, and is not inherited across exec.
#[derive(Debug)]
pub struct Writer(Arc<Shared>);

#[derive(Debug)]
pub struct Shared {
    pub store: Store,
    /// Whether the file system can free part of a file.
    pub punches_holes: bool,
    busy: AtomicBool,
    job_record: Mutex<()>,
    _lock: Locked,
}

/// Keeps other supervisors from a store until it is dropped. It is not inherited across exec.
#[derive(Debug)]
pub struct SupervisorLock {
    _lock: Locked,
}

/// The sole right to add or remove snapshots, for one snapshot or one prune.
#[derive(Debug)]
pub struct Turn(pub Arc<Shared>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.busy.store(false, Ordering::Release);
    }
}

impl Store {
    /// Takes the lock of an existing store's one supervisor, unless another has it. Writers and readers ignore it.
    pub fn lock_for_supervisor(dir: impl AsRef<Path>) -> Result<Option<SupervisorLock>> {
        Ok(take_lock(&Self::open(dir)?.layout, layout::SUPERVISOR_LOCK)?.map(|lock| SupervisorLock { _lock: lock }))
    }

    /// Opens a store as its one writer, and removes what a crashed writer left. A missing or empty folder becomes a store.
    pub fn open_for_writing(dir: impl AsRef<Path>) -> Result<Writer> {
        let dir = dir.as_ref();
        let created = dir.ancestors().take_while(|up| !up.as_os_str().is_empty() && !up.exists()).count();
        if created > 0 {
            fsutil::create_folder(dir)?;
        }
        let store = Self::locate(dir)?;
        let layout = &store.layout;
        // Nothing is touched, not even for the lock, in a folder that is not ours to use.
        let names = fsutil::names(layout.root())?;
        if names.iter().any(|name| name == layout::MARKER) {
            store.check_marker()?;
        } else {
            adopt(&store, &names)?;
        }
        let lock = take_lock(layout, layout::LOCK)?.ok_or_else(|| Error::Locked(layout.root().into()))?;
        refuse_newer_files(layout)?;
        if !fsutil::exists(&layout.join(layout::MARKER))? || !store.check_marker()? {
            envelope::replace(layout.root(), layout::MARKER, Kind::Marker, &[])?;
        }
        for folder in [layout::SNAPSHOTS, layout::PACKS].map(|name| layout.join(name)) {
            if folder.is_symlink() {
                return Err(Error::Invalid(format!("{} is a symbolic link; a store has none", folder.display())));
            }
            fsutil::create_folder(&folder)?;
        }
        fsutil::sync(layout.root())?;
        for parent in layout.root().ancestors().skip(1).take(created.max(1)) {
            match fsutil::sync(parent) {
                // A folder that we may enter but not read cannot be opened to sync it.
                Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::PermissionDenied => {}
                result => result?,
            }
        }
        let punches_holes = fsutil::punch_hole(&lock.file, 0, 4096).is_ok();
        remove_uncommitted(layout)?;
        fsutil::remove(&layout.join(layout::JOB).with_extension(layout::NEW))?;
        prune::finish_interrupted(&store)?;
        let (busy, job_record) = Default::default();
        Ok(Writer(Arc::new(Shared { store, punches_holes, busy, job_record, _lock: lock })))
    }
}

/// Makes a folder without a marker private, if it is empty but for what an interrupted creation leaves.
fn adopt(store: &Store, names: &[String]) -> Result<()> {
    let refuse = |reason: &str| Err(Error::NotAStore { path: store.named.clone(), reason: reason.into() });
    let new_marker = format!("{}.{}", layout::MARKER, layout::NEW);
    if names.iter().any(|name| ![layout::LOCK, &new_marker, layout::LOST_AND_FOUND].contains(&name.as_str())) {
        return refuse("the folder holds other files; name a new or empty one");
    }
    let status = fs::metadata(store.path()).doing("look at", store.path())?;
    // Making a folder such as /dev/shm private would lock everybody else out of it.
    if status.mode() & Mode::SVTX.bits() != 0 {
        return refuse("the folder is shared; name a new folder inside it");
    }
    if status.uid() != fsutil::own_user() {
        let owner = status.uid();
        return refuse(&format!("the folder belongs to another user ({owner}); {}", fsutil::advice_on_owner(owner)));
    }
    fsutil::set_mode(store.path(), fsutil::FOLDER_MODE)
}

fn take_lock(layout: &Layout, name: &str) -> Result<Option<Locked>> {
    let path = layout.join(name);
    Locked::exclusive(fsutil::options(true, OFlags::empty()).create(true).open(&path).doing("open", &path)?, &path)
}

/// Raises the version of an older store, before its first snapshot of this version. Nothing else in it changes.
pub fn upgrade_marker(layout: &Layout) -> Result<()> {
    let path = layout.join(layout::MARKER);
    match fsutil::open(&path).and_then(|(file, _)| envelope::read_header(&file, &path, Kind::Marker)) {
        Ok(header) if header.version == FORMAT_VERSION => Ok(()),
        Ok(_) | Err(Error::Damaged(_)) => envelope::replace(layout.root(), layout::MARKER, Kind::Marker, &[]),
        Err(other) => Err(other),
    }
}

/// What a newer format needs of the store cannot be known, so nothing may be changed beside it.
fn refuse_newer_files(layout: &Layout) -> Result<()> {
    let manifests = layout.snapshot_ids()?.into_iter().map(|id| (layout.manifest(id), Kind::Manifest));
    let own_files = [(layout.join(layout::MARKER), Kind::Marker), (layout.join(layout::JOB), Kind::Job)];
    for (path, kind) in manifests.chain(own_files) {
        if let Err(error) = fsutil::open(&path).and_then(|(file, _)| envelope::read_header(&file, &path, kind)) {
            error.into_damage()?;
        }
    }
    Ok(())
}

/// Removes the folder and the packs of a snapshot that was never committed, and gives the id of the newest that was.
pub fn remove_uncommitted(layout: &Layout) -> Result<u64> {
    let newest = layout.snapshot_ids()?.last().copied().unwrap_or(0);
    let mut packs = layout.pack_ids()?;
    packs.retain(|pack| pack.snapshot > newest);
    parallel::for_each(&packs, |pack| layout.remove_pack(*pack))?;
    layout.unfinished(layout::PENDING)?.iter().try_for_each(|folder| fsutil::remove(folder))?;
    Ok(newest)
}

impl Writer {
    /// Keeps the newest `keep` snapshots without known damage, and all that are newer than those or that a reader has
    /// open. Removes the others and frees the chunks that only they used. No snapshot may be pending.
    pub fn prune(&self, keep: usize) -> Result<Pruned> {
        self.prune_except(keep, &[])
    }

    /// [`prune`](Self::prune), but the snapshots in `spared` stay however old they are.
    pub fn prune_except(&self, keep: usize, spared: &[u64]) -> Result<Pruned> {
        self.prune_if(keep > 0, |id, newer| newer >= keep && !spared.contains(&id))
    }

    /// Removes these snapshots, except those that a reader has open, and frees the chunks that only they used.
    pub fn remove(&self, ids: &[u64]) -> Result<Pruned> {
        let all = self.ids()?;
        self.prune_if(all.is_empty() || all.iter().any(|id| !ids.contains(id)), |id, _| ids.contains(&id))
    }

    fn prune_if(&self, keeps_one: bool, is_due: impl Fn(u64, usize) -> bool) -> Result<Pruned> {
        if !keeps_one {
            return Err(Error::Invalid("pruning has to keep at least one snapshot".into()));
        }
        let _turn = self.take_turn()?;
        refuse_newer_files(&self.layout)?;
        prune::prune(self, is_due)
    }

    /// Replaces the job record atomically and durably.
    pub fn set_job_record(&self, record: &Value) -> Result<()> {
        let _alone = self.0.job_record.lock();
        envelope::replace(self.path(), layout::JOB, Kind::Job, &envelope::json_bytes(record, "the job record")?)
    }

    pub(crate) fn take_turn(&self) -> Result<Turn> {
        if self.0.busy.swap(true, Ordering::Acquire) {
            return Err(Error::Busy(self.path().into()));
        }
        Ok(Turn(self.0.clone()))
    }
}

impl Deref for Writer {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0.store
    }
}

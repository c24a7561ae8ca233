//! A store's copy on the local disk, which this user's processes share.
//!
//! ```text
//! store/       an ordinary store
//! state        what the bucket has of it, and what it lacks of the bucket
//! open.lock    held while a process brings the copy up to date
//! use.lock     shared by all who use it; held alone to remove or replace it
//! lease.lock   shared by the writers
//! send.lock, fetch.lock, state.lock   held for an upload, a download, and a change of the state
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use gpunap_store::{Error, Part, Result, Snapshot, Store};
use rustix::fs::{FallocateFlags, FlockOperation, OFlags, fallocate, flock};
use rustix::io::{Errno, retry_on_intr};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::errors::{at, failed};
use crate::ranges::Ranges;
use crate::seal::{is_name, new_name};
use crate::{Settings, cache};

/// A copy that nobody has used for this long is removed.
const STALE: Duration = Duration::from_secs(24 * 3600);
/// All unused copies are, while less than one part in this many of the disk is free.
const TIGHT: u64 = 5;
const SCRATCH: &str = "scratch-";
/// What a copy had of a store that is gone from the bucket is kept under this name, and for this long.
const FORMER: &str = "former-";
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

/// An `flock`, until it is dropped.
pub struct Lock(File);

impl Lock {
    /// Changes the lock. After a refusal it holds nothing.
    pub fn set(&self, how: FlockOperation) -> Result<bool> {
        match retry_on_intr(|| flock(&self.0, how)) {
            Err(Errno::WOULDBLOCK) => Ok(false),
            outcome => {
                outcome.map(|()| true).map_err(|cause| failed(format_args!("cannot lock a local copy: {cause}")))
            }
        }
    }

    fn take(folder: &Path, name: &str, how: FlockOperation) -> Result<Option<Self>> {
        let path = folder.join(name).with_extension("lock");
        let lock = Self(private_file().open(&path).map_err(at("open", &path))?);
        Ok(lock.set(how)?.then_some(lock))
    }

    fn wait(folder: &Path, name: &str, how: FlockOperation) -> Result<Self> {
        Self::take(folder, name, how)?.ok_or_else(|| Error::Locked(folder.into()))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the lock.
        let _ = self.0.unlock();
    }
}

fn private_file() -> fs::OpenOptions {
    let no_link = OFlags::NOFOLLOW.bits() as i32;
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).custom_flags(no_link).clone()
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// The head's name for the store.
    pub store: String,
    /// Tells this copy from others.
    pub copy: String,
    /// The stamps of the snapshots that have been in the bucket.
    pub sent: BTreeSet<u64>,
    /// The stamp of one whose commit may have happened.
    pub offered: Option<u64>,
    /// The job record as the bucket had it.
    pub record: Option<Value>,
    /// The bytes that snapshots use and only the bucket has.
    pub missing: Ranges,
    /// Those that have been downloaded. A restore does not wait for the disk, so they count only until a reboot.
    pub fetched: Ranges,
    /// The snapshots that have no data here but what they share with others.
    pub hollow: BTreeSet<u64>,
    boot: String,
}

impl State {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("state");
        let mut state: Self = match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Self::default(),
            // Without its state, a copy is of no known store, and is put aside.
            text => serde_json::from_slice(&text.map_err(at("read", &path))?).unwrap_or_default(),
        };
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        if state.boot != boot {
            (state.missing, state.boot) = (state.missing.plus(&std::mem::take(&mut state.fetched)), boot);
        }
        Ok(state)
    }

    /// Who holds the lease. With the boot in it, two machines from one disk image differ.
    pub fn holder(&self) -> String {
        format!("{}-{}", self.copy, self.boot.trim())
    }

    /// The ids of the snapshots that only this copy has, oldest first.
    pub fn unsent(&self, store: &Store) -> Result<Vec<u64>> {
        Ok(stamps(store)?.into_iter().filter(|(_, stamp)| !self.sent.contains(stamp)).map(|(id, _)| id).collect())
    }

    /// A snapshot's parts. What is missing of its own files is no hole of theirs.
    pub fn parts(&self, snapshot: &Snapshot) -> Result<Vec<Part>> {
        let mut parts = snapshot.parts()?;
        for part in parts.iter_mut().filter(|part| !part.is_shared) {
            let all = part.used.iter().chain(self.missing.of(&part.name)).map(|range| ("", range.clone()));
            part.used = all.collect::<Ranges>().of("").to_vec();
        }
        Ok(parts)
    }

    /// What these snapshots use, as far as they can be read.
    pub fn used(&self, store: &Store, ids: impl IntoIterator<Item = u64>) -> Result<Ranges> {
        let mut used = Ranges::default();
        for id in ids {
            match store.snapshot(id).and_then(|snapshot| self.parts(&snapshot)) {
                Err(Error::Damaged(_) | Error::NoSuchSnapshot { .. }) => {}
                parts => used = used.plus(&Ranges::used(&parts?)),
            }
        }
        Ok(used)
    }
}

/// The stamp of each snapshot that has one.
pub fn stamps(store: &Store) -> Result<BTreeMap<u64, u64>> {
    store
        .ids()?
        .into_iter()
        .filter_map(|id| store.stamp(id).map(|it| it.map(|stamp| (id, stamp))).transpose())
        .collect()
}

/// See the module.
pub struct LocalCopy {
    folder: PathBuf,
    pub is_scratch: bool,
    in_use: Lock,
}

impl LocalCopy {
    /// Opens the store's copy, or else a new one that ends with this value. Others wait until the lock is dropped.
    pub fn open(settings: &Settings, is_scratch: bool) -> Result<(Self, Lock)> {
        let hash = blake3::hash(format!("{}\n{}", settings.endpoint, settings.url).as_bytes()).to_hex();
        let name = if is_scratch { format!("{SCRATCH}{}", new_name()?) } else { hash[..32].into() };
        let folder = settings.cache.join(name);
        let opening = loop {
            cache::create(&folder)?;
            // Somebody may have removed the folder meanwhile.
            match Lock::wait(&folder, "open", FlockOperation::LockExclusive) {
                Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
                Ok(lock) if inode(lock.0.metadata()) == inode(folder.join("open.lock").metadata()) => break lock,
                Ok(_) => {}
            }
        };
        let copy = Self { in_use: Lock::wait(&folder, "use", FlockOperation::LockShared)?, folder, is_scratch };
        if Store::open(copy.store_path()).is_err() {
            drop(Store::open_for_writing(copy.store_path())?);
        }
        copy.store()?.check_private()?;
        copy.make_room(0);
        Ok((copy, opening))
    }

    pub fn store_path(&self) -> PathBuf {
        self.folder.join("store")
    }

    pub fn store(&self) -> Result<Store> {
        Store::open(self.store_path())
    }

    pub fn lock(&self, name: &str) -> Result<Lock> {
        Lock::wait(&self.folder, name, FlockOperation::LockExclusive)
    }

    pub fn share(&self, name: &str) -> Result<Lock> {
        Lock::wait(&self.folder, name, FlockOperation::LockShared)
    }

    /// Whether a writer uses the copy, which is then at least as new as the bucket.
    pub fn has_writer(&self) -> Result<bool> {
        Ok(Lock::take(&self.folder, "lease", FlockOperation::NonBlockingLockExclusive)?.is_none())
    }

    pub fn state(&self) -> Result<State> {
        State::read(&self.folder)
    }

    /// Changes the state atomically and durably.
    pub fn change(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let (_alone, mut state, draft) = (self.lock("state")?, self.state()?, self.folder.join("state.new"));
        change(&mut state);
        let store = self.store_path();
        state.fetched.retain(|file| store.join(file).exists());
        let write = || {
            let mut file = private_file().truncate(true).open(&draft)?;
            file.write_all(&serde_json::to_vec(&state)?)?;
            file.sync_data()?;
            fs::rename(&draft, self.folder.join("state"))?;
            File::open(&self.folder)?.sync_all()
        };
        write().map_err(at("write", &draft))
    }

    /// Starts afresh as a copy of this store. Snapshots that only this copy may have are put aside, and the user is told.
    pub fn reset(&self, settings: &Settings, store: &str) -> Result<()> {
        let (url, path, state) = (&settings.url, self.store_path(), self.state()?);
        if !self.in_use.set(FlockOperation::NonBlockingLockExclusive)? {
            return Err(Error::Leased(format!("{url} has changed, and another gpunap still uses its old local copy")));
        }
        let old = self.store()?;
        let unsent = state.unsent(&old)?.pop();
        let former = stamps(&old)?.into_keys().rfind(|id| state.store != store && !state.hollow.contains(id));
        if let Some(newest) = unsent.or(former) {
            let (name, fault, until) = match unsent {
                Some(_) => ("unsent-", "never got", ""),
                None => (FORMER, "no longer has", " for a week"),
            };
            let holes = match state.used(&old, [newest])?.common(&state.missing).is_empty() {
                true => "",
                false => ", and may lack data that only the bucket had, which `gpunap verify` shows",
            };
            let aside = settings.cache.join(format!("{name}{}", &new_name()?[..8]));
            let touch = File::open(&path).and_then(|folder| folder.set_modified(SystemTime::now()));
            touch.and_then(|()| fs::rename(&path, &aside)).map_err(at("move", &path))?;
            let aside = aside.display();
            settings.note(format!(
                "{url} has changed, and {fault} this machine's snapshot {newest}; that is now in {aside}{until}{holes}"
            ));
        } else {
            fs::remove_dir_all(&path).map_err(at("remove", &path))?;
        }
        drop(Store::open_for_writing(&path)?);
        let copy = if state.copy.is_empty() { new_name()? } else { state.copy };
        self.change(|it| *it = State { store: store.into(), copy, boot: state.boot, ..State::default() })?;
        self.in_use.set(FlockOperation::LockShared).map(drop)
    }

    /// Frees the data that the bucket has of the snapshots that `may_go`, except what `kept` or a reader needs.
    pub fn trim(&self, kept: u64, may_go: impl Fn(u64) -> bool) -> Result<()> {
        let (_no_upload, _no_download) = (self.lock("send")?, self.lock("fetch")?);
        let (store, state) = (self.store()?, self.state()?);
        let (mut needed, mut spare, mut locks) = (Ranges::default(), Ranges::default(), Vec::new());
        for (id, stamp) in stamps(&store)?.into_iter().filter(|(id, _)| *id == kept || !state.hollow.contains(id)) {
            let (used, is_spare) = (state.used(&store, [id])?, id != kept && may_go(id) && state.sent.contains(&stamp));
            match if is_spare { store.lock_unread(id)? } else { None } {
                Some(lock) => (spare, _) = (spare.plus(&used), locks.push((id, lock))),
                None => needed = needed.plus(&used),
            }
        }
        spare = spare.minus(&needed).minus(&state.missing);
        spare.retain(|file| !is_manifest(file));
        self.change(|state| {
            state.missing = state.missing.plus(&spare);
            state.hollow.extend(locks.iter().map(|(id, _)| id));
        })?;
        for name in spare.files() {
            let path = store.path().join(name);
            let Ok(file) = File::options().write(true).open(&path) else { continue };
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // Where there are no holes, the space comes back when the snapshot is pruned.
            spare.of(name).iter().for_each(|it| _ = fallocate(&file, hole, it.start, it.end - it.start));
        }
        Ok(())
    }

    /// Removes other copies that nobody needs: the stale ones, and then as many as it takes to have room for `bytes`.
    pub fn make_room(&self, bytes: u64) {
        let Some(cache) = self.folder.parent() else { return };
        let is_tight = || {
            let disk = rustix::fs::statvfs(cache);
            disk.is_ok_and(|it| (it.f_bavail * it.f_frsize).saturating_sub(bytes) < it.f_blocks * it.f_frsize / TIGHT)
        };
        let mut others = Vec::new();
        for entry in fs::read_dir(cache).into_iter().flatten().flatten().filter(|it| it.path() != self.folder) {
            let (name, used) =
                (entry.file_name(), entry.path().join("use.lock").metadata().and_then(|it| it.modified()));
            match name.to_string_lossy() {
                name if name.strip_prefix(SCRATCH).is_some_and(is_name) => {
                    others.push((SystemTime::UNIX_EPOCH, entry.path()))
                }
                name if is_name(&name) => others.extend(used.map(|used| (used, entry.path()))),
                name if name.starts_with(FORMER) => {
                    let moved = entry.metadata().and_then(|it| it.modified());
                    if moved.is_ok_and(|moved| moved.elapsed().is_ok_and(|age| age > WEEK)) {
                        let _ = fs::remove_dir_all(entry.path());
                    }
                }
                _ => {}
            }
        }
        others.sort();
        for (used, folder) in others {
            if used.elapsed().is_ok_and(|idle| idle > STALE) || is_tight() {
                let _ = remove_unused(&folder);
            }
        }
    }

    /// Removes the copy, unless somebody else uses it or it has what the bucket lacks. It must not be used afterwards.
    pub fn remove(&self) {
        let _ = self.in_use.set(FlockOperation::Unlock).and_then(|_| remove_unused(&self.folder));
    }
}

impl Drop for LocalCopy {
    fn drop(&mut self) {
        let _ = self.in_use.0.set_modified(SystemTime::now());
        if self.is_scratch || self.state().is_ok_and(|state| state.store.is_empty()) {
            self.remove();
        }
    }
}

fn is_manifest(file: &str) -> bool {
    file.split('/').skip(2).eq(["manifest"])
}

fn inode(status: std::io::Result<fs::Metadata>) -> Option<u64> {
    status.ok().map(|status| status.ino())
}

fn remove_unused(folder: &Path) -> Result<()> {
    let take = |name| Lock::take(folder, name, FlockOperation::NonBlockingLockExclusive);
    let Some(_opening) = take("open")? else { return Ok(()) };
    let Some(_unused) = take("use")? else { return Ok(()) };
    let is_scratch = folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(SCRATCH));
    if !is_scratch && folder.join("store").exists() {
        let (store, state) = (Store::open(folder.join("store"))?, State::read(folder)?);
        if !state.unsent(&store)?.is_empty() || store.job_record()? != state.record {
            return Ok(());
        }
    }
    // Under this name, whoever comes next finishes the removal.
    let removed = folder.with_file_name(format!("{SCRATCH}{}", new_name()?));
    fs::rename(folder, &removed).and_then(|()| fs::remove_dir_all(&removed)).map_err(at("remove", folder))
}

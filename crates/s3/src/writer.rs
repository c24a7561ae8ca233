//! Being the writer of a store in a bucket.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use gpunap_os::threads::{without_signals, worker};
use gpunap_store::{Result, Store};
use parking_lot::Mutex;
use rustix::fs::FlockOperation;

use crate::bucket::Bucket;
use crate::copy::{LocalCopy, Lock};
use crate::errors::failed;
use crate::head::Head;
use crate::reader::{Source, with_unsent};
use crate::upload::{Uncommitted, Upload};
use crate::{Moved, Purpose, Settings, import, lease};

/// How many renewals fit in a lease.
const RENEWALS: u32 = 6;

/// Holds a store's lease until it is dropped. Write to its [`store`](Self::store) as to any folder, and
/// [`upload`](Self::upload). Other processes of this user on this machine may be its writers at the same time.
pub struct Writer {
    store: Store,
    copy: Arc<LocalCopy>,
    lease: Lease,
    uncommitted: Mutex<Uncommitted>,
    urgent: AtomicU64,
}

struct Lease {
    bucket: Arc<Bucket>,
    holder: String,
    lock: Lock,
    /// The renewals end with it.
    _renewing: mpsc::Sender<()>,
}

impl Writer {
    /// Opens a store, or with `create` makes one below an empty prefix. It waits out the lease of a writer that has died.
    pub fn open(settings: &Settings, create: bool) -> Result<Self> {
        let bucket = Arc::new(Bucket::connect(settings)?);
        let (copy, opening) = LocalCopy::open(settings, false)?;
        let (joins, lock) = (copy.has_writer()?, copy.share("lease")?);
        let head = match Head::find(&bucket).map_err(|error| with_unsent(error, &copy))? {
            Some(found) => {
                found.damage(&bucket).into_iter().for_each(|damage| settings.note(damage.to_string()));
                found.head
            }
            None => if create { Head::create(&bucket) } else { Ok(()) }.and_then(|()| Head::read(&bucket))?.head,
        };
        if joins {
            import::check_current(&bucket, &copy, &head)?;
        } else if copy.state()?.store != head.store {
            copy.reset(settings, &head.store)?;
        }
        let holder = copy.state()?.holder();
        let head = lease::acquire(&bucket, &holder, |_| Ok(()))?;
        let lease = Lease::keep(bucket, holder, lock)?;
        let damage = if joins { Vec::new() } else { import::import(&lease.bucket, &copy, &head)? };
        if !head.snapshots.is_empty() {
            import::mark_damage(&lease.bucket, &copy.store()?, &head)?;
        }
        drop(opening);
        let copy = Arc::new(copy);
        let store = copy.store()?.with_origin(Arc::new(Source::new(settings, copy.clone(), damage, Purpose::Restore)));
        Ok(Self { store, copy, lease, uncommitted: Mutex::default(), urgent: AtomicU64::new(0) })
    }

    /// The local copy.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Makes the bucket hold what the copy holds. After a failure the bucket is whole, and the error says where the
    /// snapshots are that it lacks.
    pub fn upload(&self) -> Result<Moved> {
        let Self { lease: Lease { bucket, .. }, copy, uncommitted, urgent, .. } = self;
        Upload { bucket, copy, uncommitted, urgent }.run().map_err(|error| with_unsent(error, copy))
    }

    /// Has an upload that is under way make way for the newest snapshot, unless it is half done.
    pub fn hurry(&self) {
        self.urgent.store(self.store.ids().unwrap_or_default().pop().unwrap_or(0), Relaxed);
    }

    /// Frees the local data of all snapshots that the bucket has, except the newest.
    pub fn trim(&self) -> Result<()> {
        self.copy.trim(self.store.ids()?.pop().unwrap_or(0), |_| true)
    }

    /// Removes the local copy, unless it is in use or has what the bucket lacks.
    pub fn remove_copy(self) {
        let Self { lease, copy, .. } = self;
        drop(lease);
        copy.remove();
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.lease.bucket.settings
    }
}

impl Lease {
    fn keep(bucket: Arc<Bucket>, holder: String, lock: Lock) -> Result<Self> {
        let (_renewing, ended) = mpsc::channel();
        let lease = Self { bucket: bucket.clone(), holder: holder.clone(), lock, _renewing };
        let renew = move || {
            while ended.recv_timeout(bucket.settings.timeout / RENEWALS) == Err(mpsc::RecvTimeoutError::Timeout) {
                let _ = lease::renew(&bucket, &holder).inspect_err(|error| tracing::info!(%error, "no renewal"));
            }
        };
        without_signals(|| worker().spawn(renew)).map(|_| lease).map_err(failed)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let is_last = self.lock.set(FlockOperation::NonBlockingLockExclusive).unwrap_or(false);
        // A lease that is not given back runs out.
        if is_last && !self.bucket.has_failed() {
            let _ = lease::release(&self.bucket, &self.holder);
        }
    }
}

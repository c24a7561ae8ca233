//! A store that one supervisor has to itself, with the record of its job.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gpunap_protocol::{Failure, Kind, Result};
use gpunap_s3::Sender;
use gpunap_store::{Store, SupervisorLock, Writer};
use serde_json::json;

use super::origin::Origin;
use crate::host::Host;
use crate::snapshot::bucket;
use crate::snapshot::mailbox::random_name;
use crate::snapshot::metadata::Metadata;
use crate::snapshot::open::open_private;
use crate::snapshot::record::{self, Record};
use crate::snapshot::stores::{open_writer, store_failure};

/// See the module.
pub struct Claim {
    pub store: Store,
    pub record: Record,
    /// Set while a warning waits to be taken. That ends a download.
    pub is_warned: Arc<AtomicBool>,
    /// How long to wait for another writer.
    patience: Duration,
    /// For a store in a bucket, of which `store` is the local copy.
    sender: Option<Sender>,
    /// The `keep` of the last pruning, if that had to leave a snapshot that was being read.
    unpruned: Option<usize>,
    _lock: SupervisorLock,
}

impl Claim {
    /// Makes sure that the folder is new or this job's, and can take a snapshot.
    pub fn new(host: &Arc<dyn Host>, folder: &Path, origin: &Origin, patience: Duration) -> Result<Self> {
        let is_warned = Arc::<AtomicBool>::default();
        let settings = bucket::settings(host, folder)?.map(|settings| settings.cancelled_by(is_warned.clone()));
        let remote = settings.map(|it| gpunap_s3::Writer::open(&it, true)).transpose().map_err(store_failure)?;
        if remote.is_none() && Store::open(folder).is_err() {
            drop(open_writer(folder, patience)?);
        }
        let store = remote.as_ref().map_or_else(|| open_private(host, folder), |remote| Ok(remote.store().clone()))?;
        let taken = || Kind::Busy.because(format_args!("another `gpunap run` is using {}", folder.display()));
        let _lock = Store::lock_for_supervisor(store.path()).map_err(store_failure)?.ok_or_else(taken)?;
        let writer = open_writer(store.path(), patience)?;
        let has_snapshots = !store.ids().map_err(store_failure)?.is_empty();
        let found = match Record::of(&store) {
            Err(failure) if failure.kind == Kind::Damaged => {
                return Err(failure.and("if the job has not finished, remove the store's file `job` to continue"));
            }
            Ok(None) => record::newest(&store)?.map(|it| Record { command: it.command, ..Record::default() }),
            found => found?,
        };
        if let Some(found) = &found {
            found.check_ended(&store)?;
            origin.check(found, has_snapshots, folder)?;
        }
        try_writing(&writer).map_err(|failure| failure.during(format_args!("cannot save to {}", folder.display())))?;
        let mut record = found.filter(|_| has_snapshots).unwrap_or_else(|| origin.record());
        if record.token.is_empty() {
            record.token = random_name()?;
        }
        let sender = remote.map(Sender::start).transpose().map_err(store_failure)?;
        Ok(Self { store, record, is_warned, patience, sender, unpruned: None, _lock })
    }

    /// The store's writer. Hold it only while needed, so that `gpunap snapshot` can add to the same store.
    pub fn writer(&self) -> Result<Writer> {
        open_writer(self.store.path(), self.patience)
    }

    /// Makes the record durable.
    pub fn save(&self, writer: &Writer) -> Result<()> {
        writer.set_job_record(&json!(self.record)).map_err(store_failure)
    }

    /// Has a store's bucket brought up to date, without waiting for that.
    pub fn publish(&self) {
        self.sender.iter().for_each(Sender::wake);
    }

    /// Waits until a store's bucket is up to date. The local copy of a job that has finished is then removed.
    pub fn finish(mut self, host: &dyn Host) -> Result<()> {
        let Some(sender) = self.sender.take() else { return Ok(()) };
        let _progress = bucket::progress(host);
        let remote = sender.finish(self.patience).map_err(store_failure)?;
        if let Some(keep) = self.unpruned {
            self.prune(&self.writer()?, keep)?;
            remote.upload().map_err(store_failure)?;
        }
        if self.record.finished {
            remote.remove_copy();
        }
        Ok(())
    }

    /// Brings the history up to date with the snapshots, whoever has taken them. Returns their ids, oldest first.
    pub fn survey(&mut self) -> Result<Vec<u64>> {
        let ids = self.store.ids().map_err(store_failure)?;
        for id in self.record.history.match_up(&ids) {
            // A restore says what is wrong with one that cannot be read.
            let Ok(summary) = self.store.snapshot(id).map(|snapshot| snapshot.summary()) else { continue };
            let Ok(metadata) = Metadata::parse(&summary.metadata) else { continue };

            let processes = metadata.tree.living().map(|it| (it.own_pid, it.name.clone())).collect();
            let age = SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_nanos(summary.unix_time_ns));
            if self.record.history.add(id, processes, metadata.is_covered(), age.unwrap_or_default()) {
                tracing::info!(id, "the snapshot has lost a process, so one before it is spared");
            }
        }
        Ok(ids)
    }

    /// Removes all but the newest `keep` snapshots and those that a restart may need.
    pub fn prune(&mut self, writer: &Writer, keep: usize) -> Result<()> {
        self.survey()?;
        // The record comes first, but on a full disk it is pruning that makes room for it.
        let saved = self.save(writer);
        let spared = self.record.history.spared(keep);
        let pruned = writer.prune_except(keep, &spared).map_err(store_failure)?;
        tracing::info!(?spared, removed = ?pruned.removed, "pruned");
        self.unpruned = (!pruned.in_use.is_empty()).then_some(keep);
        saved.or_else(|_| self.save(writer))
    }

    /// Whether the last snapshot is newer than `before`, and was to end the job.
    pub fn was_stopped(&self, before: Option<u64>) -> bool {
        let id = self.store.ids().unwrap_or_default().pop().filter(|&id| Some(id) > before);
        id.and_then(|id| Metadata::parse(self.store.snapshot(id).ok()?.metadata()).ok()).is_some_and(|it| it.stop)
    }
}

/// Begins a snapshot and gives it up, which shows a file system that is full, read-only or over its quota.
fn try_writing(writer: &Writer) -> Result<()> {
    let pending = writer.begin().map_err(store_failure)?;
    let mut file = File::create(pending.files_dir().join("trial"))?;
    file.write_all(&[1; 64 << 10]).and_then(|()| file.sync_data()).map_err(Failure::from)
}

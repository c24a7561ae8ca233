//! Opening a store and listing what it holds.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use crate::envelope::{self, Kind};
use crate::error::Context;
use crate::layout::{self, Layout};
use crate::{Damage, Error, Origin, Result, Snapshot, Summary, fsutil};

/// A store, open for reading. It holds no lock and needs no permission to write.
#[derive(Clone, Debug)]
pub struct Store {
    pub(crate) layout: Layout,
    /// The path as the caller gave it, made absolute.
    pub(crate) named: PathBuf,
    pub(crate) origin: Option<Arc<dyn Origin>>,
}

/// One line of a store's listing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SnapshotInfo {
    /// The snapshot's number.
    pub id: u64,
    /// Absent if the manifest is damaged or has a newer format.
    pub summary: Option<Summary>,
    /// The manifest's damage, or else what [`Snapshot::quick_check`] finds.
    pub damage: Vec<Damage>,
    /// See [`Snapshot::is_suspect`].
    pub suspect: bool,
    /// The manifest's format version, if this library is too old for it.
    pub newer_version: Option<u32>,
}

impl Store {
    /// Opens an existing store for reading.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let store = Self::locate(dir.as_ref())?;
        store.check_marker()?;
        Ok(store)
    }

    pub(crate) fn locate(dir: &Path) -> Result<Self> {
        let refuse = |reason: &str| Error::NotAStore { path: dir.into(), reason: reason.into() };
        let root = fsutil::unless_missing(fs::canonicalize(dir)).doing("open the store", dir)?;
        let root = root.ok_or_else(|| refuse("there is no such folder"))?;
        if !root.is_dir() {
            return Err(refuse("it is not a folder"));
        }
        Ok(Self { layout: Layout(root), named: std::path::absolute(dir).doing("open the store", dir)?, origin: None })
    }

    /// Whether the marker is whole. Its damage alone does not put the snapshots out of reach.
    pub(crate) fn check_marker(&self) -> Result<bool> {
        let marker = self.layout.join(layout::MARKER);
        let refuse = |reason: &str| Err(Error::NotAStore { path: self.named.clone(), reason: reason.into() });
        if !fsutil::exists(&marker)? {
            return refuse("it has no file named gpunap-store");
        }
        match envelope::read(&marker, Kind::Marker) {
            Ok(_) => Ok(true),
            Err(Error::Damaged(_))
                if [layout::SNAPSHOTS, layout::PACKS].iter().all(|f| self.layout.join(f).is_dir()) =>
            {
                Ok(false)
            }
            Err(Error::Damaged(_)) => refuse("its file gpunap-store is not a store's marker"),
            Err(other) => Err(other),
        }
    }

    /// The store's folder: absolute, without symbolic links.
    pub fn path(&self) -> &Path {
        self.layout.root()
    }

    /// The ids of the committed snapshots, oldest first. No manifest is read.
    pub fn ids(&self) -> Result<Vec<u64>> {
        self.layout.snapshot_ids()
    }

    /// Opens a snapshot, reading its manifest and nothing else.
    pub fn snapshot(&self, id: u64) -> Result<Snapshot> {
        Snapshot::open(&self.layout, id)
    }

    /// Opens the snapshots one at a time, newest first. One that is pruned meanwhile is left out.
    pub fn newest_first(&self) -> Result<impl Iterator<Item = (u64, Result<Snapshot>)> + use<>> {
        let layout = self.layout.clone();
        let opened = self.ids()?.into_iter().rev().map(move |id| (id, Snapshot::open(&layout, id)));
        Ok(opened.filter(|(_, snapshot)| !matches!(snapshot, Err(Error::NoSuchSnapshot { .. }))))
    }

    /// Describes every snapshot, oldest first. It reads the manifests but no data.
    pub fn list(&self) -> Result<Vec<SnapshotInfo>> {
        let mut list = Vec::new();
        for (id, snapshot) in self.newest_first()? {
            let mut info = SnapshotInfo { id, summary: None, damage: Vec::new(), suspect: false, newer_version: None };
            match snapshot {
                Ok(snapshot) => {
                    info.summary = Some(snapshot.summary());
                    info.damage = snapshot.quick_check()?;
                    info.suspect = snapshot.is_suspect()?;
                }
                Err(Error::NewerVersion { version, .. }) => info.newer_version = Some(version),
                Err(error) => info.damage.push(error.into_damage()?),
            }
            list.push(info);
        }
        list.reverse();
        Ok(list)
    }

    /// What [`Writer::set_job_record`](crate::Writer::set_job_record) last stored, if anything.
    pub fn job_record(&self) -> Result<Option<Value>> {
        let path = self.layout.join(layout::JOB);
        if !fsutil::exists(&path)? {
            return Ok(None);
        }
        let parsed = serde_json::from_slice(&envelope::read(&path, Kind::Job)?);
        Ok(Some(parsed.map_err(|cause| Damage::new(&path, format!("the record is not JSON: {cause}")))?))
    }
}

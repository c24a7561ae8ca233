//! A snapshot as files and bytes, for whoever carries it to another place and back.

use std::fmt::Debug;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::envelope::{self, Kind};
use crate::error::Context;
use crate::fsutil::Locked;
use crate::{CHUNK, Error, Result, Snapshot, Store, Writer, fsutil, layout, manifest, scan};

/// The place that a store is a copy of. The copy has every manifest, and files of the right sizes that may lack data.
pub trait Origin: Debug + Send + Sync {
    /// What the user calls it.
    fn name(&self) -> &str;

    /// Opens a snapshot of the copy, and brings what it lacks.
    fn fetch(&self, id: u64) -> Result<Snapshot>;
}

/// A file that a snapshot needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// Its path in the store. Bytes that a snapshot uses never change under one name.
    pub name: String,
    /// Its size.
    pub size: u64,
    /// The bytes that the snapshot uses, in rising order. The rest may be holes.
    pub used: Vec<Range<u64>>,
    /// Whether other snapshots may use it too.
    pub is_shared: bool,
}

/// Keeps readers from opening a snapshot until it is dropped.
#[derive(Debug)]
pub struct Unread {
    _lock: Locked,
}

impl Snapshot {
    /// Its files, the manifest first.
    pub fn parts(&self) -> Result<Vec<Part>> {
        let name = |path: &Path| path.strip_prefix(self.layout.root()).unwrap_or(path).to_string_lossy().into_owned();
        let mut own = vec![self.layout.manifest(self.id())];
        own.extend(self.files().map(|(file, _)| self.files_dir().join(file)));
        own.extend(self.manifest.reflinks().map(|(_, _, number)| self.reflink(number)));
        let mut parts = Vec::new();
        for path in own {
            let (file, size) = fsutil::open(&path)?;
            let bytes = |chunks: Range<u64>| chunks.start * CHUNK as u64..size.min(chunks.end * CHUNK as u64);
            let used = scan::data_ranges(&file, size).reading(&path)?.into_iter().map(bytes).collect();
            parts.push(Part { name: name(&path), size, used, is_shared: false });
        }
        let mut extents = vec![Vec::new(); self.manifest.packs.len()];
        self.manifest.extents().for_each(|at| extents[usize::from(at.segment)].push(at.offset..at.end()));
        for (pack, mut used) in self.manifest.packs.iter().zip(extents) {
            used.sort_unstable_by_key(|range| range.start);
            used.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some());
            used.shrink_to_fit();
            let path = self.layout.pack(pack.id);
            parts.push(Part { name: name(&path), size: fsutil::open(&path)?.1, used, is_shared: true });
        }
        Ok(parts)
    }
}

impl Store {
    /// The same store, as a copy of `origin`.
    pub fn with_origin(self, origin: Arc<dyn Origin>) -> Self {
        Self { origin: Some(origin), ..self }
    }

    /// Whether it has an origin.
    pub fn is_copy(&self) -> bool {
        self.origin.is_some()
    }

    /// What to call it in a message: its origin, or else its folder.
    pub fn name(&self) -> String {
        self.origin.as_ref().map_or_else(|| self.path().display().to_string(), |origin| origin.name().into())
    }

    /// Opens a snapshot whose data is to be read. A copy first gets that from its origin.
    pub fn fetch(&self, id: u64) -> Result<Snapshot> {
        self.origin.as_ref().map_or_else(|| self.snapshot(id), |origin| origin.fetch(id))
    }

    /// A number that tells a snapshot from any other of its id, unless its manifest is gone or has no valid header.
    pub fn stamp(&self, id: u64) -> Result<Option<u64>> {
        let path = self.layout.manifest(id);
        match fsutil::open(&path).and_then(|(file, _)| envelope::read_header(&file, &path, Kind::Manifest)) {
            Ok(header) => Ok(Some(header.checksum)),
            Err(error) => error.into_damage().map(|_| None),
        }
    }

    /// Leaves the mark that a reader would if it found damage in this part.
    pub fn mark_damaged(&self, part: &str) {
        fsutil::leave_mark(&self.mark(part));
    }

    /// Removes that mark, from a part that has been written anew.
    pub fn unmark(&self, part: &str) -> Result<()> {
        fsutil::remove(&self.mark(part))
    }

    fn mark(&self, part: &str) -> PathBuf {
        match part.starts_with(layout::PACKS) {
            true => self.layout.join(part).with_extension(layout::DAMAGED),
            false => self.layout.join(&part.split_inclusive('/').take(2).collect::<String>()).join(layout::DAMAGED),
        }
    }

    /// Keeps readers from a snapshot, unless one has it open.
    pub fn lock_unread(&self, id: u64) -> Result<Option<Unread>> {
        let path = self.layout.manifest(id);
        let file = fsutil::options(true, OFlags::empty()).open(&path).doing("open", &path)?;
        Ok(Locked::exclusive(file, &path)?.map(|lock| Unread { _lock: lock }))
    }

    /// Opens a part for writing, with its size. One that is missing is made of holes.
    pub fn open_part(&self, part: &Part) -> Result<File> {
        create(self.layout.root(), &part.name, part.size)
    }
}

impl Writer {
    /// Adds a snapshot that was taken elsewhere, in one step and in place of any of its id. `write` fills in its
    /// manifest. Its other parts are holes, as far as they are new.
    pub fn import(&self, id: u64, parts: &[Part], write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let (_turn, folder) = (self.take_turn()?, self.layout.snapshot(id));
        let (pending, own) = (folder.with_extension(layout::PENDING), format!("{}/{id}/", layout::SNAPSHOTS));
        fsutil::remove(&pending)?;
        fsutil::create_folder(&pending.join(layout::FILES))?;
        let manifest = create(&pending, layout::MANIFEST, 0)?;
        write(&manifest)?;
        for part in parts {
            match part.name.strip_prefix(&own) {
                Some(name) => create(&pending, name, part.size)?,
                None => self.open_part(part)?,
            };
        }
        manifest.sync_all().doing("sync", &pending)?;
        fsutil::remove(&folder)?;
        fs::rename(&pending, &folder).doing("commit", &pending)
    }
}

fn create(folder: &Path, name: &str, size: u64) -> Result<File> {
    if !manifest::is_path(name) {
        return Err(Error::Invalid(format!("{name:?} cannot be a file of a store")));
    }
    let path = folder.join(name);
    fsutil::create_folder(path.parent().unwrap_or(folder))?;
    let file = fsutil::options(true, OFlags::empty()).create(true).open(&path).doing("create", &path)?;
    if file.metadata().doing("look at", &path)?.len() != size {
        file.set_len(size).doing("write", &path)?;
    }
    Ok(file)
}

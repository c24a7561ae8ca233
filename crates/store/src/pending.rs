//! A snapshot from its beginning to its commit.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, mem};

use gpunap_chunk::{ChunkIndex, Extent, Fingerprint};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use crate::base::Inheritance;
use crate::envelope::{self, Kind};
use crate::error::Context;
use crate::layout::{self, Layout, PackId};
use crate::manifest::{Manifest, PackEntry, SavedFile};
use crate::new_packs::{Filled, NewPacks};
use crate::writer::{self, Turn};
use crate::{Base, Damage, Error, Result, Sizes, Writer, files, fsutil};

/// A snapshot that is being written. Dropping it removes its files.
///
/// Give it the job's GPU memory with [`write_buffers`](Self::write_buffers) and the job's files with
/// [`add_file`](Self::add_file), put CRIU's images into [`files_dir`](Self::files_dir), and [`commit`](Self::commit).
/// Until then, any number of threads may work on it.
#[derive(Debug)]
pub struct Pending {
    id: u64,
    unix_time_ns: u64,
    pub(crate) folder: PathBuf,
    files_dir: PathBuf,
    pub(crate) base: Option<Inheritance>,
    pub(crate) buffers: Mutex<BTreeMap<u32, ChunkIndex>>,
    pub(crate) buffer_packs: NewPacks,
    pub(crate) saved_files: Mutex<BTreeMap<String, SavedFile>>,
    pub(crate) file_packs: NewPacks,
    /// The chunks of saved files that need not be written again.
    pub(crate) file_chunks: Mutex<HashMap<Fingerprint, Extent>>,
    pub(crate) next_reflink: AtomicU32,
    /// Declared last, so that the packs are closed before they are removed.
    cleanup: Cleanup,
}

#[derive(Debug)]
struct Cleanup(Turn);

/// The outcome of a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Committed {
    /// The new snapshot's id.
    pub id: u64,
    /// The snapshot that it was compared with.
    pub base: Option<u64>,
    /// The bytes written, reused and left out as zeros.
    pub sizes: Sizes,
}

impl Writer {
    /// Starts a snapshot on [`Base::Newest`].
    pub fn begin(&self) -> Result<Pending> {
        self.begin_on(Base::Newest)
    }

    /// Starts a snapshot. This reads the base's manifest, so call it before stopping the job.
    pub fn begin_on(&self, base: Base) -> Result<Pending> {
        let (turn, layout) = (self.take_turn()?, &self.layout);
        let id = writer::remove_uncommitted(layout)?.checked_add(1);
        let id =
            id.ok_or_else(|| Error::Invalid(format!("{} has run out of snapshot ids", layout.root().display())))?;
        let base = Inheritance::choose(self, base, turn.0.punches_holes)?;
        let folder = layout.snapshot(id).with_extension(layout::PENDING);
        let pending = Pending {
            id,
            unix_time_ns: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
            files_dir: folder.join(layout::FILES),
            folder,
            buffers: Mutex::default(),
            buffer_packs: NewPacks::for_buffers(layout, id),
            saved_files: Mutex::default(),
            file_packs: NewPacks::for_files(layout, id),
            file_chunks: Mutex::new(base.iter().flat_map(Inheritance::file_chunks).collect()),
            next_reflink: AtomicU32::new(0),
            base,
            cleanup: Cleanup(turn),
        };
        fsutil::create_folder(&pending.files_dir)?;
        Ok(pending)
    }
}

impl Pending {
    /// The id that the snapshot will have.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The id and the metadata of the snapshot that this one builds on.
    pub fn base(&self) -> Option<(u64, &Value)> {
        self.base.as_ref().map(|base| (base.manifest.id, &base.manifest.metadata))
    }

    /// The staging folder, empty at first. The regular files in it at the commit, at any depth, become the snapshot's.
    pub fn files_dir(&self) -> &Path {
        &self.files_dir
    }

    /// Makes the snapshot durable, then visible, in one atomic step. Whatever fails, earlier snapshots stay whole.
    pub fn commit(mut self, metadata: Value) -> Result<Committed> {
        let mut manifest = Manifest {
            id: self.id,
            unix_time_ns: self.unix_time_ns,
            metadata,
            files: files::seal(&self.files_dir)?,
            packs: Vec::new(),
            buffers: mem::take(self.buffers.get_mut()),
            saved_files: mem::take(self.saved_files.get_mut()),
        };
        files::seal_reflinks(&self.folder, &mut manifest.saved_files)?;
        self.finish_packs(&mut manifest)?;
        envelope::write(&self.folder.join(layout::MANIFEST), Kind::Manifest, &manifest.encode()?)?;
        let layout = self.layout();
        fsutil::sync(&self.folder)?;
        fsutil::sync(&layout.join(layout::PACKS))?;
        // A reader may have found damage in the base since this snapshot began.
        for pack in &manifest.packs {
            let path = layout.pack(pack.id);
            fsutil::expect_size(&path, pack.size)?;
            if fsutil::exists(&layout.damage_mark(pack.id))? {
                return Err(
                    Damage::new(&path, "the new snapshot would have reused this damaged pack; take another").into()
                );
            }
        }
        writer::upgrade_marker(layout)?;
        fs::rename(&self.folder, layout.snapshot(self.id)).doing("commit", &self.folder)?;
        fsutil::sync(&layout.join(layout::SNAPSHOTS))?;
        Ok(Committed { id: self.id, base: self.base().map(|(id, _)| id), sizes: manifest.sizes() })
    }

    /// Syncs the new packs, fills in their chunks' checksums, and lists and numbers the packs that are used.
    fn finish_packs(&self, manifest: &mut Manifest) -> Result<()> {
        let mut filled = self.buffer_packs.finish()?;
        filled.extend(self.file_packs.finish()?);
        let entry = |(number, filled): (u32, &Filled)| PackEntry {
            id: PackId { snapshot: self.id, number },
            size: filled.size,
        };
        let mut candidates: Vec<_> = (0..).zip(&filled).map(entry).collect();
        candidates.extend(self.base.iter().flat_map(|base| &base.manifest.packs));
        let (mut used, mut numbers) = (Vec::new(), vec![None; candidates.len()]);
        for at in manifest.extents_mut() {
            let index = usize::from(at.segment);
            if let Some(pack) = filled.get(index) {
                let unwritten = || Error::Invalid("cannot commit: not every chunk was written".into());
                at.checksum = pack.checksum(at).ok_or_else(unwritten)?;
            }
            at.segment = *numbers[index].get_or_insert_with(|| {
                used.push(candidates[index]);
                used.len() as u16 - 1
            });
        }
        manifest.packs = used;
        Ok(())
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.cleanup.0.0.store.layout
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        // After a commit this finds nothing. What it fails to remove, the next snapshot's beginning does.
        let _ = writer::remove_uncommitted(&self.0.0.store.layout);
    }
}

//! The names of the files in a store.

use std::path::{Path, PathBuf};

use crate::{Result, fsutil};

pub const MARKER: &str = "gpunap-store";
pub const LOCK: &str = "gpunap-store.lock";
pub const SUPERVISOR_LOCK: &str = "supervisor.lock";
pub const JOB: &str = "job";
pub const SNAPSHOTS: &str = "snapshots";
pub const PACKS: &str = "packs";
pub const MANIFEST: &str = "manifest";
pub const FILES: &str = "files";
/// How the name of a reflinked saved file starts, in its snapshot's folder.
pub const REFLINK: &str = "reflink-";
/// A folder in which a restore keeps what it has replaced. It is no part of any snapshot.
pub const REPLACED: &str = "replaced";
/// An empty file that a reader leaves: by this name in a snapshot's folder, with this extension beside a pack.
pub const DAMAGED: &str = "damaged";
/// The extension of a file that is about to replace another.
pub const NEW: &str = "new";
/// The extension of a snapshot's folder before its commit.
pub const PENDING: &str = "pending";
/// The extension of a snapshot's folder while it is pruned.
pub const REMOVED: &str = "removed";
/// The file system's own folder, found in a store that is a mount point.
pub const LOST_AND_FOUND: &str = "lost+found";

/// Names a pack by the snapshot that wrote it and its number among that snapshot's packs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackId {
    pub snapshot: u64,
    pub number: u32,
}

/// The folder of a store, as an absolute path without symbolic links.
#[derive(Clone, Debug)]
pub struct Layout(pub PathBuf);

impl Layout {
    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn snapshot(&self, id: u64) -> PathBuf {
        self.join(SNAPSHOTS).join(id.to_string())
    }

    pub fn manifest(&self, id: u64) -> PathBuf {
        self.snapshot(id).join(MANIFEST)
    }

    pub fn pack(&self, pack: PackId) -> PathBuf {
        self.join(PACKS).join(format!("{}-{}.pack", pack.snapshot, pack.number))
    }

    pub fn damage_mark(&self, pack: PackId) -> PathBuf {
        self.pack(pack).with_extension(DAMAGED)
    }

    /// The ids of the committed snapshots, oldest first.
    pub fn snapshot_ids(&self) -> Result<Vec<u64>> {
        let mut ids: Vec<u64> = fsutil::names(&self.join(SNAPSHOTS))?.iter().filter_map(|name| number(name)).collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// The snapshot folders that have the extension [`PENDING`] or [`REMOVED`], as asked.
    pub fn unfinished(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let folder = self.join(SNAPSHOTS);
        let matches =
            |name: &String| name.split_once('.').is_some_and(|(id, e)| e == extension && number(id).is_some());
        Ok(fsutil::names(&folder)?.into_iter().filter(matches).map(|name| folder.join(name)).collect())
    }

    /// Whether `path` is one of the folders that [`unfinished`](Self::unfinished) finds.
    pub fn is_unfinished(&self, path: &Path) -> bool {
        path.parent() == Some(&self.join(SNAPSHOTS)) && path.extension().is_some_and(|e| e == PENDING || e == REMOVED)
    }

    /// Every pack that has a file or a damage mark.
    pub fn pack_ids(&self) -> Result<Vec<PackId>> {
        let parse = |name: &String| {
            let (stem, _) = name.split_once('.').filter(|(_, extension)| ["pack", DAMAGED].contains(extension))?;
            let (snapshot, index) = stem.split_once('-')?;
            Some(PackId { snapshot: number(snapshot)?, number: number(index)?.try_into().ok()? })
        };
        let mut packs: Vec<_> = fsutil::names(&self.join(PACKS))?.iter().filter_map(parse).collect();
        packs.sort_unstable_by_key(|pack| (pack.snapshot, pack.number));
        packs.dedup();
        Ok(packs)
    }

    pub fn remove_pack(&self, pack: PackId) -> Result<()> {
        fsutil::remove(&self.pack(pack))?;
        fsutil::remove(&self.damage_mark(pack))
    }
}

/// A reflinked saved file of the snapshot in `folder`.
pub fn reflink(folder: &Path, number: u32) -> PathBuf {
    folder.join(format!("{REFLINK}{number}"))
}

/// Parses a number in its one spelling, so that no two names mean the same snapshot.
fn number(text: &str) -> Option<u64> {
    text.parse().ok().filter(|value: &u64| value.to_string() == text)
}

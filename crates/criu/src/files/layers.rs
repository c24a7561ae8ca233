//! Decides which folders a replica has to itself. Nothing is mounted here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use gpunap_os::namespace::is_rootless;
use rustix::fs::{Access, access};

use super::change::{Action, Changes};
use super::names::{adopt, parent};
use super::places::{Exempt, REPLICA_MARK, SHARED_MEMORY};
use crate::error::{Context, Error, Result};
use crate::images::{self, Files, Kind, regular};
use crate::tree::Tree;
use crate::{sockets, survey};

/// The largest file that is copied into a folder that is rebuilt.
const SMALL: u64 = 1 << 20;

/// What a replica has at a path, and below it as far as no other layer says otherwise.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    /// The machine's folder under one of its own, which takes all that is written.
    Overlay,
    /// A file or folder of its own.
    Own,
    /// A new tmpfs.
    Memory,
    /// The machine's.
    Shared,
}

/// What a replica sees in place of the machine's files.
#[derive(Default)]
pub(crate) struct Layers {
    pub(super) at: BTreeMap<PathBuf, Layer>,
    /// The folders in which the job is known to write.
    pub(super) folders: BTreeSet<PathBuf>,
    /// The small files and the links in folders that are rebuilt.
    pub(super) copied: Vec<PathBuf>,
    /// The paths that the job or its restore will create.
    created: BTreeSet<PathBuf>,
    mounts: BTreeSet<PathBuf>,
}

fn existing(path: &Path) -> &Path {
    path.ancestors().find(|above| above.is_dir()).unwrap_or(path)
}

/// The folders in which the job works, or has a written file, a lock or a socket, and the temporary ones.
fn wanted(tree: &Tree, files: &Files, changes: &Changes, created: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let of_entry = |(_, entry)| {
        let path = images::path_in(&entry, regular::NAME);
        if images::is_folder(&entry) { Some(path) } else { images::is_written(&entry).then(|| parent(&path).into()) }
    };
    let around = created.iter().chain(tree.locks.iter().map(|lock| &lock.path)).map(|path| parent(path).into());
    let temporary = ["/tmp".into(), "/var/tmp".into(), std::env::temp_dir()].map(|it: PathBuf| it.canonicalize());
    let all = files.of(Kind::Regular).filter_map(of_entry).chain(around).chain(temporary.into_iter().flatten());
    let is_device = |path: &Path| path.starts_with("/dev") && !path.starts_with(SHARED_MEMORY);
    let all = all.chain(changes.folders.iter().map(|node| node.path.clone()));
    all.filter(|path| path.is_absolute() && !survey::is_kernels(path) && !is_device(path)).collect()
}

impl Layers {
    /// It changes nothing, apart from making missing folders at the top, where there can be no layer.
    pub fn plan(tree: &Tree, files: &Files, changes: &Changes, exempt: &Exempt) -> Result<Self> {
        for node in changes.folders.iter().filter(|node| parent(&node.path) == Path::new("/")) {
            let made = fs::create_dir_all(&node.path).and_then(|()| adopt(&File::open(&node.path)?, node, None));
            made.cannot(|| format!("create the folder {}", node.path.display()))?;
        }
        let mounts = procfs::process::Process::myself().and_then(|own| own.mountinfo()).map_err(io::Error::other);
        let mounts = mounts.cannot(|| "list the mounts".into())?.into_iter().map(|mount| mount.mount_point).collect();
        let sockets: Vec<PathBuf> = sockets::unix_paths(files).filter(|path| path.is_absolute()).collect();
        let created = changes.each().map(|change| change.node.path.clone()).chain(sockets.clone()).collect();
        let mut layers = Self { mounts, created, ..Self::default() };
        layers.folders.extend(wanted(tree, files, changes, &layers.created));
        layers.folders.retain(|folder| folder.parent().is_some() && !exempt.holds(folder));

        // The folders in shared memory may hold anything, such as this very store.
        let folders = fs::read_dir(SHARED_MEMORY).into_iter().flatten().flatten();
        let folders = folders.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path());
        let inputs = tree.files.iter().map(|file| file.path().to_owned());
        let inputs = inputs.filter(|path| parent(path) == Path::new(SHARED_MEMORY) && !layers.created.contains(path));
        let shared: Vec<PathBuf> = folders.chain(inputs).collect();
        layers.at.extend(shared.into_iter().map(|path| (path, Layer::Shared)));
        layers.at.insert(SHARED_MEMORY.into(), Layer::Memory);
        for folder in layers.folders.iter().map(|folder| existing(folder).to_owned()).collect::<BTreeSet<_>>() {
            if layers.over(&folder) == Layer::Shared {
                layers.cover(&folder);
            }
        }
        layers.at.retain(|path, _| !exempt.holds(path));
        let in_memory = fs::read_dir(SHARED_MEMORY).into_iter().flatten().flatten().map(|it| it.path());
        let left = in_memory.filter(|path| exempt.holds(path)).chain(exempt.paths().iter().cloned());
        layers.at.extend(left.map(|path| (path, Layer::Shared)));
        // The mark is the replica's alone, whatever is left and whatever anybody has put there on the machine.
        layers.at.insert(SHARED_MEMORY.into(), Layer::Memory);
        layers.at.retain(|path, _| !path.starts_with(REPLICA_MARK));

        let refuse = |path: &Path| {
            let (path, folder) = (path.display(), parent(path).display());
            Err(Error::Files(format!("a replica cannot have its own {path}, since it shares {folder}")))
        };
        if let Some(path) = sockets.iter().find(|path| layers.over(path) == Layer::Shared) {
            return refuse(path);
        }
        for change in changes.each() {
            let path = &change.node.path;
            match change.action {
                _ if layers.over(path) != Layer::Shared => {}
                Action::Create(_) if path.exists() => _ = layers.at.insert(path.clone(), Layer::Own),
                _ => return refuse(path),
            }
        }
        Ok(layers)
    }

    /// The layer in which a path lies.
    pub(super) fn over(&self, path: &Path) -> Layer {
        path.ancestors().find_map(|above| self.at.get(above).copied()).unwrap_or(Layer::Shared)
    }

    /// Lets the replica see the machine's folder at a path.
    pub fn share(&mut self, path: &Path) {
        self.at.insert(path.into(), Layer::Shared);
    }

    fn cover(&mut self, folder: &Path) {
        let below = self.mounts.iter().filter(|mount| mount.starts_with(folder) && *mount != folder);
        let below: Vec<PathBuf> = below.cloned().collect();
        if below.is_empty() || !is_rootless() {
            self.at.insert(folder.into(), Layer::Overlay);
            return below.into_iter().for_each(|mount| _ = self.at.entry(mount).or_insert(Layer::Shared));
        }
        // Only root may lay an overlay over mounts, which it hides. So the folder is rebuilt, entry by entry.
        self.at.insert(folder.into(), Layer::Own);
        self.folders.insert(folder.into());
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let (path, Ok(file)) = (entry.path(), entry.metadata()) else { continue };
            let may_change = !self.mounts.contains(&path) && access(&path, Access::READ_OK | Access::WRITE_OK).is_ok();
            match file.file_type() {
                _ if self.created.contains(&path) => {}
                kind if kind.is_dir() && may_change => self.cover(&path),
                kind if kind.is_symlink() || kind.is_file() && may_change && file.len() <= SMALL => {
                    self.copied.push(path)
                }
                _ => _ = self.at.insert(path, Layer::Shared),
            }
        }
    }
}

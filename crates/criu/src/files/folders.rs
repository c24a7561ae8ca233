//! The folders on the way to what the job uses, which may be gone or renamed at a restore.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::change::{Action, Changes, Group, Source};
use super::places::Temporary;
use crate::error::{Error, Result};
use crate::images::{self, Files, Kind, regular};
use crate::proc::View;
use crate::tree::{Folder, Identity, Node, Role, Tree};
use crate::{sockets, survey, watches};

/// The most that is copied back from a renamed folder.
const LARGEST_RENAMED: u64 = 4 << 30;

/// The folders that the images name: those that are open, watched or worked in, and those around files and sockets.
pub(crate) fn used(files: &Files, except: &[u64]) -> BTreeSet<PathBuf> {
    let entries = files.of(Kind::Regular).filter(|(id, _)| !except.contains(id));
    let paths = entries.map(|(_, entry)| images::path_in(&entry, regular::NAME));
    let paths = paths.chain(sockets::unix_paths(files)).chain(watches::paths(files));
    paths.filter(|path| path.is_absolute() && !survey::is_kernels(path)).collect()
}

fn with_ancestors(paths: &BTreeSet<PathBuf>) -> BTreeSet<&Path> {
    paths.iter().flat_map(|path| path.ancestors()).collect()
}

/// Those of these paths and their ancestors that are folders, parents first.
pub(crate) fn record(paths: BTreeSet<PathBuf>, temporary: &Temporary, view: &View) -> Vec<Folder> {
    let is_folder = |path| Some((path, fs::symlink_metadata(view.at(path)).ok().filter(Metadata::is_dir)?));
    let found: BTreeMap<&Path, Metadata> = with_ancestors(&paths).into_iter().filter_map(is_folder).collect();
    let describe = |(&path, folder): (&&Path, &Metadata)| {
        let mount = found.get(path.parent()?)?.dev() != folder.dev() && !temporary.holds(path);
        Some(Folder { node: Node::new(path.to_owned(), folder), identity: Some(Identity::of(folder)), mount })
    };
    found.iter().filter_map(describe).collect()
}

/// Adds the folders that are missing on the way to `paths` and to the changes' files.
pub(crate) fn plan_missing(
    tree: &Tree,
    mut paths: BTreeSet<PathBuf>,
    changes: &mut Changes,
    notes: &mut Vec<String>,
) -> Result<()> {
    let created = changes.each().map(|change| &change.node);
    paths.extend(created.chain(changes.private.iter().map(|file| &file.node)).map(|node| node.path.clone()));
    let needed = with_ancestors(&paths);
    let mut missing: BTreeMap<PathBuf, Node> =
        changes.folders.drain(..).map(|node| (node.path.clone(), node)).collect();
    let written = tree.files.iter().filter(|file| file.role.is_written());
    let (written_in, mut renamed) =
        (written.filter_map(|file| file.path().parent()).collect::<HashSet<_>>(), Vec::new());
    for folder in tree.directories.iter().filter(|folder| needed.contains(&*folder.node.path)) {
        let Folder { node, mount, .. } = folder;
        let (path, shown) = (&node.path, node.path.display());
        if *mount && is_unmounted(path) {
            return Err(Error::Files(format!(
                "the job's files were on a file system at {shown}, which is not mounted; mount it, or put any file \
                 into that folder to restore there"
            )));
        }
        if fs::symlink_metadata(path).is_err() {
            missing.insert(path.clone(), node.clone());
            renamed.extend(new_name(folder).map(|_| path));
            if written_in.contains(&**path) && !renamed.iter().any(|above| path.starts_with(above)) {
                notes.push(format!(
                    "{shown} is gone; the job goes on in a new one, with only the files that it had open"
                ));
            }
        } else if !path.is_dir() {
            return Err(Error::Files(format!(
                "{shown} was a folder of the job, and is something else now; move it away"
            )));
        }
    }
    changes.folders = missing.into_values().collect();
    Ok(())
}

pub(super) fn is_unmounted(path: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).ok().map(|folder| folder.dev());
    device(path).is_none_or(|own| Some(own) == path.parent().and_then(device))
        && fs::read_dir(path).into_iter().flatten().next().is_none()
}

/// Copies back what the job had finished in a folder that it was still filling, and has renamed since.
///
/// A checkpoint is often written so. Its open file comes back under the old name, and would be all that the folder has.
pub(crate) fn plan_renamed(tree: &Tree, files: &Files, changes: &mut Changes, notes: &mut Vec<String>) {
    let held = files.of(Kind::Regular).filter(|(_, entry)| images::is_folder(entry));
    let worked_in: BTreeSet<PathBuf> = held.map(|(_, entry)| images::path_in(&entry, regular::NAME)).collect();
    let written =
        tree.files.iter().filter(|file| file.role.is_written() && !matches!(file.role, Role::Log { append: true, .. }));
    let written: BTreeSet<PathBuf> = written.map(|file| file.node.path.clone()).collect();
    let (filled, worked_in) = (with_ancestors(&written), with_ancestors(&worked_in));
    let open: HashSet<&Path> = tree.files.iter().map(|file| file.path()).collect();
    for folder in tree.directories.iter().filter(|folder| filled.contains(&*folder.node.path)) {
        let Some(renamed) = new_name(folder) else { continue };
        let (old, new) = (folder.node.path.display(), renamed.display());
        let mut closed = Vec::new();
        list_closed(&renamed, &folder.node.path, tree.frozen, &mut closed);
        closed.retain(|(_, to, _)| !open.contains(&**to) && fs::symlink_metadata(to).is_err());
        // A folder in which the job works is the user's, and can hold anything.
        if worked_in.contains(&*folder.node.path)
            || closed.iter().map(|(.., file)| file.size()).sum::<u64>() > LARGEST_RENAMED
        {
            notes.push(format!(
                "{old} has been renamed {new}; the job goes on in {old}, with only the files that it had open"
            ));
            continue;
        }
        notes.push(format!("{old} has been renamed {new}, which stays; the job goes on in a copy under the old name"));
        for (from, to, file) in closed {
            let node = Node::new(to, &file);
            let source = match fs::read_link(&from) {
                Ok(target) => Source::SymbolicLink(target),
                Err(_) if file.is_file() => Source::Prefix(from, file.size()),
                Err(_) => {
                    changes.folders.extend(file.is_dir().then_some(node));
                    continue;
                }
            };
            changes.groups.push(Group::of_one(node, Some(Identity::of(&file).modified), Action::Create(source)));
        }
    }
}

/// Where a folder is now, if that is beside its old place.
fn new_name(folder: &Folder) -> Option<PathBuf> {
    let identity = folder.identity.filter(|identity| identity.born.is_some())?;
    let is_it =
        |path: &Path| fs::symlink_metadata(path).is_ok_and(|found| Identity::of(&found).is_same_file(&identity));
    let parent = folder.node.path.parent().filter(|_| !is_it(&folder.node.path))?;
    let candidates = fs::read_dir(parent).ok()?.flatten().filter(|entry| entry.ino() == identity.inode);
    candidates.map(|entry| entry.path()).find(|path| is_it(path))
}

/// What lies below `from` as it did at the time `frozen`, each with its place below `to`.
fn list_closed(from: &Path, to: &Path, frozen: i64, found: &mut Vec<(PathBuf, PathBuf, Metadata)>) {
    for entry in fs::read_dir(from).into_iter().flatten().flatten() {
        let (from, to, Ok(file)) = (entry.path(), to.join(entry.file_name()), entry.metadata()) else { continue };
        let identity = Identity::of(&file);
        if identity.born.is_some_and(|born| born <= frozen) && (file.is_dir() || identity.modified <= frozen) {
            if file.is_dir() {
                list_closed(&from, &to, frozen, found);
            }
            found.push((from, to, file));
        }
    }
}

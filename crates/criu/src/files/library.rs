//! gpunap's own libraries, which every snapshot holds and which must keep their names.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::change::{Action, Changes, Group};
use super::compare::{modified, present};
use super::contents::Contents;
use super::folders::is_unmounted;
use crate::error::Result;
use crate::tree::{JobFile, Node, Tree};

/// Whether this is the preload or the simulated driver. The real driver's file is named by its version.
pub(crate) fn is_own(path: &Path) -> bool {
    path.file_name()
        .and_then(|name| name.to_str())
        .is_some_and(|it| it.starts_with("libgpunap") || it == "libcuda.so.1")
}

/// Sees to it that the job finds a saved library. Returns its new path, unless it is or will be at its old one.
///
/// The old one is better, as `LD_PRELOAD` names it for the programs that the job starts. Otherwise it goes into `spare`.
pub(crate) fn plan<'a>(
    file: &'a JobFile,
    tree: &Tree,
    contents: &Contents,
    spare: &Path,
    changes: &mut Changes<'a>,
) -> Result<Option<PathBuf>> {
    check_owners(file, tree)?;
    let is_at = |path: &Path| match present(path) {
        Ok(Some(now)) => Ok(Some(contents.equals_saved_at(file, path, &now).unwrap_or(false))),
        Ok(None) => Ok(None),
        Err(_) => Ok(Some(false)),
    };
    let mut create = |node: Node| {
        let action = Action::Create(contents.source(file)?);
        changes.groups.push(Group::of_one(node, modified(file), action));
        Ok(())
    };
    match is_at(file.path())? {
        Some(true) => return Ok(None),
        None if can_create(file.path(), tree) => return create(file.node.clone()).map(|()| None),
        _ => {}
    }
    let name = file.path().file_name().unwrap_or_default();
    let key = xxhash_rust::xxh3::xxh3_64(format!("{:?}", (file.path(), file.size, file.sample)).as_bytes());
    let folders = (0u64..).map(|number| spare.join(format!("{:016x}", key.wrapping_add(number))));
    for folder in folders.take(8) {
        let path = folder.join(name);
        match is_at(&path)? {
            Some(false) => continue,
            Some(true) => {}
            None => {
                let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
                // Not the recorded mode, whose set-id bits would give the job this user's rights.
                create(Node { path: path.clone(), mode: 0o500, uid, gid })?;
                changes.folders.extend((!folder.exists()).then_some(Node { path: folder, mode: 0o700, uid, gid }));
            }
        }
        return Ok(Some(path));
    }
    Err(crate::Error::Files(format!("there is no place for the job's library in {}", spare.display())))
}

/// Refuses an old path that a stranger has taken, since the job and the programs that it starts would run their code.
fn check_owners(file: &JobFile, tree: &Tree) -> Result<()> {
    let recorded = |path: &Path| tree.directories.iter().find(|it| it.node.path == path).map(|it| it.node.uid);
    let known = [0, rustix::process::geteuid().as_raw(), file.node.uid];
    let mut owners = file.path().ancestors().filter_map(|path| Some((path, path.symlink_metadata().ok()?.uid())));
    owners.find(|&(path, owner)| !known.contains(&owner) && recorded(path) != Some(owner)).map_or(
        Ok(()),
        |(path, owner)| {
            Err(crate::Error::Files(format!(
                "the job loads its library from {}, but {} now belongs to user {owner}; have that moved away",
                file.path().display(),
                path.display()
            )))
        },
    )
}

fn can_create(path: &Path, tree: &Tree) -> bool {
    let existing = path.ancestors().find(|above| above.symlink_metadata().is_ok()).unwrap_or(path);
    let mut mounts = tree.directories.iter().filter(|folder| folder.mount && path.starts_with(&folder.node.path));
    existing.is_dir()
        && rustix::fs::access(existing, Access::WRITE_OK).is_ok()
        && !mounts.any(|folder| is_unmounted(&folder.node.path))
}

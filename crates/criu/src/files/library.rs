//! gpunap's own libraries, which every snapshot holds and which must keep their names.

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
                create(Node { path: path.clone(), uid, gid, ..file.node })?;
                changes.folders.extend((!folder.exists()).then_some(Node { path: folder, mode: 0o700, uid, gid }));
            }
        }
        return Ok(Some(path));
    }
    Err(crate::Error::Files(format!("there is no place for the job's library in {}", spare.display())))
}

fn can_create(path: &Path, tree: &Tree) -> bool {
    let existing = path.ancestors().find(|above| above.symlink_metadata().is_ok()).unwrap_or(path);
    let mut mounts = tree.directories.iter().filter(|folder| folder.mount && path.starts_with(&folder.node.path));
    existing.is_dir()
        && rustix::fs::access(existing, Access::WRITE_OK).is_ok()
        && !mounts.any(|folder| is_unmounted(&folder.node.path))
}

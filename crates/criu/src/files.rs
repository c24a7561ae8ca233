//! Puts the job's files into the state that its processes expect, without destroying anything.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use crate::error::{Context, Result, checked};
use crate::images::{Files, Image, Kind, regular, remap};
use crate::logs;
use crate::save::{SHARED_MEMORY, copy_sparse};
use crate::streams::Redirection;
use crate::tree::{KeptFile, Node, Role, Tree, copy_name};

/// The ending of a file that holds what a restore had to move out of the way.
pub(crate) const SET_ASIDE: &str = "after-snapshot";

/// The outcome of [`put_back`].
#[derive(Default)]
pub(crate) struct PutBack {
    /// What the user should know.
    pub notes: Vec<String>,
    /// Names that exist only until CRIU has opened them.
    passing_names: Vec<PathBuf>,
}

impl Drop for PutBack {
    fn drop(&mut self) {
        for path in &self.passing_names {
            let _ = fs::remove_file(path);
        }
    }
}

/// Prepares the file system, and edits `files` and `remaps` to match it.
pub(crate) fn put_back(
    tree: &Tree,
    images: &Path,
    files: &mut Files,
    remaps: &mut Image,
    redirection: &Redirection,
) -> Result<PutBack> {
    for directory in &tree.directories {
        match DirBuilder::new().mode(0o700).create(&directory.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created.and_then(|()| adopt(&File::open(&directory.path)?, directory)),
        }
        .cannot(|| format!("create the directory {}", directory.path.display()))?;
    }
    let mut outcome = PutBack::default();
    for file in &tree.files {
        // CRIU's links lasted only as long as the dump.
        remaps.entries.retain(|remap| !file.ids.contains(&remap.number(remap::ID)));
        if file.ids.iter().all(|id| redirection.abandoned.contains(id)) {
            continue;
        }
        let copy = file.copy.map(|number| images.join(copy_name(number)));
        let stream = redirection.shared.iter().find(|(id, _)| file.ids.contains(id)).map(|(_, stream)| stream);
        let mut path = file.node.path.clone();
        let mut starts_empty = false;
        match file.role {
            Role::Log { .. } => {
                logs::rewind(file, copy.as_deref(), stream, &mut outcome.notes).map(|lost| starts_empty = lost)
            }
            _ => outcome.put_back_one(file, copy.as_deref()).map(|opened_as| path = opened_as),
        }
        .cannot(|| format!("put back {}", file.node.path.display()))?;
        files.edit(Kind::Regular, &file.ids, |entry| {
            entry.set_bytes(regular::NAME, path.as_os_str().as_bytes());
            if matches!(file.role, Role::Log { .. } | Role::Data) {
                [regular::SIZE, regular::BUILD_ID, regular::MODE].into_iter().for_each(|field| entry.remove(field));
            }
            if starts_empty {
                entry.set(regular::POSITION, 0);
            }
        });
    }
    Ok(outcome)
}

impl PutBack {
    /// Returns the path by which CRIU is to open the file.
    fn put_back_one(&mut self, file: &KeptFile, copy: Option<&Path>) -> io::Result<PathBuf> {
        let (node, path) = (&file.node, &file.node.path);
        let present = fs::symlink_metadata(path);
        let Some(copy) = copy else {
            match (file.role, present) {
                (Role::Fifo, Err(_)) => make_fifo(node)?,
                (_, Err(error)) => return Err(error),
                (Role::Data, Ok(present)) if present.size() != file.size => {
                    self.notes
                        .push(format!("{} has changed since the snapshot and is not rolled back", path.display()));
                }
                _ => {}
            }
            return Ok(path.clone());
        };
        let source = File::open(copy)?;
        match file.role {
            Role::Nameless => return self.private_copy(file, &source),
            _ if present.is_err() => {}
            // A new file even if it is the same now: processes that still use the old one must not write to ours.
            Role::Memory if path.starts_with(SHARED_MEMORY) => {}
            _ if same_contents(path, copy)? => return Ok(path.clone()),
            Role::Input => return self.private_copy(file, &source),
            _ => set_aside(path, &mut self.notes)?,
        }
        install(node, Some((&source, file.size)))?;
        Ok(path.clone())
    }

    fn private_copy(&mut self, file: &KeptFile, source: &File) -> io::Result<PathBuf> {
        let path = write_beside(&file.node, Some((source, file.size)))?;
        self.passing_names.push(path.clone());
        Ok(path)
    }
}

fn adopt(file: &File, node: &Node) -> io::Result<()> {
    let present = file.metadata()?;
    if (present.uid(), present.gid()) != (node.uid, node.gid) {
        fchown(file, Some(node.uid), Some(node.gid))?;
    }
    file.set_permissions(Permissions::from_mode(node.mode))
}

fn make_fifo(node: &Node) -> io::Result<()> {
    let path = std::ffi::CString::new(node.path.as_os_str().as_bytes())?;
    // SAFETY: `path` is a terminated string.
    checked(unsafe { libc::mkfifo(path.as_ptr(), node.mode) })?;
    lchown(&node.path, Some(node.uid), Some(node.gid))
}

/// Creates `PATH.ENDING`, or `PATH.ENDING.2` and so on if that exists.
pub(crate) fn create_beside(path: &Path, ending: &str) -> io::Result<(PathBuf, File)> {
    let mut number = 1;
    loop {
        let mut name = path.as_os_str().to_owned();
        name.push(if number == 1 { format!(".{ending}") } else { format!(".{ending}.{number}") });
        match File::options().write(true).create_new(true).mode(0o600).open(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            created => return created.map(|file| (name.into(), file)),
        }
    }
}

/// Creates a file like `node` beside it, with what `fill` writes. Nothing is left of it after a failure.
pub(crate) fn fill_beside(
    node: &Node,
    ending: &str,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<PathBuf> {
    let (path, file) = create_beside(&node.path, ending)?;
    let filled = fill(&file).and_then(|()| adopt(&file, node));
    filled.inspect_err(|_| drop(fs::remove_file(&path)))?;
    Ok(path)
}

fn write_beside(node: &Node, contents: Option<(&File, u64)>) -> io::Result<PathBuf> {
    fill_beside(node, "gpunap", |file| contents.map_or(Ok(()), |(source, size)| copy_sparse(source, file, size)))
}

/// Puts a new file at the node's path in one step: the first bytes of another file, or an empty one.
pub(crate) fn install(node: &Node, contents: Option<(&File, u64)>) -> io::Result<()> {
    let written = write_beside(node, contents)?;
    fs::rename(&written, &node.path).inspect_err(|_| drop(fs::remove_file(&written)))
}

/// Renames the file at `path`, unless it is missing or empty.
pub(crate) fn set_aside(path: &Path, notes: &mut Vec<String>) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|file| file.size() != 0) {
        let (aside, _) = create_beside(path, SET_ASIDE)?;
        fs::rename(path, &aside).inspect_err(|_| drop(fs::remove_file(&aside)))?;
        notes.push(format!("{} had changed since the snapshot and is kept as {}", path.display(), aside.display()));
    }
    Ok(())
}

fn same_contents(present: &Path, copy: &Path) -> io::Result<bool> {
    let metadata = fs::metadata(present)?;
    let mut left = fs::metadata(copy)?.size();
    if !metadata.is_file() || metadata.size() != left {
        return Ok(false);
    }
    let (mut present, mut copy) = (File::open(present)?, File::open(copy)?);
    let (mut ours, mut theirs) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    while left > 0 {
        let length = left.min(ours.len() as u64) as usize;
        present.read_exact(&mut theirs[..length])?;
        copy.read_exact(&mut ours[..length])?;
        if ours[..length] != theirs[..length] {
            return Ok(false);
        }
        left -= length as u64;
    }
    Ok(true)
}

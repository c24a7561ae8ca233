//! Takes back what a restore has done to the files, and loses nothing that has been written to them meanwhile.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::contents::copy_range;
use super::links::{self, pin};
use super::names::{adopt, free_name, keep_copy, move_name};
use crate::tree::{Identity, Node, Time};

/// What tells a file from another, and from itself after a write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    modified: Time,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), size: file.size(), modified: Identity::of(file).modified }
    }
}

/// A step that has been taken.
#[derive(Debug)]
pub(crate) enum Step {
    Folder(PathBuf),
    /// What is going to be replaced has been given this name, or a copy of it has.
    Kept(PathBuf, Stamp),
    /// A new file has been given this name.
    Named(PathBuf, Stamp),
    /// A file that is kept has lost its name.
    Unnamed {
        path: PathBuf,
        kept: PathBuf,
    },
    /// A file has been changed from this offset on. There was nothing if nothing is kept.
    Rewritten {
        node: Node,
        identity: Identity,
        from: u64,
        kept: Option<PathBuf>,
        /// As the restore has left it.
        after: Option<Stamp>,
    },
}

/// Undoes as many of the steps as it can. Returns a line for each that fails, and for each file that it has to keep.
pub(crate) fn undo(steps: Vec<Step>, kept_notes: &[String]) -> Vec<String> {
    let (mut lines, mut has_failed) = (Vec::new(), false);
    for step in steps.into_iter().rev() {
        tracing::debug!(?step, "rolling back");
        // These come last, and may be all that is left of a file.
        if has_failed && matches!(step, Step::Kept(..)) {
            continue;
        }
        if let Err(error) = step.undo(&mut lines) {
            has_failed = true;
            lines.push(format!("cannot put {} back as it was: {error}", step.path().display()));
        }
    }
    lines.extend(kept_notes.iter().filter(|_| has_failed).cloned());
    lines
}

impl Step {
    fn path(&self) -> &Path {
        match self {
            Self::Folder(path) | Self::Kept(path, _) | Self::Named(path, _) | Self::Unnamed { path, .. } => path,
            Self::Rewritten { node, .. } => &node.path,
        }
    }

    fn undo(&self, lines: &mut Vec<String>) -> io::Result<()> {
        let path = self.path();
        let mut tell = |kept: &Path| {
            lines.push(format!("what {} received during the restore is kept in {}", path.display(), kept.display()));
        };
        match self {
            // What others have put there stays.
            Self::Folder(_) => drop(pin(path).and_then(|path| fs::remove_dir(&*path))),
            Self::Kept(_, stamp) | Self::Named(_, stamp) => match fs::symlink_metadata(path) {
                Ok(now) if now.ino() != stamp.inode => {}
                Ok(now) if now.is_file() && now.nlink() == 1 && Stamp::of(&now) != *stamp => {
                    let kept = free_name(path);
                    move_name(path, &kept).map(|()| tell(&kept))?;
                }
                Ok(_) => fs::remove_file(&*pin(path)?)?,
                Err(_) => {}
            },
            Self::Unnamed { kept, .. } => move_name(kept, path)?,
            Self::Rewritten { node, identity, from, kept, after } => {
                let file = links::open(path, OFlags::RDWR)?;
                let now = file.metadata()?;
                if !Identity::of(&now).is_same_file(identity) {
                    return Err(io::Error::other("it is another file now"));
                }
                if Some(Stamp::of(&now)) != *after && now.size() > *from {
                    let place = kept.as_ref().zip(path.file_name()).map(|(kept, name)| kept.with_file_name(name));
                    let copy = free_name(place.as_deref().unwrap_or(path));
                    keep_copy(&file, path, *from, &copy).map(|()| tell(&copy))?;
                }
                match kept.as_deref().map(|kept| links::open(kept, OFlags::RDONLY)).transpose()? {
                    Some(kept) => copy_range(&kept, 0..kept.metadata()?.size(), &file, *from)?,
                    None => file.set_len(*from)?,
                }
                adopt(&file, node, Some(identity.modified)).and_then(|()| file.sync_all())?;
            }
        }
        Ok(())
    }
}

//! Gives files owners and names, and never a name that another file has.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use gpunap_os::namespace::is_rootless;
use rustix::fs::{AtFlags, CWD, OFlags};

use super::contents::copy_range;
use super::database::{COMPANIONS, with_ending};
use super::links::{self, pin};
use crate::tree::{Identity, Node, Time};

/// What a kept file has after its name.
const KEPT: &str = ".after-snapshot";

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// `PATH.after-snapshot`, or `PATH.after-snapshot.2` and so on, so that no earlier kept file has it or is its companion.
pub(crate) fn free_name(path: &Path) -> PathBuf {
    const LONGEST: usize = 255 - KEPT.len() - 20;
    let name = path.file_name().unwrap_or_default().as_bytes();
    let stem = with_ending(&path.with_file_name(OsStr::from_bytes(&name[..name.len().min(LONGEST)])), KEPT);
    let is_free = |name: &PathBuf| {
        [""].iter().chain(&COMPANIONS).all(|ending| fs::symlink_metadata(with_ending(name, ending)).is_err())
    };
    let mut names = [stem.clone()].into_iter().chain((2u64..).map(|number| with_ending(&stem, &format!(".{number}"))));
    names.find(is_free).unwrap_or(stem.clone())
}

/// Renames a file, unless another has the new name. It may have both names already.
pub(crate) fn move_name(from: &Path, to: &Path) -> io::Result<()> {
    let inode = |path: &Path| fs::symlink_metadata(path).map(|file| file.ino());
    let (old, new) = (pin(from)?, pin(to)?);
    match inode(&new) {
        Err(_) => fs::rename(&*old, &*new),
        Ok(present) if present == inode(&old)? => fs::remove_file(&*old),
        Ok(_) => Err(io::Error::new(ErrorKind::AlreadyExists, format!("another process has made {}", to.display()))),
    }
}

/// A name in `folder` that only this file's restores use, so that the next removes what a killed one has left.
pub(crate) fn passing_name(folder: &Path, kind: &str, key: &[u8]) -> PathBuf {
    let path = folder.join(format!(".gpunap-{kind}-{:016x}", xxhash_rust::xxh3::xxh3_64(key)));
    remove_name(&path);
    path
}

pub(crate) fn remove_name(path: &Path) {
    let _ = pin(path).and_then(|path| fs::remove_file(&*path));
}

/// Makes the name that a file has been given durable.
pub(crate) fn sync_name(path: &Path) -> io::Result<()> {
    links::open(parent(path), OFlags::RDONLY)?.sync_all()
}

/// Makes a durable copy of what `source`, which lies at `path`, has from an offset on.
pub(crate) fn keep_copy(source: &File, path: &Path, from: u64, kept: &Path) -> io::Result<()> {
    let (draft, metadata) = (Draft::new(kept)?, source.metadata()?);
    copy_range(source, from..metadata.size().max(from), &draft.file, 0)?;
    if kept.parent() == path.parent() {
        adopt(&draft.file, &Node::new(kept.into(), &metadata), Some(Identity::of(&metadata).modified))?;
    }
    draft.file.sync_all()?;
    draft.name(kept).and_then(|()| sync_name(kept))
}

/// Gives a file a node's owner and mode, and a time of its last write.
pub(crate) fn adopt(file: &File, node: &Node, modified: Option<Time>) -> io::Result<()> {
    let present = file.metadata()?;
    // Only root can give files away, or change those of others.
    let if_allowed = |outcome: io::Result<()>| match outcome {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && is_rootless() => Ok(()),
        outcome => outcome,
    };
    if (present.uid(), present.gid()) != (node.uid, node.gid) {
        if_allowed(fchown(file, Some(node.uid), Some(node.gid)))?;
    }
    if present.mode() & 0o7777 != node.mode {
        if_allowed(file.set_permissions(Permissions::from_mode(node.mode)))?;
    }
    if_allowed(modified.map_or(Ok(()), |time| file.set_modified(UNIX_EPOCH + Duration::from_nanos(time.max(0) as u64))))
}

/// A file that is being written, and vanishes unless it is given its name.
pub(crate) struct Draft {
    pub file: File,
    /// Its name meanwhile on a file system, such as NFS, that has no files without one.
    passing: Option<PathBuf>,
}

impl Draft {
    pub fn new(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.write(true).mode(0o600);
        match options.clone().custom_flags(libc::O_TMPFILE).open(parent(&pin(path)?)) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let passing = passing_name(parent(path), "draft", path.as_os_str().as_bytes());
                Ok(Self { file: options.create_new(true).open(&*pin(&passing)?)?, passing: Some(passing) })
            }
            opened => Ok(Self { file: opened?, passing: None }),
        }
    }

    /// Fails if the name is taken.
    pub fn name(self, path: &Path) -> io::Result<()> {
        let link = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        match &self.passing {
            Some(passing) => move_name(passing, path),
            None => Ok(rustix::fs::linkat(CWD, link, CWD, &*pin(path)?, AtFlags::SYMLINK_FOLLOW)?),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.passing.iter().for_each(|passing| remove_name(passing));
    }
}

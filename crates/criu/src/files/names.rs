//! Gives files names, and never one that another file has.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};

use super::database::{COMPANIONS, with_ending};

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
    let inode = |path| fs::symlink_metadata(path).map(|file| file.ino());
    match inode(to) {
        Err(_) => fs::rename(from, to),
        Ok(present) if present == inode(from)? => fs::remove_file(from),
        Ok(_) => Err(io::Error::new(ErrorKind::AlreadyExists, format!("another process has made {}", to.display()))),
    }
}

/// A name in `folder` that only this file's restores use, so that the next removes what a killed one has left.
pub(crate) fn passing_name(folder: &Path, kind: &str, key: &[u8]) -> PathBuf {
    let path = folder.join(format!(".gpunap-{kind}-{:016x}", xxhash_rust::xxh3::xxh3_64(key)));
    let _ = fs::remove_file(&path);
    path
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
        match options.clone().custom_flags(libc::O_TMPFILE).open(parent(path)) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let passing = passing_name(parent(path), "draft", path.as_os_str().as_bytes());
                Ok(Self { file: options.create_new(true).open(&passing)?, passing: Some(passing) })
            }
            opened => Ok(Self { file: opened?, passing: None }),
        }
    }

    /// Fails if the name is taken.
    pub fn name(self, path: &Path) -> io::Result<()> {
        let link = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        match &self.passing {
            Some(passing) => move_name(passing, path),
            None => Ok(rustix::fs::linkat(CWD, link, CWD, path, AtFlags::SYMLINK_FOLLOW)?),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.passing.iter().for_each(|passing| drop(fs::remove_file(passing)));
    }
}

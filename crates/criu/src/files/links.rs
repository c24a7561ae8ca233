//! Keeps a restore, which runs as root, from being led elsewhere by a symbolic link.
//!
//! The job's paths had no links at the snapshot. One that has appeared since is followed only if it is root's, or
//! leads to something that belongs to its own owner.

use std::fs::{self, File};
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use crate::error::{Context, Result};

/// As many as the kernel follows.
const MOST_LINKS: u32 = 40;

/// Fails if a link on the way to `path`, which need not exist, may not be followed.
pub(crate) fn check(path: &Path) -> Result<()> {
    resolve(path).map(drop).cannot(|| format!("use {} for the job", path.display()))
}

/// The same path without links.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    follow(PathBuf::new(), &std::path::absolute(path)?, &mut 0)
}

fn follow(mut resolved: PathBuf, rest: &Path, links: &mut u32) -> io::Result<PathBuf> {
    for part in rest.components() {
        if part == Component::ParentDir {
            resolved.pop();
            continue;
        }
        let next = resolved.join(part);
        let Some(link) = fs::symlink_metadata(&next).ok().filter(fs::Metadata::is_symlink) else {
            resolved = next;
            continue;
        };
        *links += 1;
        if *links > MOST_LINKS {
            return Err(Errno::LOOP.into());
        }
        resolved = follow(resolved, &fs::read_link(&next)?, links)?;
        if link.uid() != 0 && !fs::symlink_metadata(&resolved).is_ok_and(|target| target.uid() == link.uid()) {
            return Err(io::Error::other(format!(
                "{} is a symbolic link of user {} to {}, which is not that user's; move the link away",
                next.display(),
                link.uid(),
                resolved.display()
            )));
        }
    }
    Ok(resolved)
}

/// Opens what exists, and follows no link that has appeared since the others were judged.
pub(crate) fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = OFlags::CLOEXEC | if flags == OFlags::PATH { flags } else { flags | OFlags::NONBLOCK | OFlags::NOCTTY };
    Ok(openat2(CWD, resolve(path)?, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?.into())
}

/// A path that stays in its folder whatever becomes of the way there.
pub(crate) struct Pinned {
    path: PathBuf,
    _folder: File,
}

pub(crate) fn pin(path: &Path) -> io::Result<Pinned> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let folder = open(folder, OFlags::PATH)?;
    Ok(Pinned { path: Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name), _folder: folder })
}

impl Deref for Pinned {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

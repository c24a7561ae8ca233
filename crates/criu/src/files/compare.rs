//! Compares what is at a path now with what the snapshot knows of it.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use super::change::Source;
use super::contents::{self, Contents, FileSource};
use super::database;
use crate::error::{Context, Result};
use crate::tree::{Identity, JobFile, Role};

/// What is at a path, which is followed if it is a link to a regular file.
pub(crate) fn present(path: &Path) -> Result<Option<Metadata>> {
    match fs::metadata(path).ok().filter(Metadata::is_file).map_or_else(|| fs::symlink_metadata(path), Ok) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        found => found.map(Some).cannot(|| format!("look at the job's file {}", path.display())),
    }
}

pub(crate) fn modified(file: &JobFile) -> Option<i64> {
    file.identity.map(|identity| identity.modified)
}

/// Whether a file has the size and the time of its last write that it had at the snapshot.
pub(crate) fn looks_unchanged(file: &JobFile, now: &Metadata) -> bool {
    now.is_file() && now.size() == file.size && modified(file).is_none_or(|then| then == Identity::of(now).modified)
}

/// Whether the file at `path` begins as `file` did, by its sample.
pub(crate) fn has_sample(file: &JobFile, path: &Path) -> bool {
    file.sample().is_some()
        && contents::open(path).and_then(|now| contents::sample(&now, file.size)).ok() == file.sample()
}

/// Whether `now` has the inode that a file written from front to back had. Its device may have another number now.
pub(crate) fn has_inode(file: &JobFile, now: &Metadata) -> bool {
    matches!(file.role, Role::Log { inode, .. } if inode == now.ino())
        && file.identity.is_none_or(|then| then.born == Identity::of(now).born)
}

/// A file beside a log that begins as the log did: the log itself, or with `or_copy` any such file.
pub(crate) fn rotated(file: &JobFile, or_copy: bool) -> Option<PathBuf> {
    let Role::Log { inode, .. } = file.role else { return None };
    let stem = file.path().file_stem()?.as_bytes();
    let entries = fs::read_dir(file.path().parent()?).ok()?.flatten();
    let related = entries.filter(|entry| entry.ino() == inode || entry.file_name().as_bytes().starts_with(stem));
    let related = related.filter(|entry| or_copy || entry.metadata().is_ok_and(|now| has_inode(file, &now)));
    related.map(|entry| entry.path()).find(|path| path != file.path() && has_sample(file, path))
}

impl Contents<'_> {
    fn with_saved<T>(&self, file: &JobFile, work: impl FnOnce(&dyn FileSource, &str) -> io::Result<T>) -> Result<T> {
        let outcome = self.of(file).and_then(|(source, name)| work(source, &name));
        outcome.cannot(|| format!("read what the snapshot has of {}", file.path().display()))
    }

    /// The saved file as a source, once it is known to be whole.
    pub fn source<'a>(&self, file: &'a JobFile) -> Result<Source<'a>> {
        self.with_saved(file, |source, name| source.check(name)).map(|()| Source::Saved(file))
    }

    pub fn equals_saved(&self, file: &JobFile, now: &Metadata) -> Result<bool> {
        self.equals_saved_at(file, file.path(), now)
    }

    pub fn equals_saved_at(&self, file: &JobFile, path: &Path, now: &Metadata) -> Result<bool> {
        Ok(now.is_file()
            && now.size() == file.size
            && self.with_saved(file, |source, name| source.matches(name, &contents::open(path)?))?)
    }

    /// The saved file, in memory.
    pub fn extracted(&self, file: &JobFile) -> Result<File> {
        self.with_saved(file, |source, name| {
            let copy = File::from(memfd_create("saved", MemfdFlags::CLOEXEC)?);
            source.extract(name, &copy).map(|()| copy)
        })
    }

    /// Version 1 does not say, and saved only small files.
    pub fn is_database(&self, file: &JobFile) -> Result<bool> {
        Ok(file.database
            || file.identity.is_none()
                && file.role == Role::Data
                && match file.copy {
                    Some(_) => database::has_header(&self.extracted(file)?),
                    None => contents::open(file.path()).is_ok_and(|now| database::has_header(&now)),
                })
    }
}

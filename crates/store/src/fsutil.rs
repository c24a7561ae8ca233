//! File operations with the store's modes, errors and care for symbolic links.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::error::Context;
use crate::{Damage, Result};

pub const FILE_MODE: u32 = 0o600;
pub const FOLDER_MODE: u32 = 0o700;

/// Options that follow no link and do not wait for the other end of a named pipe. Like all of std's, they close on exec.
pub fn options(write: bool, flags: OFlags) -> OpenOptions {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | flags;
    let mut options = OpenOptions::new();
    options.read(true).write(write).mode(FILE_MODE).custom_flags(flags.bits() as i32);
    options
}

/// Opens a regular file that has to exist, and gives its size.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let file = options(false, OFlags::empty()).open(path).reading(path)?;
    let status = file.metadata().reading(path)?;
    if !status.is_file() {
        return Err(Damage::new(path, "it is not a regular file").into());
    }
    Ok((file, status.len()))
}

/// Checks that a regular file of this size is there.
pub fn expect_size(path: &Path, expected: u64) -> Result<()> {
    compare_size(path, open(path)?.1, expected)
}

pub fn compare_size(path: &Path, size: u64, expected: u64) -> Result<()> {
    if size == expected {
        return Ok(());
    }
    let how = if size < expected { "truncated" } else { "too long" };
    Err(Damage::new(path, format!("the file is {how}: {size} bytes instead of {expected}"))
        .at(size.min(expected))
        .into())
}

pub fn create(path: &Path) -> Result<File> {
    options(true, OFlags::empty()).create_new(true).open(path).doing("create", path)
}

/// Makes a folder and the missing ones above it.
pub fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path).doing("create the folder", path)
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).doing("set the mode of", path)
}

/// Makes a file or the entries of a folder durable.
pub fn sync(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| file.sync_all()) {
        // Some network file systems have no fsync for folders, whose changes they make durable at once.
        Err(cause) if Errno::from_io_error(&cause) == Some(Errno::INVAL) && path.is_dir() => Ok(()),
        result => result.doing("sync", path),
    }
}

/// Removes a file or a whole folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let removed = fs::symlink_metadata(path)
        .and_then(|status| if status.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    unless_missing(removed).doing("remove", path).map(drop)
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn exists(path: &Path) -> Result<bool> {
    Ok(unless_missing(fs::symlink_metadata(path)).doing("look at", path)?.is_some())
}

/// The names in a folder; none if it is missing.
pub fn names(folder: &Path) -> Result<Vec<String>> {
    let entries = unless_missing(fs::read_dir(folder)).doing("list", folder)?.into_iter().flatten();
    entries.map(|entry| Ok(entry.doing("list", folder)?.file_name().to_string_lossy().into_owned())).collect()
}

/// Leaves a durable empty file at `path`, if the store can be written.
pub fn leave_mark(path: &Path) {
    let Some(folder) = path.parent() else { return };
    if fs::symlink_metadata(folder).is_ok_and(|status| status.is_dir()) && create(path).is_ok() {
        let _ = sync(folder);
    }
}

pub fn punch_hole(file: &File, offset: u64, length: u64) -> rustix::io::Result<()> {
    retry_on_intr(|| {
        rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, length)
    })
}

/// Starts writing a range of the page cache to disk, so that a later fsync has less to wait for.
pub fn start_writeback(file: &File, offset: u64, length: u64) {
    // SAFETY: the descriptor is open, and the call takes no memory.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, length as i64, libc::SYNC_FILE_RANGE_WRITE) };
}

pub fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// What to do about a folder of `owner`'s that this user cannot keep a store in or below.
pub fn advice_on_owner(owner: u32) -> String {
    match own_user() {
        0 => format!(
            "root runs what is in a store, so user {owner} must not be able to change it: use a folder such as \
             /var/tmp/NAME or /var/lib/NAME, which sudo can create"
        ),
        _ => format!("run gpunap as user {owner}, or use a new folder below one of your own"),
    }
}

/// A file that holds an `flock` until it is dropped.
#[derive(Debug)]
pub struct Locked {
    pub file: File,
    process: u32,
}

impl Locked {
    pub fn new(file: File) -> Self {
        Self { file, process: std::process::id() }
    }

    /// Takes the exclusive lock, unless somebody holds one. On NFS that holds only for a regular file that is open for
    /// writing.
    pub fn exclusive(file: File, path: &Path) -> Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self::new(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause).doing("lock", path),
        }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the lock. Nor may that child give it up.
        if self.process == std::process::id() {
            let _ = self.file.unlock();
        }
    }
}

//! Pack files: raw chunks, moved with direct I/O where the file system and the memory allow it.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::error::Context;
use crate::{Result, chunk_bytes, fsutil, parallel};

const PAGE: usize = 4096;

/// Zeroed, page-aligned memory, which direct I/O needs.
#[derive(Debug, Default)]
pub struct PageBuffer {
    memory: Vec<u8>,
    start: usize,
    length: usize,
}

impl PageBuffer {
    /// Allocates `length` bytes.
    pub fn new(length: usize) -> Self {
        let memory = vec![0; length + PAGE];
        Self { start: memory.as_ptr().addr().wrapping_neg() % PAGE, memory, length }
    }
}

impl Deref for PageBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.length]
    }
}

impl DerefMut for PageBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.length]
    }
}

fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(PAGE)
}

/// A pack that is opened when it is first used.
#[derive(Debug)]
pub struct Pack {
    pub path: PathBuf,
    files: Mutex<Option<Arc<Files>>>,
}

#[derive(Debug)]
struct Files {
    buffered: File,
    direct: Option<File>,
}

impl Files {
    /// Does a transfer with direct I/O if that may work, and else through the page cache. A file system may refuse direct
    /// I/O only now, and the kernel refuses it for memory that a device driver has mapped.
    fn transfer(&self, aligned: bool, mut transfer: impl FnMut(&File) -> io::Result<()>) -> io::Result<()> {
        match self.direct.as_ref().filter(|_| aligned).map(&mut transfer) {
            Some(Err(cause)) if matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EFAULT)) => {}
            Some(result) => return result,
            None => {}
        }
        transfer(&self.buffered)
    }
}

impl Pack {
    pub fn new(path: PathBuf) -> Self {
        Self { path, files: Mutex::new(None) }
    }

    fn files(&self, write: bool, open: impl FnOnce(&Path) -> Result<File>) -> Result<Arc<Files>> {
        let mut files = parallel::lock(&self.files);
        if let Some(files) = &*files {
            return Ok(files.clone());
        }
        let buffered = open(&self.path)?;
        let direct = fsutil::options(write, libc::O_DIRECT).open(&self.path).ok();
        Ok(files.insert(Arc::new(Files { buffered, direct })).clone())
    }

    /// Fills `out` from the slots that start at `slot`.
    pub fn read(&self, slot: u32, out: &mut [u8]) -> Result<()> {
        let files = self.files(false, |path| Ok(fsutil::open(path)?.0))?;
        files.transfer(is_aligned(out), |file| file.read_exact_at(out, chunk_bytes(slot))).reading(&self.path)
    }

    /// Writes `parts` to the slots that start at `slot`. The first call creates the pack with room for `slots`.
    pub fn write(&self, slots: u32, slot: u32, parts: &[&[u8]]) -> Result<()> {
        let files = self.files(true, |path| {
            let file = fsutil::options(true, 0).create(true).open(path).doing("create", path)?;
            reserve(&file, chunk_bytes(slots)).doing("reserve space for", path)?;
            Ok(file)
        })?;
        let aligned = parts.iter().all(|part| is_aligned(part));
        files.transfer(aligned, |file| write_all_at(file, parts, chunk_bytes(slot))).doing("write", &self.path)
    }

    pub fn sync(&self) -> Result<()> {
        let files = parallel::lock(&self.files).clone();
        files.map_or(Ok(()), |files| files.buffered.sync_all().doing("sync", &self.path))
    }
}

/// Gives the file its size at once: direct writes that extend a file wait for each other, and a full disk shows early.
fn reserve(file: &File, size: u64) -> io::Result<()> {
    let mut status = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the descriptor is open, `status` has room for the answer, and it is read only once the call has filled it.
    let in_memory = unsafe {
        libc::fstatfs(file.as_raw_fd(), status.as_mut_ptr()) == 0 && status.assume_init().f_type == libc::TMPFS_MAGIC
    };
    // On tmpfs that would be a second pass over every page.
    if in_memory {
        return file.set_len(size);
    }
    match fsutil::fallocate(file, 0, 0, size) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL)) => {
            file.set_len(size)
        }
        result => result,
    }
}

fn write_all_at(file: &File, parts: &[&[u8]], mut offset: u64) -> io::Result<()> {
    let mut slices: Vec<IoSlice> = parts.iter().map(|part| IoSlice::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let count = rest.len().min(libc::UIO_MAXIOV as usize) as i32;
        // SAFETY: the descriptor is open, `IoSlice` has the layout of `iovec`, and `rest` has `count` live slices.
        let written = unsafe { libc::pwritev(file.as_raw_fd(), rest.as_ptr().cast(), count, offset as i64) };
        match usize::try_from(written).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => {
                IoSlice::advance_slices(&mut rest, written);
                offset += written as u64;
            }
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_direct_transfer_is_repeated_through_the_page_cache() {
        let open = || tempfile::tempfile().unwrap();
        let files = Files { buffered: open(), direct: Some(open()) };
        let (buffered, direct) = (files.buffered.as_raw_fd(), files.direct.as_ref().unwrap().as_raw_fd());
        let attempts = |aligned, direct_error: Option<i32>| {
            let mut used = Vec::new();
            let result = files.transfer(aligned, |file| {
                used.push(file.as_raw_fd());
                direct_error
                    .filter(|_| file.as_raw_fd() == direct)
                    .map_or(Ok(()), |e| Err(io::Error::from_raw_os_error(e)))
            });
            (used, result.is_ok())
        };
        assert_eq!(attempts(true, None), (vec![direct], true));
        assert_eq!(attempts(false, None), (vec![buffered], true));
        assert_eq!(attempts(true, Some(libc::EINVAL)), (vec![direct, buffered], true));
        assert_eq!(attempts(true, Some(libc::EFAULT)), (vec![direct, buffered], true));
        assert_eq!(attempts(true, Some(libc::EIO)), (vec![direct], false));
    }
}

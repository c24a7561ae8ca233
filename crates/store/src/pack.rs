//! Pack files: chunks as they are stored, moved with direct I/O where the file system allows it.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpunap_chunk::{PAGE, PageBuffer};
use gpunap_os::files::write_all_at;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::error::Context;
use crate::{Result, fsutil};

thread_local! {
    /// For bytes that are not whole pages, on their way to or from direct I/O.
    static BOUNCE: RefCell<PageBuffer> = RefCell::default();
}

fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(PAGE) && bytes.len().is_multiple_of(PAGE)
}

fn is_in_memory(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|status| status.f_type == libc::TMPFS_MAGIC)
}

/// Whether a pack's I/O passes by the page cache where it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    Direct,
    Buffered,
}

/// A pack that is opened when it is first used.
#[derive(Debug)]
pub struct Pack {
    pub path: PathBuf,
    caching: Caching,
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
    fn transfer(&self, mut transfer: impl FnMut(&File) -> io::Result<()>) -> io::Result<()> {
        match self.direct.as_ref().map(&mut transfer) {
            Some(Err(cause)) if matches!(Errno::from_io_error(&cause), Some(Errno::INVAL | Errno::FAULT)) => {}
            Some(result) => return result,
            None => {}
        }
        transfer(&self.buffered)
    }
}

impl Pack {
    pub fn new(path: PathBuf, caching: Caching) -> Self {
        Self { path, caching, files: Mutex::new(None) }
    }

    fn files(&self, write: bool, open: impl FnOnce(&Path) -> Result<File>) -> Result<Arc<Files>> {
        let mut files = self.files.lock();
        if let Some(files) = &*files {
            return Ok(files.clone());
        }
        let buffered = open(&self.path)?;
        let direct = (self.caching == Caching::Direct && !is_in_memory(&buffered))
            .then(|| fsutil::options(write, OFlags::DIRECT).open(&self.path));
        Ok(files.insert(Arc::new(Files { buffered, direct: direct.and_then(Result::ok) })).clone())
    }

    fn created(&self) -> Result<Arc<Files>> {
        self.files(true, |path| fsutil::options(true, OFlags::empty()).create(true).open(path).doing("create", path))
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let files = self.files(false, |path| Ok(fsutil::open(path)?.0))?;
        let before = offset as usize % PAGE;
        if files.direct.is_none() || before == 0 && is_aligned(out) {
            return files.transfer(|file| file.read_exact_at(out, offset)).reading(&self.path);
        }
        BOUNCE.with_borrow_mut(|bounce| {
            let pages = bounce.first((before + out.len()).next_multiple_of(PAGE));
            files.transfer(|file| file.read_exact_at(pages, offset - before as u64)).reading(&self.path)?;
            out.copy_from_slice(&pages[before..][..out.len()]);
            Ok(())
        })
    }

    /// Gives the file its size at once: direct writes that extend a file wait for each other, and a full disk shows early.
    pub fn allocate(&self, size: u64) -> Result<()> {
        let file = &self.created()?.buffered;
        // On tmpfs that would be a second pass over every page.
        match (!is_in_memory(file))
            .then(|| retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size)))
        {
            None | Some(Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL)) => rustix::fs::ftruncate(file, size),
            Some(result) => result,
        }
        .doing("reserve space for", &self.path)
    }

    /// Writes `parts` to pages that have never been written. The rest of the last page is zeros.
    pub fn write(&self, offset: u64, parts: &[&[u8]]) -> Result<()> {
        let mut parts = parts.to_vec();
        // The zeros that fill up the last chunk of a small file stay a hole.
        if let (Caching::Buffered, Some(last)) = (self.caching, parts.last_mut()) {
            let zeros = last.rchunks(PAGE).take_while(|page| *page == [0; PAGE]).count();
            *last = &last[..last.len() - zeros * PAGE];
        }
        let files = self.created()?;
        let write =
            |parts: &[&[u8]]| files.transfer(|file| write_all_at(file, parts, offset)).doing("write", &self.path);
        if files.direct.is_none() || parts.iter().all(|part| is_aligned(part)) {
            return write(&parts);
        }
        BOUNCE.with_borrow_mut(|bounce| {
            let pages = bounce.first(parts.iter().map(|part| part.len()).sum::<usize>().next_multiple_of(PAGE));
            let mut filled = 0;
            for part in parts {
                pages[filled..][..part.len()].copy_from_slice(part);
                filled += part.len();
            }
            pages[filled..].fill(0);
            write(&[pages])
        })
    }

    /// Makes the pack durable, in this size.
    pub fn finish(&self, size: u64) -> Result<()> {
        let file = &self.created()?.buffered;
        if self.caching == Caching::Buffered {
            file.set_len(size).doing("write", &self.path)?;
        }
        file.sync_all().doing("sync", &self.path)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_refused_direct_transfer_is_repeated_through_the_page_cache() {
        let open = || tempfile::tempfile().unwrap();
        let files = Files { buffered: open(), direct: Some(open()) };
        let (buffered, direct) = (files.buffered.as_raw_fd(), files.direct.as_ref().unwrap().as_raw_fd());
        let attempts = |direct_error: Option<i32>| {
            let mut used = Vec::new();
            let result = files.transfer(|file| {
                used.push(file.as_raw_fd());
                direct_error
                    .filter(|_| file.as_raw_fd() == direct)
                    .map_or(Ok(()), |e| Err(io::Error::from_raw_os_error(e)))
            });
            (used, result.is_ok())
        };
        assert_eq!(attempts(None), (vec![direct], true));
        assert_eq!(attempts(Some(libc::EINVAL)), (vec![direct, buffered], true));
        assert_eq!(attempts(Some(libc::EFAULT)), (vec![direct, buffered], true));
        assert_eq!(attempts(Some(libc::EIO)), (vec![direct], false));
    }
}

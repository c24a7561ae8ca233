//! Mappings of host memory.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

const HUGE_PAGE: usize = 2 << 20;
const PAGE: usize = 4096;

/// A private or file-backed mapping that asks for huge pages, and that children and core dumps leave out.
pub(crate) struct Region {
    address: usize,
    len: usize,
}

impl Region {
    /// Maps `len` bytes at a multiple of `align`, from a file and offset or from nowhere, preferably on `node`.
    pub(crate) fn map(len: usize, align: usize, file: Option<(&File, u64)>, node: Option<u32>) -> io::Result<Self> {
        let align = align.max(HUGE_PAGE);
        let anonymous = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let (flags, descriptor, offset) =
            file.map_or((anonymous, -1, 0), |(file, at)| (libc::MAP_SHARED, file.as_raw_fd(), at));
        // SAFETY: the first call takes unused addresses, and all later ones stay inside those.
        unsafe {
            let room = libc::mmap(std::ptr::null_mut(), len + align, libc::PROT_NONE, anonymous, -1, 0);
            if room == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let region = Self { address: (room as usize).next_multiple_of(align), len };
            let (start, before) = (region.start().cast::<libc::c_void>(), region.address - room as usize);
            if before > 0 {
                libc::munmap(room, before);
            }
            libc::munmap(start.add(len), align - before);
            let access = libc::PROT_READ | libc::PROT_WRITE;
            if libc::mmap(start, len, access, flags | libc::MAP_FIXED, descriptor, offset as i64) == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
                libc::madvise(start, len, advice);
            }
            if let Some(mask) = node.and_then(|node| 1u64.checked_shl(node)) {
                libc::syscall(
                    libc::SYS_mbind,
                    start,
                    len,
                    libc::MPOL_PREFERRED,
                    &raw const mask,
                    u64::BITS as usize + 1,
                    0,
                );
            }
            Ok(region)
        }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives every page its memory now.
    pub(crate) fn populate(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        unsafe { populate(self.start(), self.len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, which is not used again.
        unsafe { libc::munmap(self.start().cast(), self.len) };
    }
}

/// Gives every page of a range its memory, and keeps the contents.
///
/// # Safety
/// The range must be a writable mapping that nobody else is writing to.
pub unsafe fn populate(start: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: the caller vouches for the range.
    if unsafe { libc::madvise(start.cast(), len, libc::MADV_POPULATE_WRITE) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    // Linux before 5.14 lacks the advice.
    if error.raw_os_error() != Some(libc::EINVAL) {
        return Err(error);
    }
    for offset in (0..len).step_by(PAGE) {
        // SAFETY: inside the range, and it writes back what it read.
        unsafe { start.add(offset).write_volatile(start.add(offset).read_volatile()) };
    }
    Ok(())
}

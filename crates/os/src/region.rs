//! Mappings of host memory.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::memory::populate;

const HUGE_PAGE: usize = 2 << 20;

/// A private or file-backed mapping that asks for huge pages, and that children and core dumps leave out.
pub struct Region {
    address: usize,
    len: usize,
}

impl Region {
    /// Maps `len` bytes at a multiple of `align`, from a file and offset or from nowhere, preferably on `node`.
    pub fn map(len: usize, align: usize, file: Option<(&File, u64)>, node: Option<u32>) -> io::Result<Self> {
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

    /// Its first byte.
    pub fn start(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Gives every page its memory now.
    pub fn populate(&self) -> io::Result<()> {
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

//! Aligned host memory, for DMA and direct I/O.

use std::io;
use std::ops::{Deref, DerefMut};

/// An anonymous mapping, in huge pages where the kernel has them.
pub struct Pages {
    start: *mut u8,
    len: usize,
}

impl Pages {
    pub fn new(len: usize) -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: asks for a new mapping, anywhere.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the range is ours, and the advice changes no data.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        Ok(Self { start: start.cast(), len })
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is readable, initialised and ours.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is writable, initialised and ours.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours and not used again.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

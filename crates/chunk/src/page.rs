//! Memory for direct I/O.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};

/// What direct I/O wants addresses, offsets and lengths to be multiples of.
pub const PAGE: usize = 4096;

const HUGE_PAGE: usize = 2 << 20;

/// Page-aligned memory. A large one asks for huge pages, since a disk takes only so many separate pages at a time.
#[derive(Debug, Default)]
pub struct PageBuffer {
    memory: Option<MmapMut>,
    length: usize,
}

impl PageBuffer {
    /// Allocates `length` zeros.
    pub fn new(length: usize) -> Self {
        // The kernel aligns a mapping to huge pages if its length is a multiple of them.
        let mapped = length.max(1).next_multiple_of(if length > HUGE_PAGE / 4 { HUGE_PAGE } else { PAGE });
        let memory =
            MmapMut::map_anon(mapped).unwrap_or_else(|error| panic!("cannot allocate {mapped} bytes: {error}"));
        let _ = memory.advise(Advice::HugePage);
        Self { memory: Some(memory), length }
    }

    /// Its first `length` bytes. If it has fewer, it is replaced by zeros.
    pub fn first(&mut self, length: usize) -> &mut [u8] {
        if self.length < length {
            *self = Self::new(length.next_power_of_two());
        }
        &mut self[..length]
    }
}

impl Deref for PageBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory[..self.length])
    }
}

impl DerefMut for PageBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], |memory| &mut memory[..self.length])
    }
}

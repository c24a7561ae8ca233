//! Memory for direct I/O.

use std::ops::{Deref, DerefMut};

/// What direct I/O wants addresses, offsets and lengths to be multiples of.
pub const PAGE: usize = 4096;

/// Page-aligned memory.
#[derive(Debug, Default)]
pub struct PageBuffer {
    memory: Vec<u8>,
    start: usize,
    length: usize,
}

impl PageBuffer {
    /// Allocates `length` zeros.
    pub fn new(length: usize) -> Self {
        let memory = vec![0; length + PAGE];
        Self { start: memory.as_ptr().addr().wrapping_neg() % PAGE, memory, length }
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
        &self.memory[self.start..][..self.length]
    }
}

impl DerefMut for PageBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.length]
    }
}

//! Aligned host memory, for DMA and direct I/O.

use std::io;

use memmap2::{Advice, MmapMut};

/// An anonymous mapping, in huge pages where the kernel has them.
pub fn huge(len: usize) -> io::Result<MmapMut> {
    MmapMut::map_anon(len).inspect(|pages| _ = pages.advise(Advice::HugePage))
}

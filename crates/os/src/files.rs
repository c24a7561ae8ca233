//! Writing files.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};

use rustix::io::retry_on_intr;

/// Writes `parts` back to back from `offset` on, in as few calls as it can.
pub fn write_all_at(file: &File, parts: &[&[u8]], mut offset: u64) -> io::Result<()> {
    let mut slices: Vec<IoSlice> =
        parts.iter().filter(|part| !part.is_empty()).map(|part| IoSlice::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let written = retry_on_intr(|| rustix::io::pwritev(file, rest, offset))?;
        if written == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
        IoSlice::advance_slices(&mut rest, written);
        offset += written as u64;
    }
    Ok(())
}

//! Writing files.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, IoSlice};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::io::retry_on_intr;

/// Opens a folder. What is missing of it is made, for this user alone.
pub fn private_folder(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path))
}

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

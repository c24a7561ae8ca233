//! Folders for snapshots, and what their disks can do.

use std::fs::{OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use gpunap_kernels::pattern;
use rustix::fs::{FallocateFlags, OFlags, fallocate, statfs};
use tempfile::TempDir;

use crate::{Doing, MIB, Result, pages};

/// A private folder in `parent`, removed on drop.
pub fn folder_in(parent: &Path) -> Result<TempDir> {
    let made =
        tempfile::Builder::new().prefix("gpunap-bench-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
    made.doing(format!("making a folder in {} (see --stores)", parent.display()))
}

pub fn is_tmpfs(folder: &Path) -> bool {
    const TMPFS_MAGIC: i64 = 0x0102_1994;
    statfs(folder).is_ok_and(|facts| facts.f_type == TMPFS_MAGIC)
}

/// The plain files at or below `path`, in order.
pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(Vec::from_iter(path.is_file().then(|| path.to_owned())));
    }
    let mut all = Vec::new();
    for entry in path.read_dir()? {
        all.extend(files(&entry?.path())?);
    }
    all.sort();
    Ok(all)
}

/// GB/s of writing about `bytes` of random data durably, and of reading them, by direct I/O from eight threads.
pub fn direct_rates(folder: &Path, bytes: u64) -> io::Result<[f64; 2]> {
    const THREADS: u64 = 8;
    const BLOCK: u64 = 8 * MIB;
    let path = folder.join("rate");
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .create_new(true)
        .custom_flags(OFlags::DIRECT.bits() as i32)
        .open(&path);
    // A file system without direct I/O refuses only after it has made the file.
    let _ = std::fs::remove_file(path);
    let file = file?;
    let each = bytes.div_ceil(THREADS * BLOCK);
    let total = each * THREADS * BLOCK;
    // Writes that extend a file take turns. Where space cannot be reserved, the length alone has to do.
    if fallocate(&file, FallocateFlags::empty(), 0, total).is_err() {
        file.set_len(total)?;
    }
    let share = |thread: u64, write: bool| {
        let mut block = pages::huge(BLOCK as usize)?;
        block.as_chunks_mut().0.iter_mut().zip(0..).for_each(|(word, at)| *word = pattern(thread, at).to_le_bytes());
        (0..each).map(|index| (index * THREADS + thread) * BLOCK).try_for_each(|offset| {
            if write { file.write_all_at(&block, offset) } else { file.read_exact_at(&mut block, offset) }
        })
    };
    let rate = |write: bool| -> io::Result<f64> {
        let start = Instant::now();
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || share(thread, write))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| io::Error::other("a thread failed"))?)
        })?;
        file.sync_data()?;
        Ok(total as f64 / 1e9 / start.elapsed().as_secs_f64())
    };
    Ok([rate(true)?, rate(false)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_private_and_a_missing_parent_is_named() {
        let folder = folder_in(&std::env::temp_dir()).unwrap();
        assert_eq!(folder.path().metadata().unwrap().permissions().mode() & 0o777, 0o700);
        assert!(folder_in(&folder.path().join("absent")).unwrap_err().contains("absent"));
    }

    #[test]
    fn measuring_a_disk_leaves_nothing_behind() {
        let folder = folder_in(&std::env::temp_dir()).unwrap();
        match direct_rates(folder.path(), MIB) {
            Ok(rates) => assert!(rates.iter().all(|rate| rate.is_finite() && *rate > 0.0)),
            Err(error) => assert_eq!(error.kind(), io::ErrorKind::InvalidInput, "only direct I/O may be missing"),
        }
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

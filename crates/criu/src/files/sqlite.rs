//! Lets SQLite go on writing to a database that a restore had to make anew.
//!
//! SQLite remembers the inode of each database that it opens, and treats the database as read-only once its path has
//! another. No call creates a file with a chosen inode, so the restored process is told the new one. Two of SQLite's
//! structures have begun in the same way since version 3.7:
//!
//! ```text
//! unixFile { methods, vfs, inode: *unixInodeInfo, descriptor: int, .. }     unixInodeInfo { device, inode, .. }
//! ```
//!
//! Only a pair of the old numbers is changed to which a pointer leads that has the database's descriptor after it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::error::{Context, Result};
use crate::tree::Tree;
use crate::{Pid, images, proc};

/// A device and an inode.
type Numbers = (u64, u64);

/// The old and the new numbers of each database that has moved.
pub(crate) struct Moved(Vec<(Numbers, Numbers)>);

impl Moved {
    /// Call it when the files are in place.
    pub fn find(tree: &Tree, view: &proc::View) -> Self {
        let databases = tree.files.iter().filter(|file| file.database && file.role.is_written());
        let numbers = databases.filter_map(|file| {
            let (old, new) = (file.identity?, fs::metadata(view.at(file.path())).ok()?);
            Some(((old.device, old.inode), (new.dev(), new.ino())))
        });
        Self(numbers.filter(|(old, new)| old != new).collect())
    }

    /// Tells a restored process that does not run yet.
    pub fn tell(&self, images: &Path, own_pid: Pid, pid: Pid) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut open = BTreeMap::new();
        for number in proc::numbered(&format!("/proc/{pid}/fd")) {
            let Ok(file) = fs::metadata(format!("/proc/{pid}/fd/{number}")) else { continue };
            open.extend(self.0.iter().find(|(_, new)| *new == (file.dev(), file.ino())).map(|pair| (number, *pair)));
        }
        if open.is_empty() {
            return Ok(());
        }
        let runs = images::page_runs(images, own_pid)?.map(|(_, runs)| runs).unwrap_or_default();
        renumber(pid, &runs, &open).cannot(|| format!("tell process {pid} where its database is"))
    }
}

fn renumber(pid: Pid, runs: &[(u64, usize)], open: &BTreeMap<i32, (Numbers, Numbers)>) -> io::Result<()> {
    let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
    let old: Vec<Numbers> = open.values().map(|(old, _)| *old).collect();
    let mut candidates = BTreeMap::new();
    each_pair(&memory, runs, |address, pair| {
        if old.contains(&pair) {
            candidates.insert(address, pair);
        }
    })?;
    if candidates.is_empty() {
        return Ok(());
    }
    let mut confirmed = BTreeMap::new();
    each_pair(&memory, runs, |_, (pointer, descriptor)| {
        if let Some(found) = candidates.get(&pointer) {
            let numbers = open.get(&(descriptor as i32)).filter(|(old, _)| old == found);
            confirmed.extend(numbers.map(|(_, new)| (pointer, *new)));
        }
    })?;
    for (address, (device, inode)) in confirmed {
        tracing::debug!(pid, inode, "telling SQLite its database's new inode");
        memory.write_all_at(&[device.to_ne_bytes(), inode.to_ne_bytes()].concat(), address)?;
    }
    Ok(())
}

/// Visits every two adjacent words, with the first one's address.
fn each_pair(memory: &File, runs: &[(u64, usize)], mut visit: impl FnMut(u64, Numbers)) -> io::Result<()> {
    const PIECE: usize = 1 << 20;
    let (mut piece, mut previous, mut next_address) = (vec![0; PIECE], 0, 0);
    for &(start, length) in runs {
        for offset in (0..length).step_by(PIECE) {
            let (address, piece) = (start + offset as u64, &mut piece[..PIECE.min(length - offset)]);
            memory.read_exact_at(piece, address)?;
            for (address, word) in (address..).step_by(8).zip(piece.as_chunks().0) {
                let word = u64::from_ne_bytes(*word);
                if address == next_address {
                    visit(address - 8, (previous, word));
                }
                (previous, next_address) = (word, address + 8);
            }
        }
    }
    Ok(())
}

//! Databases, which are whole only together with the files beside them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::tree::Lock;

/// What SQLite adds to a database's name for its journal, its write-ahead log and that log's index, and DuckDB for its log.
pub(crate) const COMPANIONS: [&str; 4] = ["-journal", "-wal", "-shm", ".wal"];

/// The byte of SQLite's index on which each connection holds a lock, also between transactions.
const CONNECTED: i64 = 128;
/// Where the bytes begin that SQLite locks in a database.
const LOCKED_BYTES: i64 = 1 << 30;

pub(crate) fn with_ending(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
}

pub(crate) fn companions(database: &Path) -> impl Iterator<Item = PathBuf> {
    COMPANIONS.into_iter().map(|ending| with_ending(database, ending))
}

pub(crate) fn has_header(file: &File) -> bool {
    let mut header = [0; 16];
    file.read_exact_at(&mut header, 0).is_ok() && (&header == b"SQLite format 3\0" || &header[8..12] == b"DUCK")
}

/// Whether the job's locks show it within a transaction, during which it counts on nobody else writing.
pub(crate) fn in_transaction(database: &Path, locks: &[Lock]) -> bool {
    let index = with_ending(database, "-shm");
    let on = |path: &Path| locks.iter().filter(|lock| lock.path == path).collect::<Vec<_>>();
    match &on(&index)[..] {
        [] => on(database).iter().any(|lock| lock.range.is_some_and(|(start, _)| start >= LOCKED_BYTES)),
        locks => locks.iter().any(|lock| lock.exclusive || lock.range != Some((CONNECTED, 1))),
    }
}

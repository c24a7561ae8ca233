//! Takes a log back to where it stood at the snapshot.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::Path;

use crate::files::{SET_ASIDE, fill_beside, install, set_aside};
use crate::tree::{KeptFile, Role};

/// An FNV-1a hash of the beginning and the end of a file's first `size` bytes, by which a log is recognised.
pub(crate) fn fingerprint(file: &File, size: u64) -> io::Result<u64> {
    let mut sample = vec![0; size.min(4096) as usize];
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for offset in [0, size - sample.len() as u64] {
        file.read_exact_at(&mut sample, offset)?;
        hash = sample.iter().fold(hash, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
    }
    Ok(hash)
}

/// Makes the log ready for the restored job, and returns whether its contents are lost so that it starts empty.
///
/// `copy` holds its contents at the snapshot. `stream` is the restoring command's stream, if that is this file.
pub(crate) fn rewind(
    log: &KeptFile,
    copy: Option<&Path>,
    stream: Option<&File>,
    notes: &mut Vec<String>,
) -> io::Result<bool> {
    let Role::Log { append, inode, fingerprint: expected } = log.role else { return Ok(false) };
    let path = &log.node.path;
    let recognise = |candidate: &Path| {
        let file = File::open(Some(candidate).filter(|candidate| candidate.is_file())?).ok()?;
        (fingerprint(&file, log.size).ok()? == expected).then_some(file)
    };
    let present = recognise(path);
    if let Some(present) = present.as_ref().filter(|_| !append) {
        cut(log, present, notes)?;
    }
    if let Some(mut stream) = stream {
        stream.seek(SeekFrom::End(0))?;
    }
    if present.is_some() || stream.is_some() || append && path.exists() {
        return Ok(false);
    }

    let stem = path.file_stem().unwrap_or_default().as_bytes();
    let rotated = fs::read_dir(path.parent().unwrap_or(path))?
        .flatten()
        .filter(|entry| entry.ino() == inode || entry.file_name().as_bytes().starts_with(stem))
        .find_map(|entry| recognise(&entry.path()));
    let source = match rotated {
        Some(_) if append => None,
        None => copy.map(File::open).transpose()?,
        rotated => rotated,
    };
    set_aside(path, notes)?;
    install(&log.node, source.as_ref().map(|source| (source, log.size)))?;
    if source.is_none() && log.size != 0 && !append {
        notes.push(format!("{} was emptied or removed after the snapshot, and starts empty", path.display()));
    }
    Ok(source.is_none())
}

/// Moves what follows the snapshot's last byte into a file of its own.
fn cut(log: &KeptFile, mut present: &File, notes: &mut Vec<String>) -> io::Result<()> {
    if present.metadata()?.size() == log.size {
        return Ok(());
    }
    present.seek(SeekFrom::Start(log.size))?;
    let aside = fill_beside(&log.node, SET_ASIDE, |mut aside| {
        io::copy(&mut present, &mut aside)?;
        aside.sync_data()
    })?;
    File::options().write(true).open(&log.node.path)?.set_len(log.size)?;
    notes.push(format!("what {} received after the snapshot is kept in {}", log.node.path.display(), aside.display()));
    Ok(())
}

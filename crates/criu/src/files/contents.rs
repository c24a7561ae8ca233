//! Where the bytes of saved files go and come from, and reading and copying files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::tree::JobFile;

/// Takes the contents of the job's files during a dump. Saving under a name replaces what had that name.
pub trait FileSink: Send + Sync {
    /// Saves what `file` holds now. This may run while the job stands still, so it should not wait for the disk.
    fn save(&self, name: &str, file: &File) -> io::Result<()>;
    /// Saves `file` if that takes no copying, and returns whether it did.
    fn reflink(&self, name: &str, file: &File) -> io::Result<bool>;
    /// Takes over what the base snapshot has under this name, and returns whether it could.
    fn reuse(&self, name: &str) -> io::Result<bool>;
    /// Drops what was saved under this name.
    fn forget(&self, name: &str);
}

/// Gives back what a [`FileSink`] took.
pub trait FileSource {
    /// Makes `to` exactly the saved file.
    fn extract(&self, name: &str, to: &File) -> io::Result<()>;
    /// Whether `file` holds exactly the saved bytes.
    fn matches(&self, name: &str, file: &File) -> io::Result<bool>;
    /// Checks that the saved file can be read.
    fn check(&self, name: &str) -> io::Result<()>;
}

/// Plain copies among CRIU's images, as a dump without a store and version 1 of the store have them.
pub(crate) struct InFolder(pub PathBuf);

impl InFolder {
    pub const PREFIX: &str = "saved-";

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{}{name}.bin", Self::PREFIX))
    }
}

impl FileSink for InFolder {
    fn save(&self, name: &str, file: &File) -> io::Result<()> {
        let copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(self.path(name))?;
        copy_range(file, 0..file.metadata()?.len(), &copy, 0)
    }

    fn reflink(&self, _name: &str, _file: &File) -> io::Result<bool> {
        Ok(false)
    }

    fn reuse(&self, _name: &str) -> io::Result<bool> {
        Ok(false)
    }

    fn forget(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
    }
}

impl FileSource for InFolder {
    fn extract(&self, name: &str, to: &File) -> io::Result<()> {
        let copy = File::open(self.path(name))?;
        copy_range(&copy, 0..copy.metadata()?.len(), to, 0)
    }

    fn matches(&self, name: &str, file: &File) -> io::Result<bool> {
        let copy = File::open(self.path(name))?;
        Ok(copy.metadata()?.len() == file.metadata()?.len() && begins_with(file, &copy)?)
    }

    fn check(&self, name: &str) -> io::Result<()> {
        File::open(self.path(name)).map(drop)
    }
}

/// The saved files of one snapshot, of either version.
pub(crate) struct Contents<'a> {
    pub images: InFolder,
    pub store: Option<&'a dyn FileSource>,
}

impl Contents<'_> {
    /// Where a file is saved, and under which name.
    pub fn of(&self, file: &JobFile) -> io::Result<(&dyn FileSource, String)> {
        match (&file.saved, file.copy) {
            (Some(name), _) => Ok((self.store.unwrap_or(&self.images), name.clone())),
            (None, Some(number)) => Ok((&self.images, number.to_string())),
            (None, None) => Err(io::Error::other("the snapshot does not hold it")),
        }
    }
}

/// Opens a regular file for reading. It waits neither for a FIFO's writer nor for the holder of a lease.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

/// An FNV-1a hash of the beginning and the end of a file's first `size` bytes, by which it is recognised.
pub(crate) fn sample(file: &File, size: u64) -> io::Result<u64> {
    let mut sample = vec![0; size.min(4096) as usize];
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for offset in [0, size - sample.len() as u64] {
        file.read_exact_at(&mut sample, offset)?;
        hash = sample.iter().fold(hash, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
    }
    Ok(hash)
}

/// Whether `file` begins with all of `prefix`.
pub(crate) fn begins_with(file: &File, prefix: &File) -> io::Result<bool> {
    const PIECE: usize = 1 << 16;
    let (size, mut ours, mut theirs) = (prefix.metadata()?.len(), vec![0; PIECE], vec![0; PIECE]);
    for offset in (0..size).step_by(PIECE) {
        let length = (size - offset).min(PIECE as u64) as usize;
        prefix.read_exact_at(&mut ours[..length], offset)?;
        match file.read_exact_at(&mut theirs[..length], offset) {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error),
            Ok(()) if ours[..length] == theirs[..length] => {}
            _ => return Ok(false),
        }
    }
    Ok(true)
}

/// Makes a range of `source` all that `target` has from `at` on. Holes stay holes, and the kernel reflinks if it can.
pub(crate) fn copy_range(mut source: &File, range: std::ops::Range<u64>, mut target: &File, at: u64) -> io::Result<()> {
    target.set_len(at)?;
    let mut done = range.start;
    while done < range.end {
        let (start, end) = match seek(source, SeekFrom::Data(done)) {
            Ok(start) => (start.min(range.end), seek(source, SeekFrom::Hole(start))?.min(range.end)),
            Err(Errno::NXIO) => break,
            Err(_) => (done, range.end),
        };
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(at + start - range.start))?;
        io::copy(&mut source.take(end - start), &mut target)?;
        done = end;
    }
    target.set_len(at + range.end - range.start)
}

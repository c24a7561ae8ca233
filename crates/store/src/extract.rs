//! Reading the job's files back from a snapshot.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gpunap_chunk::Extent;

use crate::error::Context;
use crate::manifest::{Content, FileChunk, SavedFile};
use crate::{BATCH, CHUNK, Damage, Error, PageBuffer, Result, Snapshot, fsutil, layout, parallel, scan};

/// Is given a chunk's number and its bytes.
type Consumer<'a> = &'a (dyn Fn(u64, &[u8]) -> Result<()> + Sync);

impl Snapshot {
    /// Each saved file's name and size, in the order of the names.
    pub fn saved_files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.manifest.saved_files.iter().map(|(name, file)| (name.as_str(), file.size))
    }

    /// Makes `to`, which is open for writing but not for appending, the saved file. Every byte is checked, zeros become
    /// holes, and nothing is synced. After an error `to` is empty.
    pub fn extract_file(&self, name: &str, to: &File) -> Result<()> {
        let (file, label) = (self.saved_file(name)?, Path::new(name));
        let write = |number: u64, data: &[u8]| {
            let offset = number * CHUNK as u64;
            to.write_all_at(&data[..(file.size - offset).min(CHUNK as u64) as usize], offset).doing("extract", label)
        };
        let extract = || {
            to.set_len(0).doing("extract", label)?;
            if let Content::Reflink { number, .. } = file.content
                && fsutil::open(&self.reflink(number))
                    .is_ok_and(|(copy, _)| rustix::fs::ioctl_ficlone(to, copy).is_ok())
            {
                return self.check_file(name);
            }
            to.set_len(file.size).doing("extract", label)?;
            self.read_file(name, file, &write)
        };
        extract().inspect_err(|_| _ = to.set_len(0))
    }

    /// Reads and checks a saved file.
    pub fn check_file(&self, name: &str) -> Result<()> {
        self.read_file(name, self.saved_file(name)?, &|_, _| Ok(()))
    }

    /// Whether `file` has the bytes of the saved file. Nothing is read from the store.
    pub fn file_matches(&self, name: &str, file: &File) -> Result<bool> {
        let saved = self.saved_file(name)?;
        let failed = |cause| Error::Io { action: "compare", path: name.into(), cause };
        Ok(file.metadata().map_err(failed)?.len() == saved.size
            && scan::hashes(file, saved.size, failed)? == saved.chunks)
    }

    fn read_file(&self, name: &str, file: &SavedFile, consume: Consumer) -> Result<()> {
        match &file.content {
            Content::Chunks(extents) => self.read_packed(&file.chunks, extents, consume),
            Content::Reflink { number, .. } => {
                self.read_reflink(file, &self.reflink(*number), consume).map_err(|error| {
                    error.into_damage().map_or_else(
                        |other| other,
                        |damage| {
                            fsutil::leave_mark(&self.damage_mark());
                            damage.in_saved_file(name).in_snapshot(self.id()).into()
                        },
                    )
                })
            }
        }
    }

    fn read_packed(&self, chunks: &[FileChunk], extents: &[Extent], consume: Consumer) -> Result<()> {
        let batches: Vec<_> = chunks.chunks(BATCH).zip(extents.chunks(BATCH)).collect();
        let read = |scratch: &mut Option<PageBuffer>, &(chunks, at): &(&[FileChunk], &[Extent])| {
            let scratch = scratch.get_or_insert_with(|| PageBuffer::new(BATCH.min(extents.len()) * CHUNK));
            self.read_extents(at, &mut scratch[..at.len() * CHUNK])?;
            chunks.iter().zip(scratch.chunks(CHUNK)).try_for_each(|(chunk, data)| consume(chunk.number, data))
        };
        parallel::map(&batches, read).map(drop)
    }

    fn read_reflink(&self, file: &SavedFile, path: &Path, consume: Consumer) -> Result<()> {
        let (copy, size) = fsutil::open(path)?;
        fsutil::compare_size(path, size, file.size)?;
        let failed = |cause| Error::of_reading(cause, path);
        let found = scan::scan(&copy, size, failed, |chunks, data| {
            chunks.iter().zip(data).try_for_each(|(chunk, data)| consume(chunk.number, data))?;
            Ok(chunks.to_vec())
        })?;
        let same = found.iter().zip(&file.chunks).take_while(|(found, saved)| found == saved).count();
        match [&found, &file.chunks].iter().filter_map(|chunks| Some(chunks.get(same)?.number)).min() {
            Some(number) => {
                Err(Damage::new(path, "the chunk does not match its hash").at(number * CHUNK as u64).into())
            }
            None => Ok(()),
        }
    }

    pub(crate) fn reflink(&self, number: u32) -> PathBuf {
        layout::reflink(&self.layout.snapshot(self.id()), number)
    }

    fn saved_file(&self, name: &str) -> Result<&SavedFile> {
        let missing = || Error::Invalid(format!("snapshot {} has no saved file {name}", self.id()));
        self.manifest.saved_files.get(name).ok_or_else(missing)
    }
}

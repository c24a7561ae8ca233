//! Saving the job's files in a pending snapshot. The job may be waiting, so nothing here syncs.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpunap_chunk::{ChunkSink, Extent};

use crate::error::Context;
use crate::manifest::{self, Content, FileChunk, MAX_FILES, SavedFile};
use crate::{CHUNK, Error, Pending, Result, fsutil, layout, scan};

/// A smaller file is cheaper to copy than to reflink, which writes it back and takes a file that must be synced.
const WORTH_A_REFLINK: u64 = 1 << 20;

/// How a file was saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Saved {
    /// Its size.
    pub size: u64,
    /// The bytes that were copied into the store for it.
    pub written: u64,
    /// Whether it is a reflink.
    pub reflinked: bool,
}

impl Pending {
    /// Saves a regular file under `name`, which is only a label, in place of any that has it. The file's offset stays.
    ///
    /// Unless it can be reflinked, it is read, and the chunks are written that no saved file of this snapshot or its
    /// base has.
    pub fn add_file(&self, name: &str, file: &File) -> Result<Saved> {
        let size = check(name, file)?;
        if size >= WORTH_A_REFLINK
            && let Some(saved) = self.reflink(name, file, None)?
        {
            return Ok(saved);
        }
        let written = AtomicU64::new(0);
        let found = scan::scan(file, size, unreadable(name), |chunks, data| {
            Ok(chunks.iter().copied().zip(self.store_chunks(chunks, data, &written)?).collect())
        })?;
        let (chunks, extents) = found.into_iter().unzip();
        self.insert(name, SavedFile { size, chunks, content: Content::Chunks(extents) }, written.into_inner().min(size))
    }

    /// [`add_file`](Self::add_file) if that can be done by a reflink, and else nothing.
    pub fn reflink_file(&self, name: &str, file: &File) -> Result<Option<Saved>> {
        check(name, file)?;
        self.reflink(name, file, None)
    }

    /// Takes over the base's saved file of this name without reading it. Nothing is added if the base has none, or
    /// if what holds it is damaged or is being given up.
    pub fn carry_file(&self, name: &str) -> Result<Option<Saved>> {
        let Some((base, old)) = self.base.as_ref().and_then(|base| Some((base, base.manifest.saved_files.get(name)?)))
        else {
            return Ok(None);
        };
        match &old.content {
            Content::Chunks(extents) => {
                let extents: Option<Vec<Extent>> = extents.iter().map(|at| base.inherit(*at)).collect();
                let file = |extents| SavedFile {
                    size: old.size,
                    chunks: old.chunks.clone(),
                    content: Content::Chunks(extents),
                };
                extents.map(|extents| self.insert(name, file(extents), 0)).transpose()
            }
            Content::Reflink { number, .. } => {
                let folder = self.layout().snapshot(base.manifest.id);
                match fsutil::open(&layout::reflink(&folder, *number)) {
                    Ok((file, size)) if size == old.size && !fsutil::exists(&folder.join(layout::DAMAGED))? => {
                        self.reflink(name, &file, Some(&old.chunks))
                    }
                    _ => Ok(None),
                }
            }
        }
    }

    /// Leaves out a file that has been added.
    pub fn remove_file(&self, name: &str) {
        self.saved_files.lock().remove(name);
    }

    /// The extents of these chunks, of which the unknown ones are written now.
    fn store_chunks(&self, chunks: &[FileChunk], data: &[&[u8]], written: &AtomicU64) -> Result<Vec<Extent>> {
        let (mut hashes, mut parts) = (Vec::new(), Vec::new());
        let known = self.file_chunks.lock();
        for (chunk, data) in chunks.iter().zip(data) {
            if !known.contains_key(&chunk.hash) && !hashes.contains(&chunk.hash) {
                hashes.push(chunk.hash);
                parts.push(*data);
            }
        }
        drop(known);
        let extents = self.file_packs.reserve(&vec![CHUNK as u32; parts.len()])?;
        // SAFETY: the extents have just been reserved, and nobody else knows them yet.
        unsafe { self.file_packs.write_gathered(&extents, &parts) }?;
        written.fetch_add((parts.len() * CHUNK) as u64, Relaxed);
        let mut known = self.file_chunks.lock();
        known.extend(hashes.into_iter().zip(extents));
        Ok(chunks.iter().map(|chunk| known[&chunk.hash]).collect())
    }

    /// Without its `chunks`, the copy is hashed at the commit.
    fn reflink(&self, name: &str, file: &File, chunks: Option<&[FileChunk]>) -> Result<Option<Saved>> {
        let number = self.next_reflink.fetch_add(1, Relaxed);
        let path = layout::reflink(&self.folder, number);
        let copy = fsutil::create(&path)?;
        if rustix::fs::ioctl_ficlone(&copy, file).is_err() {
            return fsutil::remove(&path).map(|()| None);
        }
        let size = copy.metadata().doing("look at", &path)?.len();
        let content = Content::Reflink { number, is_hashed: chunks.is_some() };
        self.insert(name, SavedFile { size, chunks: chunks.unwrap_or_default().to_vec(), content }, 0).map(Some)
    }

    fn insert(&self, name: &str, file: SavedFile, written: u64) -> Result<Saved> {
        let saved = Saved { size: file.size, written, reflinked: matches!(file.content, Content::Reflink { .. }) };
        let mut files = self.saved_files.lock();
        if files.len() == MAX_FILES && !files.contains_key(name) {
            return Err(Error::Invalid(format!("a snapshot holds at most {MAX_FILES} saved files")));
        }
        files.insert(name.into(), file);
        Ok(saved)
    }
}

/// The size of a file that can be saved under this name.
fn check(name: &str, file: &File) -> Result<u64> {
    match file.metadata().map_err(unreadable(name))? {
        _ if !manifest::is_label(name) => Err(Error::Invalid(format!("{name:?} cannot be the name of a saved file"))),
        status if !status.is_file() => Err(Error::Invalid(format!("cannot save {name}: it is not a regular file"))),
        status => Ok(status.len()),
    }
}

fn unreadable(name: &str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Io { action: "save", path: Path::new(name).into(), cause }
}

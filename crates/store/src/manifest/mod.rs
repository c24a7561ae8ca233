//! A snapshot's complete index.

mod binary;

use std::collections::{BTreeMap, HashSet};

use gpunap_chunk::{ChunkIndex, ChunkRef, Extent, Fingerprint};
use serde::Serialize;
use serde_json::Value;

use crate::layout::PackId;
use crate::{BufferKey, chunk_bytes};

/// 1 TiB, of buffers and again of saved files.
pub const MAX_CHUNKS: usize = 1 << 24;
pub const MAX_BUFFERS: usize = 1 << 20;
pub const MAX_FILES: usize = 1 << 20;
pub const MAX_NAME: usize = 1024;
/// Bytes of a named file under one checksum.
pub const BLOCK: u64 = 1 << 20;

/// Whether `name` can be a saved file's.
pub fn is_label(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len()) && !name.chars().any(char::is_control)
}

/// Whether `name` is a plain relative path, which stays inside the folder that it is joined to.
pub fn is_path(name: &str) -> bool {
    is_label(name) && name.split('/').all(|part| !matches!(part, "" | "." | "..") && part.len() <= 255)
}

/// One of the named files in a snapshot's folder.
#[derive(Debug)]
pub struct FileEntry {
    pub name: String,
    pub size: u64,
    pub checksums: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct PackEntry {
    pub id: PackId,
    /// In bytes, which are whole pages.
    pub size: u64,
}

/// A file of the job.
#[derive(Debug)]
pub struct SavedFile {
    pub size: u64,
    /// Those that are not zeros, in order.
    pub chunks: Vec<FileChunk>,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileChunk {
    pub number: u64,
    /// Its BLAKE3, which needs no key and so can be compared between files and snapshots.
    pub hash: Fingerprint,
}

/// Where a saved file's bytes are.
#[derive(Debug)]
pub enum Content {
    /// In packs: an extent for each of its chunks.
    Chunks(Vec<Extent>),
    /// In a file of the snapshot's folder. Its chunks may be unknown until the commit.
    Reflink { number: u32, is_hashed: bool },
}

impl SavedFile {
    pub fn extents(&self) -> &[Extent] {
        match &self.content {
            Content::Chunks(extents) => extents,
            Content::Reflink { .. } => &[],
        }
    }
}

/// The segment of an extent in it is an index into its packs.
#[derive(Debug)]
pub struct Manifest {
    pub id: u64,
    pub unix_time_ns: u64,
    pub metadata: Value,
    pub files: Vec<FileEntry>,
    pub packs: Vec<PackEntry>,
    /// By the number of their process.
    pub buffers: BTreeMap<u32, ChunkIndex>,
    pub saved_files: BTreeMap<String, SavedFile>,
}

/// The bytes in a snapshot. The first four add up to the size of its buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sizes {
    /// In chunks that this snapshot wrote, as they are stored.
    pub written: u64,
    /// In chunks that it shares with an earlier one, likewise.
    pub reused: u64,
    /// In chunks of zeros, which take no space.
    pub zero: u64,
    /// What compression has taken off the first two.
    pub compressed_away: u64,
    /// In its named files.
    pub files: u64,
    /// In its saved files, with their holes.
    pub saved_files: u64,
    /// In chunks of saved files that this snapshot wrote.
    pub saved_files_written: u64,
}

impl Sizes {
    /// The size of all buffers together.
    pub fn buffers(&self) -> u64 {
        self.written + self.reused + self.zero + self.compressed_away
    }
}

/// What a manifest says of its snapshot as a whole.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    /// When the snapshot was begun, in nanoseconds since 1970.
    pub unix_time_ns: u64,
    /// What the caller gave at the commit.
    pub metadata: Value,
    /// The number of buffers.
    pub buffers: usize,
    /// The number of files.
    pub files: usize,
    /// The sizes of both.
    pub sizes: Sizes,
}

impl Manifest {
    pub fn buffer(&self, key: BufferKey) -> Option<&[ChunkRef]> {
        Some(self.buffers.get(&key.process)?.buffers.get(&key.id)?)
    }

    /// Every buffer, in the order of the keys.
    pub fn all_buffers(&self) -> impl Iterator<Item = (BufferKey, &[ChunkRef])> {
        self.buffers.iter().flat_map(|(&process, index)| {
            index.buffers.iter().map(move |(&id, chunks)| (BufferKey { process, id }, &chunks[..]))
        })
    }

    /// All that it uses of its packs. Saved files may use an extent more than once.
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        let of_files = self.saved_files.values().flat_map(SavedFile::extents).copied();
        self.buffers.values().flat_map(ChunkIndex::extents).chain(of_files)
    }

    pub fn extents_mut(&mut self) -> impl Iterator<Item = &mut Extent> {
        let chunks = self.buffers.values_mut().flat_map(|index| index.buffers.values_mut().flatten());
        let of_files = self.saved_files.values_mut().filter_map(|file| match &mut file.content {
            Content::Chunks(extents) => Some(extents),
            Content::Reflink { .. } => None,
        });
        chunks.filter_map(|chunk| chunk.at.as_mut()).chain(of_files.flatten())
    }

    /// The name, size and number of each saved file that is a reflink.
    pub fn reflinks(&self) -> impl Iterator<Item = (&str, u64, u32)> {
        self.saved_files.iter().filter_map(|(name, file)| match file.content {
            Content::Reflink { number, .. } => Some((name.as_str(), file.size, number)),
            Content::Chunks(_) => None,
        })
    }

    pub fn sizes(&self) -> Sizes {
        let is_own = |at: &Extent| self.packs[usize::from(at.segment)].id.snapshot == self.id;
        let mut sizes = Sizes { files: self.files.iter().map(|file| file.size).sum(), ..Sizes::default() };
        for chunk in self.all_buffers().flat_map(|(_, chunks)| chunks) {
            let Some(at) = &chunk.at else {
                sizes.zero += chunk_bytes(1);
                continue;
            };
            *if is_own(at) { &mut sizes.written } else { &mut sizes.reused } += u64::from(at.len);
            sizes.compressed_away += chunk_bytes(1) - u64::from(at.len);
        }
        let mut counted = HashSet::new();
        for file in self.saved_files.values() {
            sizes.saved_files = sizes.saved_files.saturating_add(file.size);
            for (chunk, at) in file.chunks.iter().zip(file.extents()) {
                if is_own(at) && counted.insert((at.segment, at.offset)) {
                    sizes.saved_files_written += chunk_bytes(1).min(file.size - chunk.number * chunk_bytes(1));
                }
            }
        }
        sizes
    }
}

//! A snapshot's complete index, and its binary form.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use serde_json::Value;

use crate::envelope::{self, MAX_JSON};
use crate::files::{self, FileEntry};
use crate::layout::PackId;
use crate::{BufferKey, CHUNK, Result, Tag, ZERO_TAG, chunk_bytes};

/// 1 TiB of buffers.
pub const MAX_CHUNKS: usize = 1 << 24;
pub const MAX_BUFFERS: usize = 1 << 20;
pub const MAX_FILES: usize = 1 << 20;
const MAX_PACKS: usize = 256;

/// Where a chunk's bytes are.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub checksum: u64,
    pub slot: u32,
    /// An index into the manifest's packs.
    pub pack: u16,
}

impl Place {
    /// The place of a chunk of zeros.
    pub const NOWHERE: Self = Self { checksum: 0, slot: 0, pack: u16::MAX };

    pub fn is_stored(&self) -> bool {
        self.pack != Self::NOWHERE.pack
    }

    /// Whether one read or write can cover this chunk and then `next`. Chunks of zeros are all neighbours.
    pub fn precedes(&self, next: &Self) -> bool {
        self.pack == next.pack && (!self.is_stored() || self.slot + 1 == next.slot)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PackEntry {
    pub id: PackId,
    pub slots: u32,
}

/// A tag and a place for each chunk.
#[derive(Debug)]
pub struct Buffer {
    pub tags: Vec<Tag>,
    pub places: Vec<Place>,
}

#[derive(Debug)]
pub struct Manifest {
    pub id: u64,
    pub unix_time_ns: u64,
    pub metadata: Value,
    pub files: Vec<FileEntry>,
    pub packs: Vec<PackEntry>,
    pub buffers: BTreeMap<BufferKey, Buffer>,
}

/// The bytes in a snapshot. The first three add up to the size of its buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sizes {
    /// In chunks that this snapshot wrote.
    pub written: u64,
    /// In chunks that it shares with an earlier one.
    pub reused: u64,
    /// In chunks of zeros, which take no space.
    pub zero: u64,
    /// In its files.
    pub files: u64,
}

impl Sizes {
    /// The size of all buffers together.
    pub fn buffers(&self) -> u64 {
        self.written + self.reused + self.zero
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
    pub fn stored_places(&self) -> impl Iterator<Item = &Place> {
        self.buffers.values().flat_map(|buffer| &buffer.places).filter(|place| place.is_stored())
    }

    pub fn sizes(&self) -> Sizes {
        let mut sizes = Sizes { files: self.files.iter().map(|file| file.size).sum(), ..Sizes::default() };
        for place in self.buffers.values().flat_map(|buffer| &buffer.places) {
            *match self.packs.get(usize::from(place.pack)) {
                None => &mut sizes.zero,
                Some(pack) if pack.id.snapshot == self.id => &mut sizes.written,
                Some(_) => &mut sizes.reused,
            } += chunk_bytes(1);
        }
        sizes
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let metadata = envelope::json_bytes(&self.metadata, "the snapshot's metadata")?;
        let mut out = Vec::with_capacity(metadata.len() + self.stored_places().count() * 46 + CHUNK);
        let count = |out: &mut Vec<u8>, count: usize| out.extend((count as u32).to_le_bytes());
        out.extend(self.id.to_le_bytes());
        out.extend(self.unix_time_ns.to_le_bytes());
        count(&mut out, metadata.len());
        out.extend(metadata);
        count(&mut out, self.files.len());
        for file in &self.files {
            count(&mut out, file.name.len());
            out.extend(file.name.as_bytes());
            out.extend(file.size.to_le_bytes());
            out.extend(file.checksums.iter().flat_map(|checksum| checksum.to_le_bytes()));
        }
        count(&mut out, self.packs.len());
        for pack in &self.packs {
            out.extend(pack.id.snapshot.to_le_bytes());
            out.extend(pack.id.number.to_le_bytes());
            out.extend(pack.slots.to_le_bytes());
        }
        count(&mut out, self.buffers.len());
        for (key, buffer) in &self.buffers {
            out.extend(key.process.to_le_bytes());
            out.extend(key.id.to_le_bytes());
            count(&mut out, buffer.tags.len());
            for (tag, place) in buffer.tags.iter().zip(&buffer.places) {
                out.extend_from_slice(&place.pack.to_le_bytes());
                if place.is_stored() {
                    out.extend_from_slice(&place.slot.to_le_bytes());
                    out.extend_from_slice(&place.checksum.to_le_bytes());
                    out.extend_from_slice(tag);
                }
            }
        }
        Ok(out)
    }

    /// Parses the manifest of snapshot `id`, trusting nothing in it. The error says what is wrong.
    pub fn decode(payload: &[u8], id: u64) -> Parsed<Self> {
        let mut input = Input(payload);
        let claimed = input.u64()?;
        require(claimed == id, || format!("it is the manifest of snapshot {claimed}"))?;
        let unix_time_ns = input.u64()?;
        let length = input.count("bytes of metadata", MAX_JSON, 1)?;
        let metadata = serde_json::from_slice(input.bytes(length)?)
            .map_err(|cause| format!("the metadata is not JSON: {cause}"))?;
        let files = decode_files(&mut input)?;
        let packs = decode_packs(&mut input, id)?;
        let buffers = decode_buffers(&mut input, &packs)?;
        require(input.0.is_empty(), || "bytes follow the last buffer".into())?;
        Ok(Self { id, unix_time_ns, metadata, files, packs, buffers })
    }
}

type Parsed<T> = Result<T, String>;

fn require(condition: bool, problem: impl FnOnce() -> String) -> Parsed<()> {
    if condition { Ok(()) } else { Err(problem()) }
}

fn decode_files(input: &mut Input) -> Parsed<Vec<FileEntry>> {
    let mut entries: Vec<FileEntry> = Vec::new();
    for _ in 0..input.count("files", MAX_FILES, 13)? {
        let length = input.count("bytes in a file's name", files::MAX_NAME, 1)?;
        let bytes = input.bytes(length)?;
        let name = str::from_utf8(bytes).ok().filter(|name| files::is_valid_name(name));
        let name = name.ok_or_else(|| format!("the file name \"{}\" is not allowed", bytes.escape_ascii()))?;
        require(entries.last().is_none_or(|last| last.name.as_str() < name), || "the files are out of order".into())?;
        let size = input.u64()?;
        let checksums = input.bytes(size.div_ceil(files::BLOCK) as usize * 8)?;
        let checksums = checksums.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)).collect();
        entries.push(FileEntry { name: name.into(), size, checksums });
    }
    Ok(entries)
}

fn decode_packs(input: &mut Input, snapshot: u64) -> Parsed<Vec<PackEntry>> {
    let (mut packs, mut seen) = (Vec::new(), HashSet::new());
    for _ in 0..input.count("packs", MAX_PACKS, 16)? {
        let id = PackId { snapshot: input.u64()?, number: input.u32()? };
        let slots = input.count("slots in a pack", MAX_CHUNKS, 0)? as u32;
        require(id.snapshot <= snapshot, || format!("it uses a pack of the later snapshot {}", id.snapshot))?;
        require(seen.insert(id), || "it lists a pack twice".into())?;
        packs.push(PackEntry { id, slots });
    }
    Ok(packs)
}

fn decode_buffers(input: &mut Input, packs: &[PackEntry]) -> Parsed<BTreeMap<BufferKey, Buffer>> {
    let (mut buffers, mut room) = (BTreeMap::new(), MAX_CHUNKS);
    for _ in 0..input.count("buffers", MAX_BUFFERS, 16)? {
        let key = BufferKey { process: input.u32()?, id: input.u64()? };
        require(buffers.last_key_value().is_none_or(|(last, _)| *last < key), || {
            "the buffers are out of order".into()
        })?;
        let chunks = input.count("chunks", room, 2)?;
        room -= chunks;
        let mut buffer = Buffer { tags: vec![ZERO_TAG; chunks], places: vec![Place::NOWHERE; chunks] };
        for (chunk, (tag, place)) in buffer.tags.iter_mut().zip(&mut buffer.places).enumerate() {
            place.pack = u16::from_le_bytes(input.array()?);
            if place.is_stored() {
                (place.slot, place.checksum, *tag) = (input.u32()?, input.u64()?, input.array()?);
                let inside = packs.get(usize::from(place.pack)).is_some_and(|pack| place.slot < pack.slots);
                require(inside, || format!("chunk {chunk} of {key} lies outside the packs"))?;
                require(*tag != ZERO_TAG, || format!("chunk {chunk} of {key} is stored but tagged as zeros"))?;
            }
        }
        buffers.insert(key, buffer);
    }
    Ok(buffers)
}

/// The bytes that are still to be parsed.
struct Input<'a>(&'a [u8]);

const CUT_SHORT: &str = "the index ends in the middle of an entry";

impl<'a> Input<'a> {
    fn bytes(&mut self, length: usize) -> Parsed<&'a [u8]> {
        Ok(self.0.split_off(..length).ok_or(CUT_SHORT)?)
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(CUT_SHORT)?;
        self.0 = rest;
        Ok(*array)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The number of items that follow, each of at least `item_size` bytes: safe to allocate for.
    fn count(&mut self, what: &str, limit: usize, item_size: usize) -> Parsed<usize> {
        let count = self.u32()? as usize;
        require(count <= limit, || format!("it claims {count} {what}, above the limit of {limit}"))?;
        require(count * item_size <= self.0.len(), || format!("it claims {count} {what}, more than it has room for"))?;
        Ok(count)
    }
}

//! A manifest's binary form.

use std::collections::{BTreeMap, HashSet};

use gpunap_chunk::{ChunkIndex, ChunkRef, Codec, Extent, Fingerprint, GRAIN, PAGE};

use super::{BLOCK, Content, FileChunk, FileEntry, Manifest, PackEntry, SavedFile, is_label, is_path};
use super::{MAX_BUFFERS, MAX_CHUNKS, MAX_FILES, MAX_NAME};
use crate::envelope::{self, MAX_JSON};
use crate::layout::PackId;
use crate::{BufferKey, CHUNK, Error, Result};

const MAX_PACKS: usize = 256;
/// In place of a pack: the chunk is zeros.
const NO_PACK: u16 = u16::MAX;
/// In place of a reflink's number: the saved file is in packs.
const NO_REFLINK: u32 = u32::MAX;

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let metadata = envelope::json_bytes(&self.metadata, "the snapshot's metadata")?;
        if self.saved_files.values().map(|file| file.chunks.len()).sum::<usize>() > MAX_CHUNKS {
            return Err(Error::Invalid("a snapshot holds at most 1 TiB of saved files".into()));
        }
        let mut out = Vec::with_capacity(metadata.len() + self.extents().count() * 48 + CHUNK);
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
            count(&mut out, pack.size as usize / PAGE);
        }
        count(&mut out, self.all_buffers().count());
        for (key, chunks) in self.all_buffers() {
            out.extend(key.process.to_le_bytes());
            out.extend(key.id.to_le_bytes());
            count(&mut out, chunks.len());
            for chunk in chunks {
                let Some(at) = &chunk.at else {
                    out.extend_from_slice(&NO_PACK.to_le_bytes());
                    continue;
                };
                encode_extent(&mut out, at);
                out.extend_from_slice(&chunk.fingerprint.to_bytes());
            }
        }
        count(&mut out, self.saved_files.len());
        self.saved_files.iter().for_each(|(name, file)| encode_saved_file(&mut out, name, file));
        Ok(out)
    }

    /// Parses the manifest of snapshot `id`, trusting nothing in it. The error says what is wrong.
    pub fn decode(payload: &[u8], version: u32, id: u64) -> Parsed<Self> {
        let mut input = Input { rest: payload, version };
        let claimed = input.u64()?;
        require(claimed == id, || format!("it is the manifest of snapshot {claimed}"))?;
        let unix_time_ns = input.u64()?;
        let length = input.count("bytes of metadata", MAX_JSON, 1)?;
        let metadata = serde_json::from_slice(input.bytes(length)?)
            .map_err(|cause| format!("the metadata is not JSON: {cause}"))?;
        let files = decode_files(&mut input)?;
        let packs = decode_packs(&mut input, id)?;
        let buffers = decode_buffers(&mut input, &packs)?;
        let saved_files = if version == 1 { BTreeMap::new() } else { decode_saved_files(&mut input, &packs)? };
        require(input.rest.is_empty(), || "bytes follow the last entry".into())?;
        Ok(Self { id, unix_time_ns, metadata, files, packs, buffers, saved_files })
    }
}

fn count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u32).to_le_bytes());
}

fn encode_extent(out: &mut Vec<u8>, at: &Extent) {
    out.extend_from_slice(&at.segment.to_le_bytes());
    count(out, at.offset as usize / GRAIN);
    out.extend_from_slice(&((at.len as usize / GRAIN) as u16).to_le_bytes());
    out.extend_from_slice(&at.checksum.to_le_bytes());
}

fn encode_saved_file(out: &mut Vec<u8>, name: &str, file: &SavedFile) {
    count(out, name.len());
    out.extend(name.as_bytes());
    out.extend(file.size.to_le_bytes());
    let reflink = match file.content {
        Content::Chunks(_) => NO_REFLINK,
        Content::Reflink { number, .. } => number,
    };
    out.extend(reflink.to_le_bytes());
    count(out, file.chunks.len());
    for (index, chunk) in file.chunks.iter().enumerate() {
        out.extend_from_slice(&chunk.number.to_le_bytes());
        out.extend_from_slice(&chunk.hash.to_bytes());
        file.extents().get(index).into_iter().for_each(|at| encode_extent(out, at));
    }
}

type Parsed<T> = Result<T, String>;

fn require(condition: bool, problem: impl FnOnce() -> String) -> Parsed<()> {
    if condition { Ok(()) } else { Err(problem()) }
}

fn decode_files(input: &mut Input) -> Parsed<Vec<FileEntry>> {
    let mut entries: Vec<FileEntry> = Vec::new();
    for _ in 0..input.count("files", MAX_FILES, 13)? {
        let name = input.name(is_path)?;
        require(entries.last().is_none_or(|last| last.name.as_str() < name), || "the files are out of order".into())?;
        let size = input.u64()?;
        let checksums = input.bytes(size.div_ceil(BLOCK) as usize * 8)?;
        let checksums = checksums.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)).collect();
        entries.push(FileEntry { name: name.into(), size, checksums });
    }
    Ok(entries)
}

fn decode_packs(input: &mut Input, snapshot: u64) -> Parsed<Vec<PackEntry>> {
    let (mut packs, mut seen) = (Vec::new(), HashSet::new());
    for _ in 0..input.count("packs", MAX_PACKS, 16)? {
        let id = PackId { snapshot: input.u64()?, number: input.u32()? };
        let unit = if input.version == 1 { CHUNK } else { PAGE };
        let size = (input.count("pages in a pack", MAX_CHUNKS * CHUNK / unit, 0)? * unit) as u64;
        require(id.snapshot <= snapshot, || format!("it uses a pack of the later snapshot {}", id.snapshot))?;
        require(seen.insert(id), || "it lists a pack twice".into())?;
        packs.push(PackEntry { id, size });
    }
    Ok(packs)
}

fn decode_buffers(input: &mut Input, packs: &[PackEntry]) -> Parsed<BTreeMap<u32, ChunkIndex>> {
    let (mut processes, mut last, mut left) = (BTreeMap::<u32, ChunkIndex>::new(), None, MAX_CHUNKS);
    for _ in 0..input.count("buffers", MAX_BUFFERS, 16)? {
        let key = BufferKey { process: input.u32()?, id: input.u64()? };
        require(last.replace(key) < Some(key), || "the buffers are out of order".into())?;
        let mut chunks = vec![ChunkRef::ZERO; input.count("chunks", left, 2)?];
        left -= chunks.len();
        for (number, chunk) in chunks.iter_mut().enumerate() {
            chunk.at = input.extent(packs).map_err(|problem| format!("chunk {number} of {key}: {problem}"))?;
            if chunk.at.is_some() {
                chunk.fingerprint = Fingerprint::from_bytes(&input.array()?);
                require(chunk.fingerprint != Fingerprint::ZERO, || {
                    format!("chunk {number} of {key} is stored but has the fingerprint of zeros")
                })?;
            }
        }
        processes.entry(key.process).or_default().buffers.insert(key.id, chunks);
    }
    Ok(processes)
}

fn decode_saved_files(input: &mut Input, packs: &[PackEntry]) -> Parsed<BTreeMap<String, SavedFile>> {
    let (mut files, mut last, mut left) = (BTreeMap::new(), None, MAX_CHUNKS);
    for _ in 0..input.count("saved files", MAX_FILES, 21)? {
        let name = input.name(is_label)?;
        require(last.replace(name) < Some(name), || "the saved files are out of order".into())?;
        let file = decode_saved_file(input, packs, left).map_err(|problem| format!("saved file {name}: {problem}"))?;
        left -= file.chunks.len();
        files.insert(name.into(), file);
    }
    Ok(files)
}

fn decode_saved_file(input: &mut Input, packs: &[PackEntry], most_chunks: usize) -> Parsed<SavedFile> {
    let (size, reflink) = (input.u64()?, input.u32()?);
    require(i64::try_from(size).is_ok(), || format!("no file has {size} bytes"))?;
    let (mut chunks, mut extents, mut next) = (Vec::new(), Vec::new(), 0);
    for _ in 0..input.count("chunks", most_chunks, 40)? {
        let number = input.u64()?;
        require((next..size.div_ceil(CHUNK as u64)).contains(&number), || format!("chunk {number} is out of place"))?;
        next = number + 1;
        chunks.push(FileChunk { number, hash: Fingerprint::from_bytes(&input.array()?) });
        if reflink == NO_REFLINK {
            let at = input.extent(packs)?.ok_or(OUTSIDE)?;
            require(at.codec == Codec::Raw, || format!("chunk {number} is compressed"))?;
            extents.push(at);
        }
    }
    let content = match reflink {
        NO_REFLINK => Content::Chunks(extents),
        number => Content::Reflink { number, is_hashed: true },
    };
    Ok(SavedFile { size, chunks, content })
}

/// The bytes that are still to be parsed.
struct Input<'a> {
    rest: &'a [u8],
    version: u32,
}

const CUT_SHORT: &str = "the index ends in the middle of an entry";
const OUTSIDE: &str = "a chunk lies outside the packs";

impl<'a> Input<'a> {
    fn bytes(&mut self, length: usize) -> Parsed<&'a [u8]> {
        Ok(self.rest.split_off(..length).ok_or(CUT_SHORT)?)
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(CUT_SHORT)?;
        self.rest = rest;
        Ok(*array)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn name(&mut self, is_allowed: fn(&str) -> bool) -> Parsed<&'a str> {
        let length = self.count("bytes in a file's name", MAX_NAME, 1)?;
        let bytes = self.bytes(length)?;
        let name = str::from_utf8(bytes).ok().filter(|name| is_allowed(name));
        name.ok_or_else(|| format!("the file name \"{}\" is not allowed", bytes.escape_ascii()))
    }

    fn extent(&mut self, packs: &[PackEntry]) -> Parsed<Option<Extent>> {
        let pack = u16::from_le_bytes(self.array()?);
        if pack == NO_PACK {
            return Ok(None);
        }
        let (place, grain) = (u64::from(self.u32()?), GRAIN as u32);
        let at = match self.version {
            1 => Extent::new(pack, place * CHUNK as u64, CHUNK as u32),
            _ => Extent::new(pack, place * u64::from(grain), u32::from(u16::from_le_bytes(self.array()?)) * grain),
        };
        require(Extent::is_possible(at.len), || format!("a chunk cannot be stored in {} bytes", at.len))?;
        require(packs.get(usize::from(pack)).is_some_and(|pack| at.end() <= pack.size), || OUTSIDE.into())?;
        Ok(Some(Extent { checksum: self.u64()?, ..at }))
    }

    /// The number of items that follow, each of at least `item_size` bytes: safe to allocate for.
    fn count(&mut self, what: &str, limit: usize, item_size: usize) -> Parsed<usize> {
        let count = self.u32()? as usize;
        require(count <= limit, || format!("it claims {count} {what}, above the limit of {limit}"))?;
        require(count * item_size <= self.rest.len(), || {
            format!("it claims {count} {what}, more than it has room for")
        })?;
        Ok(count)
    }
}

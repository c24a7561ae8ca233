//! Reading one committed snapshot.

use std::borrow::Borrow;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::envelope::{self, Kind};
use crate::fsutil::Locked;
use crate::layout::{self, Layout};
use crate::manifest::{Buffer, Manifest, Place};
use crate::pack::Pack;
use crate::{BufferKey, CHUNK, Damage, Error, Result, Summary, Tag, chunk_bytes, files, fsutil};

/// An open snapshot, which any number of threads may read. Pruning leaves it alone until it is dropped.
#[derive(Debug)]
pub struct Snapshot {
    pub(crate) layout: Layout,
    pub(crate) manifest: Manifest,
    pub(crate) packs: Vec<Pack>,
    _pin: Locked,
}

impl Snapshot {
    pub(crate) fn open(layout: &Layout, id: u64) -> Result<Self> {
        let opened = Self::load(layout, id);
        // Asked last, with the lock held: pruning renames the folder, and cannot once a reader has the lock.
        if !fsutil::exists(&layout.snapshot(id))? {
            return Err(Error::NoSuchSnapshot { store: layout.root().into(), id });
        }
        opened.map_err(|error| error.in_snapshot(id))
    }

    fn load(layout: &Layout, id: u64) -> Result<Self> {
        let path = layout.manifest(id);
        let pin = Locked::new(fsutil::open(&path)?.0);
        // A file system without locks has no writer either, so any other failure does no harm.
        while pin.file.lock_shared().is_err_and(|cause| cause.kind() == ErrorKind::Interrupted) {}
        let payload = envelope::read_from(&pin.file, &path, Kind::Manifest)?;
        let manifest = Manifest::decode(&payload, id).map_err(|problem| Damage::new(&path, problem))?;
        let packs = manifest.packs.iter().map(|pack| Pack::new(layout.pack(pack.id))).collect();
        Ok(Self { layout: layout.clone(), manifest, packs, _pin: pin })
    }

    /// The snapshot's number; the first is 1.
    pub fn id(&self) -> u64 {
        self.manifest.id
    }

    /// When the snapshot was begun.
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.manifest.unix_time_ns)
    }

    /// What the caller gave at the commit.
    pub fn metadata(&self) -> &Value {
        &self.manifest.metadata
    }

    /// Time, metadata, counts and sizes.
    pub fn summary(&self) -> Summary {
        let Manifest { unix_time_ns, metadata, files, buffers, .. } = &self.manifest;
        let (metadata, sizes) = (metadata.clone(), self.manifest.sizes());
        Summary { unix_time_ns: *unix_time_ns, metadata, buffers: buffers.len(), files: files.len(), sizes }
    }

    /// Each buffer's key and size in bytes, in the order of the keys.
    pub fn buffers(&self) -> impl Iterator<Item = (BufferKey, u64)> {
        self.manifest.buffers.iter().map(|(key, buffer)| (*key, chunk_bytes(buffer.tags.len() as u32)))
    }

    /// Each file's name and size in bytes, in the order of the names.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.manifest.files.iter().map(|file| (file.name.as_str(), file.size))
    }

    /// The tag of each chunk of a buffer. Chunks of zeros have [`crate::ZERO_TAG`].
    pub fn tags(&self, key: BufferKey) -> Result<&[Tag]> {
        Ok(&self.buffer(key)?.tags)
    }

    /// Reads a range or a slice of chunk indexes into `out`, which has [`CHUNK`] bytes for each, and checks them. Neighbours
    /// on disk take one read, which is direct if `out` is page-aligned. After an error, `out` holds zeros.
    pub fn read_chunks(
        &self,
        key: BufferKey,
        chunks: impl IntoIterator<Item: Borrow<u32>>,
        out: &mut [u8],
    ) -> Result<()> {
        let located = chunks.into_iter().map(|chunk| Ok((*chunk.borrow(), self.place(key, *chunk.borrow())?)));
        let result = located.collect::<Result<Vec<_>>>().and_then(|located| self.read_located(key, &located, out));
        if result.is_err() {
            out.fill(0);
        }
        result
    }

    fn read_located(&self, key: BufferKey, located: &[(u32, Place)], mut out: &mut [u8]) -> Result<()> {
        if out.len() != located.len() * CHUNK {
            return Err(Error::Invalid(format!("cannot read {} chunks into {} bytes", located.len(), out.len())));
        }
        for run in located.chunk_by(|(_, place), (_, next)| place.precedes(next)) {
            let bytes;
            (bytes, out) = out.split_at_mut(run.len() * CHUNK);
            if !run[0].1.is_stored() {
                bytes.fill(0);
            } else if let Some(damage) = self.read_run(key, run, bytes)?.into_iter().next() {
                return Err(damage.into());
            }
        }
        Ok(())
    }

    /// Reads stored chunks that are neighbours in one pack, and gives the damage of each that is not whole.
    pub(crate) fn read_run(&self, key: BufferKey, run: &[(u32, Place)], out: &mut [u8]) -> Result<Vec<Damage>> {
        let (chunk, place) = run[0];
        let mut found = Vec::new();
        let read =
            self.packs[usize::from(place.pack)].read(place.slot, out).err().map(Error::into_damage).transpose()?;
        match read {
            None => {
                for (&(chunk, place), data) in run.iter().zip(out.chunks(CHUNK)) {
                    if xxh3_64(data) != place.checksum {
                        found.push(self.condemn(key, chunk, place, "the chunk does not match its checksum"));
                    }
                }
            }
            Some(damage) if run.len() == 1 => found.push(self.condemn(key, chunk, place, &damage.problem)),
            // One at a time, to learn which chunks are lost.
            Some(_) => {
                for (one, data) in run.chunks(1).zip(out.chunks_mut(CHUNK)) {
                    found.extend(self.read_run(key, one, data)?);
                }
            }
        }
        Ok(found)
    }

    /// Describes the damage of a stored chunk, and marks its pack so that no later snapshot builds on it.
    pub(crate) fn condemn(&self, key: BufferKey, chunk: u32, place: Place, problem: &str) -> Damage {
        let pack = self.manifest.packs[usize::from(place.pack)].id;
        fsutil::leave_mark(&self.layout.damage_mark(pack));
        let damage = Damage::new(&self.layout.pack(pack), problem).at(chunk_bytes(place.slot)).in_snapshot(self.id());
        Damage { buffer: Some(key), chunk: Some(chunk), ..damage }
    }

    /// Checks all files in parallel and gives their folder, to be read in place while this snapshot is open.
    pub fn verified_files_dir(&self) -> Result<PathBuf> {
        match self.verify_files()?.into_iter().next() {
            Some(damage) => Err(damage.into()),
            None => Ok(self.files_dir()),
        }
    }

    pub(crate) fn verify_files(&self) -> Result<Vec<Damage>> {
        let found = files::verify(&self.files_dir(), &self.manifest.files)?;
        if !found.is_empty() {
            fsutil::leave_mark(&self.damage_mark());
        }
        Ok(found.into_iter().map(|damage| damage.in_snapshot(self.id())).collect())
    }

    pub(crate) fn files_dir(&self) -> PathBuf {
        self.layout.snapshot(self.id()).join(layout::FILES)
    }

    fn damage_mark(&self) -> PathBuf {
        self.layout.snapshot(self.id()).join(layout::DAMAGED)
    }

    /// Whether a reader has found damage in the snapshot's files, or anywhere in a pack that it uses. The chunks that this
    /// snapshot needs may still be whole: only reading them tells.
    pub fn is_suspect(&self) -> Result<bool> {
        let packs = self.manifest.packs.iter().map(|pack| self.layout.damage_mark(pack.id));
        for mark in packs.chain([self.damage_mark()]) {
            if fsutil::exists(&mark)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn buffer(&self, key: BufferKey) -> Result<&Buffer> {
        self.manifest.buffers.get(&key).ok_or_else(|| Error::Invalid(format!("snapshot {} has no {key}", self.id())))
    }

    fn place(&self, key: BufferKey, chunk: u32) -> Result<Place> {
        let place = self.buffer(key)?.places.get(chunk as usize).copied();
        place.ok_or_else(|| Error::Invalid(format!("{key} has no chunk {chunk} in snapshot {}", self.id())))
    }
}

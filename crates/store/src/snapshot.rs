//! Reading one committed snapshot.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gpunap_chunk::{ChunkIndex, ChunkSource, Extent};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::envelope::{self, Kind};
use crate::fsutil::Locked;
use crate::layout::{self, Layout};
use crate::manifest::Manifest;
use crate::pack::{Caching, Pack};
use crate::{BufferKey, Damage, Error, Result, Summary, chunk_bytes, files, fsutil};

/// Whose a chunk is.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Buffer(BufferKey, u32),
    SavedFile(&'a str),
}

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
        let (version, payload) = envelope::read_from(&pin.file, &path, Kind::Manifest)?;
        let manifest = Manifest::decode(&payload, version, id).map_err(|problem| Damage::new(&path, problem))?;
        let packs = manifest.packs.iter().map(|pack| Pack::new(layout.pack(pack.id), Caching::Direct)).collect();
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
        let Manifest { unix_time_ns, metadata, files, .. } = &self.manifest;
        let (metadata, sizes) = (metadata.clone(), self.manifest.sizes());
        Summary { unix_time_ns: *unix_time_ns, metadata, buffers: self.buffers().count(), files: files.len(), sizes }
    }

    /// Each buffer's key and size in bytes, in the order of the keys.
    pub fn buffers(&self) -> impl Iterator<Item = (BufferKey, u64)> {
        self.manifest.all_buffers().map(|(key, chunks)| (key, chunk_bytes(chunks.len() as u32)))
    }

    /// Each file's name and size in bytes, in the order of the names.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.manifest.files.iter().map(|file| (file.name.as_str(), file.size))
    }

    /// The chunks of a process's buffers, with this snapshot as their source.
    pub fn chunk_index(&self, process: u32) -> &ChunkIndex {
        static EMPTY: ChunkIndex = ChunkIndex { buffers: std::collections::BTreeMap::new() };
        self.manifest.buffers.get(&process).unwrap_or(&EMPTY)
    }

    /// [`ChunkSource::read`], with an error that describes any damage. Neighbours on disk take one read, which goes
    /// straight into `out` if it is whole pages. After an error, `out` holds zeros.
    pub fn read_extents(&self, at: &[Extent], out: &mut [u8]) -> Result<()> {
        let is_ours = at.iter().all(|at| usize::from(at.segment) < self.packs.len());
        if !is_ours || at.iter().map(|at| at.len as usize).sum::<usize>() != out.len() {
            return Err(Error::Invalid(format!("cannot read these {} chunks into {} bytes", at.len(), out.len())));
        }
        let result =
            gpunap_chunk::runs(at).try_for_each(|(run, bytes)| match self.read_run(run, &mut out[bytes])?.first() {
                Some((at, problem)) => Err(self.condemn(at, self.owner(at), problem).into()),
                None => Ok(()),
            });
        result.inspect_err(|_| out.fill(0))
    }

    /// Reads chunks that are neighbours in one pack, and gives the problem of each that is not whole.
    pub(crate) fn read_run(&self, run: &[Extent], mut out: &mut [u8]) -> Result<Vec<(Extent, String)>> {
        let read = self.packs[usize::from(run[0].segment)].read(run[0].offset, out);
        let (damage, mut found) = (read.err().map(Error::into_damage).transpose()?, Vec::new());
        for at in run {
            let data = out.split_off_mut(..at.len as usize).unwrap_or_default();
            match &damage {
                None if xxh3_64(data) == at.checksum => {}
                None => found.push((*at, "the chunk does not match its checksum".into())),
                Some(damage) if run.len() == 1 => found.push((*at, damage.problem.clone())),
                // One at a time, to learn which chunks are lost.
                Some(_) => found.extend(self.read_run(&[*at], data)?),
            }
        }
        Ok(found)
    }

    /// Every stored chunk with its owner, in the order of the manifest.
    pub(crate) fn stored_chunks(&self) -> impl Iterator<Item = (Owner<'_>, &Extent)> {
        let of_buffers = self.manifest.all_buffers().flat_map(|(key, chunks)| {
            (0..).zip(chunks).filter_map(move |(number, chunk)| Some((Owner::Buffer(key, number), chunk.at.as_ref()?)))
        });
        let files = self.manifest.saved_files.iter();
        of_buffers.chain(files.flat_map(|(name, file)| file.extents().iter().map(|at| (Owner::SavedFile(name), at))))
    }

    fn owner(&self, at: &Extent) -> Option<Owner<'_>> {
        self.stored_chunks().find(|(_, other)| *other == at).map(|(owner, _)| owner)
    }

    /// Describes the damage of a stored chunk, and marks its pack so that no later snapshot builds on it.
    pub(crate) fn condemn(&self, at: &Extent, owner: Option<Owner>, problem: &str) -> Damage {
        let pack = self.manifest.packs[usize::from(at.segment)].id;
        fsutil::leave_mark(&self.layout.damage_mark(pack));
        let damage = Damage::new(&self.layout.pack(pack), problem).at(at.offset).in_snapshot(self.id());
        match owner {
            Some(Owner::Buffer(key, chunk)) => Damage { buffer: Some(key), chunk: Some(chunk), ..damage },
            Some(Owner::SavedFile(name)) => damage.in_saved_file(name),
            None => damage,
        }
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

    pub(crate) fn damage_mark(&self) -> PathBuf {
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
}

impl ChunkSource for Snapshot {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> gpunap_chunk::Result<()> {
        Ok(self.read_extents(at, out)?)
    }
}

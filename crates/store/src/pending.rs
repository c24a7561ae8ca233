//! A snapshot from its beginning to its commit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, mem};

use serde::Serialize;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::Inheritance;
use crate::envelope::{self, Kind};
use crate::error::Context;
use crate::layout::{self, Layout, PackId};
use crate::manifest::{Buffer, MAX_BUFFERS, MAX_CHUNKS, Manifest, PackEntry, Place};
use crate::pack::Pack;
use crate::writer::{self, Turn};
use crate::{BATCH, Base, BufferKey, CHUNK, Damage, Error, Result, Sizes, Tag, ZERO_TAG};
use crate::{chunk_bytes, files, fsutil, parallel};

/// Writers to one file wait for each other on tmpfs, so batches go to this many packs in turn.
const PACKS: usize = parallel::THREADS;
/// So many chunks go to the first pack before the turns start, which keeps a small snapshot in one file.
const SMALL: usize = 256;
/// Chunks in one write from memory: 4 MiB.
const WRITE_CHUNKS: usize = 64;

/// A snapshot that is being written. Dropping it removes its files.
///
/// Declare each buffer with [`add_buffer`](Self::add_buffer), supply the chunks that it asks for with
/// [`write_from_memory`](Self::write_from_memory) or [`write_chunks`](Self::write_chunks), put files into
/// [`files_dir`](Self::files_dir), and [`commit`](Self::commit).
#[derive(Debug)]
pub struct Pending {
    id: u64,
    unix_time_ns: u64,
    folder: PathBuf,
    files_dir: PathBuf,
    base: Option<Inheritance>,
    /// Until the commit, a place's pack is an index into `packs` if below `PACKS`, and else `PACKS` above the base's index.
    buffers: BTreeMap<BufferKey, Buffer>,
    chunks: usize,
    packs: Vec<NewPack>,
    current_pack: usize,
    turn: Turn,
}

#[derive(Debug)]
struct NewPack {
    file: Pack,
    /// The chunk that belongs in each slot.
    owners: Vec<(BufferKey, u32)>,
    slots: Mutex<Vec<Slot>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Slot {
    Empty,
    Writing,
    Written { checksum: u64 },
}

/// The outcome of a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Committed {
    /// The new snapshot's id.
    pub id: u64,
    /// The snapshot that it was compared with.
    pub base: Option<u64>,
    /// The bytes written, reused and left out as zeros.
    pub sizes: Sizes,
}

impl NewPack {
    /// Writes whole chunks to the slots that start at `first`, and notes their checksums.
    fn write(&self, first: u32, chunks: &[&[u8]]) -> Result<()> {
        let range = first as usize..first as usize + chunks.len();
        {
            let mut slots = parallel::lock(&self.slots);
            if let Some(taken) = range.clone().find(|&slot| slots[slot] != Slot::Empty) {
                let (key, chunk) = self.owners[taken];
                return Err(Error::Invalid(format!("chunk {chunk} of {key} was given twice")));
            }
            slots[range.clone()].fill(Slot::Writing);
        }
        let mut states: Vec<_> = chunks.iter().map(|data| Slot::Written { checksum: xxh3_64(data) }).collect();
        let result = self.file.write(self.owners.len() as u32, first, chunks);
        if result.is_err() {
            states.fill(Slot::Empty);
        }
        parallel::lock(&self.slots)[range].copy_from_slice(&states);
        result
    }
}

impl Pending {
    pub(crate) fn begin(turn: Turn, base: Base) -> Result<Self> {
        let layout = turn.0.store.layout.clone();
        let id = writer::remove_uncommitted(&layout)?.checked_add(1);
        let id =
            id.ok_or_else(|| Error::Invalid(format!("{} has run out of snapshot ids", layout.root().display())))?;
        let base = Inheritance::choose(&turn.0.store, base, turn.0.punches_holes)?;
        let new_pack = |number| NewPack {
            file: Pack::new(layout.pack(PackId { snapshot: id, number })),
            owners: Vec::new(),
            slots: Mutex::default(),
        };
        let folder = layout.snapshot(id).with_extension(layout::PENDING);
        let pending = Self {
            id,
            unix_time_ns: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64,
            files_dir: folder.join(layout::FILES),
            folder,
            base,
            buffers: BTreeMap::new(),
            chunks: 0,
            packs: (0..PACKS as u32).map(new_pack).collect(),
            current_pack: 0,
            turn,
        };
        fsutil::create_folder(&pending.files_dir)?;
        Ok(pending)
    }

    /// The id that the snapshot will have.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The id and the metadata of the snapshot that this one builds on.
    pub fn base(&self) -> Option<(u64, &Value)> {
        self.base.as_ref().map(|base| (base.manifest.id, &base.manifest.metadata))
    }

    /// The staging folder, empty at first. The regular files in it at the commit, at any depth, become the snapshot's.
    pub fn files_dir(&self) -> &Path {
        &self.files_dir
    }

    /// Declares a buffer with one tag for each chunk, and gives the indexes of the chunks that have to be written. Those
    /// can include unchanged ones, whose pack is damaged or is being given up. This does no I/O.
    pub fn add_buffer(&mut self, key: BufferKey, tags: Vec<Tag>) -> Result<Vec<u32>> {
        if self.buffers.contains_key(&key) {
            return Err(Error::Invalid(format!("{key} was added twice")));
        }
        if self.buffers.len() == MAX_BUFFERS || self.chunks + tags.len() > MAX_CHUNKS {
            return Err(Error::Invalid(format!("a snapshot holds at most {MAX_BUFFERS} buffers and 1 TiB in them")));
        }
        let find = self.base.as_ref().map(|base| base.finder(key));
        let (mut needed, mut places) = (Vec::new(), vec![Place::NOWHERE; tags.len()]);
        for (chunk, tag) in tags.iter().enumerate().filter(|(_, tag)| **tag != ZERO_TAG) {
            if let Some(place) = find.as_ref().and_then(|find| find(chunk, tag)) {
                places[chunk] = Place { pack: place.pack + PACKS as u16, ..place };
                continue;
            }
            if needed.len() % BATCH == 0 && self.packs[0].owners.len() >= SMALL {
                self.current_pack = (self.current_pack + 1) % PACKS;
            }
            let owners = &mut self.packs[self.current_pack].owners;
            places[chunk] = Place { checksum: 0, slot: owners.len() as u32, pack: self.current_pack as u16 };
            owners.push((key, chunk as u32));
            needed.push(chunk as u32);
        }
        for pack in &self.packs {
            parallel::lock(&pack.slots).resize(pack.owners.len(), Slot::Empty);
        }
        self.chunks += tags.len();
        self.buffers.insert(key, Buffer { tags, places });
        Ok(needed)
    }

    /// Writes every needed chunk that is not written yet, in parallel and without copying. `source` gives a chunk's
    /// [`CHUNK`] bytes; the I/O is direct if they are page-aligned.
    pub fn write_from_memory<'a>(&self, source: impl Fn(BufferKey, u32) -> &'a [u8] + Sync) -> Result<()> {
        let failed = AtomicBool::new(false);
        let write_pack = |pack: &NewPack| {
            let empty: Vec<u32> = (0..)
                .zip(parallel::lock(&pack.slots).iter())
                .filter(|(_, s)| **s == Slot::Empty)
                .map(|(n, _)| n)
                .collect();
            let runs = empty.chunk_by(|slot, next| slot + 1 == *next).flat_map(|run| run.chunks(WRITE_CHUNKS));
            for run in runs.take_while(|_| !failed.load(Ordering::Relaxed)) {
                let fetch = |&(key, chunk): &(BufferKey, u32)| match source(key, chunk) {
                    data if data.len() == CHUNK => Ok(data),
                    data => {
                        Err(Error::Invalid(format!("chunk {chunk} of {key} has {} bytes, not {CHUNK}", data.len())))
                    }
                };
                let chunks =
                    pack.owners[run[0] as usize..][..run.len()].iter().map(fetch).collect::<Result<Vec<_>>>()?;
                pack.write(run[0], &chunks)?;
            }
            Ok(())
        };
        parallel::for_each(&self.used_packs(), |pack| {
            write_pack(pack).inspect_err(|_| failed.store(true, Ordering::Relaxed))
        })
    }

    /// Writes needed chunks of one buffer from `data`, which has [`CHUNK`] bytes for each. Any number of threads may call
    /// this, in any order. It is fastest with page-aligned data and the needed indexes cut into groups of [`BATCH`].
    pub fn write_chunks(&self, key: BufferKey, chunks: &[u32], data: &[u8]) -> Result<()> {
        if data.len() != chunks.len() * CHUNK {
            return Err(Error::Invalid(format!("cannot write {} chunks from {} bytes", chunks.len(), data.len())));
        }
        let buffer = self.buffers.get(&key).ok_or_else(|| Error::Invalid(format!("{key} has not been added")))?;
        let locate = |&chunk: &u32| {
            let place = buffer.places.get(chunk as usize).copied().filter(|place| usize::from(place.pack) < PACKS);
            place.ok_or_else(|| Error::Invalid(format!("the snapshot does not need chunk {chunk} of {key}")))
        };
        let mut data = data.chunks(CHUNK);
        for run in chunks.iter().map(locate).collect::<Result<Vec<_>>>()?.chunk_by(Place::precedes) {
            let parts: Vec<_> = data.by_ref().take(run.len()).collect();
            self.packs[usize::from(run[0].pack)].write(run[0].slot, &parts)?;
        }
        Ok(())
    }

    /// Makes the snapshot durable, then visible, in one atomic step. Whatever fails, earlier snapshots stay whole.
    pub fn commit(mut self, metadata: Value) -> Result<Committed> {
        let (packs, buffers) = self.finish_index()?;
        let files = files::seal(&self.files_dir)?;
        parallel::for_each(&self.used_packs(), |pack| pack.file.sync())?;
        let manifest = Manifest { id: self.id, unix_time_ns: self.unix_time_ns, metadata, files, packs, buffers };
        envelope::write(&self.folder.join(layout::MANIFEST), Kind::Manifest, &manifest.encode()?)?;
        let layout = self.layout();
        fsutil::sync(&self.folder)?;
        fsutil::sync(&layout.join(layout::PACKS))?;
        // A reader may have found damage in the base since this snapshot began.
        for pack in &manifest.packs {
            let path = layout.pack(pack.id);
            fsutil::expect_size(&path, chunk_bytes(pack.slots))?;
            if fsutil::exists(&layout.damage_mark(pack.id))? {
                return Err(
                    Damage::new(&path, "the new snapshot would have reused this damaged pack; take another").into()
                );
            }
        }
        fs::rename(&self.folder, layout.snapshot(self.id)).doing("commit", &self.folder)?;
        fsutil::sync(&layout.join(layout::SNAPSHOTS))?;
        Ok(Committed { id: self.id, base: self.base().map(|(id, _)| id), sizes: manifest.sizes() })
    }

    /// Fills in the new chunks' checksums, and numbers the packs that are used as the manifest lists them.
    fn finish_index(&mut self) -> Result<(Vec<PackEntry>, BTreeMap<BufferKey, Buffer>)> {
        let entry = |(number, pack): (u32, &NewPack)| PackEntry {
            id: PackId { snapshot: self.id, number },
            slots: pack.owners.len() as u32,
        };
        let mut candidates: Vec<_> = (0..).zip(&self.packs).map(entry).collect();
        candidates.extend(self.base.iter().flat_map(|base| &base.manifest.packs));
        let slots: Vec<_> = self.packs.iter().map(|pack| parallel::lock(&pack.slots)).collect();
        let (mut used, mut numbers) = (Vec::new(), vec![None; candidates.len()]);
        let mut buffers = mem::take(&mut self.buffers);
        for (key, buffer) in &mut buffers {
            for (chunk, place) in buffer.places.iter_mut().enumerate().filter(|(_, place)| place.is_stored()) {
                let index = usize::from(place.pack);
                match slots.get(index).map(|slots| slots[place.slot as usize]) {
                    Some(Slot::Written { checksum }) => place.checksum = checksum,
                    Some(_) => {
                        return Err(Error::Invalid(format!("cannot commit: chunk {chunk} of {key} was not written")));
                    }
                    None => {}
                }
                place.pack = *numbers[index].get_or_insert_with(|| {
                    used.push(candidates[index]);
                    used.len() as u16 - 1
                });
            }
        }
        Ok((used, buffers))
    }

    fn used_packs(&self) -> Vec<&NewPack> {
        self.packs.iter().filter(|pack| !pack.owners.is_empty()).collect()
    }

    fn layout(&self) -> &Layout {
        &self.turn.0.store.layout
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.packs.clear();
        // After a commit this finds nothing. What it fails to remove, the next snapshot's beginning does.
        let _ = writer::remove_uncommitted(self.layout());
    }
}

//! Looking for damage: quickly by sizes, or thoroughly by reading everything.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::envelope::{self, Kind};
use crate::manifest::{Buffer, PackEntry, Place};
use crate::pack::Pack;
use crate::{BATCH, BufferKey, CHUNK, Damage, Error, PageBuffer, Result, Snapshot, Store, Tag};
use crate::{chunk_bytes, files, fsutil, layout, parallel};

/// About so many damaged chunks of a snapshot are named; the rest are counted.
const MAX_NAMED: usize = 1000;

/// A chunk that matches its checksum, as a [`ChunkCheck`] sees it.
#[derive(Debug)]
pub struct StoredChunk<'a> {
    /// The snapshot that is being verified.
    pub snapshot: &'a Snapshot,
    /// The chunk's buffer.
    pub buffer: BufferKey,
    /// Its index in the buffer.
    pub chunk: u32,
    /// Its tag, which may be [`UNKNOWN_TAG`](crate::UNKNOWN_TAG).
    pub tag: &'a Tag,
    /// Its bytes.
    pub data: &'a [u8],
}

/// The caller's own test of a chunk: whether the data fits the tag.
pub type ChunkCheck<'a> = &'a (dyn Fn(&StoredChunk) -> bool + Sync);

impl Snapshot {
    /// Finds packs and files that are missing or have the wrong size, without reading them.
    pub fn quick_check(&self) -> Result<Vec<Damage>> {
        let folder = self.files_dir();
        let files = self.manifest.files.iter().map(|file| files::check_present(&folder, file));
        self.pack_checks()
            .chain(files)
            .filter_map(Result::err)
            .map(|e| e.in_snapshot(self.id()).into_damage())
            .collect()
    }

    /// For each pack, whether it is there with its size.
    pub(crate) fn pack_checks(&self) -> impl Iterator<Item = Result<()>> {
        let check = |(pack, entry): (&Pack, &PackEntry)| {
            fsutil::expect_size(&pack.path, chunk_bytes(entry.slots)).map_err(|error| error.in_snapshot(self.id()))
        };
        self.packs.iter().zip(&self.manifest.packs).map(check)
    }

    /// Reads every file and chunk in parallel and gives all damage. An error means that the check could not be made.
    pub fn verify(&self, check: Option<ChunkCheck>) -> Result<Vec<Damage>> {
        let mut damage = self.verify_files()?;
        // What is cut off a pack is reported once, not chunk by chunk.
        let mut readable = Vec::new();
        for result in self.pack_checks() {
            let fault = result.err().map(Error::into_damage).transpose()?;
            readable.push(fault.as_ref().map_or(u64::MAX, |fault| fault.offset.unwrap_or(0)));
            damage.extend(fault);
        }
        let batches = |(key, buffer): (&BufferKey, &Buffer)| {
            let key = *key;
            (0..buffer.places.len()).step_by(BATCH).map(move |first| (key, first))
        };
        let tasks: Vec<_> = self.manifest.buffers.iter().flat_map(batches).collect();
        let total = AtomicUsize::new(0);
        let found = parallel::map(&tasks, |scratch: &mut Option<PageBuffer>, &(key, first)| {
            let places = (first as u32..).zip(self.manifest.buffers[&key].places[first..].iter().copied()).take(BATCH);
            let present = |(_, place): &(u32, Place)| {
                readable.get(usize::from(place.pack)).is_some_and(|end| chunk_bytes(place.slot + 1) <= *end)
            };
            let mut found = Vec::new();
            for run in places.filter(present).collect::<Vec<_>>().chunk_by(|(_, place), (_, next)| place.precedes(next))
            {
                let scratch = scratch.get_or_insert_with(|| PageBuffer::new(BATCH * CHUNK));
                found.extend(self.verify_run(key, run, &mut scratch[..run.len() * CHUNK], check)?);
            }
            Ok(if total.fetch_add(found.len(), Ordering::Relaxed) < MAX_NAMED { found } else { Vec::new() })
        })?;
        let unnamed = total.into_inner() - found.iter().map(Vec::len).sum::<usize>();
        damage.extend(found.into_iter().flatten());
        if unnamed > 0 {
            let problem = format!("{unnamed} more chunks are damaged");
            damage.push(Damage::new(&self.layout.join(layout::PACKS), problem).in_snapshot(self.id()));
        }
        Ok(damage)
    }

    fn verify_run(
        &self,
        key: BufferKey,
        run: &[(u32, Place)],
        scratch: &mut [u8],
        check: Option<ChunkCheck>,
    ) -> Result<Vec<Damage>> {
        let mut found = self.read_run(key, run, scratch)?;
        let Some(check) = check else { return Ok(found) };
        let tags = self.tags(key)?;
        for (&(chunk, place), data) in run.iter().zip(scratch.chunks(CHUNK)) {
            let whole = found.iter().all(|damage| damage.chunk != Some(chunk));
            if whole && !check(&StoredChunk { snapshot: self, buffer: key, chunk, tag: &tags[chunk as usize], data }) {
                found.push(self.condemn(key, chunk, place, "the chunk does not match its fingerprint"));
            }
        }
        Ok(found)
    }
}

impl Store {
    /// Verifies the store's own files and every snapshot, newest first. An error means that the check could not be made,
    /// as when a snapshot has a newer format.
    pub fn verify(&self, check: Option<ChunkCheck>) -> Result<Vec<Damage>> {
        let mut damage = self.verify_own_files()?;
        for (_, snapshot) in self.newest_first()? {
            match snapshot {
                Ok(snapshot) => damage.extend(snapshot.verify(check)?),
                Err(error) => damage.push(error.into_damage()?),
            }
        }
        Ok(damage)
    }

    /// Verifies the marker and the job record, which belong to no snapshot.
    pub fn verify_own_files(&self) -> Result<Vec<Damage>> {
        let errors = [envelope::read(&self.layout.join(layout::MARKER), Kind::Marker).err(), self.job_record().err()];
        errors.into_iter().flatten().map(Error::into_damage).collect()
    }
}

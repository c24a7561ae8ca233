//! Looking for damage: quickly by sizes, or thoroughly by reading everything.

use std::sync::atomic::{AtomicUsize, Ordering};

use gpunap_chunk::{Codec, Extent, Fingerprint, codec};

use crate::envelope::{self, Kind};
use crate::manifest::PackEntry;
use crate::pack::Pack;
use crate::snapshot::Owner;
use crate::{BATCH, BufferKey, CHUNK, Damage, Error, PageBuffer, Result, Snapshot, Store};
use crate::{files, fsutil, layout, parallel};

/// About so many damaged chunks of a snapshot are named; the rest are counted.
const MAX_NAMED: usize = 1000;

/// A buffer's chunk that matches its checksum, as a [`ChunkCheck`] sees it.
#[derive(Debug)]
pub struct StoredChunk<'a> {
    /// The snapshot that is being verified.
    pub snapshot: &'a Snapshot,
    /// The chunk's buffer.
    pub buffer: BufferKey,
    /// Its index in the buffer.
    pub chunk: u32,
    /// Its fingerprint, which may be [`Fingerprint::UNKNOWN`].
    pub fingerprint: Fingerprint,
    /// Its bytes, decompressed.
    pub data: &'a [u8],
}

/// The caller's own test of a chunk: whether the data fits the fingerprint.
pub type ChunkCheck<'a> = &'a (dyn Fn(&StoredChunk) -> bool + Sync);

impl Snapshot {
    /// Finds packs and files that are missing or have the wrong size, without reading them.
    pub fn quick_check(&self) -> Result<Vec<Damage>> {
        let folder = self.files_dir();
        let files = self.manifest.files.iter().map(|file| files::check_present(&folder, file));
        let reflinks =
            self.manifest.reflinks().map(|(_, size, number)| fsutil::expect_size(&self.reflink(number), size));
        self.pack_checks()
            .chain(files)
            .chain(reflinks)
            .filter_map(Result::err)
            .map(|e| e.in_snapshot(self.id()).into_damage())
            .collect()
    }

    /// For each pack, whether it is there with its size.
    pub(crate) fn pack_checks(&self) -> impl Iterator<Item = Result<()>> {
        let check = |(pack, entry): (&Pack, &PackEntry)| {
            fsutil::expect_size(&pack.path, entry.size).map_err(|error| error.in_snapshot(self.id()))
        };
        self.packs.iter().zip(&self.manifest.packs).map(check)
    }

    /// Reads every file and chunk in parallel and gives all damage. An error means that the check could not be made.
    pub fn verify(&self, check: Option<ChunkCheck>) -> Result<Vec<Damage>> {
        let mut damage = self.verify_files()?;
        for (name, ..) in self.manifest.reflinks() {
            damage.extend(self.check_file(name).err().map(Error::into_damage).transpose()?);
        }
        // What is cut off a pack is reported once, not chunk by chunk.
        let mut readable = Vec::new();
        for result in self.pack_checks() {
            let fault = result.err().map(Error::into_damage).transpose()?;
            readable.push(fault.as_ref().map_or(u64::MAX, |fault| fault.offset.unwrap_or(0)));
            damage.extend(fault);
        }
        let present: Vec<_> =
            self.stored_chunks().filter(|(_, at)| at.end() <= readable[usize::from(at.segment)]).collect();
        let runs = present.chunk_by(|(_, at), (_, next)| at.precedes(next)).flat_map(|run| run.chunks(BATCH));
        let total = AtomicUsize::new(0);
        let found = parallel::map(&runs.collect::<Vec<_>>(), |scratch: &mut PageBuffer, run| {
            let found = self.verify_run(run, scratch.first(run.iter().map(|(_, at)| at.len as usize).sum()), check)?;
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
        run: &[(Owner, &Extent)],
        scratch: &mut [u8],
        check: Option<ChunkCheck>,
    ) -> Result<Vec<Damage>> {
        let problems = self.read_run(&run.iter().map(|(_, at)| **at).collect::<Vec<_>>(), scratch)?;
        let is_wrong = |owner: Owner, data: &[u8]| {
            let (Some(check), Owner::Buffer(buffer, chunk)) = (check, owner) else { return false };
            self.manifest.buffer(buffer).is_some_and(|chunks| {
                let fingerprint = chunks[chunk as usize].fingerprint;
                !check(&StoredChunk { snapshot: self, buffer, chunk, fingerprint, data })
            })
        };
        let (mut rest, mut chunk) = (&*scratch, Box::new([0; CHUNK]));
        let found = run.iter().filter_map(|&(owner, at)| {
            let stored = rest.split_off(..at.len as usize)?;
            let problem = problems.iter().find(|(damaged, _)| damaged == at).map(|(_, problem)| problem.as_str());
            let problem = problem.or_else(|| {
                let data = match at.codec {
                    Codec::Raw => stored,
                    Codec::Compressed if codec::decompress(stored, &mut chunk).is_ok() => &chunk[..],
                    Codec::Compressed => return Some("the chunk cannot be decompressed"),
                };
                is_wrong(owner, data).then_some("the chunk does not match its fingerprint")
            });
            Some(self.condemn(at, Some(owner), problem?))
        });
        Ok(found.collect())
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

//! One process's host copy of its buffers on one GPU.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use gpunap_kernels::{Fingerprint, Key, Seed};
use gpunap_protocol::{Item, Kind, Result};

use crate::{Backing, CHUNK, Pool, shared};

/// The slot of a chunk of zeros.
pub(crate) const NO_SLOT: u32 = u32::MAX;

/// The copy of one buffer: for each chunk, its fingerprint and its slot.
pub(crate) struct Entry {
    pub(crate) prints: Vec<Fingerprint>,
    pub(crate) slots: Vec<u32>,
}

/// The chunks in a pool, and which is which. Entries go by buffer id, and ids are never used twice, so a buffer
/// cannot inherit another's copy, whatever its address.
pub struct Shelf {
    /// Where the chunks lie.
    pub pool: Pool,
    pub(crate) entries: HashMap<u64, Entry>,
    pub(crate) seed: Seed,
    /// The save that it holds. 0 is none.
    pub(crate) generation: u64,
    /// Whether any chunk may have been copied without a fingerprint.
    pub(crate) has_unscanned: bool,
    /// For a shared pool: the entries as the last save left them.
    index: Option<File>,
}

impl Shelf {
    /// An empty shelf.
    pub fn new(pool: Pool) -> Self {
        Self { pool, entries: HashMap::new(), seed: Seed::default(), generation: 0, has_unscanned: false, index: None }
    }

    /// Whether it holds this save of the process with this seed.
    pub fn holds(&self, seed: &Seed, generation: u64) -> bool {
        (&self.seed, self.generation) == (seed, generation)
    }

    /// Forgets every chunk. The pool keeps its size.
    pub fn clear(&mut self) {
        self.generation = 0;
        std::mem::take(&mut self.entries).into_values().for_each(|entry| self.discard(&entry));
    }

    pub(crate) fn discard(&mut self, entry: &Entry) {
        entry.slots.iter().filter(|&&slot| slot != NO_SLOT).for_each(|&slot| self.pool.give(slot));
    }

    pub(crate) fn key(&self) -> Key {
        Key::new(&self.seed)
    }

    pub(crate) fn entry(&self, item: &Item) -> Result<&Entry> {
        let entry = self.entries.get(&item.id).filter(|entry| entry.slots.len() as u64 * CHUNK == item.size);
        entry.ok_or_else(|| Kind::Damaged.because(format_args!("the host copy lacks buffer {}", item.id)))
    }

    /// The fingerprints of a buffer's chunks.
    pub fn prints(&self, item: &Item) -> Result<&[Fingerprint]> {
        Ok(&self.entry(item)?.prints)
    }

    /// The bytes of a chunk that is held in memory.
    pub fn chunk(&self, id: u64, chunk: usize) -> Option<&[u8]> {
        let slot = *self.entries.get(&id)?.slots.get(chunk)?;
        let in_memory = slot != NO_SLOT && !matches!(self.pool.backing(), Backing::Disk(_));
        // SAFETY: the slot is mapped for as long as the pool is borrowed. Writing it takes `&mut self` in this process,
        // and the keeper leaves a shelf alone while the connection over which it was handed out is open.
        in_memory.then(|| unsafe { std::slice::from_raw_parts(self.pool.place(slot) as *const u8, CHUNK as usize) })
    }

    /// Writes the index of a shared pool: for each entry its id and length, then its slots, then its fingerprints.
    pub(crate) fn publish(&mut self) -> Result<()> {
        if !matches!(self.pool.backing(), Backing::Shared(_)) {
            return Ok(());
        }
        let file = self.index.take().map_or_else(shared::file, Ok)?;
        let (mut written, mut bytes) = (0, Vec::new());
        let mut flush = |bytes: &mut Vec<u8>, from: usize| {
            if bytes.len() >= from {
                file.write_all_at(bytes, written)?;
                written += bytes.len() as u64;
                bytes.clear();
            }
            Ok::<u64, std::io::Error>(written)
        };
        for (id, entry) in &self.entries {
            bytes.extend_from_slice([*id, entry.slots.len() as u64].map(u64::to_le_bytes).as_flattened());
            entry.slots.iter().for_each(|slot| bytes.extend_from_slice(&slot.to_le_bytes()));
            for prints in entry.prints.chunks(4096) {
                prints.iter().for_each(|print| bytes.extend_from_slice(print.0.map(u64::to_le_bytes).as_flattened()));
                flush(&mut bytes, 256 << 10)?;
            }
        }
        file.set_len(flush(&mut bytes, 0)?)?;
        self.index = Some(file);
        Ok(())
    }

    /// The pool and the index of a shared shelf. Whoever holds them can [`Self::adopt`] it, also after this process's end.
    pub fn descriptors(&self) -> Option<[BorrowedFd<'_>; 2]> {
        match (self.pool.backing(), &self.index) {
            (Backing::Shared(pool), Some(index)) => Some([pool.as_fd(), index.as_fd()]),
            _ => None,
        }
    }

    /// Copies of the [`Self::descriptors`] that the next save will end with.
    pub fn next_descriptors(&mut self) -> Result<[OwnedFd; 2]> {
        self.index = Some(self.index.take().map_or_else(shared::file, Ok)?);
        let [pool, index] = self.descriptors().ok_or_else(|| Kind::Failed.because("the shelf is not shared"))?;
        Ok([pool.try_clone_to_owned()?, index.try_clone_to_owned()?])
    }

    /// Opens another process's shelf for reading, from its [`Self::descriptors`].
    pub fn adopt(descriptors: &[impl AsFd], seed: Seed) -> Result<Self> {
        let damaged = || Kind::Damaged.because("the index of the host copy is damaged");
        let [pool, index] = descriptors else { return Err(damaged()) };
        let own = |descriptor: BorrowedFd| descriptor.try_clone_to_owned().map(<File as From<OwnedFd>>::from);
        let (pool, index) = (Pool::adopt(own(pool.as_fd())?)?, own(index.as_fd())?);
        let mut bytes = vec![0; index.metadata()?.len() as usize];
        index.read_exact_at(&mut bytes, 0)?;
        let mut rest = &bytes[..];
        let mut entries = HashMap::new();
        while !rest.is_empty() {
            let (id, entry) = parse_entry(&mut rest).ok_or_else(damaged)?;
            if entry.slots.iter().any(|&slot| slot != NO_SLOT && !pool.holds(slot)) {
                return Err(damaged());
            }
            entries.insert(id, entry);
        }
        Ok(Self { entries, seed, ..Self::new(pool) })
    }
}

fn parse_entry(rest: &mut &[u8]) -> Option<(u64, Entry)> {
    let mut word = || Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?));
    let (id, len) = (word()?, usize::try_from(word()?).ok()?);
    let slots =
        rest.split_off(..len.checked_mul(4)?)?.as_chunks().0.iter().map(|slot| u32::from_le_bytes(*slot)).collect();
    let prints = rest.split_off(..len.checked_mul(32)?)?.as_chunks().0.iter().map(Fingerprint::from_bytes).collect();
    Some((id, Entry { prints, slots }))
}

//! Slabs of host memory, in which one or many pools keep their chunks.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use gpunap_chunk::{self as chunk, Extent};
use gpunap_driver::{Context, Pinned};
use gpunap_os::region::Region;

use super::ledger::Ledger;
use super::limit::no_memory;
use super::listing::Listing;
use super::memory_file;
use super::shared_index::Form;
use super::space::{SLAB, punch};
use crate::Result;

/// A context to pin in, with whatever keeps it alive. Pins are portable, so they serve every GPU.
#[derive(Clone)]
pub struct Pinner {
    context: Context,
    _owner: Arc<dyn Send + Sync>,
}

impl Pinner {
    /// `context` has to live for as long as `owner`.
    pub fn new(context: Context, owner: Arc<dyn Send + Sync>) -> Self {
        Self { context, _owner: owner }
    }
}

struct Pin {
    pinned: Option<Pinned>,
    by: Pinner,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _current = self.by.context.enter();
        self.pinned = None;
    }
}

/// The pin is declared first so that it is dropped first.
pub(super) struct Slab {
    pin: Mutex<Option<Pin>>,
    pub(super) region: Region,
}

impl Slab {
    pub(super) fn is_pinned(&self) -> bool {
        lock(&self.pin).is_some()
    }

    pub(super) fn pin(&self, by: &Pinner) -> Result<()> {
        let mut pin = lock(&self.pin);
        if pin.is_none() {
            let _current = by.context.enter()?;
            // SAFETY: the slab drops its pin before its region.
            let pinned = unsafe { Pinned::new(self.region.start(), self.region.size()) }?;
            *pin = Some(Pin { pinned: Some(pinned), by: by.clone() });
        }
        Ok(())
    }

    pub(super) fn unpin(&self) {
        *lock(&self.pin) = None;
    }
}

/// See the module. Pools in the same heap hold equal chunks once, and whoever has its file can read them all.
pub struct Heap {
    pub(super) file: Option<File>,
    pub(super) form: Form,
    slabs: RwLock<Vec<Option<Arc<Slab>>>>,
    ledger: Mutex<Ledger>,
    /// It has a lock of its own, since listing a save takes long and loads need the ledger. Whoever needs both takes this first.
    listing: Mutex<Listing>,
    /// Held by a pool from when it looks for its chunks' equals until it has offered the rest.
    turn: Mutex<()>,
}

impl Heap {
    /// An empty heap in a memory file. Unless it is `packed`, it holds only what the library of a version-1 store reads.
    pub fn shared(packed: bool) -> Result<Arc<Self>> {
        Ok(Self::new(Some(memory_file::huge()?), if packed { Form::Packed } else { Form::Version1 }))
    }

    /// The same without the mount and the child process that huge pages take, for a process that is not gpunap's.
    pub fn plain() -> Result<Arc<Self>> {
        Ok(Self::new(Some(memory_file::plain()?), Form::Packed))
    }

    pub(super) fn new(file: Option<File>, form: Form) -> Arc<Self> {
        let (slabs, ledger, listing, turn) = Default::default();
        Arc::new(Self { file, form, slabs, ledger, listing, turn })
    }

    pub(crate) fn turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub(crate) fn listing(&self) -> MutexGuard<'_, Listing> {
        lock(&self.listing)
    }

    /// Has the file reach to the end of a slab. It never shrinks, since others have it mapped.
    pub(super) fn reach(&self, number: u16) -> Result<()> {
        let (_alone, end) = (self.ledger(), (u64::from(number) + 1) * SLAB);
        match &self.file {
            Some(file) if file.metadata()?.len() < end => Ok(file.set_len(end)?),
            _ => Ok(()),
        }
    }

    /// Maps a slab, preferably on NUMA node `node`.
    pub(super) fn map(&self, number: u16, size: u64, node: Option<u32>) -> Result<Arc<Slab>> {
        let file = self.file.as_ref().map(|file| (file, u64::from(number) * SLAB));
        let region = Region::map(size as usize, SLAB as usize, file, node).map_err(no_memory)?;
        let slab = Arc::new(Slab { pin: Mutex::default(), region });
        self.set(number, Some(slab.clone()));
        Ok(slab)
    }

    /// Gives a slab that holds nothing back to the system.
    pub(super) fn remove(&self, number: u16) {
        drop(self.set(number, None));
        self.file.iter().for_each(|file| punch(file, number));
        self.ledger().vacate(number);
    }

    pub(super) fn slabs(&self, numbers: &[u16]) -> Vec<Arc<Slab>> {
        let slabs = self.slabs.read().unwrap_or_else(PoisonError::into_inner);
        numbers.iter().filter_map(|&number| slabs.get(usize::from(number))?.clone()).collect()
    }

    /// Where `len` bytes from the start of an extent lie, if they are all in its slab and that is as `wanted`.
    pub(super) fn address(&self, at: &Extent, len: usize, wanted: fn(&Slab) -> bool) -> chunk::Result<*mut u8> {
        let slabs = self.slabs.read().unwrap_or_else(PoisonError::into_inner);
        match slabs.get(usize::from(at.segment)) {
            Some(Some(slab)) if at.offset.saturating_add(len as u64) <= slab.region.size() as u64 && wanted(slab) => {
                Ok(slab.region.start().wrapping_add(at.offset as usize))
            }
            _ => Err(chunk::Error::Damaged("a chunk lies outside the host copy".into())),
        }
    }

    fn set(&self, number: u16, slab: Option<Arc<Slab>>) -> Option<Arc<Slab>> {
        let (mut slabs, number) = (self.slabs.write().unwrap_or_else(PoisonError::into_inner), usize::from(number));
        if slabs.len() <= number {
            slabs.resize(number + 1, None);
        }
        std::mem::replace(&mut slabs[number], slab)
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Room for chunks on the host: slabs of slots. The lowest free slots go first, so neighbours stay neighbours.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use gpunap_driver::{Context, Pinned};
use gpunap_protocol::{Bytes, Kind, Result};

use crate::host::{self, Region};
use crate::moves::{Endpoint, Move, Route, runs};
use crate::{CHUNK, shared};

/// The step by which a pool grows and shrinks. A copy of this size runs at the link's full rate.
pub const SLAB: u64 = 64 << 20;
const SLOTS: usize = (SLAB / CHUNK) as usize;
const WORDS: usize = SLOTS / 64;
/// Slabs that a pinned pool adds at once. Side by side, they take little longer to make than one.
const STRIDE: usize = 8;

/// Where a pool's bytes lie.
pub enum Backing {
    /// In this process's memory.
    Private,
    /// In a memory file that other processes can hold too.
    Shared(File),
    /// In a file that is read and written, and never mapped.
    Disk(File),
}

impl Backing {
    /// A new, empty [`Backing::Shared`].
    pub fn shared() -> Result<Self> {
        Ok(Self::Shared(shared::file()?))
    }
}

/// The pin is declared first so that it is dropped first.
struct Slab {
    pin: Option<Pinned>,
    region: Option<Region>,
}

/// The slots of one shelf.
pub struct Pool {
    backing: Backing,
    node: Option<u32>,
    slabs: Vec<Option<Slab>>,
    /// A set bit for each free slot of an existing slab.
    free: Vec<u64>,
    free_slots: usize,
    /// The context in which every slab is pinned.
    pinned_in: Option<Context>,
    /// How much more memory the pool may take.
    allowance: u64,
    /// What it has to leave free, and whether it has slabs that are not filled with pages yet.
    watch: Arc<Watch>,
}

/// Others take host memory while a save runs, so the allowance alone does not keep the OOM killer away.
#[derive(Default)]
struct Watch {
    reserve: u64,
    has_grown: AtomicBool,
    written: AtomicU64,
}

impl Pool {
    /// An empty pool that prefers NUMA node `node`.
    pub fn new(backing: Backing, node: Option<u32>) -> Self {
        Self {
            backing,
            node,
            slabs: Vec::new(),
            free: Vec::new(),
            free_slots: 0,
            pinned_in: None,
            allowance: 0,
            watch: Arc::default(),
        }
    }

    /// Maps another process's shared pool. Every slot counts as taken.
    pub(crate) fn adopt(file: File) -> Result<Self> {
        let count = (file.metadata()?.len() / SLAB) as usize;
        let mut pool = Self::new(Backing::Shared(file), None);
        pool.slabs = (0..count).map(|index| Ok(Some(pool.map(index)?))).collect::<Result<_>>()?;
        pool.free = vec![0; count * WORDS];
        Ok(pool)
    }

    /// The host memory that it holds.
    pub fn bytes(&self) -> u64 {
        self.slabs.iter().flatten().filter(|slab| slab.region.is_some()).count() as u64 * SLAB
    }

    /// Its backing.
    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    /// Lets it grow into the memory that is available now, less `reserve`.
    pub fn allow(&mut self, reserve: u64) {
        self.allowance = host::available().saturating_sub(reserve);
        self.watch = Arc::new(Watch { reserve, ..Watch::default() });
    }

    /// Pins all present and future slabs, so that the GPU reaches them directly.
    pub fn pin(&mut self, context: Context) -> Result<()> {
        if self.pinned_in.is_none() {
            let slabs: Vec<&mut Slab> = self.slabs.iter_mut().flatten().collect();
            let pinned =
                host::in_parallel(slabs, host::workers(), |slab| slab.pin(context)).into_iter().collect::<Result<()>>();
            self.pinned_in = Some(context);
            pinned.inspect_err(|_| self.unpin())?;
        }
        Ok(())
    }

    /// Undoes [`Self::pin`].
    pub fn unpin(&mut self) {
        let _current = self.pinned_in.take().map(Context::enter);
        self.slabs.iter_mut().flatten().for_each(|slab| slab.pin = None);
    }

    /// Adds `count` slabs.
    pub fn grow(&mut self, count: usize) -> Result<()> {
        if !matches!(self.backing, Backing::Disk(_)) {
            self.allowance = self.allowance.min(host::available().saturating_sub(self.watch.reserve));
            self.watch.has_grown.store(true, Relaxed);
            self.allowance = self.allowance.checked_sub(count as u64 * SLAB).ok_or_else(|| {
                let room = Bytes(self.bytes() + self.allowance);
                Kind::NoHostMemory.because(format_args!("the data does not fit into {room} of host memory"))
            })?;
        }
        let indexes: Vec<usize> =
            (0..).filter(|&index| self.slabs.get(index).is_none_or(Option::is_none)).take(count).collect();
        let len = self.slabs.len().max(indexes.last().map_or(0, |last| last + 1));
        if let Backing::Shared(file) = &self.backing {
            file.set_len(len as u64 * SLAB)?;
        }
        self.slabs.resize_with(len, || None);
        self.free.resize(len * WORDS, 0);
        let threads = if self.pinned_in.is_some() { host::workers() } else { 1 };
        let made = host::in_parallel(indexes.clone(), threads, |index| {
            let mut slab = self.map(index)?;
            self.pinned_in.map_or(Ok(()), |context| slab.pin(context)).map(|()| slab)
        });
        let mut outcome = Ok(());
        for (index, slab) in indexes.into_iter().zip(made) {
            match slab {
                Ok(slab) => {
                    self.slabs[index] = Some(slab);
                    self.free[index * WORDS..][..WORDS].fill(u64::MAX);
                    self.free_slots += SLOTS;
                }
                Err(failure) => {
                    self.punch(index);
                    outcome = Err(failure);
                }
            }
        }
        outcome
    }

    /// Gives empty slabs back to the system, except the lowest `keep`. At most `most` go; returns how many did.
    pub fn trim(&mut self, keep: usize, most: usize) -> usize {
        let _current = self.pinned_in.map(Context::enter);
        let is_empty = |&index: &usize| self.free[index * WORDS..][..WORDS].iter().all(|&word| word == u64::MAX);
        let empty: Vec<usize> = (0..self.slabs.len()).filter(is_empty).skip(keep).collect();
        for &index in empty.iter().rev().take(most) {
            self.slabs[index] = None;
            self.free[index * WORDS..][..WORDS].fill(0);
            self.free_slots -= SLOTS;
            self.punch(index);
        }
        empty.len().min(most)
    }

    /// Takes `count` slots. If the pool has to grow, it may do so ahead of need, up to `most_bytes` in all.
    pub(crate) fn take(&mut self, count: usize, most_bytes: u64) -> Result<Vec<u32>> {
        if self.pinned_in.is_some() && (1..STRIDE * SLOTS).contains(&count.saturating_sub(self.free_slots)) {
            let _ = self.grow(STRIDE.min((most_bytes.saturating_sub(self.bytes()) / SLAB) as usize));
        }
        if count > self.free_slots {
            self.grow((count - self.free_slots).div_ceil(SLOTS))?;
        }
        let mut slots = Vec::with_capacity(count);
        for (index, word) in self.free.iter_mut().enumerate() {
            while *word != 0 && slots.len() < count {
                slots.push(index as u32 * 64 + word.trailing_zeros());
                *word &= *word - 1;
            }
        }
        self.free_slots -= count;
        Ok(slots)
    }

    pub(crate) fn give(&mut self, slot: u32) {
        self.free[slot as usize / 64] |= 1 << (slot % 64);
        self.free_slots += 1;
    }

    pub(crate) fn holds(&self, slot: u32) -> bool {
        self.slabs.get(slot as usize / SLOTS).is_some_and(Option::is_some)
    }

    /// A slot's host address, or its offset in the file on disk.
    pub(crate) fn place(&self, slot: u32) -> u64 {
        match self.slabs[slot as usize / SLOTS].as_ref().and_then(|slab| slab.region.as_ref()) {
            Some(region) => region.start() as u64 + u64::from(slot) * CHUNK % SLAB,
            None => u64::from(slot) * CHUNK,
        }
    }

    /// How bytes get to and from this pool's places.
    pub(crate) fn route(&self) -> Result<Route<'static>> {
        Ok(if self.pinned_in.is_some() { Route::Direct } else { Route::Ring(self.endpoint()?) })
    }

    pub(crate) fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        Ok(match &self.backing {
            Backing::Disk(file) => Box::new(InFile(file.try_clone()?)),
            _ => Box::new(InMemory(self.watch.clone())),
        })
    }

    fn map(&self, index: usize) -> Result<Slab> {
        let file = match &self.backing {
            Backing::Private => None,
            Backing::Shared(file) => Some((file, index as u64 * SLAB)),
            Backing::Disk(_) => return Ok(Slab { pin: None, region: None }),
        };
        // Aligned to its size, so that an address tells where its slab ends.
        let region = Region::map(SLAB as usize, SLAB as usize, file, self.node).map_err(no_memory)?;
        Ok(Slab { pin: None, region: Some(region) })
    }

    fn punch(&self, index: usize) {
        if let Backing::Shared(file) | Backing::Disk(file) = &self.backing {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            // SAFETY: the file is open, and no slab lies in that range.
            unsafe { libc::fallocate(file.as_raw_fd(), mode, (index as u64 * SLAB) as i64, SLAB as i64) };
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.unpin();
    }
}

impl Slab {
    fn pin(&mut self, context: Context) -> Result<()> {
        let region = self.region.as_ref().ok_or_else(|| Kind::Failed.because("a pool on disk cannot be pinned"))?;
        region.populate().map_err(no_memory)?;
        let _current = context.enter()?;
        // SAFETY: the slab drops its pin before its region.
        self.pin = Some(unsafe { Pinned::new(region.start(), region.size()) }?);
        Ok(())
    }
}

fn no_memory(error: std::io::Error) -> gpunap_protocol::Failure {
    Kind::NoHostMemory.because(format_args!("cannot get host memory: {error}"))
}

/// Calls `each` with the place, and the range of the data, of every run of neighbouring places.
fn each_run(
    moves: &[Move],
    mut each: impl FnMut(u64, std::ops::Range<usize>) -> std::io::Result<()>,
) -> std::io::Result<()> {
    let mut done = 0;
    runs(moves, |_, _| true).try_for_each(|run| {
        let start = done;
        done += run.len() * CHUNK as usize;
        each(run[0].place, start..done)
    })
}

/// Places that are host addresses. Only a pool makes one, for moves of its own slots while it is borrowed.
struct InMemory(Arc<Watch>);

impl Endpoint for InMemory {
    fn put(&self, moves: &[Move], data: &[u8]) -> Result<()> {
        let (watch, len) = (&self.0, data.len() as u64);
        let is_due = watch.written.fetch_add(len, Relaxed) % SLAB < len && watch.has_grown.load(Relaxed);
        if is_due && host::available() < watch.reserve / 2 {
            return Err(Kind::NoHostMemory.because("the host has run out of memory for the data"));
        }
        Ok(each_run(moves, |place, range| {
            // SAFETY: the places are mapped slots of the pool, and a save writes each from one thread.
            unsafe { (place as *mut u8).copy_from_nonoverlapping(data[range.clone()].as_ptr(), range.len()) };
            Ok(())
        })?)
    }

    fn get(&self, moves: &[Move], data: &mut [u8]) -> Result<()> {
        Ok(each_run(moves, |place, range| {
            // SAFETY: the places are mapped slots of the pool, and nothing writes them during a load.
            unsafe { (place as *const u8).copy_to_nonoverlapping(data[range.clone()].as_mut_ptr(), range.len()) };
            Ok(())
        })?)
    }
}

/// Places that are offsets in a file.
struct InFile(File);

impl Endpoint for InFile {
    fn put(&self, moves: &[Move], data: &[u8]) -> Result<()> {
        each_run(moves, |place, range| self.0.write_all_at(&data[range], place))
            .map_err(|error| Kind::Failed.because(format_args!("cannot write to the disk: {error}")))
    }

    fn get(&self, moves: &[Move], data: &mut [u8]) -> Result<()> {
        each_run(moves, |place, range| self.0.read_exact_at(&mut data[range], place))
            .map_err(|error| Kind::Failed.because(format_args!("cannot read from the disk: {error}")))
    }
}

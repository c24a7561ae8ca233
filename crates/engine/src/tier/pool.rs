//! Chunks in host memory: slabs of slots, which may be pinned and may lie in a file that other processes hold too.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use gpunap_chunk::{self as chunk, Bytes, ChunkIndex, ChunkSink, ChunkSource, Extent, HostAddress, runs};
use gpunap_driver::{Context, Pinned, code};
use gpunap_os::memory;
use gpunap_os::region::Region;
use gpunap_os::threads::{in_parallel, workers};

use super::slots::{SLAB, Slots, punch};
use super::{Tier, memory_file, shared_index};
use crate::{Error, Result};

/// A pool that is smaller than a whole slab has short ones, which are multiples of a huge page.
const SHORTEST_SLAB: u64 = 2 << 20;
/// What a pinned pool adds at once. Side by side, these slabs take little longer to make than one.
const STRIDE: u64 = 8 * SLAB;
/// Host memory that a save leaves free: for the driver's staging and the rest of the machine.
const HOST_RESERVE: u64 = 1 << 30;

/// The pin is declared first so that it is dropped first.
struct Slab {
    pin: Option<Pinned>,
    region: Region,
}

/// Whoever holds these has the host copy, also after the end of the process that made it.
struct Files {
    slabs: File,
    index: File,
}

/// A tier in host memory.
pub struct Pool {
    files: Option<Files>,
    node: Option<u32>,
    /// Slabs are added while threads copy, but are removed or unpinned only through `&mut self`.
    slabs: RwLock<Vec<Option<Slab>>>,
    slots: Mutex<Slots>,
    /// The context in which every slab is pinned.
    pinned_in: Option<Context>,
    limit: Limit,
}

/// How far a pool may grow. Others take host memory while a save runs, so the allowance alone does not keep the OOM
/// killer away.
#[derive(Default)]
struct Limit {
    /// How much more it may take.
    allowance: AtomicU64,
    /// What it has to leave free.
    reserve: u64,
    /// The size up to which it may grow ahead of need.
    expected: u64,
    /// Whether it has slabs that may not be filled with pages yet.
    has_grown: AtomicBool,
    written: AtomicU64,
}

impl Pool {
    /// An empty pool in this process's own memory, preferably on NUMA node `node`.
    pub fn private(node: Option<u32>) -> Self {
        Self::new(None, node)
    }

    /// The same in memory files, which other processes can be given.
    pub fn shared(node: Option<u32>) -> Result<Self> {
        Ok(Self::new(Some(Files { slabs: memory_file::huge()?, index: memory_file::plain()? }), node))
    }

    fn new(files: Option<Files>, node: Option<u32>) -> Self {
        Self {
            files,
            node,
            slabs: RwLock::default(),
            slots: Mutex::default(),
            pinned_in: None,
            limit: Limit::default(),
        }
    }

    /// Maps another process's pool from its [`Self::descriptors`], and reads the index that was last published there.
    pub(crate) fn adopt(descriptors: &[impl AsFd]) -> Result<(Self, ChunkIndex)> {
        let [slabs, index] = descriptors else { return Err(shared_index::damaged().into()) };
        let own = |descriptor: BorrowedFd| descriptor.try_clone_to_owned().map(File::from);
        let (slabs, index) = (own(slabs.as_fd())?, own(index.as_fd())?);
        let count = u16::try_from(slabs.metadata()?.len() / SLAB).map_err(|_| shared_index::damaged())?;
        let chunks = shared_index::read(&index, count)?;
        let mut pool = Self::new(Some(Files { slabs, index }), None);
        pool.slabs = RwLock::new((0..count).map(|number| pool.map(number, SLAB).map(Some)).collect::<Result<_>>()?);
        Ok((pool, chunks))
    }

    /// The slabs and the index of a shared pool.
    pub fn descriptors(&self) -> Option<[BorrowedFd<'_>; 2]> {
        self.files.as_ref().map(|files| [files.slabs.as_fd(), files.index.as_fd()])
    }

    /// Pins all present and future slabs, so that the GPU reaches them directly.
    pub fn pin(&mut self, context: Context) -> Result<()> {
        if self.pinned_in.is_none() {
            let slabs = self.slabs_mut().iter_mut().flatten().collect();
            let pinned = in_parallel(slabs, workers(), |slab| slab.pin(context)).into_iter().collect::<Result<()>>();
            self.pinned_in = Some(context);
            pinned.inspect_err(|_| self.unpin())?;
        }
        Ok(())
    }

    /// Undoes [`Self::pin`].
    pub fn unpin(&mut self) {
        let _current = self.pinned_in.take().map(Context::enter);
        self.slabs_mut().iter_mut().flatten().for_each(|slab| slab.pin = None);
    }

    /// Adds at least `bytes` ahead of need, if that leaves `reserve` of the host's memory available.
    pub fn prepare(&mut self, bytes: u64, reserve: u64) -> Result<()> {
        self.limit = Limit::new(reserve, 0);
        self.grow(&mut self.slots(), bytes)
    }

    /// The size of its empty slabs.
    pub fn spare_bytes(&self) -> u64 {
        self.slots().empty().map(|(_, bytes)| bytes).sum()
    }

    /// Gives up to `most` empty slabs back to the system, but keeps empty ones of `keep` bytes. Returns how many went.
    pub fn trim(&mut self, keep: u64, most: usize) -> usize {
        let numbers = self.slots().trim(keep, most);
        let _current = self.pinned_in.filter(|_| !numbers.is_empty()).map(Context::enter);
        for &number in numbers.iter().rev() {
            self.slabs_mut()[usize::from(number)] = None;
            self.punch(number);
        }
        numbers.len()
    }

    fn grow(&self, slots: &mut Slots, bytes: u64) -> Result<()> {
        let (count, size) = slabs_for(slots.bytes(), bytes);
        self.limit.take(count as u64 * size, slots.bytes())?;
        let numbers = slots.vacancies(count)?;
        let len = {
            let mut slabs = self.slabs.write().unwrap_or_else(PoisonError::into_inner);
            let len = slabs.len().max(numbers.last().map_or(0, |&last| usize::from(last) + 1));
            slabs.resize_with(len, || None);
            len
        };
        self.files.iter().try_for_each(|files| files.slabs.set_len(len as u64 * SLAB))?;
        let threads = if self.pinned_in.is_some() { workers() } else { 1 };
        let made = in_parallel(numbers.clone(), threads, |number| {
            let mut slab = self.map(number, size)?;
            self.pinned_in.map_or(Ok(()), |context| slab.pin(context)).map(|()| slab)
        });
        let mut outcome = Ok(());
        for (number, slab) in numbers.into_iter().zip(made) {
            match slab {
                Ok(slab) => {
                    self.slabs.write().unwrap_or_else(PoisonError::into_inner)[usize::from(number)] = Some(slab);
                    slots.add(number, size);
                }
                Err(error) => {
                    self.punch(number);
                    outcome = Err(error);
                }
            }
        }
        outcome
    }

    fn map(&self, number: u16, size: u64) -> Result<Slab> {
        let file = self.files.as_ref().map(|files| (&files.slabs, u64::from(number) * SLAB));
        Ok(Slab { pin: None, region: Region::map(size as usize, SLAB as usize, file, self.node).map_err(no_memory)? })
    }

    fn punch(&self, number: u16) {
        self.files.iter().for_each(|files| punch(&files.slabs, number));
    }

    /// Where `len` bytes from the start of an extent lie, if they are all in its slab.
    fn address(&self, at: &Extent, len: usize) -> chunk::Result<*mut u8> {
        let slabs = self.slabs.read().unwrap_or_else(PoisonError::into_inner);
        match slabs.get(usize::from(at.segment)) {
            Some(Some(Slab { region, .. })) if at.offset.saturating_add(len as u64) <= region.size() as u64 => {
                Ok(region.start().wrapping_add(at.offset as usize))
            }
            _ => Err(chunk::Error::Damaged("a chunk lies outside the host copy".into())),
        }
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn slabs_mut(&mut self) -> &mut Vec<Option<Slab>> {
        self.slabs.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The number and the size of the slabs that add `wanted` bytes to `held`. Short slabs double the pool, so they are few.
fn slabs_for(held: u64, wanted: u64) -> (usize, u64) {
    let size = if held + wanted < SLAB { wanted.max(held).max(1).next_multiple_of(SHORTEST_SLAB) } else { SLAB };
    (wanted.div_ceil(size) as usize, size)
}

impl ChunkSource for Pool {
    fn read(&self, at: &[Extent], out: &mut [u8]) -> chunk::Result<()> {
        runs(at).try_for_each(|(run, bytes)| {
            let out = &mut out[bytes];
            // SAFETY: the range is mapped while the pool is borrowed, and whoever writes to it rules out readers.
            unsafe { self.address(&run[0], out.len())?.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
            Ok(())
        })
    }

    fn mapped(&self, at: Extent) -> Option<&[u8]> {
        let start = self.address(&at, at.len as usize).ok()?;
        // SAFETY: the range is mapped while the pool is borrowed. A save in this process borrows it exclusively, and the
        // keeper leaves a pool alone while the connection over which it was handed out is open.
        Some(unsafe { std::slice::from_raw_parts(start, at.len as usize) })
    }

    fn is_pinned(&self) -> bool {
        self.pinned_in.is_some()
    }

    fn pinned(&self, at: Extent) -> Option<HostAddress> {
        let start = self.address(&at, at.len as usize).ok().filter(|_| self.is_pinned())?;
        // SAFETY: every slab is pinned, and stays so while the pool is borrowed.
        Some(unsafe { HostAddress::new(start) })
    }
}

impl ChunkSink for Pool {
    fn reserve(&self, lens: &[u32]) -> chunk::Result<Vec<Extent>> {
        let mut slots = self.slots();
        let ahead = STRIDE.min(self.limit.expected.saturating_sub(slots.bytes()) / SLAB * SLAB);
        if self.is_pinned() && ahead > 0 && (1..STRIDE).contains(&slots.shortage(lens)) {
            let _ = self.grow(&mut slots, ahead);
        }
        let shortage = slots.shortage(lens);
        if shortage > 0 {
            self.grow(&mut slots, shortage).map_err(|error| match error {
                Error::Chunk(error) => error,
                Error::Driver(error) if error.code == code::OUT_OF_MEMORY => no_memory(error),
                Error::Driver(error) => chunk::Error::Failed(error.to_string()),
            })?;
        }
        Ok(slots.take(lens))
    }

    unsafe fn write(&self, at: &[Extent], data: &[u8]) -> chunk::Result<()> {
        self.limit.check_write(data.len() as u64)?;
        runs(at).try_for_each(|(run, bytes)| {
            let data = &data[bytes];
            // SAFETY: the range is mapped while the pool is borrowed, and the caller vouches that it is unused.
            unsafe { self.address(&run[0], data.len())?.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
            Ok(())
        })
    }
}

impl Tier for Pool {
    fn host_bytes(&self) -> u64 {
        let slabs = self.slabs.read().unwrap_or_else(PoisonError::into_inner);
        slabs.iter().flatten().map(|slab| slab.region.size() as u64).sum()
    }

    fn expect(&mut self, bytes: u64) {
        self.limit = Limit::new(HOST_RESERVE.min(bytes), bytes);
    }

    fn release(&self, at: Extent) {
        self.slots().give(at);
    }

    fn publish(&self, index: &ChunkIndex) -> chunk::Result<()> {
        Ok(self.files.iter().try_for_each(|files| shared_index::write(&files.index, index))?)
    }

    fn shrink(&mut self) {
        self.trim(0, usize::MAX);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.unpin();
    }
}

impl Slab {
    fn pin(&mut self, context: Context) -> Result<()> {
        self.region.populate().map_err(no_memory)?;
        let _current = context.enter()?;
        // SAFETY: the slab drops its pin before its region.
        self.pin = Some(unsafe { Pinned::new(self.region.start(), self.region.size()) }?);
        Ok(())
    }
}

impl Limit {
    fn new(reserve: u64, expected: u64) -> Self {
        Self { allowance: memory::available().saturating_sub(reserve).into(), reserve, expected, ..Self::default() }
    }

    /// Counts `bytes` for a pool that has `held`, or refuses them.
    fn take(&self, bytes: u64, held: u64) -> chunk::Result<()> {
        let allowance = self.allowance.load(Relaxed).min(memory::available().saturating_sub(self.reserve));
        self.has_grown.store(true, Relaxed);
        self.allowance.store(allowance.checked_sub(bytes).unwrap_or(allowance), Relaxed);
        if bytes > allowance {
            let most = Bytes(held + allowance);
            return Err(chunk::Error::NoHostMemory(format!("the data does not fit into {most} of host memory")));
        }
        Ok(())
    }

    /// Looks at the host's memory once for each slab's worth of writes.
    fn check_write(&self, len: u64) -> chunk::Result<()> {
        let is_due = self.written.fetch_add(len, Relaxed) % SLAB < len && self.has_grown.load(Relaxed);
        if is_due && memory::available() < self.reserve / 2 {
            return Err(chunk::Error::NoHostMemory("the host has run out of memory for the data".into()));
        }
        Ok(())
    }
}

fn no_memory(error: impl std::fmt::Display) -> chunk::Error {
    chunk::Error::NoHostMemory(format!("cannot get host memory: {error}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_small_pool_doubles_and_a_large_one_has_whole_slabs() {
        assert_eq!(slabs_for(0, 1), (1, 2 * MIB));
        assert_eq!(slabs_for(8 * MIB, MIB), (1, 8 * MIB));
        assert_eq!(slabs_for(60 * MIB, 4 * MIB), (1, SLAB));
        assert_eq!(slabs_for(0, 3 * SLAB + 1), (4, SLAB));
    }

    #[test]
    fn a_pool_takes_what_its_chunks_need_and_gives_it_back() {
        let mut pool = Pool::shared(None).unwrap();
        let taken = |pool: &Pool| pool.files.as_ref().unwrap().slabs.metadata().unwrap().blocks() * 512;
        pool.expect(2 * MIB);
        let (at, data) = (pool.reserve(&[chunk::CHUNK as u32; 32]).unwrap(), vec![7; 2 * MIB as usize]);
        // SAFETY: there is no other thread.
        unsafe { pool.write(&at, &data) }.unwrap();
        assert_eq!((pool.host_bytes(), taken(&pool)), (2 * MIB, 2 * MIB));
        assert_eq!((pool.mapped(at[31]), pool.mapped(Extent::raw(0, 32))), (Some(&data[..chunk::CHUNK]), None));
        at.into_iter().for_each(|at| pool.release(at));
        pool.shrink();
        assert_eq!((pool.host_bytes(), taken(&pool)), (0, 0));
    }

    #[test]
    fn a_pool_does_not_grow_into_the_reserve() {
        let refused = Pool::private(None).prepare(MIB, u64::MAX);
        assert!(matches!(refused, Err(Error::Chunk(chunk::Error::NoHostMemory(_)))));
    }
}

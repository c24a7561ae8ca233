//! One host copy's chunks in host memory, which may be pinned and may lie in a file that other processes hold too.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;

use gpunap_chunk::{self as chunk, ChunkIndex, ChunkRef, ChunkSink, ChunkSource, Extent, Fingerprint};
use gpunap_chunk::{HostAddress, runs};
use gpunap_driver::code;
use gpunap_os::threads::{in_parallel, workers};

use super::heap::{Heap, Pinner, Slab};
use super::ledger::PoolId;
use super::limit::{Limit, no_memory};
use super::shared_index::{self, Form};
use super::space::SLAB;
use super::{Tier, memory_file};
use crate::{Error, Result};

/// A pool that is smaller than a whole slab has short ones, which are multiples of a huge page.
const SHORTEST_SLAB: u64 = 2 << 20;
/// What a pinned pool adds at once, when it has grown by as much in the same save. Side by side, these slabs take little longer to make than one.
const STRIDE: u64 = 8 * SLAB;
/// Host memory that a save leaves free: for the driver's staging and the rest of the machine.
const HOST_RESERVE: u64 = 1 << 30;

/// A tier in host memory.
pub struct Pool {
    pub(crate) heap: Arc<Heap>,
    id: PoolId,
    /// Whoever holds this and the heap's file has the host copy, also after the end of the process that made it.
    index: Option<File>,
    node: Option<u32>,
    /// While the GPU copies straight to and from it: what pins its new slabs.
    direct: Option<Pinner>,
    limit: Limit,
}

impl Pool {
    /// An empty pool in this process's own memory, preferably on NUMA node `node`.
    pub fn private(node: Option<u32>) -> Self {
        Self::new(Heap::new(None, Form::Packed), None, node)
    }

    /// The same in a shared heap, so that other processes can be given it.
    pub fn shared(heap: Arc<Heap>, node: Option<u32>) -> Result<Self> {
        Ok(Self::new(heap, Some(memory_file::plain()?), node))
    }

    fn new(heap: Arc<Heap>, index: Option<File>, node: Option<u32>) -> Self {
        let id = heap.ledger().join();
        Self { heap, id, index, node, direct: None, limit: Limit::default() }
    }

    /// Maps another process's chunks for reading.
    pub(super) fn adopt(slabs: File, index: File, chunks: &ChunkIndex) -> Result<Self> {
        let heap = Heap::new(Some(slabs), Form::Packed);
        let numbers: BTreeSet<u16> = chunks.extents().map(|at| at.segment).collect();
        numbers.into_iter().try_for_each(|number| heap.map(number, SLAB, None).map(drop))?;
        Ok(Self::new(heap, Some(index), None))
    }

    /// The size of the slabs that it uses and that are not pinned.
    pub fn unpinned_bytes(&self) -> u64 {
        self.unpinned().iter().map(|slab| slab.region.size() as u64).sum()
    }

    /// Pins up to `most` of those, and returns how many it has.
    pub fn pin(&mut self, by: &Pinner, most: usize) -> Result<usize> {
        let slabs: Vec<_> = self.unpinned().into_iter().take(most).collect();
        in_parallel(slabs, workers(), |slab| slab.pin(by)).into_iter().try_fold(0, |done, it| it.map(|()| done + 1))
    }

    /// Pins all that it uses and will add, so that the GPU reaches it directly. Chunks that it finds in other pools
    /// later need another call.
    pub fn go_direct(&mut self, by: &Pinner) -> Result<()> {
        self.set_direct(Some(by.clone()));
        self.pin(by, usize::MAX).map(drop).inspect_err(|_| self.go_indirect())
    }

    /// Has threads copy for the GPU. What is pinned stays so.
    pub fn go_indirect(&mut self) {
        self.set_direct(None);
    }

    /// The same, and unpins what no other pool uses directly.
    pub fn unpin(&mut self) {
        self.go_indirect();
        // Held throughout, so that no pool goes direct on a slab that is about to lose its pin.
        let ledger = self.heap.ledger();
        let idle: Vec<u16> = ledger.used_by(self.id).into_iter().filter(|&it| !ledger.is_used_directly(it)).collect();
        self.heap.slabs(&idle).iter().for_each(|slab| slab.unpin());
    }

    /// Adds at least `bytes` of pinned memory ahead of need, if that leaves `reserve` of the host's memory available.
    pub fn prepare(&mut self, bytes: u64, reserve: u64, by: Option<&Pinner>) -> Result<()> {
        self.limit = Limit::new(reserve);
        self.grow(bytes, by.or(self.direct.as_ref()))
    }

    /// The size of its empty slabs.
    pub fn spare_bytes(&self) -> u64 {
        self.heap.ledger().space(self.id).empty().map(|(_, bytes)| bytes).sum()
    }

    /// What it holds in other pools' slabs, and at least how much others hold in its own.
    pub fn borrowed_and_lent(&self) -> (u64, u64) {
        self.heap.ledger().borrowed_and_lent(self.id)
    }

    /// Gives up to `most` empty slabs back to the system, but keeps empty ones of `keep` bytes. Returns how many went.
    pub fn trim(&mut self, keep: u64, most: usize) -> usize {
        let numbers = self.heap.ledger().space(self.id).trim(keep, most);
        numbers.iter().rev().for_each(|&number| self.heap.remove(number));
        numbers.len()
    }

    fn set_direct(&mut self, by: Option<Pinner>) {
        self.heap.ledger().set_direct(self.id, by.is_some());
        self.direct = by;
    }

    fn unpinned(&self) -> Vec<Arc<Slab>> {
        let numbers = self.heap.ledger().used_by(self.id);
        self.heap.slabs(&numbers).into_iter().filter(|slab| !slab.is_pinned()).collect()
    }

    /// Adds an extent for each length to `taken`, and grows as far as that needs.
    fn take(&self, lens: &[u32], taken: &mut Vec<Extent>) -> Result<()> {
        let pinner = self.direct.as_ref();
        loop {
            let mut ledger = self.heap.ledger();
            ledger.take(self.id, lens, taken);
            let shortage = ledger.space(self.id).needed(&lens[taken.len()..]);
            drop(ledger);
            if shortage == 0 {
                break;
            }
            let ahead = STRIDE.min(self.limit.grown() / SLAB * SLAB);
            if pinner.is_none() || ahead <= shortage || self.grow(ahead, pinner).is_err() {
                self.grow(shortage, pinner)?;
            }
        }
        // It may have inherited slabs since it went direct.
        let numbers: Vec<u16> =
            taken.chunk_by(|at, next| at.segment == next.segment).map(|run| run[0].segment).collect();
        pinner.map_or(Ok(()), |by| self.heap.slabs(&numbers).iter().try_for_each(|slab| slab.pin(by)))
    }

    fn grow(&self, bytes: u64, pinner: Option<&Pinner>) -> Result<()> {
        let held = self.host_bytes();
        let (count, size) = slabs_for(held, bytes);
        self.limit.take(count as u64 * size, held)?;
        let numbers = self.heap.ledger().claim(self.id, count)?;
        let made = in_parallel(numbers.clone(), if pinner.is_some() { workers() } else { 1 }, |number| {
            self.heap.reach(number)?;
            let slab = self.heap.map(number, size, self.node)?;
            pinner.map_or(Ok(()), |by| {
                slab.region.populate().map_err(|it| no_memory(it).into()).and_then(|()| slab.pin(by))
            })
        });
        for (&number, outcome) in numbers.iter().zip(&made) {
            match outcome {
                Ok(()) => self.heap.ledger().space(self.id).add(number, size),
                Err(_) => self.heap.remove(number),
            }
        }
        made.into_iter().collect()
    }

    fn address(&self, at: &Extent, len: usize) -> chunk::Result<*mut u8> {
        self.heap.address(at, len, |_| true)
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
            // SAFETY: a slab is mapped while a pool holds a chunk in it, and whoever writes to one rules out readers.
            unsafe { self.address(&run[0], out.len())?.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
            Ok(())
        })
    }

    fn mapped(&self, at: Extent) -> Option<&[u8]> {
        let start = self.address(&at, at.len as usize).ok()?;
        // SAFETY: the range is mapped while the pool holds it. Only its sole holder's save changes a chunk: in this
        // process that borrows the pool exclusively, and a keeper starts none while a copy that it has handed out is in use.
        Some(unsafe { std::slice::from_raw_parts(start, at.len as usize) })
    }

    fn is_pinned(&self) -> bool {
        self.direct.is_some()
    }

    fn pinned(&self, at: Extent) -> Option<HostAddress> {
        let start = self.heap.address(&at, at.len as usize, Slab::is_pinned).ok().filter(|_| self.is_pinned())?;
        // SAFETY: the slab is pinned, and no pool unpins it while this one is direct, which it is while it is borrowed.
        Some(unsafe { HostAddress::new(start) })
    }
}

impl ChunkSink for Pool {
    fn reserve(&self, lens: &[u32]) -> chunk::Result<Vec<Extent>> {
        let mut taken = Vec::with_capacity(lens.len());
        let Err(error) = self.take(lens, &mut taken) else { return Ok(taken) };
        let unnamed = taken.iter().map(|&at| ChunkRef { fingerprint: Fingerprint::UNKNOWN, at: Some(at) });
        self.release(&unnamed.collect::<Vec<_>>());
        Err(match error {
            Error::Chunk(error) => error,
            Error::Driver(error) if error.code == code::OUT_OF_MEMORY => no_memory(error),
            Error::Driver(error) => chunk::Error::Failed(error.to_string()),
        })
    }

    unsafe fn write(&self, at: &[Extent], data: &[u8]) -> chunk::Result<()> {
        self.limit.check_write(data.len() as u64)?;
        runs(at).try_for_each(|(run, bytes)| {
            let data = &data[bytes];
            // SAFETY: the range is mapped while the pool holds it, and the caller vouches that it is unused.
            unsafe { self.address(&run[0], data.len())?.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
            Ok(())
        })
    }
}

impl Tier for Pool {
    fn host_bytes(&self) -> u64 {
        self.heap.ledger().space(self.id).bytes()
    }

    fn takes_compressed(&self) -> bool {
        self.heap.form == Form::Packed
    }

    fn expect(&mut self, bytes: u64) {
        self.limit = Limit::new(HOST_RESERVE.min(bytes));
    }

    fn find(&self, wanted: &[Fingerprint]) -> Vec<Option<Extent>> {
        let mut listing = self.heap.listing();
        self.heap.ledger().find(&mut listing, self.id, wanted)
    }

    fn own(&self, chunks: &[ChunkRef]) -> Vec<bool> {
        let (mut listing, mut ledger) = (self.heap.listing(), self.heap.ledger());
        chunks.iter().map(|chunk| ledger.own(&mut listing, self.id, chunk)).collect()
    }

    fn release(&self, chunks: &[ChunkRef]) {
        let mut listing = self.heap.listing();
        self.heap.ledger().release(&mut listing, self.id, chunks);
    }

    fn publish(&self, index: &ChunkIndex) -> chunk::Result<()> {
        Ok(self.index.iter().try_for_each(|file| shared_index::write(file, index, self.heap.form))?)
    }

    fn files(&self, _: &ChunkIndex) -> chunk::Result<Option<[File; 2]>> {
        let files = self.heap.file.as_ref().zip(self.index.as_ref());
        files.map(|(slabs, index)| Ok([slabs.try_clone()?, index.try_clone()?])).transpose()
    }

    fn shrink(&mut self) {
        self.trim(0, usize::MAX);
    }
}

/// Chunks that it still holds stay as they are, for whoever has its files.
impl Drop for Pool {
    fn drop(&mut self) {
        self.heap.listing().prune();
        let empty = self.heap.ledger().leave(self.id);
        empty.into_iter().for_each(|number| self.heap.remove(number));
    }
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
        let mut pool = Pool::shared(Heap::shared(true).unwrap(), None).unwrap();
        let taken = |pool: &Pool| pool.heap.file.as_ref().unwrap().metadata().unwrap().blocks() * 512;
        pool.expect(2 * MIB);
        let (at, data) = (pool.reserve(&[32 << 10; 64]).unwrap(), vec![7; 2 * MIB as usize]);
        // SAFETY: there is no other thread.
        unsafe { pool.write(&at, &data) }.unwrap();
        assert_eq!((pool.host_bytes(), taken(&pool)), (2 * MIB, 2 * MIB));
        assert_eq!((pool.mapped(at[63]), pool.mapped(Extent::new(0, 2 * MIB, 256))), (Some(&data[..32 << 10]), None));
        at.into_iter().for_each(|at| pool.release(&[ChunkRef { at: Some(at), ..ChunkRef::ZERO }]));
        pool.shrink();
        assert_eq!((pool.host_bytes(), taken(&pool)), (0, 0));
    }

    #[test]
    fn what_a_load_asks_of_a_pool_does_not_wait_for_a_neighbour_that_lists_its_chunks() {
        let heap = Heap::plain().unwrap();
        let (mut pool, (tell, told)) = (Pool::shared(heap.clone(), None).unwrap(), std::sync::mpsc::channel());
        let _listing = heap.listing();
        std::thread::spawn(move || {
            pool.go_indirect();
            tell.send([pool.unpinned_bytes(), pool.spare_bytes(), pool.host_bytes(), pool.borrowed_and_lent().0])
        });
        assert_eq!(told.recv_timeout(std::time::Duration::from_secs(30)), Ok([0; 4]));
    }

    #[test]
    fn a_pool_does_not_grow_into_the_reserve() {
        let refused = Pool::private(None).prepare(MIB, u64::MAX, None);
        assert!(matches!(refused, Err(Error::Chunk(chunk::Error::NoHostMemory(_)))));
    }
}

//! Physical device memory, held in host memory at an address that the application never sees.
//!
//! A block is private anonymous memory until it is first exported. Then it moves, in place, to a file in the
//! simulator's folder, which other processes map.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::Duration;

use gpunap_simctl::ledger::{memory_name, parse_memory_name};

use crate::error::{INVALID_VALUE, OUT_OF_MEMORY, Result, ensure, valid};
use crate::process::Held;
use crate::settings::settings;
use crate::table::{lock, serial};
use crate::{account, devices};

/// The size of the pages of `cuMemAlloc`.
pub const GRANULE: u64 = 2 << 20;
/// The usage flag of memory that the decompression engine can work on.
pub const DECOMPRESSION: u16 = 2;
/// Garbage is written in pieces of this size, on first use, so that memory that only fills the device costs nothing.
const PIECE: usize = 64 << 10;
/// The count of pins while the block changes its backing.
const MOVING: usize = usize::MAX;

/// An anonymous private mapping.
pub struct Mapping {
    pub address: u64,
    len: usize,
}

impl Mapping {
    pub fn new(len: u64) -> Result<Self> {
        Self::with(0, len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_NORESERVE)
    }

    /// Address space that faults when touched, at `hint` if that is free.
    pub fn inaccessible(hint: u64, len: u64) -> Result<Self> {
        Self::with(hint, len, libc::PROT_NONE, libc::MAP_NORESERVE)
    }

    /// Memory whose pages are there at once.
    pub fn populated(len: u64) -> Result<Self> {
        Self::with(0, len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_POPULATE)
    }

    fn with(hint: u64, len: u64, access: i32, flags: i32) -> Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: without MAP_FIXED the kernel replaces nothing.
        let address = unsafe { libc::mmap(hint as _, len as usize, access, flags, -1, 0) };
        ensure(address != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        Ok(Self { address: address as u64, len: len as usize })
    }

    /// Keeps the memory from forked children, and asks for huge pages, which are quicker to touch.
    fn advise(&self) {
        for advice in [libc::MADV_DONTFORK, libc::MADV_HUGEPAGE] {
            // SAFETY: neither advice changes the content of our mapping.
            unsafe { libc::madvise(self.address as _, self.len, advice) };
        }
    }

    fn replace_with_file(&self, file: &File) -> Result {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: this replaces only our own mapping.
        let mapped = unsafe { libc::mmap(self.address as _, self.len, access, flags, file.as_raw_fd(), 0) };
        ensure(mapped != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        // SAFETY: the advice does not change the content of our mapping.
        unsafe { libc::madvise(mapped, self.len, libc::MADV_DONTFORK) };
        Ok(())
    }

    fn replace_with_copy(&self) -> Result {
        let copy = Self::new(self.len as u64)?;
        copy.advise();
        // SAFETY: both mappings are ours, distinct and `len` bytes long.
        let moved = unsafe {
            std::ptr::copy_nonoverlapping(self.address as *const u8, copy.address as *mut u8, self.len);
            libc::mremap(copy.address as _, self.len, self.len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, self.address)
        };
        ensure(moved != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        std::mem::forget(copy);
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever uses it keeps it alive.
        unsafe { libc::munmap(self.address as _, self.len) };
    }
}

pub struct Block {
    pub id: u64,
    pub device: usize,
    pub len: u64,
    /// Whether it came from another process, or by a descriptor.
    pub imported: bool,
    memory: Mapping,
    /// For each piece, whether its garbage has been written. Empty if there is none to write.
    pieces: Box<[Once]>,
    pins: AtomicUsize,
    shared: Mutex<Option<(Held, String)>>,
    was_shared: AtomicBool,
    /// The RDMA and usage flags that it was created with. They travel in its name.
    abilities: OnceLock<(u8, u16)>,
}

static IMPORTED: AtomicU64 = AtomicU64::new(0);

/// Whether this process holds memory that it did not create.
pub fn any_imported() -> bool {
    IMPORTED.load(SeqCst) > 0
}

impl Block {
    pub fn new(device: usize, len: u64) -> Result<Arc<Self>> {
        let pieces = if settings()?.fresh_is_zero { 0 } else { (len as usize).div_ceil(PIECE) };
        let memory = Mapping::new(len)?;
        memory.advise();
        account::take(device, len, 0)?;
        Ok(Self::build(device, memory, pieces, None))
    }

    fn build(device: usize, memory: Mapping, pieces: usize, shared: Option<(Held, String)>) -> Arc<Self> {
        IMPORTED.fetch_add(shared.is_some().into(), SeqCst);
        Arc::new(Self {
            id: serial(),
            device,
            len: memory.len as u64,
            imported: shared.is_some(),
            memory,
            pieces: (0..pieces).map(|_| Once::new()).collect(),
            pins: AtomicUsize::new(0),
            was_shared: AtomicBool::new(shared.is_some()),
            abilities: OnceLock::new(),
            shared: Mutex::new(shared),
        })
    }

    /// The memory behind a descriptor from [`Block::export`]. The caller keeps its descriptor.
    pub fn import(fd: i32) -> Result<Arc<Self>> {
        // SAFETY: duplicating a descriptor disturbs nothing, whatever the number.
        let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
        valid(copy >= 0)?;
        // SAFETY: the descriptor is new and has no other owner.
        let file = Held::new(unsafe { File::from_raw_fd(copy) })?;
        let path = std::fs::read_link(format!("/proc/thread-self/fd/{copy}"))?;
        Self::adopt(file, path.file_name().and_then(|name| name.to_str()).ok_or(INVALID_VALUE)?)
    }

    /// The memory behind a name from [`Block::share`], unless it has been freed.
    pub fn open(name: &str) -> Result<Arc<Self>> {
        valid(parse_memory_name(name).is_some() && !name.contains('/'))?;
        Self::adopt(account::join(name)?.ok_or(INVALID_VALUE)?, name)
    }

    fn adopt(file: Held, name: &str) -> Result<Arc<Self>> {
        let (device, len) = parse_memory_name(name).ok_or(INVALID_VALUE)?;
        let device = devices::from_host(device)?;
        valid(file.metadata()?.len() == len)?;
        let memory = Mapping::inaccessible(0, len)?;
        memory.replace_with_file(&file)?;
        account::hold(device, len)?;
        let block = Self::build(device, memory, 0, Some((file, name.to_owned())));
        if let Some((rdma, usage)) = name.split_once('+').and_then(|(_, flags)| flags.split_once('+')) {
            block.set_abilities(rdma.parse().unwrap_or(0), usage.parse().unwrap_or(0));
        }
        Ok(block)
    }

    pub fn set_abilities(&self, rdma: u8, usage: u16) {
        let _ = self.abilities.set((rdma, usage));
    }

    /// Its RDMA and usage flags. Memory from `cuMemAlloc` can do RDMA and [`DECOMPRESSION`].
    pub fn abilities(&self) -> (u8, u16) {
        self.abilities.get().copied().unwrap_or((1, DECOMPRESSION))
    }

    /// Makes the memory reachable from other processes, and returns its name.
    pub fn share(&self) -> Result<String> {
        let mut shared = lock(&self.shared);
        if let Some((_, name)) = &*shared {
            return Ok(name.clone());
        }
        while self.pins.compare_exchange(0, MOVING, SeqCst, SeqCst).is_err() {
            std::thread::sleep(Duration::from_micros(50));
        }
        let name = memory_name(devices::on_host(self.device), self.len, account::unique());
        let (rdma, usage) = self.abilities();
        let name = format!("{name}+{rdma}+{usage}");
        let file = account::hand_over(self.device, self.len, &name, |file| {
            // SAFETY: the whole block is mapped, and nothing writes to it while it is moving.
            let bytes = unsafe { std::slice::from_raw_parts(self.bytes(0, self.len), self.len as usize) };
            file.write_all_at(bytes, 0)?;
            self.memory.replace_with_file(file)
        });
        self.pins.store(0, SeqCst);
        *shared = Some((file?, name.clone()));
        self.was_shared.store(true, SeqCst);
        Ok(name)
    }

    /// Whether [`Block::share`] has returned this name.
    pub fn is_named(&self, wanted: &str) -> bool {
        // The flag keeps us from waiting for a block that is on its way to a file.
        self.was_shared.load(SeqCst) && lock(&self.shared).as_ref().is_some_and(|(_, name)| name == wanted)
    }

    /// Whether other processes can reach it.
    pub fn is_shared(&self) -> bool {
        self.was_shared.load(SeqCst)
    }

    /// A new descriptor that keeps the memory alive.
    pub fn export(&self) -> Result<i32> {
        self.share()?;
        Ok(lock(&self.shared).as_ref().ok_or(INVALID_VALUE)?.0.try_clone()?.into_raw_fd())
    }

    /// Moves shared memory back into this process. Its other holders keep a copy that no longer follows ours.
    /// No work may be running.
    pub fn make_private(&self) -> Result {
        if self.was_shared.load(SeqCst) {
            self.memory.replace_with_copy()?;
            self.was_shared.store(false, SeqCst);
            if let Some((file, name)) = lock(&self.shared).take() {
                account::let_go(file, &name);
                account::take_back(self.device, self.len);
            }
        }
        Ok(())
    }

    /// Keeps the memory alive and its backing in place.
    pub fn pin(self: &Arc<Self>) -> Pin {
        while self.pins.fetch_update(SeqCst, SeqCst, |pins| pins.checked_add(1)).is_err() {
            std::thread::sleep(Duration::from_micros(50));
        }
        Pin(self.clone())
    }

    fn bytes(&self, offset: u64, len: u64) -> *mut u8 {
        assert!(offset + len <= self.len);
        let pieces = offset as usize / PIECE..((offset + len) as usize).div_ceil(PIECE).min(self.pieces.len());
        for piece in pieces {
            self.pieces[piece].call_once(|| {
                let garbage = ((self.id << 24) + piece as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let start = (self.memory.address as usize + piece * PIECE) as *mut u64;
                let words = PIECE.min(self.memory.len - piece * PIECE) / 8;
                // SAFETY: the piece lies in our mapping, and nobody has been given its address yet.
                unsafe { std::slice::from_raw_parts_mut(start, words) }.fill(garbage | 0x0101_0101_0101_0101);
            });
        }
        (self.memory.address + offset) as *mut u8
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        IMPORTED.fetch_sub(self.imported.into(), SeqCst);
        match lock(&self.shared).take() {
            Some((file, name)) => {
                // The mapping holds the file's lock too.
                drop(std::mem::replace(&mut self.memory, Mapping { address: 0, len: 0 }));
                account::let_go(file, &name);
                account::adjust(self.device, |usage| usage.shared -= self.len);
            }
            None => account::adjust(self.device, |usage| usage.private -= self.len),
        }
    }
}

/// The name from [`Block::share`], padded with NULs, as it lies in the handles that processes pass each other.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Name([u8; 56]);

impl Name {
    pub fn of(block: &Block) -> Result<Self> {
        let mut name = [0; 56];
        name.iter_mut().zip(block.share()?.bytes()).for_each(|(slot, byte)| *slot = byte);
        Ok(Self(name))
    }

    pub fn text(&self) -> Result<&str> {
        Ok(str::from_utf8(&self.0).map_err(|_| INVALID_VALUE)?.trim_end_matches('\0'))
    }
}

/// The right to read and write a block.
pub struct Pin(Arc<Block>);

impl Pin {
    /// Where a part of the block is in host memory.
    pub fn bytes(&self, offset: u64, len: u64) -> *mut u8 {
        self.0.bytes(offset, len)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.pins.fetch_sub(1, SeqCst);
    }
}

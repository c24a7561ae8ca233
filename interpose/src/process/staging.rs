//! Huge pages for the memory in which the driver's checkpoint keeps its state.
//!
//! The driver maps that memory with `MAP_POPULATE`, which fills it 4 KiB at a time on one core. Only the driver's own
//! import of `mmap` is redirected, and only while a checkpoint runs does the replacement do anything different.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use gpunap_os::{memory, threads};

use crate::route::real;

static ACTIVE: AtomicBool = AtomicBool::new(false);
static MAPPED: AtomicU64 = AtomicU64::new(0);

/// Redirects the driver's `mmap`.
pub fn prepare() {
    // SAFETY: the handle is that of a library which stays loaded.
    real::library().and_then(|(_, handle)| unsafe { redirect(handle) });
}

/// Runs the driver's checkpoint step, and also returns how much host memory it took.
pub fn with_huge_pages<T>(step: impl FnOnce() -> T) -> (T, u64) {
    let resident = memory::resident();
    ACTIVE.store(true, Ordering::Release);
    let outcome = step();
    ACTIVE.store(false, Ordering::Release);
    match MAPPED.swap(0, Ordering::AcqRel) {
        0 => (outcome, memory::resident().saturating_sub(resident)),
        mapped => (outcome, mapped),
    }
}

unsafe extern "C" fn mmap(
    hint: *mut c_void,
    len: usize,
    access: i32,
    flags: i32,
    descriptor: i32,
    offset: i64,
) -> *mut c_void {
    const STAGING: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    const SLICE: usize = 16 << 20;
    let ours = ACTIVE.load(Ordering::Acquire) && flags & STAGING == STAGING && access & libc::PROT_WRITE != 0;
    // SAFETY: the driver's own call, at most without a flag that only changes when the pages are filled.
    let start = unsafe {
        libc::mmap(hint, len, access, if ours { flags & !libc::MAP_POPULATE } else { flags }, descriptor, offset)
    };
    if ours && start != libc::MAP_FAILED {
        MAPPED.fetch_add(len as u64, Ordering::AcqRel);
        // SAFETY: the range is the new mapping.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        let (first, end) = (start as usize, start as usize + len);
        threads::in_parallel((first..end).step_by(SLICE).collect(), threads::workers(), |at| {
            // SAFETY: a part of the new mapping, which the driver has not seen yet.
            unsafe { memory::populate(at as *mut u8, SLICE.min(end - at)) }
        });
    }
    start
}

/// Points a library's imports of `mmap` at ours.
///
/// # Safety
/// `handle` must come from `dlopen`.
unsafe fn redirect(handle: *mut c_void) -> Option<()> {
    /// The start of glibc's `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        base: usize,
        name: *const c_char,
        dynamic: *const [usize; 2],
    }
    const STRINGS: usize = 5;
    const SYMBOLS: usize = 6;
    /// The dynamic tags of the address and the size of each table of relocations.
    const RELOCATIONS: [(usize, usize); 2] = [(23, 2), (7, 8)];
    const GLOB_DAT: u32 = 6;
    const JUMP_SLOT: u32 = 7;

    let mut map: *const LinkMap = std::ptr::null();
    // SAFETY: the loader has checked these tables and made their addresses absolute. They stay mapped and unchanged.
    unsafe {
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        let map = map.as_ref()?;
        let tag = |wanted| {
            (0..)
                .map(|index| *map.dynamic.add(index))
                .take_while(|entry| entry[0] != 0)
                .find(|entry| entry[0] == wanted)
        };
        let table = |wanted| tag(wanted).map(|entry| entry[1]).filter(|&address| address >= map.base);
        let (strings, symbols) = (table(STRINGS)? as *const c_char, table(SYMBOLS)? as *const libc::Elf64_Sym);
        for (start, [_, size]) in RELOCATIONS.into_iter().filter_map(|(start, size)| table(start).zip(tag(size))) {
            for &[offset, info, _] in std::slice::from_raw_parts(start as *const [usize; 3], size / 24) {
                let name = || CStr::from_ptr(strings.add((*symbols.add(info >> 32)).st_name as usize));
                if matches!(info as u32, GLOB_DAT | JUMP_SLOT) && [c"mmap", c"mmap64"].contains(&name()) {
                    overwrite(map.base + offset, mmap as *const () as usize);
                }
            }
        }
    }
    Some(())
}

/// # Safety
/// `slot` must be an entry of a global offset table, and `function` must do what the one there does.
unsafe fn overwrite(slot: usize, function: usize) -> Option<()> {
    let maps = std::fs::read("/proc/thread-self/maps").ok()?;
    let writable = String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (start, rest) = line.split_once('-')?;
        let (end, rights) = rest.split_once(' ')?;
        (usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
            .contains(&slot)
            .then(|| rights.starts_with("rw"))
    })?;
    let page = (slot & !4095) as *mut c_void;
    // SAFETY: the page stays readable throughout, and an aligned store replaces the entry at once.
    unsafe {
        (writable || libc::mprotect(page, 4096, libc::PROT_READ | libc::PROT_WRITE) == 0).then_some(())?;
        (slot as *mut usize).write_volatile(function);
        (writable || libc::mprotect(page, 4096, libc::PROT_READ) == 0).then_some(())
    }
}

//! The functions behind the stubs.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, RwLock};

use gpunap_driver::SONAME;

use super::loader::{file_at, find, find_from, loaded, object_at};
use super::table::{ENTRIES, HARMLESS};
use super::{Entry, STUBS};

/// The function behind each handed-out stub.
static IN_DRIVER: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];
/// The next definition behind each exported stub.
static NEXT: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];
/// See [`row_of_spare`].
static ROWS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(usize::MAX) }; STUBS];
static DRIVER: OnceLock<Driver> = OnceLock::new();

struct Driver {
    handle: usize,
    base: usize,
    /// The stub for each known address; `None` for a harmless function.
    stubs: HashMap<usize, Option<usize>>,
}

/// The driver, if the application has loaded it.
fn driver() -> Option<&'static Driver> {
    // The loader's lock is taken here, so the work happens outside the cell: a constructor that holds that lock may
    // be waiting for the cell. Threads that race find the same.
    DRIVER.get().or_else(|| survey().map(|found| DRIVER.get_or_init(|| found)))
}

fn survey() -> Option<Driver> {
    let handle = loaded(SONAME)?;
    let harmless = HARMLESS.split_whitespace().filter_map(|name| find(handle, &CString::new(name).ok()?));
    let mut stubs: HashMap<_, _> = harmless.map(|address| (address, None)).collect();
    for (number, entry) in ENTRIES.iter().enumerate() {
        if let Some(address) = find(handle, entry.name) {
            IN_DRIVER[number].store(address, Ordering::Release);
            stubs.insert(address, Some(number));
        }
    }
    // SAFETY: `symbol` returns the driver's function of that name, or null.
    unsafe { gpunap_driver::set_resolver(symbol) };
    Some(Driver { handle, base: object_at(find(handle, c"cuInit")?)?.dli_fbase as usize, stubs })
}

/// Whether the application has loaded the driver.
pub fn is_loaded() -> bool {
    driver().is_some()
}

/// The driver's own definition of `name`, or null.
pub fn symbol(name: &CStr) -> *mut c_void {
    driver().and_then(|driver| find(driver.handle, name)).unwrap_or(0) as *mut c_void
}

/// The driver's file, and its handle from `dlopen`.
pub fn library() -> Option<(String, *mut c_void)> {
    let driver = driver()?;
    // SAFETY: the loader's name for a library that stays loaded is a C string.
    let name = unsafe { CStr::from_ptr(object_at(driver.base)?.dli_fname) }.to_string_lossy();
    let path = std::fs::canonicalize(&*name).map_or_else(|_| name.to_string(), |path| path.display().to_string());
    Some((path, driver.handle as *mut c_void))
}

/// Where handed-out stub `number` leads.
#[inline]
pub fn in_driver(number: usize) -> Option<usize> {
    Some(IN_DRIVER.get(number)?.load(Ordering::Acquire)).filter(|&address| address != 0)
}

/// Where exported stub `number` leads: to a later preload, or else to the driver.
#[inline]
pub fn next(number: usize) -> Option<usize> {
    let mut address = NEXT.get(number)?.load(Ordering::Acquire);
    if address == 0 {
        driver()?;
        address = find(libc::RTLD_NEXT as usize, ENTRIES.get(number)?.name).or_else(|| in_driver(number))?;
        NEXT[number].store(address, Ordering::Release);
    }
    Some(address)
}

/// Where exported stub `number` of another library leads for the code at `caller`. That library need not be in the
/// global scope: Python loads extensions, and what they need, outside it.
#[cold]
pub fn in_library(number: usize, caller: usize) -> Option<usize> {
    // Never waited for: a forked child may find it locked for good.
    static FOUND: RwLock<BTreeMap<(usize, usize), usize>> = RwLock::new(BTreeMap::new());
    FOUND.try_read().ok().and_then(|found| found.get(&(number, caller)).copied()).or_else(|| {
        let address = search(ENTRIES.get(number)?.name, caller)?;
        // These handles stay open, so that neither address can come to mean other code.
        let _ = [address, caller].map(|code| file_at(code).and_then(|file| loaded(&file)));
        let _ = FOUND.try_write().map(|mut found| found.insert((number, caller), address));
        Some(address)
    })
}

/// The default version of `name`, looked for as the loader would: in the global scope, and then in the caller's.
fn search(name: &CStr, caller: usize) -> Option<usize> {
    let from_file_at = |address| find_from(&file_at(address)?, name);
    // Before glibc 2.36 RTLD_NEXT gives the oldest version, which in libibverbs takes other structures.
    let global = find(libc::RTLD_NEXT as usize, name).and_then(from_file_at);
    // After a tail call the caller's file is unknown.
    let anywhere = || {
        let maps = std::fs::read("/proc/thread-self/maps").ok()?;
        let code = maps.split(|&byte| byte == b'\n').filter(|line| line.windows(6).any(|part| part == b" r-xp "));
        let mut files = code.filter_map(|line| CString::new(&line[line.iter().position(|&byte| byte == b'/')?..]).ok());
        files.find_map(|file| find_from(&file, name))
    };
    global.or_else(|| from_file_at(caller)).or_else(anywhere)
}

/// What to hand out in place of `address`: a stub if it is a function of the driver that needs one.
///
/// Going by address and not by name leaves the choice of ABI version and stream variant to the driver.
pub fn interpose(address: usize) -> usize {
    let number = driver().and_then(|driver| match driver.stubs.get(&address) {
        Some(&known) => known,
        None if object_at(address)?.dli_fbase as usize == driver.base => spare_for(address),
        None => None,
    });
    number.map_or(address, super::stub)
}

/// What to hand out in place of another library's function at `address`, which has row `number` of the table.
/// A process may have several copies of such a library, so each function gets a spare stub.
pub fn interpose_as(address: usize, number: usize) -> usize {
    let spare = spare_for(address).inspect(|&spare| ROWS[spare].store(number, Ordering::Release));
    spare.map_or(address, super::stub)
}

/// The row that [`interpose_as`] has given a spare stub.
pub fn row_of_spare(spare: usize) -> Option<&'static Entry> {
    ENTRIES.get(ROWS.get(spare)?.load(Ordering::Acquire))
}

fn spare_for(address: usize) -> Option<usize> {
    (ENTRIES.len()..STUBS).find(|&spare| {
        let taken = IN_DRIVER[spare].compare_exchange(0, address, Ordering::AcqRel, Ordering::Acquire);
        taken.err().is_none_or(|held| held == address)
    })
}

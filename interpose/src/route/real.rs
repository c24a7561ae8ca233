//! The functions behind the stubs.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpunap_driver::SONAME;

use super::STUBS;
use crate::table::{ENTRIES, HARMLESS};

/// The signature of `dlsym`.
pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The driver's function behind each handed-out stub.
static IN_DRIVER: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];
/// The next definition behind each exported stub.
static NEXT: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];
static DRIVER: OnceLock<Driver> = OnceLock::new();

struct Driver {
    handle: usize,
    base: usize,
    /// The stub for each known address; `None` for a harmless function.
    stubs: HashMap<usize, Option<usize>>,
}

/// The `dlsym` that ours hides.
pub fn dlsym() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    let mut address = FOUND.load(Ordering::Relaxed);
    if address == 0 {
        // SAFETY: both names are C strings.
        address = unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) } as usize;
        FOUND.store(address, Ordering::Relaxed);
    }
    // SAFETY: every x86-64 glibc has dlsym at that version, and this library links to it.
    unsafe { std::mem::transmute::<usize, Dlsym>(address) }
}

/// Looks a name up without leaving an error for the application's next `dlerror`.
fn find(handle: usize, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is the driver's or RTLD_NEXT, and the name is a C string.
    let address = unsafe { dlsym()(handle as *mut c_void, name.as_ptr()) } as usize;
    // SAFETY: dlerror takes nothing, and its text is not used.
    unsafe { libc::dlerror() };
    (address != 0).then_some(address)
}

/// The loaded file that holds `address`.
pub fn object_at(address: usize) -> Option<libc::Dl_info> {
    // SAFETY: all zeros is a valid Dl_info, and dladdr only compares the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *const c_void, &mut info) != 0).then_some(info)
    }
}

/// The driver, if the application has loaded it.
fn driver() -> Option<&'static Driver> {
    // The loader's lock is taken here, so the work happens outside the cell: a constructor that holds that lock may
    // be waiting for the cell. Threads that race find the same.
    DRIVER.get().or_else(|| survey().map(|found| DRIVER.get_or_init(|| found)))
}

fn survey() -> Option<Driver> {
    // SAFETY: the name is a C string, and RTLD_NOLOAD runs no initialiser.
    let handle = unsafe { libc::dlopen(SONAME.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) } as usize;
    if handle == 0 {
        // SAFETY: as in `find`.
        unsafe { libc::dlerror() };
        return None;
    }
    let harmless = HARMLESS.split_whitespace().filter_map(|name| find(handle, &std::ffi::CString::new(name).ok()?));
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

/// What to hand out in place of `address`: a stub if it is a function of the driver that needs one.
///
/// Going by address and not by name leaves the choice of ABI version and stream variant to the driver.
pub fn interpose(address: usize) -> usize {
    let number = driver().and_then(|driver| match driver.stubs.get(&address) {
        Some(&known) => known,
        None if object_at(address)?.dli_fbase as usize == driver.base => (ENTRIES.len()..STUBS).find(|&spare| {
            IN_DRIVER[spare]
                .compare_exchange(0, address, Ordering::AcqRel, Ordering::Acquire)
                .err()
                .is_none_or(|held| held == address)
        }),
        None => None,
    });
    number.map_or(address, super::stub)
}

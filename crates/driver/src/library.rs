//! Finding the driver's entry points.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

/// The name that programs load the driver by.
pub const SONAME: &CStr = c"libcuda.so.1";

static RESOLVER: OnceLock<fn(&CStr) -> *mut c_void> = OnceLock::new();
static HANDLE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Resolves entry points with `resolver` instead of `dlopen` and `dlsym`. Only the first call counts.
///
/// # Safety
/// `resolver` must return null, or the driver's function of that name.
pub unsafe fn set_resolver(resolver: fn(&CStr) -> *mut c_void) {
    let _ = RESOLVER.set(resolver);
}

/// Loads the driver from `path`, or from the usual places. Does nothing once a driver is loaded.
pub fn load(path: Option<&Path>) -> Result<(), String> {
    if !HANDLE.load(Ordering::Acquire).is_null() {
        return Ok(());
    }
    let name = match path {
        Some(path) => CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?,
        None => SONAME.into(),
    };
    // SAFETY: `name` is a C string, and the driver's initialisers may run at any time.
    let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    if handle.is_null() {
        // SAFETY: after a failed dlopen, dlerror returns a C string that lives until this thread's next dl call.
        return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned());
    }
    HANDLE.store(handle, Ordering::Release);
    Ok(())
}

/// Whether the driver in use is gpunap's simulated one.
pub fn is_simulated() -> bool {
    !resolve(c"gpunap_simulated_driver").is_null()
}

pub(crate) fn resolve(name: &CStr) -> *mut c_void {
    if let Some(resolver) = RESOLVER.get() {
        return resolver(name);
    }
    if load(None).is_err() {
        return std::ptr::null_mut();
    }
    // SAFETY: the handle came from dlopen and is never closed.
    unsafe { libc::dlsym(HANDLE.load(Ordering::Acquire), name.as_ptr()) }
}

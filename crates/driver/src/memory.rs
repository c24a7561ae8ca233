//! Plain device allocations and pinned host ranges. Make and drop them with their context current.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::sys::{self, out};
use crate::{Error, Result, code};

/// Memory from `cuMemAlloc`.
pub struct DeviceBuffer {
    address: u64,
    size: u64,
}

impl DeviceBuffer {
    /// Allocates `size` bytes.
    pub fn new(size: u64) -> Result<Self> {
        // SAFETY: `out` gives a valid place.
        Ok(Self { address: out(|address| unsafe { sys::cuMemAlloc_v2(address, size) })?, size })
    }

    /// Its device address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Copies `data` to `offset`, and waits until it has arrived.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let to = self.at("cuMemcpyHtoD_v2", offset, data.len())?;
        // SAFETY: `data` is readable, and the driver is done with it on return.
        unsafe { sys::cuMemcpyHtoD_v2(to, data.as_ptr().cast(), data.len() as u64) }?;
        // SAFETY: the null stream always exists. A copy from pageable memory may still be on its way there.
        unsafe { sys::cuStreamSynchronize(0) }
    }

    /// Fills `data` from `offset`.
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        let from = self.at("cuMemcpyDtoH_v2", offset, data.len())?;
        // SAFETY: `data` is writable, and the copy is complete on return.
        unsafe { sys::cuMemcpyDtoH_v2(data.as_mut_ptr().cast(), from, data.len() as u64) }
    }

    fn at(&self, call: &'static str, offset: u64, len: usize) -> Result<u64> {
        let inside = offset.checked_add(len as u64).is_some_and(|end| end <= self.size);
        inside.then(|| self.address + offset).ok_or(Error { call, code: code::INVALID_VALUE })
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours and not used again.
        let _ = unsafe { sys::cuMemFree_v2(self.address) };
    }
}

/// A word of pinned host memory, which starts at zero and for which streams of any context can wait.
pub struct Flag {
    host: usize,
    address: u64,
}

impl Flag {
    /// Allocates one.
    pub fn new() -> Result<Self> {
        let mut host = std::ptr::null_mut();
        // SAFETY: `host` is a valid place.
        unsafe { sys::cuMemHostAlloc(&mut host, size_of::<u32>() as u64, PORTABLE_AND_MAPPED) }?;
        let mut flag = Self { host: host as usize, address: 0 };
        flag.set(0);
        // SAFETY: the place is valid, and the memory is mapped.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut flag.address, host, 0) }.map(|()| flag)
    }

    /// Its device address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Changes it. That takes no driver call.
    pub fn set(&self, value: u32) {
        // SAFETY: the word is aligned, lives as long as `self`, and the host touches it only here.
        unsafe { AtomicU32::from_ptr(self.host as *mut u32) }.store(value, Ordering::SeqCst);
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours and not used again.
        let _ = unsafe { sys::cuMemFreeHost(self.host as *mut _) };
    }
}

const PORTABLE_AND_MAPPED: u32 = 3;
const ALREADY_REGISTERED: i32 = 712;
const NOT_REGISTERED: i32 = 713;

/// Ranges that the driver has failed to unregister. They are in the way when their addresses are used again.
static STUCK: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Returns whether the range at `host`, which a dropped [`Pinned`] had, is no longer registered.
fn unregister(host: usize) -> bool {
    // SAFETY: nothing uses the range any more.
    unsafe { sys::cuMemHostUnregister(host as *mut _) }.err().is_none_or(|error| error.code == NOT_REGISTERED)
}

/// Host memory registered for DMA, which kernels reach at its host address.
pub struct Pinned(usize);

impl Pinned {
    /// Registers a range.
    ///
    /// # Safety
    /// The range must stay mapped until the result is dropped.
    pub unsafe fn new(host: *mut u8, len: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the range.
        let register = || unsafe { sys::cuMemHostRegister_v2(host.cast(), len as u64, PORTABLE_AND_MAPPED) };
        match register() {
            Err(error) if error.code == ALREADY_REGISTERED => {
                STUCK.lock().unwrap_or_else(PoisonError::into_inner).retain(|&stuck| !unregister(stuck));
                register()?;
            }
            outcome => outcome?,
        }
        let pinned = Self(host as usize);
        // SAFETY: `out` gives a valid place, and the range is registered.
        let seen_at = out(|address| unsafe { sys::cuMemHostGetDevicePointer_v2(address, host.cast(), 0) })?;
        if seen_at != host as u64 {
            return Err(Error { call: "cuMemHostGetDevicePointer_v2", code: code::NOT_SUPPORTED });
        }
        Ok(pinned)
    }

    /// Unregisters the range, and returns whether the driver has let go of it.
    pub fn release(self) -> bool {
        unregister(std::mem::ManuallyDrop::new(self).0)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if !unregister(self.0) {
            STUCK.lock().unwrap_or_else(PoisonError::into_inner).push(self.0);
        }
    }
}

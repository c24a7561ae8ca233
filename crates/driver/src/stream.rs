//! Streams, and the kernels that run on them. All belong to the context that was current when they were made.

use std::ffi::{CStr, CString, c_void};

use crate::sys::{self, Handle, out};
use crate::{Context, Error, Result, code};

/// A stream that does not synchronise with the default one. Dropping it waits for its work.
pub struct Stream(Handle);

impl Stream {
    /// Creates one.
    pub fn new() -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        // SAFETY: `out` gives a valid place.
        out(|stream| unsafe { sys::cuStreamCreate(stream, NON_BLOCKING) }).map(Self)
    }

    /// Waits for its work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.0) }
    }

    /// Marks the end of the work that is queued so far.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::new()?;
        // SAFETY: both are alive.
        unsafe { sys::cuEventRecord(event.0, self.0) }.map(|()| event)
    }

    /// Holds back the work that is queued from now on until the word at a device address is at least `value`.
    pub fn wait_for(&self, address: u64, value: u32) -> Result<()> {
        const AT_LEAST: u32 = 0;
        // SAFETY: the stream is alive, and the driver checks the address.
        unsafe { sys::cuStreamWaitValue32_v2(self.0, address, value, AT_LEAST) }
    }

    /// Queues zeroing of device memory.
    pub fn zero(&self, address: u64, len: u64) -> Result<()> {
        // SAFETY: the stream is alive, and the driver checks the device range.
        unsafe { sys::cuMemsetD8Async(address, 0, len, self.0) }
    }

    /// Queues a copy within device memory.
    pub fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        // SAFETY: the stream is alive, and the driver checks both ranges.
        unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, len, self.0) }
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    /// `host` must stay writable for `len` bytes, and otherwise unused, until the stream has been waited for.
    pub unsafe fn download(&self, host: *mut u8, device: u64, len: u64) -> Result<()> {
        // SAFETY: the caller vouches for the host range.
        unsafe { sys::cuMemcpyDtoHAsync_v2(host.cast(), device, len, self.0) }
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// `host` must stay readable for `len` bytes until the stream has been waited for.
    pub unsafe fn upload(&self, device: u64, host: *const u8, len: u64) -> Result<()> {
        // SAFETY: the caller vouches for the host range.
        unsafe { sys::cuMemcpyHtoDAsync_v2(device, host.cast(), len, self.0) }
    }

    /// Queues a one-dimensional launch of a kernel whose parameters are all 64-bit.
    ///
    /// # Safety
    /// The function's module must be loaded and `args` must be its parameters. Host memory that the kernel reaches
    /// must stay valid, and what it writes otherwise unused, until the stream has been waited for.
    pub unsafe fn launch<const N: usize>(
        &self,
        f: Function,
        blocks: u32,
        threads: u32,
        mut args: [u64; N],
    ) -> Result<()> {
        let mut params = args.each_mut().map(|arg| std::ptr::from_mut(arg).cast::<c_void>());
        let params = if N == 0 { std::ptr::null_mut() } else { params.as_mut_ptr() };
        // SAFETY: the driver copies the parameters before it returns; the caller vouches for the rest.
        unsafe { sys::cuLaunchKernel(f.0, blocks, 1, 1, threads, 1, 1, 0, self.0, params, std::ptr::null_mut()) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: the stream is alive and not used again.
        let _ = unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

/// A point in a stream's work.
pub struct Event(Handle);

impl Event {
    fn new() -> Result<Self> {
        const NO_TIMING: u32 = 2;
        // SAFETY: `out` gives a valid place.
        out(|event| unsafe { sys::cuEventCreate(event, NO_TIMING) }).map(Self)
    }

    /// Marks the end of the work that is queued so far in all streams of `context`.
    pub fn after(context: Context) -> Result<Self> {
        let _current = context.enter()?;
        let event = Self::new()?;
        // SAFETY: the event is alive, and the driver checks the context.
        unsafe { sys::cuCtxRecordEvent(context.raw(), event.0) }.map(|()| event)
    }

    /// Has all later work of `context` and its green contexts wait for this, on the device.
    pub fn hold_back(&self, context: Context) -> Result<()> {
        // SAFETY: the event is alive, and the driver checks the context.
        unsafe { sys::cuCtxWaitEvent(context.raw(), self.0) }
    }

    /// Whether the work before it is done.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.0) } {
            Err(error) if error.code == code::NOT_READY => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Waits until the stream has got there.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.0) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive and not used again.
        let _ = unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

/// Loaded kernels.
pub struct Module(Handle);

/// A kernel of a [`Module`].
#[derive(Clone, Copy)]
pub struct Function(Handle);

impl Module {
    /// Compiles and loads PTX.
    pub fn load(ptx: &str) -> Result<Self> {
        let ptx = CString::new(ptx).map_err(|_| Error { call: "cuModuleLoadData", code: code::INVALID_VALUE })?;
        // SAFETY: `out` gives a valid place, and the image is a C string.
        out(|module| unsafe { sys::cuModuleLoadData(module, ptx.as_ptr().cast()) }).map(Self)
    }

    /// Looks up a kernel.
    pub fn function(&self, name: &CStr) -> Result<Function> {
        // SAFETY: `out` gives a valid place, and the module is loaded.
        out(|function| unsafe { sys::cuModuleGetFunction(function, self.0, name.as_ptr()) }).map(Function)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is loaded and not used again.
        let _ = unsafe { sys::cuModuleUnload(self.0) };
    }
}

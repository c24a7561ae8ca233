//! Contexts.

use std::marker::PhantomData;

use crate::sys::{self, Handle, out};
use crate::{Device, Result};

const STACK_LIMIT: i32 = 0;

/// A context that somebody else keeps alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Context(Handle);

impl Context {
    /// Wraps a handle.
    ///
    /// # Safety
    /// The driver must have returned `handle` as a context. It detects one that was destroyed since.
    pub unsafe fn from_raw(handle: Handle) -> Self {
        Self(handle)
    }

    /// The driver's handle.
    pub fn raw(self) -> Handle {
        self.0
    }

    /// This thread's context and its device, if it has one.
    pub fn current() -> Option<(Self, Device)> {
        // SAFETY: `out` gives a valid place.
        let handle = out(|handle| unsafe { sys::cuCtxGetCurrent(handle) }).ok().filter(|&handle| handle != 0)?;
        // SAFETY: as above.
        Some((Self(handle), Device(out(|device| unsafe { sys::cuCtxGetDevice(device) }).ok()?)))
    }

    /// Makes it this thread's context until the guard is dropped.
    pub fn enter(self) -> Result<Current> {
        // SAFETY: the handle came from the driver.
        unsafe { sys::cuCtxPushCurrent_v2(self.0) }?;
        Ok(Current(PhantomData))
    }
}

/// Proof that a context is current on this thread.
pub struct Current(PhantomData<*const ()>);

impl Current {
    /// Waits for all of the context's work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no pointers.
        unsafe { sys::cuCtxSynchronize() }
    }

    /// The device's free memory.
    pub fn free_memory(&self) -> Result<u64> {
        // SAFETY: both places are valid.
        out(|free| unsafe { sys::cuMemGetInfo_v2(free, &mut 0) })
    }

    /// The stack bytes that the context reserves for every thread that the device can hold.
    pub fn stack_limit(&self) -> Result<u64> {
        // SAFETY: `out` gives a valid place.
        out(|limit| unsafe { sys::cuCtxGetLimit(limit, STACK_LIMIT) })
    }

    /// Changes [`Self::stack_limit`].
    pub fn set_stack_limit(&self, bytes: u64) -> Result<()> {
        // SAFETY: takes no pointers.
        unsafe { sys::cuCtxSetLimit(STACK_LIMIT, bytes) }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the place is valid, and `enter` pushed on this thread.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut 0) };
    }
}

/// A reference to a device's primary context.
pub struct Primary {
    device: Device,
    context: Context,
}

impl Primary {
    /// Takes a reference, creating the context if there is none.
    pub fn retain(device: Device) -> Result<Self> {
        // SAFETY: `out` gives a valid place.
        let handle = out(|handle| unsafe { sys::cuDevicePrimaryCtxRetain(handle, device.0) })?;
        Ok(Self { device, context: Context(handle) })
    }

    /// Whether the device's primary context exists.
    pub fn is_active(device: Device) -> Result<bool> {
        // SAFETY: both places are valid.
        Ok(out(|active| unsafe { sys::cuDevicePrimaryCtxGetState(device.0, &mut 0, active) })? != 0)
    }

    /// The context.
    pub fn context(&self) -> Context {
        self.context
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: gives up the reference that `retain` took.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device.0) };
    }
}

/// A context of its own, apart from the device's primary one.
pub struct Created(Context);

impl Created {
    /// Creates one. The thread's current context stays as it is.
    pub fn new(device: Device) -> Result<Self> {
        // SAFETY: `out` gives a valid place.
        let handle = out(|handle| unsafe { sys::cuCtxCreate_v2(handle, 0, device.0) })?;
        // The driver has pushed it.
        drop(Current(PhantomData));
        Ok(Self(Context(handle)))
    }

    /// The context.
    pub fn context(&self) -> Context {
        self.0
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        // SAFETY: the context is ours and not used again.
        let _ = unsafe { sys::cuCtxDestroy_v2(self.0.0) };
    }
}

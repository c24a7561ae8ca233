//! Virtual memory management: physical memory and addresses, owned apart. None of it needs a current context.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{FdFlags, fcntl_setfd};

use crate::sys::{self, out};
use crate::{Access, Device, Location, Properties, Result, attribute};

impl From<Device> for Location {
    fn from(device: Device) -> Self {
        Self { kind: 1, id: device.0 }
    }
}

impl Properties {
    /// The handle type of memory that can be shared by descriptor.
    pub const DESCRIPTOR: u32 = 1;
    /// The handle type of memory that can be shared across an NVLink fabric.
    pub const FABRIC: u32 = 8;
    /// The usage of memory that the decompression engine can work on.
    pub const DECOMPRESSION: u16 = 2;

    /// Memory that can do what `cuMemAlloc`'s can, and be shared by descriptor where the device allows.
    pub fn ordinary(device: Device) -> Self {
        Self {
            kind: 1,
            handle_types: if device.has(attribute::POSIX_DESCRIPTORS) { Self::DESCRIPTOR } else { 0 },
            location: device.into(),
            win32: 0,
            compression: 0,
            rdma: device.has(attribute::RDMA_WITH_VMM).into(),
            usage: if device.has(attribute::DECOMPRESSION_ALGORITHMS) { Self::DECOMPRESSION } else { 0 },
            reserved: [0; 4],
        }
    }

    /// What the sizes and addresses of such memory must be multiples of.
    pub fn granularity(&self) -> Result<u64> {
        // SAFETY: `out` gives a valid place, and `self` has the driver's layout.
        out(|granularity| unsafe { sys::cuMemGetAllocationGranularity(granularity, self, 0) })
    }
}

impl Access {
    /// Reading and writing by `device`.
    pub fn full(device: Device) -> Self {
        Self { location: device.into(), flags: 3 }
    }
}

/// A reference to physical memory. Mappings and exported descriptors hold references of their own.
#[derive(Debug)]
pub struct Physical(u64);

impl Physical {
    /// Allocates. The contents are undefined.
    pub fn create(size: u64, properties: &Properties) -> Result<Self> {
        // SAFETY: `out` gives a valid place, and `properties` has the driver's layout.
        out(|handle| unsafe { sys::cuMemCreate(handle, size, properties, 0) }).map(Self)
    }

    /// Refers to memory that was exported. The result cannot be exported again.
    pub fn import(descriptor: BorrowedFd) -> Result<Self> {
        let shared = descriptor.as_raw_fd() as usize;
        // SAFETY: `out` gives a valid place, and the descriptor is open.
        out(|handle| unsafe { sys::cuMemImportFromShareableHandle(handle, shared, Properties::DESCRIPTOR) }).map(Self)
    }

    /// A descriptor that another process can import. It is closed on exec.
    pub fn export(&self) -> Result<OwnedFd> {
        let mut raw = -1;
        // SAFETY: for this handle type the driver writes one int.
        unsafe { sys::cuMemExportToShareableHandle((&raw mut raw).cast(), self.0, Properties::DESCRIPTOR, 0) }?;
        // SAFETY: the driver opened this descriptor for the caller to close.
        let descriptor = unsafe { OwnedFd::from_raw_fd(raw) };
        // It cannot fail on an open descriptor.
        let _ = fcntl_setfd(&descriptor, FdFlags::CLOEXEC);
        Ok(descriptor)
    }

    /// Maps `size` bytes from `offset` at a reserved address, without access.
    pub fn map(&self, address: u64, size: u64, offset: u64) -> Result<()> {
        // SAFETY: the handle is alive, and the driver checks the range.
        unsafe { sys::cuMemMap(address, size, offset, self.0, 0) }
    }

    /// What it was created with.
    pub fn properties(&self) -> Result<Properties> {
        // SAFETY: `out` gives a valid place with the driver's layout, and the handle is alive.
        out(|properties| unsafe { sys::cuMemGetAllocationPropertiesFromHandle(properties, self.0) })
    }

    /// The driver's handle.
    pub fn raw(&self) -> u64 {
        self.0
    }

    /// Gives up the reference, or returns it with the reason why not.
    pub fn release(self) -> std::result::Result<(), (Self, crate::Error)> {
        // SAFETY: the handle is alive, and forgotten once released.
        match unsafe { sys::cuMemRelease(self.0) } {
            Ok(()) => {
                std::mem::forget(self);
                Ok(())
            }
            Err(error) => Err((self, error)),
        }
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the handle is alive until a release succeeds, and not used again.
        let release = || unsafe { sys::cuMemRelease(self.0) };
        // One that stayed would keep its memory for the life of the process.
        let _ = release().or_else(|_| release());
    }
}

/// Reserved device addresses. Unmap them before dropping it.
#[derive(Debug)]
pub struct Reservation {
    address: u64,
    size: u64,
}

impl Reservation {
    /// Reserves `size` bytes.
    pub fn new(size: u64) -> Result<Self> {
        // SAFETY: `out` gives a valid place.
        Ok(Self { address: out(|address| unsafe { sys::cuMemAddressReserve(address, size, 0, 0, 0) })?, size })
    }

    /// The first address.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours and not used again.
        let _ = unsafe { sys::cuMemAddressFree(self.address, self.size) };
    }
}

/// Sets who may access whole mappings.
pub fn set_access(address: u64, size: u64, access: &[Access]) -> Result<()> {
    // SAFETY: `access` has the driver's layout, and the driver checks the range.
    unsafe { sys::cuMemSetAccess(address, size, access.as_ptr(), access.len()) }
}

/// Unmaps whole mappings. It does not wait for work that uses them.
pub fn unmap(address: u64, size: u64) -> Result<()> {
    // SAFETY: the driver checks the range, and the host never dereferences device addresses.
    unsafe { sys::cuMemUnmap(address, size) }
}

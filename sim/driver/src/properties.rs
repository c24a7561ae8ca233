//! What VMM memory is created with.

use crate::devices::device;
use crate::error::{NOT_SUPPORTED, Result, ensure, valid};

pub const PINNED: u32 = 1;
pub const ON_DEVICE: u32 = 1;
pub const POSIX_DESCRIPTOR: u32 = 1;
pub const FABRIC: u32 = 8;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    pub fn device(self) -> Result<usize> {
        valid((1..=4).contains(&self.kind))?;
        ensure(self.kind == ON_DEVICE, NOT_SUPPORTED)?;
        device(self.id)
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Properties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub windows_metadata: usize,
    pub compression: u8,
    pub rdma: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

impl Properties {
    pub fn device(self) -> Result<usize> {
        valid(self.kind == PINNED && self.windows_metadata == 0)?;
        ensure(self.handle_types & !(POSIX_DESCRIPTOR | FABRIC) == 0, NOT_SUPPORTED)?;
        self.location.device()
    }
}

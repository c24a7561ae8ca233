//! State spaces. Global memory belongs to the caller; the others lie in windows of the generic address space that no
//! real pointer reaches.

use crate::Variable;
use crate::ir::Space;

const WINDOW_BITS: u32 = 56;
const SHARED_WINDOW: u64 = 0x71 << WINDOW_BITS;
const LOCAL_WINDOW: u64 = 0x72 << WINDOW_BITS;
pub const PARAM_WINDOW: u64 = 0x73 << WINDOW_BITS;
/// Variables that were not placed, 4 GiB apart.
const VARIABLE_WINDOW: u64 = 0x74 << WINDOW_BITS;
/// A function's address is this plus its index.
pub const CODE_WINDOW: u64 = 0x75 << WINDOW_BITS;

/// An access touched an address that is not mapped for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fault;

/// Global memory. Each call is one naturally aligned access of at most 64 bytes. An atomic is a read and then a write.
pub trait Memory {
    /// Fills `bytes` from `address`.
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Fault>;
    /// Stores `bytes` at `address`.
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault>;
}

/// The simplest [`Memory`]: one run of bytes, and a fault everywhere else.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Region {
    /// Address of the first byte.
    pub base: u64,
    /// The contents.
    pub bytes: Vec<u8>,
}

impl Memory for Region {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        copy_out(&self.bytes, address.wrapping_sub(self.base), bytes)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        copy_in(&mut self.bytes, address.wrapping_sub(self.base), bytes)
    }
}

fn copy_out(space: &[u8], offset: u64, bytes: &mut [u8]) -> Result<(), Fault> {
    bytes.copy_from_slice(space.get(offset as usize..).and_then(|rest| rest.get(..bytes.len())).ok_or(Fault)?);
    Ok(())
}

fn copy_in(space: &mut [u8], offset: u64, bytes: &[u8]) -> Result<(), Fault> {
    space.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..bytes.len())).ok_or(Fault)?.copy_from_slice(bytes);
    Ok(())
}

fn split(address: u64) -> (u64, u64) {
    let window = address >> WINDOW_BITS << WINDOW_BITS;
    (window, address - window)
}

impl Space {
    pub fn generic_address(self, address: u64) -> u64 {
        match self {
            Self::Generic | Self::Global => address,
            Self::Shared => SHARED_WINDOW | address & 0xffff_ffff,
            Self::Local => LOCAL_WINDOW | address & 0xffff_ffff,
        }
    }

    pub fn own_address(self, generic: u64) -> u64 {
        if matches!(self, Self::Shared | Self::Local) { split(generic).1 } else { generic }
    }

    pub fn of(generic: u64) -> Self {
        match split(generic).0 {
            SHARED_WINDOW => Self::Shared,
            LOCAL_WINDOW => Self::Local,
            _ => Self::Global,
        }
    }
}

/// All memory that the threads of a block have in common.
pub struct Spaces<'a> {
    pub variables: &'a [Variable],
    pub params: &'a [u8],
    pub shared: Vec<u8>,
    pub global: &'a mut dyn Memory,
}

impl Spaces<'_> {
    pub fn variable_address(&self, index: u32) -> u64 {
        self.variables[index as usize].address.unwrap_or(VARIABLE_WINDOW | u64::from(index) << 32)
    }

    pub fn read(&mut self, local: &[u8], address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        match split(address) {
            (SHARED_WINDOW, offset) => copy_out(&self.shared, offset, bytes),
            (LOCAL_WINDOW, offset) => copy_out(local, offset, bytes),
            (PARAM_WINDOW, offset) => copy_out(self.params, offset, bytes),
            (VARIABLE_WINDOW, offset) => {
                let start = offset as u32 as usize;
                let variable = self.variables.get((offset >> 32) as usize);
                let variable = variable.filter(|variable| start + bytes.len() <= variable.size).ok_or(Fault)?;
                for (byte, at) in bytes.iter_mut().zip(start..) {
                    *byte = variable.initial.get(at).copied().unwrap_or(0);
                }
                Ok(())
            }
            _ => self.global.read(address, bytes),
        }
    }

    pub fn write(&mut self, local: &mut [u8], address: u64, bytes: &[u8]) -> Result<(), Fault> {
        match split(address) {
            (SHARED_WINDOW, offset) => copy_in(&mut self.shared, offset, bytes),
            (LOCAL_WINDOW, offset) => copy_in(local, offset, bytes),
            (PARAM_WINDOW | VARIABLE_WINDOW, _) => Err(Fault),
            _ => self.global.write(address, bytes),
        }
    }
}

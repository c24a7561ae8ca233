//! Runs a case in the interpreter and records every write.

use std::ops::Range;

use gpunap_ptxrun::{Fault, Kernel, Memory};

use crate::case::{Buffer, Case};
use crate::ranges::Ranges;

/// Where the interpreter's buffers begin. The larger ones straddle a multiple of 4 GiB, so that a sum which loses its
/// carry goes wrong.
pub const BASE: u64 = 0x7f3a_0000_0000 - (1 << 20);

/// Only the case's buffers exist, so a launch that is not valid faults.
pub struct Outcome {
    buffers: Vec<Buffer>,
    writes: Vec<Range<u64>>,
}

impl Outcome {
    pub fn of(kernel: &Kernel, case: &Case) -> Self {
        let mut outcome = Self { buffers: case.buffers.clone(), writes: Vec::new() };
        if let Err(error) = kernel.launch(case.grid, case.block, case.shared, &case.params(kernel), &mut outcome) {
            panic!("{} {case}: {error}", kernel.name());
        }
        outcome
    }

    pub fn written(&self) -> Ranges {
        self.writes.iter().cloned().collect()
    }

    fn locate(&mut self, address: u64, len: usize) -> Result<(&mut Buffer, Range<usize>), Fault> {
        let buffer = self.buffers.iter_mut().find(|buffer| buffer.range().contains(&address)).ok_or(Fault)?;
        let start = (address - buffer.address) as usize;
        if start + len > buffer.bytes.len() { Err(Fault) } else { Ok((buffer, start..start + len)) }
    }
}

impl Memory for Outcome {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let (buffer, range) = self.locate(address, bytes.len())?;
        bytes.copy_from_slice(&buffer.bytes[range]);
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let (buffer, range) = self.locate(address, bytes.len())?;
        buffer.bytes.to_mut()[range].copy_from_slice(bytes);
        self.writes.push(address..address + bytes.len() as u64);
        Ok(())
    }
}

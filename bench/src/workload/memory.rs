//! The two ways in which programs take GPU memory.

use gpunap_driver::{Access, Device, DeviceBuffer, Physical, Properties, Reservation, Result, set_access, sys, unmap};

pub struct Buffer {
    pub address: u64,
    pub size: u64,
    _allocation: Option<DeviceBuffer>,
    /// The addresses of a mapped buffer, and how many.
    reservation: Option<(Reservation, u64)>,
}

impl Buffer {
    /// From `cuMemAlloc`, or if `mapped` from `cuMemCreate`.
    pub fn new(size: u64, mapped: bool) -> Result<Self> {
        if !mapped {
            let allocation = DeviceBuffer::new(size)?;
            return Ok(Self { address: allocation.address(), size, _allocation: Some(allocation), reservation: None });
        }
        let properties = Properties::ordinary(Device(0));
        let len = size.next_multiple_of(properties.granularity()?);
        let reservation = Reservation::new(len)?;
        let address = reservation.address();
        Physical::create(len, &properties)?.map(address, len, 0)?;
        let buffer = Self { address, size, _allocation: None, reservation: Some((reservation, len)) };
        set_access(address, len, &[Access::full(Device(0))]).map(|()| buffer)
    }

    pub fn flip_last_bit(&self) -> Result<()> {
        let (last, mut byte) = (self.address + self.size - 1, 0u8);
        // SAFETY: each copy reaches one byte of host memory, which is `byte`, and the null stream always exists.
        unsafe {
            sys::cuMemcpyDtoH_v2((&raw mut byte).cast(), last, 1)?;
            byte ^= 1;
            sys::cuMemcpyHtoD_v2(last, (&raw const byte).cast(), 1)?;
            sys::cuStreamSynchronize(0)
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((_, len)) = self.reservation {
            let _ = unmap(self.address, len);
        }
    }
}

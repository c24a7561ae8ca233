//! The arguments of a launch.

use std::ops::Range;

use gpunap_driver::sys::Handle;

use super::read;

/// A launch as the application describes it. This is also how `CUDA_KERNEL_NODE_PARAMS` begins.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Launch {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// `kernelParams`: null, or a pointer to each parameter.
    pub pointers: u64,
    /// Null, or a list of keys and values that names the packed parameters.
    pub extra: u64,
}

const _: () = assert!(size_of::<Launch>() == 56 && std::mem::offset_of!(Launch, pointers) == 40);

impl Launch {
    /// Appends its parameters to `bytes`, packed into `size` bytes at the places that `params` name.
    ///
    /// # Safety
    /// The driver must have accepted it as a launch of a kernel with that layout, and its pointers must still be valid.
    #[inline]
    pub unsafe fn pack(
        &self,
        params: impl Iterator<Item = Range<usize>>,
        size: usize,
        bytes: &mut Vec<u8>,
    ) -> Option<()> {
        if size == 0 {
            return Some(());
        }
        let start = bytes.len();
        if self.pointers == 0 {
            // SAFETY: the driver has read that much of the buffer.
            unsafe {
                let (buffer, given) = self.packed()?;
                let len = given.min(size);
                bytes.reserve(len);
                std::ptr::copy_nonoverlapping(buffer as *const u8, bytes.as_mut_ptr().add(start), len);
                bytes.set_len(start + len);
            }
            return Some(());
        }
        bytes.resize(start + size, 0);
        let packed = &mut bytes[start..];
        for (index, param) in (0..).zip(params) {
            let to = &mut packed[param];
            // SAFETY: the driver has read as many pointers as it says there are parameters, and that size from each.
            unsafe {
                let from = Some(read::<u64>(self.pointers + 8 * index)).filter(|&from| from != 0)?;
                match to.len() {
                    8 => to.copy_from_slice(&read::<[u8; 8]>(from)),
                    4 => to.copy_from_slice(&read::<[u8; 4]>(from)),
                    len => std::ptr::copy_nonoverlapping(from as *const u8, to.as_mut_ptr(), len),
                }
            }
        }
        Some(())
    }

    /// The buffer that `extra` names, and its size.
    ///
    /// # Safety
    /// As for [`Self::pack`].
    #[inline]
    pub unsafe fn packed(&self) -> Option<(u64, usize)> {
        const END: u64 = 0;
        const BUFFER: u64 = 1;
        const SIZE: u64 = 2;
        let (mut at, mut buffer, mut size) = (Some(self.extra).filter(|&extra| extra != 0)?, 0, 0);
        // SAFETY: the list goes on until END, and each of these keys has a value. The size is given by address.
        unsafe {
            loop {
                match read(at) {
                    END => return (buffer != 0 && size != 0).then(|| (buffer, read(size))),
                    BUFFER => buffer = read(at + 8),
                    SIZE => size = read(at + 8),
                    _ => return None,
                }
                at += 16;
            }
        }
    }
}

//! Kernel launches.

use std::sync::Arc;

use gpunap_driver::sys::Handle;
use gpunap_shadow::Tier;

use super::handles::Kernel;
use super::journal::{self, Event};
use super::read;
use crate::route::Call;

/// A launch as the application describes it. This is also how `CUDA_KERNEL_NODE_PARAMS` begins.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Launch {
    pub function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    /// `kernelParams`: null, or a pointer to each parameter.
    pub pointers: u64,
    /// Null, or a list of keys and values that names the packed parameters.
    extra: u64,
}

const _: () = assert!(size_of::<Launch>() == 56 && std::mem::offset_of!(Launch, pointers) == 40);

impl Launch {
    /// Appends the packed parameters to `bytes`, and returns the event.
    ///
    /// # Safety
    /// The driver must have accepted the launch as one of `kernel`, and its pointers must still be valid.
    #[inline]
    pub(super) unsafe fn event(&self, kernel: &Arc<Kernel>, bytes: &mut Vec<u8>) -> Event {
        let start = bytes.len();
        // SAFETY: the caller vouches for the launch.
        if unsafe { self.pack(kernel, bytes) }.is_none() {
            bytes.truncate(start);
            return Event::Blind("launches whose parameters cannot be read", Tier::Unknown);
        }
        Event::Launch { kernel: kernel.clone(), grid: self.grid, block: self.block, params: start..bytes.len() }
    }

    #[inline]
    unsafe fn pack(&self, kernel: &Kernel, bytes: &mut Vec<u8>) -> Option<()> {
        if kernel.param_bytes == 0 {
            return Some(());
        }
        let start = bytes.len();
        if self.pointers == 0 {
            // SAFETY: the driver has read that much of the buffer.
            unsafe {
                let (buffer, size) = self.packed()?;
                let len = size.min(kernel.param_bytes);
                bytes.reserve(len);
                std::ptr::copy_nonoverlapping(buffer as *const u8, bytes.as_mut_ptr().add(start), len);
                bytes.set_len(start + len);
            }
            return Some(());
        }
        bytes.resize(start + kernel.param_bytes, 0);
        let packed = &mut bytes[start..];
        for (index, param) in (0..).zip(kernel.params()) {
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
    /// As for [`Self::event`].
    #[inline]
    pub(super) unsafe fn packed(&self) -> Option<(u64, usize)> {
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

/// Notes a call that begins `(function, grid x, y, z, block x, y, z, shared bytes, stream, kernelParams)`.
#[inline(always)]
unsafe fn in_arguments(call: &Call, has_extra: bool) {
    let ([function, x, y, z, block_x, block_y], [block_z, _, _, pointers, extra, ..]) = (call.args(), call.stack());
    let (grid, block) = ([x, y, z].map(|n| n as u32), [block_x, block_y, block_z].map(|n| n as u32));
    let extra = if has_extra { extra } else { 0 };
    // SAFETY: the call has succeeded.
    unsafe { journal::note_launch(&Launch { function: function as _, grid, block, shared_bytes: 0, pointers, extra }) }
}

/// `cuLaunchKernel`.
pub unsafe fn plain(call: &Call) {
    // SAFETY: it has those arguments, and `extra`.
    unsafe { in_arguments(call, true) }
}

/// `cuLaunchCooperativeKernel`.
pub unsafe fn cooperative(call: &Call) {
    // SAFETY: it has those arguments.
    unsafe { in_arguments(call, false) }
}

/// `cuLaunchKernelEx(configuration, function, kernelParams, extra)`.
pub unsafe fn configured(call: &Call) {
    let [configuration, function, pointers, extra] = call.args();
    // SAFETY: the call has succeeded, and `CUlaunchConfig` begins with the dimensions.
    unsafe {
        let [grid, block] = read(configuration);
        journal::note_launch(&Launch { function: function as _, grid, block, shared_bytes: 0, pointers, extra });
    }
}

/// `cuLaunchCooperativeKernelMultiDevice(launches, count, flags)`.
pub unsafe fn on_many_devices(call: &Call) {
    let [list, count] = call.args();
    for index in 0..u64::from(count as u32) {
        // SAFETY: the call has succeeded. `CUDA_LAUNCH_PARAMS` differs from `Launch` only in its last two fields,
        // which are the stream and `kernelParams`.
        unsafe {
            let launch: Launch = read(list + index * size_of::<Launch>() as u64);
            journal::note_launch(&Launch { pointers: launch.extra, extra: 0, ..launch });
        }
    }
}

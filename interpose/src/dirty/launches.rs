//! Kernel launches.

use super::arguments::Launch;
use super::{handles, journal, read};
use crate::call::Call;

/// # Safety
/// The driver must have accepted the launch, in a call that has not returned to the application yet.
#[inline(always)]
unsafe fn note(launch: &Launch) {
    // SAFETY: the caller vouches for it.
    unsafe { journal::note_launch(launch, handles::kernel) }
}

/// Notes a call that begins `(function, grid x, y, z, block x, y, z, shared bytes, stream, kernelParams)`.
#[inline(always)]
unsafe fn in_arguments(call: &Call, has_extra: bool) {
    let ([function, x, y, z, block_x, block_y], [block_z, _, _, pointers, extra, ..]) = (call.args(), call.stack());
    let (grid, block) = ([x, y, z].map(|n| n as u32), [block_x, block_y, block_z].map(|n| n as u32));
    let extra = if has_extra { extra } else { 0 };
    // SAFETY: the call has succeeded.
    unsafe { note(&Launch { function: function as _, grid, block, shared_bytes: 0, pointers, extra }) }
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
        note(&Launch { function: function as _, grid, block, shared_bytes: 0, pointers, extra });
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
            note(&Launch { pointers: launch.extra, extra: 0, ..launch });
        }
    }
}

//! Our structures and numbers against cudarc's, which are generated from `cuda.h`.

use std::mem::offset_of;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{self as cuda, CUmemAllocationHandleType, CUprocessState};
use gpunap_driver::{Access, Location, ProcessState, Properties, attribute, code};

/// Compares size, alignment, and the offset of each of our fields with that of theirs.
macro_rules! same_layout {
    ($ours:ty, $theirs:ty, $($field:ident = $($their:ident).+),*) => {
        assert_eq!((size_of::<$ours>(), align_of::<$ours>()), (size_of::<$theirs>(), align_of::<$theirs>()));
        $(assert_eq!(offset_of!($ours, $field), offset_of!($theirs, $($their).+), stringify!($field));)*
    };
}

#[test]
fn structures_have_the_drivers_layout() {
    same_layout!(Location, cuda::CUmemLocation, kind = type_);
    same_layout!(Access, cuda::CUmemAccessDesc, location = location, flags = flags);
    same_layout!(
        Properties,
        cuda::CUmemAllocationProp,
        kind = type_,
        handle_types = requestedHandleTypes,
        location = location,
        win32 = win32HandleMetaData,
        compression = allocFlags.compressionType,
        rdma = allocFlags.gpuDirectRDMACapable,
        usage = allocFlags.usage
    );
}

#[test]
fn checkpoint_arguments_are_eight_words() {
    use cuda::{CUcheckpointLockArgs as Lock, CUcheckpointRestoreArgs as Restore};
    let others = [size_of::<cuda::CUcheckpointCheckpointArgs>(), size_of::<cuda::CUcheckpointUnlockArgs>()];
    assert_eq!(([size_of::<Lock>(), size_of::<Restore>()], others), ([64; 2], [64; 2]));
    assert_eq!(
        [offset_of!(Lock, timeoutMs), offset_of!(Restore, gpuPairs), offset_of!(Restore, gpuPairsCount)],
        [0, 0, 8]
    );
    assert_eq!(size_of::<cuda::CUcheckpointGpuPair>(), 32);
}

#[test]
fn every_checkpoint_state_is_told_apart() {
    for (ours, theirs) in [
        (ProcessState::Running, CUprocessState::CU_PROCESS_STATE_RUNNING),
        (ProcessState::Locked, CUprocessState::CU_PROCESS_STATE_LOCKED),
        (ProcessState::Checkpointed, CUprocessState::CU_PROCESS_STATE_CHECKPOINTED),
        (ProcessState::Failed, CUprocessState::CU_PROCESS_STATE_FAILED),
        (ProcessState::Checkpointing, CUprocessState::CU_PROCESS_STATE_CHECKPOINTING),
        (ProcessState::Restoring, CUprocessState::CU_PROCESS_STATE_RESTORING),
    ] {
        assert_eq!(ProcessState::from_raw(theirs as i32), Some(ours));
    }
    assert_eq!(ProcessState::from_raw(6), None);
}

#[test]
fn numbers_are_the_drivers() {
    let attributes = [
        (attribute::TEXTURE_ALIGNMENT, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT),
        (attribute::MULTIPROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        (attribute::COMPUTE_MODE, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE),
        (attribute::MAX_THREADS_PER_MULTIPROCESSOR, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
        (attribute::CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        (attribute::CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        (attribute::VMM, CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED),
        (attribute::POSIX_DESCRIPTORS, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
        (attribute::RDMA_WITH_VMM, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
        (attribute::MPS, CU_DEVICE_ATTRIBUTE_MPS_ENABLED),
        (attribute::DECOMPRESSION_ALGORITHMS, CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK),
    ];
    attributes.into_iter().for_each(|(ours, theirs)| assert_eq!(ours, theirs as i32, "{theirs:?}"));
    let codes = [
        (code::INVALID_VALUE, CUDA_ERROR_INVALID_VALUE),
        (code::OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY),
        (code::NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED),
        (code::DEVICE_UNAVAILABLE, CUDA_ERROR_DEVICE_UNAVAILABLE),
        (code::NO_DEVICE, CUDA_ERROR_NO_DEVICE),
        (code::INVALID_CONTEXT, CUDA_ERROR_INVALID_CONTEXT),
        (code::OPERATING_SYSTEM, CUDA_ERROR_OPERATING_SYSTEM),
        (code::INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE),
        (code::NOT_FOUND, CUDA_ERROR_NOT_FOUND),
        (code::NOT_READY, CUDA_ERROR_NOT_READY),
        (code::NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED),
        (code::UNKNOWN, CUDA_ERROR_UNKNOWN),
    ];
    codes.into_iter().for_each(|(ours, theirs)| assert_eq!(ours, theirs as i32, "{theirs:?}"));
    assert_eq!(Properties::DESCRIPTOR, CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0);
    assert_eq!(Properties::FABRIC, CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC.0);
    assert_eq!(u32::from(Properties::DECOMPRESSION), cuda::CU_MEM_CREATE_USAGE_HW_DECOMPRESS);
}

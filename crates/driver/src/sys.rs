//! The driver's entry points under their exported names. A missing one fails with `NOT_FOUND`.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::{Access, Error, Properties, Result, code, library};

/// An opaque driver object: a context, stream, module, function and so on.
pub type Handle = usize;

/// Looks up an entry point, once.
fn address(number: usize) -> *mut c_void {
    static FOUND: [AtomicPtr<c_void>; NAMES.len()] = [const { AtomicPtr::new(std::ptr::null_mut()) }; NAMES.len()];
    let mut address = FOUND[number].load(Ordering::Relaxed);
    if address.is_null()
        && let Ok(name) = CStr::from_bytes_with_nul(NAMES[number].as_bytes())
    {
        address = library::resolve(name);
        FOUND[number].store(address, Ordering::Relaxed);
    }
    address
}

/// Looks up every entry point now, so that no later call needs the dynamic loader's lock.
pub fn resolve_all() {
    (0..NAMES.len()).for_each(|number| _ = address(number));
}

macro_rules! calls {
    ($($name:ident($($arg:ident: $type:ty),*);)*) => {
        #[allow(non_camel_case_types, clippy::enum_variant_names)]
        enum Number { $($name,)* }
        const NAMES: &[&str] = &[$(concat!(stringify!($name), "\0"),)*];
        $(
            /// See the CUDA driver API.
            ///
            /// # Safety
            /// The arguments must be what the driver API demands.
            pub unsafe fn $name($($arg: $type),*) -> Result<()> {
                type Function = unsafe extern "C" fn($($type),*) -> i32;
                // SAFETY: the driver exports this name with this signature, and null is `None`.
                let function = unsafe { std::mem::transmute::<*mut c_void, Option<Function>>(address(Number::$name as usize)) };
                // SAFETY: the caller vouches for the arguments.
                match function.map_or(code::NOT_FOUND, |function| unsafe { function($($arg),*) }) {
                    code::SUCCESS => Ok(()),
                    code => Err(Error { call: stringify!($name), code }),
                }
            }
        )*
    };
}

calls! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuGetErrorString(code: i32, text: *mut *const c_char);

    cuDeviceGetCount(count: *mut i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32);
    cuDeviceGetName(name: *mut c_char, len: i32, device: i32);
    cuDeviceGetPCIBusId(id: *mut c_char, len: i32, device: i32);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32);
    cuDeviceTotalMem_v2(bytes: *mut u64, device: i32);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, active: *mut i32);

    cuCtxCreate_v2(context: *mut Handle, flags: u32, device: i32);
    cuCtxDestroy_v2(context: Handle);
    cuCtxFromGreenCtx(context: *mut Handle, green: Handle);
    cuCtxRecordEvent(context: Handle, event: Handle);
    cuCtxWaitEvent(context: Handle, event: Handle);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxGetDevice(device: *mut i32);
    cuCtxSynchronize();
    cuCtxGetLimit(value: *mut u64, limit: i32);
    cuCtxSetLimit(limit: i32, value: u64);

    cuStreamCreate(stream: *mut Handle, flags: u32);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitValue32_v2(stream: Handle, address: u64, value: u32, flags: u32);
    cuStreamIsCapturing(stream: Handle, status: *mut i32);
    cuThreadExchangeStreamCaptureMode(mode: *mut i32);
    cuEventCreate(event: *mut Handle, flags: u32);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);

    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: Handle, params: *mut *mut c_void, extra: *mut *mut c_void
    );

    cuModuleGetFunctionCount(count: *mut u32, module: Handle);
    cuLibraryGetKernelCount(count: *mut u32, library: Handle);
    cuFuncGetName(name: *mut *const c_char, function: Handle);
    cuFuncGetModule(module: *mut Handle, function: Handle);
    cuFuncGetParamInfo(function: Handle, index: usize, offset: *mut usize, size: *mut usize);
    cuKernelGetName(name: *mut *const c_char, kernel: Handle);
    cuKernelGetLibrary(library: *mut Handle, kernel: Handle);
    cuKernelGetParamInfo(kernel: Handle, index: usize, offset: *mut usize, size: *mut usize);

    cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize);
    cuGraphNodeGetType(node: Handle, kind: *mut u32);
    cuGraphKernelNodeGetParams_v2(node: Handle, params: *mut c_void);
    cuGraphKernelNodeGetAttribute(node: Handle, attribute: u32, value: *mut [u64; 8]);
    cuGraphMemcpyNodeGetParams(node: Handle, params: *mut c_void);
    cuGraphMemsetNodeGetParams(node: Handle, params: *mut c_void);
    cuGraphChildGraphNodeGetGraph(node: Handle, graph: *mut Handle);

    cuMemGetInfo_v2(free: *mut u64, total: *mut u64);
    cuMemAlloc_v2(address: *mut u64, size: u64);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(host: *mut *mut c_void, size: u64, flags: u32);
    cuMemFreeHost(host: *mut c_void);
    cuMemHostRegister_v2(host: *mut c_void, size: u64, flags: u32);
    cuMemHostUnregister(host: *mut c_void);
    cuMemHostGetDevicePointer_v2(address: *mut u64, host: *mut c_void, flags: u32);
    cuMemcpyHtoD_v2(to: u64, from: *const c_void, size: u64);
    cuMemcpyDtoH_v2(to: *mut c_void, from: u64, size: u64);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, size: u64, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, size: u64, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: u64, stream: Handle);
    cuMemsetD8Async(to: u64, value: u8, size: u64, stream: Handle);

    cuMemGetAllocationGranularity(granularity: *mut u64, properties: *const Properties, option: i32);
    cuMemAddressReserve(address: *mut u64, size: u64, alignment: u64, hint: u64, flags: u64);
    cuMemAddressFree(address: u64, size: u64);
    cuMemCreate(handle: *mut u64, size: u64, properties: *const Properties, flags: u64);
    cuMemGetAllocationPropertiesFromHandle(properties: *mut Properties, handle: u64);
    cuMemRelease(handle: u64);
    cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64);
    cuMemUnmap(address: u64, size: u64);
    cuMemSetAccess(address: u64, size: u64, access: *const Access, count: usize);
    cuMemExportToShareableHandle(out: *mut c_void, handle: u64, kind: u32, flags: u64);
    cuMemImportFromShareableHandle(handle: *mut u64, shared: usize, kind: u32);

    gpunap_simulated_gpu(uuid: *mut [u8; 16], number: u32);

    cuCheckpointProcessLock(pid: i32, args: *const [u64; 8]);
    cuCheckpointProcessCheckpoint(pid: i32, args: *const [u64; 8]);
    cuCheckpointProcessRestore(pid: i32, args: *const [u64; 8]);
    cuCheckpointProcessUnlock(pid: i32, args: *const [u64; 8]);
    cuCheckpointProcessGetState(pid: i32, state: *mut i32);
    cuCheckpointProcessGetRestoreThreadId(pid: i32, thread: *mut i32);
}

/// Runs a call that has one result, and returns that.
pub(crate) fn out<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

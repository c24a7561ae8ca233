//! What NVML says about a GPU's memory. It answers without the cost of a context.

use std::ffi::{CStr, CString, c_char, c_void};

use crate::Uuid;

/// NVML's function `name`, which must have the type `F`.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the names are C strings, NVML's initialisers may run at any time, and the library is never closed.
    unsafe {
        let library = libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW);
        let address =
            (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr())).filter(|found| !found.is_null())?;
        Some(std::mem::transmute_copy::<*mut c_void, F>(&address))
    }
}

fn device(gpu: Uuid) -> Option<usize> {
    let (uuid, mut device) = (CString::new(gpu.to_string()).ok()?, 0);
    // SAFETY: NVML exports these names with these signatures, and every pointer is valid.
    let found = unsafe {
        let init: unsafe extern "C" fn() -> i32 = function(c"nvmlInit_v2")?;
        let find: unsafe extern "C" fn(*const c_char, *mut usize) -> i32 = function(c"nvmlDeviceGetHandleByUUID")?;
        init() == 0 && find(uuid.as_ptr(), &mut device) == 0
    };
    found.then_some(device)
}

/// The free bytes of a GPU, or `None` where NVML is missing or does not know it.
pub fn free_memory(gpu: Uuid) -> Option<u64> {
    let mut total_free_used = [0; 3];
    // SAFETY: NVML exports this name with this signature, and the pointer is valid.
    let answered = unsafe {
        let read: unsafe extern "C" fn(usize, *mut [u64; 3]) -> i32 = function(c"nvmlDeviceGetMemoryInfo")?;
        read(device(gpu)?, &mut total_free_used) == 0
    };
    answered.then_some(total_free_used[1])
}

/// Whether a GPU's compute mode is known to let any number of processes use it.
pub fn is_open_to_all(gpu: Uuid) -> bool {
    let mut mode = -1;
    // SAFETY: NVML exports this name with this signature, and the pointer is valid.
    let answered = unsafe {
        let read: Option<unsafe extern "C" fn(usize, *mut i32) -> i32> = function(c"nvmlDeviceGetComputeMode");
        read.zip(device(gpu)).is_some_and(|(read, device)| read(device, &mut mode) == 0)
    };
    answered && mode == 0
}

/// What `nvidia-smi` shows for this process on a GPU. `None` also in a container, where NVML knows other pids.
pub fn used_by_this_process(gpu: Uuid) -> Option<u64> {
    // Each entry is a 32-bit pid with padding, the bytes in use, and two MIG numbers.
    let mut entries = [[0u64; 3]; 256];
    let mut count = entries.len() as u32;
    // SAFETY: NVML exports this name with this signature, and the list holds `count` entries.
    let answered = unsafe {
        let list: unsafe extern "C" fn(usize, *mut u32, *mut [u64; 3]) -> i32 =
            function(c"nvmlDeviceGetComputeRunningProcesses_v3")?;
        list(device(gpu)?, &mut count, entries.as_mut_ptr()) == 0
    };
    let own = entries.iter().take(count as usize).find(|entry| answered && entry[0] as u32 == std::process::id())?;
    Some(own[1]).filter(|&bytes| bytes != u64::MAX)
}

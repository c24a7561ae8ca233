//! A GPU's free memory from NVML, which answers without the cost of a context.

use std::ffi::{CStr, CString, c_char, c_void};

use crate::Uuid;

/// The free bytes of a GPU, or `None` where NVML is missing or does not know it.
pub fn free_memory(gpu: Uuid) -> Option<u64> {
    type Init = unsafe extern "C" fn(u32) -> i32;
    type Find = unsafe extern "C" fn(*const c_char, *mut usize) -> i32;
    type Read = unsafe extern "C" fn(usize, *mut [u64; 3]) -> i32;

    // SAFETY: the name is a C string, and NVML's initialisers may run at any time.
    let library = unsafe { libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW) };
    let symbol = |name: &CStr| {
        // SAFETY: the handle came from dlopen and is never closed.
        (!library.is_null()).then(|| unsafe { libc::dlsym(library, name.as_ptr()) }).filter(|found| !found.is_null())
    };
    let uuid = CString::new(gpu.to_string()).ok()?;
    let (mut device, mut total_free_used) = (0, [0; 3]);
    // SAFETY: NVML exports these names with these signatures, and every pointer is valid.
    let answered = unsafe {
        let init = std::mem::transmute::<*mut c_void, Init>(symbol(c"nvmlInitWithFlags")?);
        let find = std::mem::transmute::<*mut c_void, Find>(symbol(c"nvmlDeviceGetHandleByUUID")?);
        let read = std::mem::transmute::<*mut c_void, Read>(symbol(c"nvmlDeviceGetMemoryInfo")?);
        init(0) == 0 && find(uuid.as_ptr(), &mut device) == 0 && read(device, &mut total_free_used) == 0
    };
    answered.then_some(total_free_used[1])
}

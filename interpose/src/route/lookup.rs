//! `dlsym`, `dlvsym` and `cuGetProcAddress`.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use gpunap_driver::code;

use super::loader::{self, Dlsym, Dlvsym};
use super::table::ENTRIES;
use super::{Class, real};
use crate::call::Call;

/// Asks [`choose`] who should answer, and jumps there. The real `dlsym` goes by its return address to resolve
/// `RTLD_NEXT` and `RTLD_DEFAULT`, so it must see the application's and not ours.
// SAFETY: restores the arguments and the stack before the jump.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "push rdi",
        "push rsi",
        "push rax",
        "call {choose}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    )
}

/// The same for `dlvsym`, by which NCCL finds the functions of libibverbs.
// SAFETY: as for `dlsym`.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void {
    naked_asm!(
        "push rdi",
        "push rsi",
        "push rdx",
        "call {choose}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose_versioned,
    )
}

unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: these are the application's arguments.
    if unsafe { is_for_us(handle, name) } { look_up } else { loader::dlsym() }
}

unsafe extern "C" fn choose_versioned(handle: *mut c_void, name: *const c_char) -> Dlvsym {
    // SAFETY: these are the application's arguments.
    if unsafe { is_for_us(handle, name) } { look_up_versioned } else { loader::dlvsym() }
}

/// It allocates nothing: allocators look symbols up while they start.
///
/// # Safety
/// `name` must be null or a C string.
unsafe fn is_for_us(handle: *mut c_void, name: *const c_char) -> bool {
    // SAFETY: the caller vouches for it.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    let is_of_library = ["ibv_", "gdr_", "mlx5dv_"].iter().any(|start| name.to_bytes().starts_with(start.as_bytes()));
    let is_of_cuda = matches!(name.to_bytes(), [b'c', b'u', b'A'..=b'Z', ..]);
    // An exported stub is first in every caller's scope, so for those the caller makes no difference.
    handle != libc::RTLD_NEXT
        && (is_of_cuda && handle != libc::RTLD_DEFAULT || (is_of_cuda || is_of_library) && number_of(name).is_some())
}

fn number_of(name: &CStr) -> Option<usize> {
    ENTRIES.iter().position(|entry| entry.name == name)
}

unsafe extern "C" fn look_up(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: these are the application's arguments, and `is_for_us` has read `name` as a C string.
    unsafe { replace(CStr::from_ptr(name), handle, |handle| loader::dlsym()(handle, name)) }
}

unsafe extern "C" fn look_up_versioned(
    handle: *mut c_void,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    // SAFETY: as above.
    unsafe { replace(CStr::from_ptr(name), handle, |handle| loader::dlvsym()(handle, name, version)) }
}

/// What the application gets in place of that which `find` finds from `handle`.
fn replace(name: &CStr, handle: *mut c_void, find: impl Fn(*mut c_void) -> *mut c_void) -> *mut c_void {
    let (found, number) = (find(handle) as usize, number_of(name));
    let of_library = number.filter(|&number| matches!(ENTRIES[number].class, Class::Library(..)));
    if found == 0 {
        return std::ptr::null_mut();
    }
    if !loader::is_ours(found) {
        return of_library.map_or_else(|| real::interpose(found), |it| real::interpose_as(found, it)) as *mut c_void;
    }
    if number.is_some_and(|it| (if of_library.is_some() { real::in_library(it, 0) } else { real::next(it) }).is_none())
    {
        // Without gpunap the name would not exist. This fails too, and sets dlerror.
        // It must not become a tail call, or "next" would be counted from the application.
        return std::hint::black_box(find(libc::RTLD_NEXT));
    }
    found as *mut c_void
}

/// `cuGetProcAddress(name, function, ...)`.
pub unsafe fn get_proc_address(call: &Call) -> i32 {
    let result = call.forward();
    let [_, function] = call.args();
    // SAFETY: the driver has just written there.
    if let Some(function) = unsafe { (function as *mut usize).as_mut() }.filter(|_| result == code::SUCCESS) {
        *function = real::interpose(*function);
    }
    result
}

//! `dlsym` and `cuGetProcAddress`.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use gpunap_driver::code;

use super::Call;
use super::real::{self, Dlsym};
use crate::table::ENTRIES;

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

/// It allocates nothing: allocators look symbols up while they start.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: dlsym's caller passes a C string.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    let ours = matches!(name.to_bytes(), [b'c', b'u', b'A'..=b'Z', ..])
        && handle != libc::RTLD_NEXT
        // An exported stub is first in every caller's scope, so for those the caller makes no difference.
        && (handle != libc::RTLD_DEFAULT || number_of(name).is_some());
    if ours { look_up } else { real::dlsym() }
}

fn number_of(name: &CStr) -> Option<usize> {
    ENTRIES.iter().position(|entry| entry.name == name)
}

unsafe extern "C" fn look_up(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: these are the application's arguments to dlsym.
    let found = unsafe { real::dlsym()(handle, name) } as usize;
    if found == 0 {
        return std::ptr::null_mut();
    }
    let interposed = real::interpose(found);
    let base = |address| real::object_at(address).map(|object| object.dli_fbase);
    // SAFETY: `choose` has read `name` as a C string.
    let leads_nowhere =
        || number_of(unsafe { CStr::from_ptr(name) }).is_some_and(|number| real::next(number).is_none());
    if interposed == found && base(found) == base(look_up as *const () as usize) && leads_nowhere() {
        // Without gpunap the name would not exist. This fails too, and sets dlerror.
        // It must not become a tail call, or "next" would be counted from the application.
        // SAFETY: as above.
        return std::hint::black_box(unsafe { real::dlsym()(libc::RTLD_NEXT, name) });
    }
    interposed as *mut c_void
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

//! `GPUNAP_NO_IO_URING`: the job finds no io_uring, which CRIU cannot save.
//!
//! Root's jobs get a seccomp filter for that, but only root can save a process that has one. libuv, and so PyTorch's
//! `TCPStore` and uvloop, asks through libc's `syscall`, which is replaced here.

use std::arch::naked_asm;
use std::ffi::{c_int, c_long};

/// It has no frame, as some calls return on another stack, and needs nothing from the loader.
///
/// # Safety
/// As for libc's.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn syscall() {
    naked_asm!(
        ".cfi_startproc",
        "cmp rdi, {setup_number}",
        "jne 2f",
        "mov rdi, rsi",
        "mov rsi, rdx",
        "jmp {setup}",
        "2:",
        "mov rax, rdi",
        "mov rdi, rsi",
        "mov rsi, rdx",
        "mov rdx, rcx",
        "mov r10, r8",
        "mov r8, r9",
        "mov r9, [rsp + 8]",
        "syscall",
        "cmp rax, -4095",
        "jae 3f",
        "ret",
        "3:",
        "mov rdi, rax",
        "jmp {finish}",
        ".cfi_endproc",
        setup_number = const libc::SYS_io_uring_setup,
        setup = sym setup,
        finish = sym finish,
    )
}

unsafe extern "C" fn setup(entries: usize, parameters: usize) -> c_long {
    let mut result = libc::SYS_io_uring_setup;
    // SAFETY: the name is terminated, and the call is the one that the application has asked for.
    unsafe {
        if !libc::getenv(c"GPUNAP_NO_IO_URING".as_ptr()).is_null() {
            return finish(-c_long::from(libc::ENOSYS));
        }
        std::arch::asm!("syscall", inout("rax") result, in("rdi") entries, in("rsi") parameters, out("rcx") _, out("r11") _);
    }
    finish(result)
}

/// Turns the kernel's answer into libc's.
extern "C" fn finish(result: c_long) -> c_long {
    if !(-4095..0).contains(&result) {
        return result;
    }
    // SAFETY: it is this thread's errno.
    unsafe { *libc::__errno_location() = -result as c_int };
    -1
}

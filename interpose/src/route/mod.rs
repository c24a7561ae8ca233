//! The ways into the driver, and the one way through gpunap that they all take.
//!
//! An entry point has two stubs. The exported one serves programs that link to the driver, and goes on to the next
//! preload if there is one. The other is what `dlsym` and `cuGetProcAddress` hand out, and goes on to the driver itself.
//! Both put their number in `r11` and jump to [`frame`].

mod loader;
mod lookup;
pub mod real;
mod table;

use std::arch::{global_asm, naked_asm};
use std::ffi::CStr;

use gpunap_driver::code;

use table::ENTRIES;

use crate::call::Arguments;
use crate::call::Call;
use crate::hooks::memops;
use crate::{dirty, fork, gate};

/// What happens around a call. A hook returns the `CUresult`.
///
/// # Safety
/// A hook may be given only calls of the entry points that the table lists for it, with valid arguments.
#[derive(Clone, Copy)]
pub enum Class {
    /// It waits at the gate.
    Gated,
    /// It waits at the gate, and may write to any device memory.
    Writes,
    /// It waits at the gate, and if it succeeds, dirty tracking reads from its arguments what it writes.
    Writing(unsafe fn(&Call)),
    /// The same for a launch, whose function is the argument with this index.
    Launch(unsafe fn(&Call), u8),
    /// It waits at the gate, and dirty tracking is told before it is made.
    Before(unsafe fn(&Call)),
    /// It waits at the gate, and dirty tracking is told if it succeeds.
    After(unsafe fn(&Call)),
    /// It waits at the gate, and a hook does it.
    Hook(unsafe fn(&Call) -> i32),
    /// A hook does it at once.
    Ungated(unsafe fn(&Call) -> i32),
    /// It hands out entry points, for which the application gets stubs.
    Lookup,
    /// It belongs to another library than the driver. A hook does it at once, and returns what that would.
    /// The number is what it returns if the library is absent.
    Library(unsafe fn(&Call) -> u64, i32),
}

/// A row of the table.
pub struct Entry {
    pub name: &'static CStr,
    pub class: Class,
    /// Whether its name says so.
    pub is_async: bool,
}

/// Marks the number of an exported stub.
pub const LINKED: u32 = 1 << 16;
/// How many stubs can be handed out: one for each row of the table, and the rest for entry points that it lacks.
const STUBS: usize = 1024;
const STUB_SIZE: usize = 16;

/// Defines `ENTRIES`, and an exported stub for each name.
macro_rules! entry_points {
    ($($class:expr => $($name:ident)+;)*) => {
        #[allow(non_camel_case_types, clippy::enum_variant_names)]
        enum Number { $($($name,)+)* }

        /// The entry points that gpunap interposes.
        pub static ENTRIES: &[$crate::route::Entry] = &[$($($crate::route::Entry {
            name: $crate::route::c_string(concat!(stringify!($name), "\0")),
            class: $class,
            is_async: $crate::route::says_async(stringify!($name).as_bytes()),
        },)+)*];

        $($(
            // SAFETY: r11 is a scratch register that carries no argument, and the jump leaves the stack as it is.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!(
                    "mov r11d, {number}",
                    "jmp {frame}",
                    number = const Number::$name as u32 | $crate::route::LINKED,
                    frame = sym $crate::route::frame,
                )
            }
        )+)*
    };
}
use entry_points;

/// For the table, at compile time.
pub const fn c_string(with_nul: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(with_nul.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("not a C string"),
    }
}

/// For the table, at compile time.
pub const fn says_async(name: &[u8]) -> bool {
    match name {
        [b'A', b's', b'y', b'n', b'c', ..] => true,
        [_, rest @ ..] => says_async(rest),
        [] => false,
    }
}

global_asm!(
    ".pushsection .text.gpunap_stubs,\"ax\",@progbits",
    ".balign {size}",
    ".globl gpunap_stubs",
    ".hidden gpunap_stubs",
    "gpunap_stubs:",
    ".set .Lgpunap_number, 0",
    ".rept {count}",
    ".balign {size}",
    "movl $.Lgpunap_number, %r11d",
    "jmp {frame}",
    ".set .Lgpunap_number, .Lgpunap_number + 1",
    ".endr",
    ".popsection",
    size = const STUB_SIZE,
    count = const STUBS,
    frame = sym frame,
    options(att_syntax),
);

/// The stub to hand out for entry point `number`.
fn stub(number: usize) -> usize {
    unsafe extern "C" {
        fn gpunap_stubs();
    }
    gpunap_stubs as *const () as usize + number * STUB_SIZE
}

/// Lays the caller's arguments out as [`Arguments`], whatever the signature, and calls [`dispatch`].
// SAFETY: keeps the System V ABI: it preserves rbp, touches only scratch registers and aligns the stack.
#[unsafe(naked)]
pub unsafe extern "C" fn frame() {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "sub rsp, 80",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        "movq [rsp + 48], xmm0",
        "movq [rsp + 56], xmm1",
        "lea rax, [rbp + 16]",
        "mov [rsp + 64], rax",
        "mov rdi, rsp",
        "mov esi, r11d",
        "call {dispatch}",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        dispatch = sym dispatch,
    )
}

/// # Safety
/// `arguments` must be those of a call of entry point `number`.
unsafe extern "C" fn dispatch(arguments: &Arguments, number: u32) -> u64 {
    let index = (number & !LINKED) as usize;
    let entry = ENTRIES.get(index).or_else(|| real::row_of_spare(index));
    let class = entry.map_or(Class::Writes, |entry| entry.class);
    let target = match class {
        _ if number & LINKED == 0 => real::in_driver(index),
        Class::Library(..) => real::in_library(index, arguments.caller()),
        _ => real::next(index),
    };
    let Some(target) = target else {
        return absent(class) as u64;
    };
    // SAFETY: the caller vouches for the arguments, and `target` is that entry point.
    let call = unsafe { Call::new(arguments, target, entry.map_or(c"", |entry| entry.name)) };
    // SAFETY: the table pairs each hook with its entry points.
    let run =
        |hook: unsafe fn(&Call) -> i32| std::panic::catch_unwind(|| unsafe { hook(&call) }).unwrap_or(code::UNKNOWN);
    let result = match class {
        _ if fork::is_child() => return call.forward_wide(),
        // SAFETY: as above. These hooks catch their own panics, since no error value suits them all.
        Class::Library(hook, _) => return unsafe { hook(&call) },
        Class::Ungated(hook) => run(hook),
        Class::Lookup => run(lookup::get_proc_address),
        class => match (gate::enter_or_refuse(), class) {
            (Err(error), _) => error,
            (Ok(Some(_inside)), Class::Hook(hook)) => run(hook),
            (Ok(Some(_inside)), Class::Writing(_)) if entry.is_some_and(|entry| !entry.is_async) => {
                // SAFETY: the table pairs each class with its entry points.
                match unsafe { forward_observed(&call, class) } {
                    code::SUCCESS => run(memops::wait),
                    failure => failure,
                }
            }
            // SAFETY: as above.
            (Ok(_inside), class) => unsafe { forward_observed(&call, class) },
        },
    };
    result as u64
}

/// Fails a call of a function that only gpunap defines, as after a weak reference, in the way of its own library.
#[cold]
fn absent(class: Class) -> i32 {
    match class {
        Class::Library(_, failure) => {
            // SAFETY: it is this thread's errno.
            unsafe { *libc::__errno_location() = libc::ENOSYS };
            failure
        }
        _ if real::is_loaded() => code::NOT_FOUND,
        _ => code::NOT_INITIALIZED,
    }
}

/// Makes a call, and shows it to dirty tracking as its class says. That goes for a call within another one too.
///
/// # Safety
/// `class` must be the call's.
#[inline]
unsafe fn forward_observed(call: &Call, class: Class) -> i32 {
    // SAFETY: the caller vouches for the pair.
    let observe = |observer| unsafe { dirty::observe(observer, call) };
    match class {
        Class::Writes | Class::Writing(_) | Class::Launch(..) if dirty::is_muted() => return call.forward(),
        Class::Before(observer) => observe(observer),
        Class::Launch(observer, index) => dirty::expect_launch(observer, call.args::<2>()[usize::from(index != 0)]),
        _ => {}
    }
    let result = call.forward();
    match class {
        Class::Writing(observer) | Class::Launch(observer, _) | Class::After(observer) if result == code::SUCCESS => {
            observe(observer)
        }
        Class::Writing(_) | Class::Launch(..) => observe(dirty::failed),
        Class::Writes => observe(dirty::unmodelled),
        _ => {}
    }
    result
}

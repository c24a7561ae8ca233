//! One intercepted call, whatever its signature.

use std::ffi::CStr;

const REGISTERS: usize = 6;
/// More stack words than any entry point takes. The longest has 16 arguments.
const STACK_WORDS: usize = 14;

/// Where the System V ABI has put a call's arguments. The stubs' common frame has this layout.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Arguments {
    registers: [u64; REGISTERS],
    floats: [f64; 2],
    stack: *const [u64; STACK_WORDS],
}

impl Arguments {
    /// The address that the call returns to.
    pub fn caller(&self) -> usize {
        // SAFETY: it lies just below the stack arguments for as long as the call is in progress.
        unsafe { self.stack.cast::<usize>().sub(1).read() }
    }
}

/// A call on its way to the driver.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    arguments: &'a Arguments,
    target: usize,
    name: &'static CStr,
}

impl<'a> Call<'a> {
    /// # Safety
    /// `arguments` must be those of a call, still in progress, that is valid for the function at `target`.
    pub unsafe fn new(arguments: &'a Arguments, target: usize, name: &'static CStr) -> Self {
        Self { arguments, target, name }
    }

    /// The entry point's name. It is empty if the table lacks it.
    pub fn name(&self) -> &'static str {
        self.name.to_str().unwrap_or_default()
    }

    /// Whether the null stream means the calling thread's stream in this call.
    pub fn is_per_thread(&self) -> bool {
        let name = self.name.to_bytes();
        name.ends_with(b"_ptsz") || name.ends_with(b"_ptds")
    }

    /// The first `N` integer or pointer arguments. The upper half of a 32-bit one is undefined.
    pub fn args<const N: usize>(&self) -> [u64; N] {
        std::array::from_fn(|index| {
            self.arguments.registers.get(index).copied().unwrap_or_else(|| self.stack()[index - REGISTERS])
        })
    }

    /// The words above the return address. A structure that is passed by value lies here.
    pub fn stack(&self) -> [u64; STACK_WORDS] {
        // SAFETY: these words lie in the frames of the caller and its callers, which are mapped. The driver never looks
        // at those beyond the call's arguments. Volatile, so that nothing is assumed about them.
        unsafe { self.arguments.stack.read_volatile() }
    }

    /// Makes the call as the application made it.
    #[inline]
    pub fn forward(&self) -> i32 {
        self.forward_wide() as i32
    }

    /// The same for a function that returns a pointer, or a structure as small.
    #[inline]
    pub fn forward_wide(&self) -> u64 {
        // SAFETY: `new` was promised that these arguments are valid.
        unsafe { self.invoke(self.arguments.registers) }
    }

    /// Makes the call with one of its first six arguments replaced.
    ///
    /// # Safety
    /// The call must be valid with that argument.
    pub unsafe fn forward_with(&self, index: usize, value: u64) -> i32 {
        let mut registers = self.arguments.registers;
        registers[index] = value;
        // SAFETY: the caller vouches for the change.
        unsafe { self.invoke(registers) as i32 }
    }

    #[inline]
    unsafe fn invoke(&self, [a, b, c, d, e, f]: [u64; REGISTERS]) -> u64 {
        /// Passed by value, so that it is copied to where stack arguments lie.
        #[repr(C)]
        struct Stack([u64; STACK_WORDS]);
        type Any = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, f64, f64, Stack) -> u64;
        let [x, y] = self.arguments.floats;
        // SAFETY: under the System V ABI the caller cleans up, so a function finds its arguments where it expects them
        // and ignores the rest.
        unsafe { std::mem::transmute::<usize, Any>(self.target)(a, b, c, d, e, f, x, y, Stack(self.stack())) }
    }
}

//! The C boundary: pointer arguments, and the macro that declares entry points.

use std::ffi::{CStr, c_char};

use crate::error::{Result, valid};

/// A pointer argument that receives a result. The C caller vouches for it unless it is null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn required(&self) -> Result {
        valid(!self.0.is_null())
    }

    pub fn set(&self, value: T) -> Result {
        self.required().map(|()| self.set_optional(value))
    }

    pub fn set_optional(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller of the entry point passed a pointer to a writable `T`.
            unsafe { self.0.write_unaligned(value) };
        }
    }

    /// Like [`Out::set`], but creates nothing if there is nowhere to put it.
    pub fn set_with(&self, create: impl FnOnce() -> Result<T>) -> Result {
        self.required()?;
        self.set(create()?)
    }

    /// An element of the array that it points to.
    pub fn at(&self, index: usize) -> Self {
        Self(self.0.wrapping_add(index))
    }

    /// The value of an argument that is read as well as written.
    pub fn get(&self) -> Result<T> {
        In(self.0).get()
    }

    /// The same argument, where another argument decides its type.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Writes as much of `text` as fits in `capacity` bytes with a closing NUL.
    pub fn set_text(&self, text: &str, capacity: i32) -> Result {
        valid(!self.0.is_null() && capacity > 0)?;
        for (index, byte) in text.bytes().take(capacity as usize - 1).chain([0]).enumerate() {
            Out(self.0.wrapping_add(index)).set_optional(byte);
        }
        Ok(())
    }
}

/// A pointer argument to a value or an array. The C caller vouches for it unless it is null.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// The argument itself, where another argument says that it is no pointer.
    pub fn number(&self) -> usize {
        self.0 as usize
    }

    pub fn get(&self) -> Result<T> {
        self.at(0)
    }

    pub fn at(&self, index: usize) -> Result<T> {
        valid(!self.is_null())?;
        // SAFETY: the caller of the entry point passed this many readable elements.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    /// The same argument, where another argument decides its type.
    pub fn cast<U>(&self) -> In<U> {
        In(self.0.cast())
    }
}

impl In<u8> {
    pub fn text(&self) -> Result<&[u8]> {
        valid(!self.is_null())?;
        // SAFETY: the caller of the entry point passed a C string.
        Ok(unsafe { CStr::from_ptr(self.0.cast::<c_char>()) }.to_bytes())
    }

    pub fn bytes(&self, len: usize) -> Result<&[u8]> {
        valid(!self.is_null() && isize::try_from(len).is_ok())?;
        // SAFETY: the caller of the entry point passed this many readable bytes.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }
}

/// An exported entry point.
pub struct Export {
    pub symbol: &'static str,
    /// The first CUDA version for which `cuGetProcAddress` picks it.
    pub since: i32,
    pub address: *const (),
}

/// Exports entry points of one [`crate::process::Class`], and lists them in a constant.
///
/// `fn a @ 2000 | b @ 3020: (arguments) { body }` exports `a` and `b`, each with the CUDA version that introduced it.
macro_rules! entry_points {
    (
        $list:ident: $class:ident;
        $(fn $($name:ident @ $since:literal)|+ : $arguments:tt $body:block)*
    ) => {
        $($(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name $arguments -> i32 {
                const PER_THREAD: bool = $crate::abi::is_per_thread(stringify!($name));
                $crate::process::call(stringify!($name), $crate::process::Class::$class, PER_THREAD, &mut || $body)
            }
        )+)*

        pub const $list: &[$crate::abi::Export] = &[
            $($($crate::abi::Export { symbol: stringify!($name), since: $since, address: $name as *const () },)+)*
        ];
    };
}
pub(crate) use entry_points;

/// Whether the null stream means the calling thread's own stream for this symbol.
pub const fn is_per_thread(symbol: &str) -> bool {
    matches!(symbol.as_bytes(), [.., b'_', b'p', b't', _, _])
}

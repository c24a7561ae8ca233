//! The driver's words for its results.

use std::ffi::CStr;
use std::fmt;

use crate::{Error, sys};

impl Error {
    /// The driver's own words for the result.
    pub fn text(&self) -> String {
        let mut text = std::ptr::null();
        // SAFETY: `text` is a valid place for the pointer.
        if unsafe { sys::cuGetErrorString(self.code, &mut text) }.is_err() || text.is_null() {
            return "unknown error".into();
        }
        // SAFETY: the driver returned one of its static C strings.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed: {} (CUDA error {})", self.call, self.text(), self.code)
    }
}

impl std::error::Error for Error {}

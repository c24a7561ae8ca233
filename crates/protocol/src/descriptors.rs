//! Moved to `gpunap_os::descriptors`.

pub use gpunap_os::descriptors::*;

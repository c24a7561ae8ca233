//! What gpunap needs from Linux.

pub mod descriptors;
pub mod files;
pub mod memory;
pub mod namespace;
#[cfg(feature = "proc")]
pub mod process;
pub mod region;
pub mod threads;

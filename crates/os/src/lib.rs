//! What gpunap needs from Linux.

#[cfg(feature = "proc")]
pub mod process;

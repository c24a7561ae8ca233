//! The messages between the command, a job's processes and the keeper, and the sockets that carry them.
//!
//! A snapshot brings back the library that it was taken with, so a later command must still be able to talk to an
//! earlier library. [`Hello`] says what the other side understands, and `v1.rs` holds what the first release does.

mod channel;
pub mod dirty;
mod failure;
mod hello;
pub mod job;
pub mod keeper;
pub mod socket;
mod transfer;
pub mod units;
#[cfg(test)]
mod v1;

pub use channel::{Channel, MAX_DESCRIPTORS};
pub use failure::{Failure, Kind, Result};
pub use hello::{Feature, Hello};
pub use transfer::{BufferSpec, Bytes, Method, SaveSpec, Transfer};

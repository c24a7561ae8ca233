//! The messages between the command, a job's processes and the keeper, and the sockets that carry them.
//!
//! A snapshot brings back the library that it was taken with, so a later command must still be able to talk to an
//! earlier library: add fields with defaults, and never change the meaning of one.

mod channel;
pub mod descriptors;
pub mod dirty;
mod failure;
pub mod job;
pub mod keeper;
pub mod socket;
mod transfer;
pub mod units;

pub use channel::{Channel, MAX_DESCRIPTORS};
pub use failure::{Failure, Kind, Result};
pub use transfer::{Bytes, Item, Method, Transfer};

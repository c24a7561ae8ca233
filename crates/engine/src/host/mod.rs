//! Moved to `gpunap_os`.
#![allow(missing_docs)]

pub use gpunap_os::memory::{available, available_to, populate, resident};
pub(crate) use gpunap_os::region::Region;
pub use gpunap_os::threads::{THREAD_NAME, worker, workers};
use gpunap_protocol::Result;

pub fn in_parallel<I: Send, T: Send>(
    inputs: Vec<I>,
    threads: usize,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    gpunap_os::threads::in_parallel(inputs, threads, work)
}

pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    gpunap_os::threads::catch(work)
}

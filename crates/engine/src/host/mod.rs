//! Host memory and cores.

mod region;
mod room;
mod threads;

pub(crate) use region::Region;
pub use region::populate;
pub use room::{available, available_to, resident};
pub use threads::{THREAD_NAME, catch, in_parallel, worker, workers};

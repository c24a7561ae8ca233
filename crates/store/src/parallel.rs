//! Runs independent pieces of I/O on a few threads.

use crate::Result;

/// The threads mostly wait for the disk, so their number is a queue depth and does not follow the number of cores.
pub const THREADS: usize = 16;

/// Applies `work` to each task and gives the results in order. Each thread has one scratch value. The first error stops
/// the handing out of tasks.
pub fn map<T: Sync, S: Default, R: Send>(tasks: &[T], work: impl Fn(&mut S, &T) -> Result<R> + Sync) -> Result<Vec<R>> {
    gpunap_os::threads::try_in_parallel(tasks.iter().collect(), THREADS, work)
}

pub fn for_each<T: Sync>(tasks: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    map(tasks, |(), task| work(task)).map(drop)
}

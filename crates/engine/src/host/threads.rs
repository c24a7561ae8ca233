//! gpunap's threads, which no panic leaves.

use gpunap_protocol::{Kind, Result};

/// How many threads should copy: enough to fill the link, leaving two cores free where there are that many.
pub fn workers() -> usize {
    const ENOUGH: usize = 14;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.saturating_sub(2).clamp(cores.min(2), ENOUGH)
}

/// Runs `work` on every input, on up to `threads` threads and this one, and returns the outcomes in order.
///
/// It gets by with the threads that it can start, and a panic becomes that input's failure.
pub fn in_parallel<I: Send, T: Send>(
    inputs: Vec<I>,
    threads: usize,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let helpers = threads.min(inputs.len()).saturating_sub(1);
    let queue = std::sync::Mutex::new(inputs.into_iter().enumerate());
    let drain = || {
        let next = || queue.lock().ok()?.next();
        std::iter::from_fn(next).map(|(index, input)| (index, catch(|| work(input)))).collect::<Vec<_>>()
    };
    let mut outcomes = std::thread::scope(|scope| {
        let started: Vec<_> = (0..helpers).flat_map(|_| worker().spawn_scoped(scope, drain)).collect();
        let mut outcomes = drain();
        outcomes.extend(started.into_iter().flat_map(|helper| helper.join().unwrap_or_default()));
        outcomes
    });
    outcomes.sort_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

/// Turns a panic into a failure.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Kind::Failed.because(format_args!("internal error: {}", text.unwrap_or("panic"))))
    })
}

/// The name of gpunap's threads.
pub const THREAD_NAME: &str = "gpunap-worker";

/// A builder for one of gpunap's threads.
pub fn worker() -> std::thread::Builder {
    std::thread::Builder::new().name(THREAD_NAME.into())
}

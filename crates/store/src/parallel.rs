//! Runs independent pieces of I/O on a few threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::Result;

/// The threads mostly wait for the disk, so their number is a queue depth and does not follow the number of cores.
pub const THREADS: usize = 16;

/// Applies `work` to each task and gives the results in order. Each thread has one scratch value. The first error stops
/// the handing out of tasks.
pub fn map<T: Sync, S: Default, R: Send>(tasks: &[T], work: impl Fn(&mut S, &T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let (next, failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let results = Mutex::new(Vec::with_capacity(tasks.len()));
    let worker = || {
        let mut scratch = S::default();
        while !failed.load(Ordering::Relaxed) {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(task) = tasks.get(index) else { break };
            let result = work(&mut scratch, task);
            failed.fetch_or(result.is_err(), Ordering::Relaxed);
            lock(&results).push((index, result));
        }
    };
    thread::scope(|scope| {
        for _ in 1..tasks.len().min(THREADS) {
            // Where no more threads can be had, those that exist do all the work.
            let _ = thread::Builder::new().name("gpunap-store".into()).spawn_scoped(scope, worker);
        }
        worker();
    });
    let mut results = results.into_inner().unwrap_or_else(PoisonError::into_inner);
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

pub fn for_each<T: Sync>(tasks: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    map(tasks, |(), task| work(task)).map(drop)
}

/// Locks a mutex whose data stays valid if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

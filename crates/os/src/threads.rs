//! gpunap's threads, which no panic leaves.

use std::sync::Mutex;
use std::{fmt, io, panic, thread};

/// The name of gpunap's threads.
pub const THREAD_NAME: &str = "gpunap-worker";

/// A panic that was caught.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Panic(String);

impl fmt::Display for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "internal error: {}", self.0)
    }
}

impl std::error::Error for Panic {}

impl From<Panic> for io::Error {
    fn from(panic: Panic) -> Self {
        Self::other(panic)
    }
}

/// A builder for one of gpunap's threads.
pub fn worker() -> thread::Builder {
    thread::Builder::new().name(THREAD_NAME.into())
}

/// Runs `spawn` with all signals blocked. Its thread and theirs inherit that, so the application's never land there.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid sigset_t, and the old mask is put back.
    unsafe {
        let (mut all, mut old): (libc::sigset_t, libc::sigset_t) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let outcome = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, std::ptr::null_mut());
        outcome
    }
}

/// How many threads should copy: enough to fill the link, leaving two cores free where there are that many.
pub fn workers() -> usize {
    const ENOUGH: usize = 14;
    let cores = thread::available_parallelism().map_or(1, usize::from);
    cores.saturating_sub(2).clamp(cores.min(2), ENOUGH)
}

/// Turns a panic into an error.
pub fn catch<T, E: From<Panic>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    panic::catch_unwind(panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Panic(text.unwrap_or("panic").into()).into())
    })
}

/// Runs `work` on every input, on up to `threads` threads of which this is one, and returns the outcomes in order.
///
/// It gets by with the threads that it can start, and a panic becomes that input's error.
pub fn in_parallel<I: Send, T: Send, E: From<Panic> + Send>(
    inputs: Vec<I>,
    threads: usize,
    work: impl Fn(I) -> Result<T, E> + Sync,
) -> Vec<Result<T, E>> {
    map(inputs, threads, OnError::GoOn, |(), input| work(input))
}

/// Like [`in_parallel`], but an error ends the handing out of inputs, and each thread has a scratch value.
pub fn try_in_parallel<I: Send, S: Default, T: Send, E: From<Panic> + Send>(
    inputs: Vec<I>,
    threads: usize,
    work: impl Fn(&mut S, I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    map(inputs, threads, OnError::Stop, work).into_iter().collect()
}

#[derive(Clone, Copy, PartialEq)]
enum OnError {
    GoOn,
    Stop,
}

fn map<I: Send, S: Default, T: Send, E: From<Panic> + Send>(
    inputs: Vec<I>,
    threads: usize,
    on_error: OnError,
    work: impl Fn(&mut S, I) -> Result<T, E> + Sync,
) -> Vec<Result<T, E>> {
    let helpers = threads.min(inputs.len()).saturating_sub(1);
    let queue = Mutex::new(inputs.into_iter().enumerate());
    let next = || queue.lock().ok()?.next();
    let drain = || {
        let (mut scratch, mut outcomes) = (S::default(), Vec::new());
        while let Some((index, input)) = next() {
            let outcome = catch(|| work(&mut scratch, input));
            if outcome.is_err() && on_error == OnError::Stop {
                let _ = queue.lock().map(|mut rest| rest.by_ref().for_each(drop));
            }
            outcomes.push((index, outcome));
        }
        outcomes
    };
    let mut outcomes = thread::scope(|scope| {
        let started: Vec<_> = (0..helpers).flat_map(|_| worker().spawn_scoped(scope, drain)).collect();
        let mut outcomes = drain();
        outcomes.extend(started.into_iter().flat_map(|helper| helper.join().unwrap_or_default()));
        outcomes
    });
    outcomes.sort_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[test]
    fn outcomes_keep_their_order_and_a_panic_fails_only_its_input() {
        let outcomes = in_parallel((0..50).collect(), 4, |n| if n == 7 { panic!("seven") } else { Ok(n * 2) });
        let expected: Vec<_> = (0..50).map(|n| if n == 7 { Err(Panic("seven".into())) } else { Ok(n * 2) }).collect();
        assert_eq!(outcomes, expected);
    }

    #[test]
    fn an_error_ends_the_handing_out_of_inputs() {
        let started = AtomicUsize::new(0);
        let outcome = try_in_parallel((0..50).collect(), 1, |(), n: u32| {
            started.fetch_add(1, Relaxed);
            if n == 3 { Err(io::Error::other("three")) } else { Ok(n) }
        });
        assert_eq!((outcome.unwrap_err().to_string().as_str(), started.into_inner()), ("three", 4));
    }
}

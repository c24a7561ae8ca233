//! `libgpunap.so`: the part of gpunap that runs inside the application.
//!
//! Rules for all code here:
//! - It never aborts the application, prints nothing and sends no signals. No panic leaves a hook or a thread.
//! - It starts no thread, opens no socket and loads no library before the application has initialised CUDA.
//! - Whatever it cannot do goes to the driver unchanged, so that the application gets the driver's own answer.
//! - A checkpoint never takes the dynamic loader's lock: a constructor that holds it may be waiting at the gate.
//! - In a forked child every call passes through.

mod api;
mod call;
mod dirty;
mod fork;
mod gate;
mod hooks;
mod io_uring;
mod local;
mod log;
mod memory;
mod prediction;
mod process;
mod route;
mod server;
mod sharing;
mod shield;
mod status;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

/// Locks a mutex, also one that a caught panic has poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As [`lock`], unless the mutex stays taken for longer than `patience`.
fn lock_within<T>(mutex: &Mutex<T>, patience: Duration) -> Option<MutexGuard<'_, T>> {
    poll(Instant::now() + patience, || try_lock(mutex))
}

/// As [`lock`], unless the mutex is taken.
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Tries at least once, and until `deadline`.
fn poll<T>(deadline: Instant, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    loop {
        match attempt() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_micros(200)),
            outcome => return outcome,
        }
    }
}

//! Ending early on SIGINT or SIGTERM. Waits then fail, so that the current case ends its jobs and removes its stores.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::{Doing, Result};

/// The signal that has come, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Runs `work`, and then dies of a signal that has come meanwhile. A second SIGINT does not wait for that.
pub fn deferring<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_repeated = Arc::new(AtomicBool::new(false));
    // `timeout` sends its signal twice, so a second SIGTERM says nothing.
    flag::register_conditional_default(SIGINT, is_repeated.clone())
        .and_then(|_| flag::register(SIGINT, is_repeated))
        .and_then(|_| flag::register_usize(SIGINT, SIGNAL.clone(), SIGINT as usize))
        .and_then(|_| flag::register_usize(SIGTERM, SIGNAL.clone(), SIGTERM as usize))
        .doing("catching signals")?;
    let outcome = work();
    if has_come() {
        low_level::emulate_default_handler(SIGNAL.load(SeqCst) as i32).doing("ending")?;
    }
    outcome
}

pub fn has_come() -> bool {
    SIGNAL.load(SeqCst) != 0
}

/// Fails once a signal has come.
pub fn check() -> Result<()> {
    if has_come() { Err("interrupted".into()) } else { Ok(()) }
}

//! Dirty tracking: which chunks the application may have written since the previous save.
//!
//! A calling thread only notes its call in the [`journal`]. The [`worker`] analyses kernels and folds the journal
//! into the [`tracker`]'s marks, from which [`crate::prediction`] tells a checkpoint what it may skip. By default all
//! that stops where it cannot spare a scan; see [`switches`].
//!
//! Locks are taken in this order: the ledger, the tracker, a lane of the journal, the worker's queue. None but the
//! ledger is held across a call to the driver.
//!
//! The functions that the table names run after their call has succeeded, unless they say otherwise. They are
//! `unsafe` because they read that call's arguments, and only as far as the driver has.

mod arguments;
mod chunks;
mod code;
pub mod copies;
mod event;
pub mod graphs;
pub mod handles;
pub mod images;
mod journal;
mod kernel;
pub mod launches;
mod prefetch;
mod sieve;
pub mod switches;
mod tracker;
pub mod trust;
mod worker;

use std::ops::Range;
use std::sync::MutexGuard;
use std::time::Duration;

use gpunap_protocol::dirty::Source;
use gpunap_shadow::{Tier, Write};

use crate::call::Call;
use event::Event;
pub use switches::is_muted;
use switches::is_on;
pub use tracker::{Tracker, is_damaged, tracker};

/// The tracker, with everything folded in. The launches of a kernel that has no verdict by then are guessed.
pub fn settled(patience: Duration) -> MutexGuard<'static, Tracker> {
    worker::await_verdicts(patience);
    let mut tracker = tracker();
    journal::flush(&mut tracker);
    tracker
}

/// Mutes tracking, or ends that. The caller must keep checkpoints away from one to the other, so that the next finds
/// the note that anything may have been written.
pub fn mute(muted: bool) {
    if muted && switches::is_tracking() {
        journal::note(Event::Blind("calls while tracking was muted", Tier::Unknown));
    }
    switches::mute(muted);
}

/// Shows a call to `observer`. Nothing that happens there reaches the application.
///
/// # Safety
/// The table must pair `observer` with this call.
#[inline(always)]
pub unsafe fn observe(observer: unsafe fn(&Call), call: &Call) {
    // SAFETY: the caller vouches for the pair.
    if is_on() && std::panic::catch_unwind(|| unsafe { observer(call) }).is_err() {
        trust::lose("tracking has met an internal error");
    }
}

/// Prepares for showing a launch of `function` to `observer`.
#[inline(always)]
pub fn expect_launch(observer: unsafe fn(&Call), function: u64) {
    if is_on() {
        prefetch::prefetch_code(observer as usize);
        sieve::expect();
        journal::expect_launch(function as _);
    }
}

/// Notes a call that may have written anything.
pub fn unmodelled(call: &Call) {
    let name = Some(call.name()).filter(|name| !name.is_empty()).unwrap_or("entry points newer than gpunap");
    journal::note(Event::Blind(name, Tier::Unknown));
}

/// Notes a writing call that has failed. It is unlikely to have written, but its arguments cannot be read.
pub fn failed(_: &Call) {
    journal::note(Event::Blind("calls that failed", Tier::Guessed));
}

/// Notes that gpunap itself has zeroed a range.
pub fn zeroed(range: Range<u64>) {
    if is_on() && !switches::has_stood_down() {
        journal::note(Event::Write(Source::Fill, Write::contiguous(range.start, range.end - range.start)));
    }
}

/// Notes a new mapping, which `is_piece` if the application has made it itself. Returns the current interval.
pub fn mapped(address: u64, size: u64, is_piece: bool) -> u64 {
    let mut tracker = tracker();
    if is_on() {
        tracker.chunks.add(address, size, is_piece);
    }
    tracker.interval
}

/// Notes the end of a mapping. Returns the current interval.
pub fn unmapped(address: u64) -> u64 {
    let mut tracker = tracker();
    tracker.chunks.remove(address);
    tracker.interval
}

/// Reads from the application's memory.
///
/// # Safety
/// `address` must be readable for a `T`, for which any bits are valid.
#[inline]
unsafe fn read<T>(address: u64) -> T {
    // SAFETY: the caller vouches for it.
    unsafe { (address as *const T).read_unaligned() }
}

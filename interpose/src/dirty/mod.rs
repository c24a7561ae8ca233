//! Dirty tracking: which chunks the application may have written since the previous save.
//!
//! A calling thread only notes its call in the [`journal`]. The [`worker`] analyses kernels and folds the journal
//! into the [`tracker`]'s marks, from which [`forecast`] tells a checkpoint what it may skip.
//!
//! Locks are taken in this order: the ledger, the tracker, a lane of the journal, the worker's queue. None but the
//! ledger is held across a call to the driver.
//!
//! The functions that the table names run after their call has succeeded, unless they say otherwise. They are
//! `unsafe` because they read that call's arguments, and only as far as the driver has.

mod chunks;
pub mod copies;
pub mod forecast;
pub mod graphs;
pub mod handles;
pub mod images;
mod journal;
pub mod launches;
mod prefetch;
mod sieve;
mod tracker;
pub mod trust;
mod worker;

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use gpunap_protocol::dirty::{Mode, Source, VARIABLE};
use gpunap_shadow::{Tier, Write};

use crate::memory::Mapping;
use crate::route::Call;
use journal::Event;
use tracker::tracker;

/// What every launch reads, in one cache line.
#[repr(align(64))]
struct Switches {
    mode: LazyLock<Mode>,
    muted: AtomicBool,
}

static SWITCHES: Switches = Switches {
    mode: LazyLock::new(|| match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        Some(name) => name.to_string_lossy().parse().unwrap_or(Mode::Scan),
        None => Mode::default(),
    }),
    muted: AtomicBool::new(false),
};

/// The mode that the environment asks for. A name that means nothing gives the one that needs no trust.
#[inline]
pub fn mode() -> Mode {
    *SWITCHES.mode
}

/// Whether writing calls go unnoted. Modules and graphs are followed all the same.
#[inline]
pub fn is_muted() -> bool {
    SWITCHES.muted.load(Ordering::Relaxed)
}

/// Mutes tracking, or ends that. The caller must keep checkpoints away from one to the other, so that the next finds
/// the note that anything may have been written.
pub fn mute(muted: bool) {
    if muted && is_on() {
        journal::note(Event::Blind("calls while tracking was muted", Tier::Unknown));
    }
    SWITCHES.muted.store(muted, Ordering::SeqCst);
}

#[inline]
fn is_on() -> bool {
    mode() != Mode::Scan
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
    if is_on() {
        journal::note(Event::Write(Source::Fill, Write::contiguous(range.start, range.end - range.start)));
    }
}

/// Notes a new mapping, or with `None` the end of one. Returns the interval in which that happened.
pub fn remapped(address: u64, mapping: Option<&Mapping>) -> u64 {
    let mut tracker = tracker();
    match mapping.filter(|_| is_on()) {
        Some(mapping) => tracker.chunks.add(address, mapping.size, mapping.allocation.is_none()),
        None => tracker.chunks.remove(address),
    }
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

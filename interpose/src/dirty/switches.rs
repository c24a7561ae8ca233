//! Whether calls are tracked now.
//!
//! In [`Mode::Auto`], tracking stops where it cannot spare a scan. It *stands down* for good once no proof will be
//! trusted again, and then keeps no code, reads no graph and starts no thread. It *rests* until the next checkpoint once
//! that has to scan anyway. Either begins only after a scan has become certain, so no write that goes unnoted is lost.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use gpunap_protocol::dirty::{Mode, VARIABLE};

const MUTED: u32 = 1;
const RESTING: u32 = 2;
const STOOD_DOWN: u32 = 4;
/// The bits from this one up count the [`Sample`]s.
const SAMPLE: u32 = 8;

/// What every launch reads, in one cache line.
#[repr(align(64))]
struct Switches {
    mode: LazyLock<Mode>,
    state: AtomicU32,
}

static SWITCHES: Switches = Switches {
    mode: LazyLock::new(|| match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        Some(name) => name.to_string_lossy().parse().unwrap_or(Mode::Scan),
        None => Mode::default(),
    }),
    state: AtomicU32::new(0),
};

#[inline]
fn state() -> u32 {
    SWITCHES.state.load(Ordering::Acquire)
}

fn set(bit: u32, on: bool) {
    match on {
        true => SWITCHES.state.fetch_or(bit, Ordering::SeqCst),
        false => SWITCHES.state.fetch_and(!bit, Ordering::SeqCst),
    };
}

/// The mode that the environment asks for. A name that means nothing gives the one that needs no trust.
#[inline]
pub fn mode() -> Mode {
    *SWITCHES.mode
}

/// Whether the mode tracks at all.
#[inline]
pub fn is_on() -> bool {
    mode() != Mode::Scan
}

/// Whether it does, and has neither stood down nor rests.
pub fn is_tracking() -> bool {
    is_on() && state() & (RESTING | STOOD_DOWN) == 0
}

pub fn has_stood_down() -> bool {
    state() & STOOD_DOWN != 0
}

/// Whether writing calls go unnoted.
#[inline]
pub fn is_muted() -> bool {
    let state = state();
    state != 0 && (state < SAMPLE || state & MUTED != 0)
}

pub fn mute(muted: bool) {
    set(MUTED, muted);
}

/// Stands down, if the mode allows. The reason to scan must be on record already.
pub fn stand_down() {
    if mode() == Mode::Auto {
        set(STOOD_DOWN, true);
    }
}

/// Begins a rest if the mode allows, and says whether it does.
pub fn rest() -> bool {
    let may = mode() == Mode::Auto;
    set(RESTING, may);
    may
}

pub fn end_rest() {
    set(RESTING, false);
}

/// A time in which calls are noted although tracking rests or has stood down. That spares no scan.
pub struct Sample(());

impl Sample {
    pub fn begin() -> Self {
        SWITCHES.state.fetch_add(SAMPLE, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Sample {
    fn drop(&mut self) {
        SWITCHES.state.fetch_sub(SAMPLE, Ordering::SeqCst);
    }
}

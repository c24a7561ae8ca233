//! The calls that have not been folded into the marks yet.
//!
//! Threads are dealt out over a fixed number of lanes, so a lane's lock is seldom contended and memory does not grow
//! with their number. A full page goes to the worker. A thread that finds the worker too far behind folds a page
//! itself, so nothing is ever dropped.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use gpunap_driver::sys::Handle;

use super::arguments::Launch;
use super::event::{Event, Page};
use super::kernel::Kernel;
use super::prefetch::{claim, prefetch};
use super::sieve::Sieve;
use super::tracker::tracker;
use super::worker;
use crate::local::local;
use crate::lock;

const LANES: usize = 16;
const RECENT: usize = 256;

/// Handles are addresses that the driver chose, so one multiplication spreads them well enough.
#[derive(Default)]
struct HandleHasher(u64);

impl Hasher for HandleHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.0 = (self.0 ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Recent(Option<(Handle, Sieve)>);

#[inline]
fn place_in_recent(handle: Handle) -> usize {
    let mut hasher = HandleHasher::default();
    hasher.write_usize(handle);
    hasher.finish() as usize % RECENT
}

struct Lane {
    page: Page,
    /// The kernels that have been launched through it since the last unload.
    kernels: HashMap<Handle, Arc<Kernel>, BuildHasherDefault<HandleHasher>>,
    /// Copies of their sieves, at places that can be prefetched. Empty until there is one.
    recent: Vec<Recent>,
}

#[repr(align(128))]
struct Apart(Mutex<Lane>);

static ALL: [Apart; LANES] = [const {
    Apart(Mutex::new(Lane {
        page: Page { events: Vec::new(), bytes: Vec::new(), sifted: Vec::new(), nodes: 0 },
        kernels: HashMap::with_hasher(BuildHasherDefault::new()),
        recent: Vec::new(),
    }))
}; LANES];

/// This thread's lane, with room for one event.
#[inline(always)]
fn lane() -> MutexGuard<'static, Lane> {
    let own = ALL.get(local().lane.get().wrapping_sub(1)).and_then(|lane| lane.0.try_lock().ok());
    own.filter(|lane| lane.page.has_room()).unwrap_or_else(make_room)
}

#[cold]
fn make_room() -> MutexGuard<'static, Lane> {
    static DEALT: AtomicUsize = AtomicUsize::new(0);
    let own = &local().lane;
    if own.get() == 0 {
        own.set(1 + DEALT.fetch_add(1, Ordering::Relaxed) % LANES);
    }
    loop {
        let mut lane = lock(&ALL[own.get() - 1].0);
        if lane.page.has_room() || worker::exchange(&mut lane.page) {
            return lane;
        }
        drop(lane);
        worker::fold_one(&mut tracker());
    }
}

/// Notes an event that has no parameters.
pub fn note(event: Event) {
    let page = &mut lane().page;
    if let Event::Replay(graph) = &event
        && !graph.replayed.swap(true, Ordering::Relaxed)
    {
        page.nodes += graph.nodes.len();
    }
    page.events.push(event);
}

/// Starts to fetch what noting a launch of `function` will touch, so that it arrives while the driver works.
#[inline(always)]
pub fn expect_launch(function: Handle) {
    let [lane, recent, end] = local().traces.get();
    prefetch(lane, 3);
    prefetch(recent.wrapping_add(place_in_recent(function) * size_of::<Recent>()), 1);
    claim(end);
}

/// Finds the kernel behind a handle that the driver has just accepted.
type Describe = unsafe fn(Handle) -> Arc<Kernel>;

/// Notes a launch.
///
/// # Safety
/// The driver must have accepted it, in a call that has not returned to the application yet.
#[inline(always)]
pub unsafe fn note_launch(launch: &Launch, describe: Describe) {
    let mut own = lane();
    let Lane { page, recent, .. } = &mut *own;
    let is_sifted = match recent.get(place_in_recent(launch.function)) {
        // SAFETY: the caller vouches for the launch, and this is its kernel's sieve.
        Some(Recent(Some((handle, sieve)))) if *handle == launch.function => unsafe {
            sieve.note(launch, &mut page.sifted)
        },
        _ => false,
    };
    let traces = [&raw const *page as usize, recent.as_ptr() as usize, page.sifted.as_ptr_range().end as usize];
    local().traces.set(traces);
    if !is_sifted {
        // SAFETY: the caller vouches for the launch.
        unsafe { look_up_and_note(launch, describe, own) };
    }
}

/// # Safety
/// As for [`note_launch`].
#[inline(never)]
unsafe fn look_up_and_note(launch: &Launch, describe: Describe, mut own: MutexGuard<'static, Lane>) {
    loop {
        let Lane { page, kernels, recent } = &mut *own;
        if let Some(kernel) = kernels.get(&launch.function) {
            if let Some(&Some(sieve)) = kernel.sieve.get() {
                recent.resize(RECENT, Recent(None));
                recent[place_in_recent(launch.function)] = Recent(Some((launch.function, sieve)));
                // SAFETY: the caller vouches for the launch, and this is its kernel's sieve.
                if unsafe { sieve.note(launch, &mut page.sifted) } {
                    return;
                }
            }
            // SAFETY: the caller vouches for the launch, and this is its kernel.
            page.events.push(unsafe { Event::launch(launch, kernel, &mut page.bytes) });
            claim(page.events.as_ptr_range().end as usize + 64);
            return claim(page.bytes.as_ptr_range().end as usize + 64);
        }
        drop(own);
        // SAFETY: the driver has accepted the handle.
        let kernel = unsafe { describe(launch.function) };
        own = lane();
        own.kernels.insert(launch.function, kernel);
    }
}

/// Has every lane look its kernels up again.
pub fn forget_kernels() {
    for mut lane in ALL.iter().map(|lane| lock(&lane.0)) {
        lane.kernels.clear();
        lane.recent.clear();
    }
}

/// Folds everything that was noted before this call.
pub fn flush(tracker: &mut super::tracker::Tracker) {
    let mut taken = None;
    for lane in &ALL {
        let mut lane = lock(&lane.0);
        if !lane.page.is_empty() {
            let page = taken.get_or_insert_with(Page::new);
            std::mem::swap(page, &mut lane.page);
            drop(lane);
            tracker.fold(page);
        }
    }
    // Last, since a lane may have passed its page on meanwhile.
    (0..worker::PAGES).take_while(|_| worker::fold_one(tracker)).for_each(drop);
}

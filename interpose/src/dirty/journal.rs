//! The calls that have not been folded into the marks yet.
//!
//! Threads are dealt out over a fixed number of lanes, so a lane's lock is seldom contended and memory does not grow
//! with their number. A full page goes to the worker. A thread that finds the worker too far behind folds a page
//! itself, so nothing is ever dropped.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use gpunap_driver::sys::Handle;
use gpunap_protocol::dirty::Source;
use gpunap_shadow::{Tier, Write, limits};

use super::graphs::Graph;
use super::handles::{self, Kernel};
use super::launches::Launch;
use super::sieve::{self, Sieve};
use super::tracker::tracker;
use super::worker;
use crate::lock;

const LANES: usize = 16;
const PAGE_EVENTS: usize = 1024;
const PAGE_BYTES: usize = 128 << 10;
const PAGE_WORDS: usize = 8 << 10;
const PAGE_NODES: usize = 1024;

/// Something that may have written.
#[derive(Clone)]
pub enum Event {
    /// A launch. Its packed parameters are a part of the bytes that come with the event.
    Launch {
        kernel: Arc<Kernel>,
        grid: [u32; 3],
        block: [u32; 3],
        params: Range<usize>,
    },
    Write(Source, Write),
    Replay(Arc<Graph>),
    /// Something whose writes cannot be told, by name.
    Blind(&'static str, Tier),
}

/// Events, and the parameters of the launches among them.
pub struct Page {
    pub events: Vec<Event>,
    pub bytes: Vec<u8>,
    /// Launches that have been through a [`Sieve`], and have no event.
    pub sifted: Vec<u64>,
    /// The size of the graphs that it replays for the first time. It may be all that keeps them alive.
    pub nodes: usize,
}

impl Page {
    pub fn new() -> Self {
        let (events, bytes) = (Vec::with_capacity(PAGE_EVENTS), Vec::with_capacity(PAGE_BYTES));
        Self { events, bytes, sifted: Vec::with_capacity(PAGE_WORDS), nodes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.sifted.is_empty()
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.events.len() < self.events.capacity()
            && self.bytes.capacity() - self.bytes.len() >= limits::PARAM_BYTES
            && self.sifted.capacity() - self.sifted.len() >= sieve::MOST_WORDS
            && self.nodes < PAGE_NODES
    }
}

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

struct Known {
    kernel: Arc<Kernel>,
    /// A copy of the kernel's, which spares a launch a look at that.
    sieve: Option<Sieve>,
}

struct Lane {
    page: Page,
    /// The kernels that have been launched through it since the last unload.
    kernels: HashMap<Handle, Known, BuildHasherDefault<HandleHasher>>,
}

#[repr(align(128))]
struct Apart(Mutex<Lane>);

static ALL: [Apart; LANES] = [const {
    Apart(Mutex::new(Lane {
        page: Page { events: Vec::new(), bytes: Vec::new(), sifted: Vec::new(), nodes: 0 },
        kernels: HashMap::with_hasher(BuildHasherDefault::new()),
    }))
}; LANES];

/// This thread's lane, with room for one event.
#[inline]
fn lane() -> MutexGuard<'static, Lane> {
    static DEALT: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static OWN: Cell<usize> = const { Cell::new(LANES) };
    }
    let index = OWN.with(|own| {
        if own.get() == LANES {
            own.set(DEALT.fetch_add(1, Ordering::Relaxed) % LANES);
        }
        own.get()
    });
    loop {
        let mut lane = lock(&ALL[index].0);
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

/// Notes a launch.
///
/// # Safety
/// The driver must have accepted it, in a call that has not returned to the application yet.
#[inline]
pub unsafe fn note_launch(launch: &Launch) {
    let mut own = lane();
    loop {
        let Lane { page, kernels } = &mut *own;
        match kernels.get_mut(&launch.function) {
            Some(Known { sieve: Some(sieve), .. }) if launch.pointers != 0 => {
                // SAFETY: the caller vouches for the launch, and this is its kernel's sieve.
                unsafe { sieve.note(launch.pointers, &mut page.sifted) };
                return claim_ahead(&page.sifted);
            }
            Some(Known { kernel, sieve }) => {
                *sieve = kernel.sieve.get().copied().flatten();
                // SAFETY: the caller vouches for the launch, and this is its kernel.
                page.events.push(unsafe { launch.event(kernel, &mut page.bytes) });
                claim_ahead(&page.events);
                return claim_ahead(&page.bytes);
            }
            None => {}
        }
        drop(own);
        // SAFETY: the driver has accepted the handle.
        let kernel = unsafe { handles::kernel(launch.function) };
        own = lane();
        own.kernels.insert(launch.function, Known { kernel, sieve: None });
    }
}

/// Fetches the cache lines that a list will grow into. The worker's core read them last, and unlocking the lane would
/// otherwise wait for them.
#[inline]
fn claim_ahead<T>(list: &[T]) {
    let end = list.as_ptr_range().end as usize;
    // SAFETY: a prefetch neither faults nor changes anything, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{0} + 64]", "prefetchw [{0} + 128]", in(reg) end, options(nostack, preserves_flags))
    };
}

/// Has every lane look its kernels up again.
pub fn forget_kernels() {
    ALL.iter().for_each(|lane| lock(&lane.0).kernels.clear());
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

//! What the journal holds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use gpunap_driver::sys::Handle;
use gpunap_protocol::dirty::Source;
use gpunap_shadow::{Tier, Write, limits};

use super::arguments::Launch;
use super::kernel::Kernel;
use super::sieve;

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

impl Event {
    /// The event of a launch, whose packed parameters are appended to `bytes`.
    ///
    /// # Safety
    /// The driver must have accepted the launch as one of `kernel`, and its pointers must still be valid.
    #[inline]
    pub unsafe fn launch(launch: &Launch, kernel: &Arc<Kernel>, bytes: &mut Vec<u8>) -> Self {
        let start = bytes.len();
        // SAFETY: the caller vouches for the launch.
        if unsafe { launch.pack(kernel.params(), kernel.param_bytes, bytes) }.is_none() {
            bytes.truncate(start);
            return Self::Blind("launches whose parameters cannot be read", Tier::Unknown);
        }
        Self::Launch { kernel: kernel.clone(), grid: launch.grid, block: launch.block, params: start..bytes.len() }
    }
}

/// What came of one event.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub row: usize,
    pub tier: Tier,
    pub bytes: u64,
    /// False if the kernel's analysis had not finished.
    pub is_final: bool,
}

/// A node that may write, with its parameters.
pub type Node = (Event, Vec<u8>);

/// What a replay may write. Disabled nodes count too.
#[derive(Default)]
pub struct Graph {
    pub nodes: BTreeMap<Handle, Node>,
    /// The interval in which the nodes were last marked, and what came of each.
    pub marked: Mutex<Option<(u64, Vec<Outcome>)>>,
    pub replayed: AtomicBool,
}

impl Clone for Graph {
    fn clone(&self) -> Self {
        Self { nodes: self.nodes.clone(), ..Self::default() }
    }
}

/// Events, and the parameters of the launches among them.
pub struct Page {
    pub events: Vec<Event>,
    pub bytes: Vec<u8>,
    /// Launches that have been through a [`sieve::Sieve`], and have no event.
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
    pub fn has_room(&self) -> bool {
        self.events.len() < self.events.capacity()
            && self.bytes.capacity() - self.bytes.len() >= limits::PARAM_BYTES
            && self.sifted.capacity() - self.sifted.len() >= sieve::MOST_WORDS
            && self.nodes < PAGE_NODES
    }
}

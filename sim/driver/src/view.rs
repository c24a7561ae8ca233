//! How work reaches memory while it runs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use crate::block::{Block, Mapping, Pin};
use crate::error::{ILLEGAL_ADDRESS, LAUNCH_FAILED, Result, ensure};
use crate::preemption::Hold;
use crate::space::{Agent, Kind, Region, space};

/// A kernel that has read one word this often in a row is waiting for it to change.
const WAITING: u32 = 1 << 16;

/// Where a copy or a fill starts, and its strides.
#[derive(Clone, Copy)]
pub struct Side {
    pub address: u64,
    pub row_pitch: u64,
    pub slice_pitch: u64,
    /// Host memory that the driver does not know, and takes on trust.
    pub pageable: bool,
}

/// An aligned word of 4 or 8 bytes.
#[derive(Clone, Copy)]
pub struct Word {
    pub address: u64,
    pub size: u64,
}

/// Memory as one piece of work sees it. What it has touched stays alive until it ends.
pub struct Memory<'a> {
    agent: Agent<'a>,
    stamp: u64,
    windows: RefCell<BTreeMap<u64, Window>>,
    /// The address that a kernel has read last, and how often in a row.
    reads: Cell<(u64, u32)>,
    hold: RefCell<Option<Hold>>,
}

struct Window {
    end: u64,
    writable: bool,
    /// The memory, and where in it the window starts.
    device: Option<(Pin, u64)>,
    _host: Option<Arc<Mapping>>,
}

impl<'a> Memory<'a> {
    pub fn new(agent: Agent<'a>, stamp: u64) -> Self {
        Self { agent, stamp, windows: RefCell::default(), reads: Cell::default(), hold: RefCell::default() }
    }

    /// Itself, or if `address` is a multicast object's, one view for each device in which it shows that one's memory.
    pub fn for_each_device(self, address: u64) -> Result<Vec<Self>> {
        let region = space().region(address).cloned();
        let Some(Region { kind: Kind::Multicast { object, .. }, start, .. }) = region else { return Ok(vec![self]) };
        let mut views = Vec::new();
        for bindings in object.state()?.devices.into_values() {
            let view = Self::new(self.agent, self.stamp);
            for (offset, binding) in bindings {
                let device = Some((Block::open(&binding.name).map_err(|_| ILLEGAL_ADDRESS)?.pin(), binding.from));
                let window = Window { end: start + offset + binding.len, writable: true, device, _host: None };
                view.windows.borrow_mut().insert(start + offset, window);
            }
            views.push(view);
        }
        Ok(views)
    }

    /// Notes a kernel's read, which may show that it waits for a word that another process can write.
    pub fn note_read(&self, address: u64) -> Result {
        let (last, count) = self.reads.get();
        let count = if last == address { count.saturating_add(1) } else { 1 };
        self.reads.set((address, count));
        let (Agent::Kernel(context), WAITING..) = (self.agent, count) else { return Ok(()) };
        let is_shared =
            |it: &Region| it.block().map_or(matches!(it.kind, Kind::Registered { .. }), |it| it.is_shared());
        if !space().region(address).is_some_and(is_shared) {
            return Ok(());
        }
        let mut hold = self.hold.borrow_mut();
        if hold.is_none() && !context.is_preemptible.load(Ordering::SeqCst) {
            *hold = Some(Hold::take(context.device)?);
        }
        if hold.as_ref().map(Hold::is_in_the_way).transpose()? == Some(true) {
            context.fault(LAUNCH_FAILED);
            return Err(LAUNCH_FAILED);
        }
        std::thread::sleep(Duration::from_micros(500));
        Ok(())
    }

    /// Where the bytes at `address` are, and how many of the `len` wanted lie together there.
    fn reach(&self, address: u64, len: u64, write: bool) -> Result<(*mut u8, u64)> {
        let mut windows = self.windows.borrow_mut();
        loop {
            if let Some((start, window)) = windows.range(..=address).next_back().filter(|(_, w)| address < w.end) {
                ensure(window.writable || !write, ILLEGAL_ADDRESS)?;
                let len = len.min(window.end - address);
                let in_block = |(pin, from): &(Pin, u64)| pin.bytes(from + address - start, len);
                return Ok((window.device.as_ref().map_or(address as _, in_block), len));
            }
            let region = space().region(address).cloned().ok_or(ILLEGAL_ADDRESS)?;
            // A younger region means that what the work was queued for has been unmapped under it.
            ensure(region.born < self.stamp && region.allows(self.agent, false), ILLEGAL_ADDRESS)?;
            let window = Window {
                end: region.end(),
                writable: region.allows(self.agent, true),
                device: region.block().map(|block| (block.pin(), 0)),
                _host: region.host_memory().cloned(),
            };
            windows.insert(region.start, window);
        }
    }

    /// Where `len` bytes are, if they lie together and may be touched.
    pub fn resolve(&self, address: u64, len: usize, write: bool) -> Option<*mut u8> {
        self.reach(address, len as u64, write).ok().filter(|found| found.1 == len as u64).map(|found| found.0)
    }

    pub fn copy(&self, to: Side, from: Side, len: u64) -> Result {
        let reach = |side: Side, done: u64, len: u64, write| match side.pageable {
            true => Ok(((side.address + done) as *mut u8, len)),
            false => self.reach(side.address + done, len, write),
        };
        let mut done = 0;
        while done < len {
            let (source, available) = reach(from, done, len - done, false)?;
            let (target, step) = reach(to, done, available, true)?;
            // SAFETY: each side is memory that we hold, or host memory that the application vouches for.
            unsafe { std::ptr::copy(source, target, step as usize) };
            done += step;
        }
        Ok(())
    }

    pub fn fill(&self, address: u64, len: u64, value: u32, size: u64) -> Result {
        let mut done = 0;
        while done < len {
            let (target, step) = self.reach(address + done, len - done, true)?;
            let count = (step / size) as usize;
            // SAFETY: we hold `step` bytes at `target`, and the entry point checked the alignment.
            unsafe {
                match size {
                    1 => target.write_bytes(value as u8, count),
                    2 => std::slice::from_raw_parts_mut(target.cast::<u16>(), count).fill(value as u16),
                    _ => std::slice::from_raw_parts_mut(target.cast::<u32>(), count).fill(value),
                }
            }
            done += step;
        }
        Ok(())
    }

    pub fn load(&self, word: Word) -> Result<u64> {
        let at = self.resolve(word.address, word.size as usize, false).ok_or(ILLEGAL_ADDRESS)?;
        // SAFETY: we hold the word, and the entry point checked its alignment.
        Ok(unsafe {
            match word.size {
                4 => AtomicU32::from_ptr(at.cast()).load(Ordering::SeqCst).into(),
                _ => AtomicU64::from_ptr(at.cast()).load(Ordering::SeqCst),
            }
        })
    }

    pub fn store(&self, word: Word, value: u64) -> Result {
        let at = self.resolve(word.address, word.size as usize, true).ok_or(ILLEGAL_ADDRESS)?;
        // SAFETY: we hold the word, and the entry point checked its alignment.
        unsafe {
            match word.size {
                4 => AtomicU32::from_ptr(at.cast()).store(value as u32, Ordering::SeqCst),
                _ => AtomicU64::from_ptr(at.cast()).store(value, Ordering::SeqCst),
            }
        }
        Ok(())
    }
}

//! Who outside the ledger holds the physical memory of which buffers, for as long as they do.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use gpunap_driver::{Context, Device};
use gpunap_os::descriptors::Guarded;
use rustix::event::epoll;

use super::{Memory, Tie};

/// What memory can be bound to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    /// By its handle.
    Multicast(u64),
    /// A logical endpoint, by its id.
    Endpoint(u32),
}

/// What holds memory, by the name under which the application will end that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    /// A call in progress, by a number from [`Memory::new_id`].
    Pending(u64),
    /// A binding at a device's offset.
    Binding(Object, Device, u64),
    /// A dma-buf, by such a number.
    DmaBuf(u64),
    /// A memory region of a network card, by the address of its description.
    Region(u64),
    /// A buffer of GPUDirect Storage, by its address.
    Storage(u64),
    /// A pin of GDRCopy, by its session and handle.
    GdrCopy(u64, u64),
}

/// A piece of memory. Ids are never reused, so one that has been freed is simply not found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Buffer(u64),
    /// An allocation or mapping that is left to the driver, by its address and id.
    InDriver(u64, u64),
}

/// How memory is held, and which.
pub struct Pin {
    pub tie: Tie,
    pub parts: Vec<Part>,
}

/// An event that is shared by CUDA IPC.
pub struct Event {
    pub context: Option<Context>,
    /// Whether it is another process's.
    pub opened: bool,
}

/// See the module.
pub struct Pins {
    pub held: BTreeMap<Holder, Pin>,
    /// The logical endpoints that exist.
    pub endpoints: BTreeSet<u32>,
    /// By handle.
    pub events: BTreeMap<u64, Event>,
    /// An epoll set of the dma-bufs. One outlives the application's descriptor while a network card has it, and the
    /// kernel drops it from such a set exactly when the last of its holders lets go.
    dma_bufs: Option<Guarded<OwnedFd>>,
}

impl Pins {
    pub const NONE: Self =
        Self { held: BTreeMap::new(), endpoints: BTreeSet::new(), events: BTreeMap::new(), dma_bufs: None };

    /// The pins that have not ended.
    pub(super) fn current(&self) -> impl Iterator<Item = &Pin> {
        let alive = self.dma_bufs_alive();
        self.held.iter().filter(move |(holder, _)| !has_ended(holder, &alive)).map(|(_, pin)| pin)
    }

    /// `None` if that cannot be told.
    fn dma_bufs_alive(&self) -> Option<BTreeSet<u64>> {
        let set = self.dma_bufs.as_ref()?.as_raw_fd();
        let text = std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{set}")).ok()?;
        let number = |line: &str| u64::from_str_radix(line.split_once("data:")?.1.split_whitespace().next()?, 16).ok();
        Some(text.lines().filter_map(number).collect())
    }

    /// Adds a dma-buf to the set, and returns whether its end will show there.
    fn watch(&mut self, dma_buf: BorrowedFd, number: u64) -> bool {
        let is_first = self.dma_bufs.is_none();
        if is_first {
            self.dma_bufs = epoll::create(epoll::CreateFlags::CLOEXEC).ok().map(Guarded::new);
        }
        let add =
            |set: &OwnedFd| epoll::add(set, dma_buf, epoll::EventData::new_u64(number), epoll::EventFlags::empty());
        let is_added = self.dma_bufs.as_deref().is_some_and(|set| add(set).is_ok());
        // Not every sandbox lists a set's members.
        if is_first && !self.dma_bufs_alive().is_some_and(|alive| alive.contains(&number)) {
            self.dma_bufs = None;
        }
        is_added && self.dma_bufs.is_some()
    }

    /// Ends the bindings to `object` that `ended` picks by device and offset.
    pub fn unbind(&mut self, object: Object, ended: impl Fn(Device, u64) -> bool) {
        let all = Holder::Binding(object, Device(i32::MIN), 0)..=Holder::Binding(object, Device(i32::MAX), u64::MAX);
        let picked = |holder: &Holder, _: &mut Pin| matches!(*holder, Holder::Binding(_, on, at) if ended(on, at));
        self.held.extract_if(all, picked).for_each(drop);
    }
}

fn has_ended(holder: &Holder, dma_bufs_alive: &Option<BTreeSet<u64>>) -> bool {
    matches!((holder, dma_bufs_alive), (Holder::DmaBuf(number), Some(alive)) if !alive.contains(number))
}

impl Memory {
    /// The GPU memory behind `size` bytes from `address`.
    pub fn parts(&self, address: u64, size: u64) -> Vec<Part> {
        let tracked = self.overlapping(address, size).map(|(_, mapping)| Part::Buffer(mapping.buffer));
        let untracked = self.untracked.range(..=address).next_back().filter(|(start, it)| address - **start < it.size);
        let in_driver = untracked.map(|(&start, it)| (start, it.id)).into_iter();
        let in_driver = in_driver.chain(self.foreign.overlapping(address, size));
        tracked.chain(in_driver.map(|(start, id)| Part::InDriver(start, id))).collect()
    }

    /// Notes that `holder` holds `parts`, if there are any.
    pub fn pin(&mut self, holder: Holder, tie: Tie, parts: Vec<Part>) {
        for part in &parts {
            if let Part::Buffer(id) = *part {
                self.buffers.entry(id).and_modify(|buffer| (buffer.lent, buffer.was_pinned) = (true, true));
            }
        }
        self.pins.held.extend((!parts.is_empty()).then_some((holder, Pin { tie, parts })));
    }

    /// Notes that a new dma-buf holds `parts`. If its end cannot be seen, they stay held until they are freed.
    pub fn pin_for_dma_buf(&mut self, dma_buf: BorrowedFd, parts: Vec<Part>) {
        if self.pins.held.len().is_power_of_two() {
            let alive = self.pins.dma_bufs_alive();
            self.pins.held.retain(|holder, _| !has_ended(holder, &alive));
        }
        let number = self.new_id();
        let holder = if self.pins.watch(dma_buf, number) { Holder::DmaBuf(number) } else { Holder::Pending(number) };
        self.pin(holder, Tie::DmaBuf, parts);
    }

    /// Ends the bindings to the multicast objects to which the process has no handle and of which it has no mapping.
    pub fn collect_multicast(&mut self) {
        self.foreign.ended_multicast().into_iter().for_each(|it| self.pins.unbind(Object::Multicast(it), |_, _| true));
    }
}

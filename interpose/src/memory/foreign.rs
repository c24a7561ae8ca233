//! Memory with the driver's own handles that is shared with who knows whom. It rules a checkpoint out.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use gpunap_driver::{Properties, sys};

/// See the module. Such memory lasts while there is a handle to it or a mapping of it.
pub struct Foreign {
    /// How many references the application has to each shared handle.
    handles: BTreeMap<u64, u32>,
    /// By address, every mapping that gpunap does not track.
    mappings: BTreeMap<u64, Mapping>,
    /// The handles that are known to be multicast objects.
    multicast: BTreeSet<u64>,
}

struct Mapping {
    id: u64,
    handle: u64,
    size: u64,
    shared: bool,
    on_host: bool,
}

impl Mapping {
    fn gpu_bytes(&self) -> u64 {
        if self.on_host { 0 } else { self.size }
    }
}

impl Foreign {
    pub const NONE: Self = Self { handles: BTreeMap::new(), mappings: BTreeMap::new(), multicast: BTreeSet::new() };

    /// Whether there is a multicast object.
    pub fn has_multicast(&self) -> bool {
        !self.multicast.is_empty()
    }

    /// The GPU bytes in the mappings of other shared memory, if there is any such memory.
    pub fn untraceable(&self) -> Option<u64> {
        let is_memory = |handle: &u64| !self.multicast.contains(handle);
        let mapped = self.mappings.values().filter(|it| it.shared && is_memory(&it.handle)).map(Mapping::gpu_bytes);
        mapped.reduce(|sum, size| sum + size).or(self.handles.keys().any(is_memory).then_some(0))
    }

    /// Notes that a shared handle has turned out to be a multicast object's.
    pub fn note_multicast(&mut self, handle: u64) {
        self.multicast.insert(handle);
    }

    /// Forgets and returns the multicast objects that nothing refers to any more.
    pub fn ended_multicast(&mut self) -> Vec<u64> {
        let is_used =
            |handle| self.handles.contains_key(&handle) || self.mappings.values().any(|it| it.handle == handle);
        self.multicast.extract_if(.., |&handle| !is_used(handle)).collect()
    }

    /// The starts and ids of the mappings that overlap a range.
    pub fn overlapping(&self, address: u64, size: u64) -> impl Iterator<Item = (u64, u64)> {
        let below = self.mappings.range(..address.saturating_add(size)).rev();
        below.take_while(move |(start, it)| **start + it.size > address).map(|(&start, it)| (start, it.id))
    }

    /// The GPU bytes of a mapping, unless it is gone or counts as shared anyway.
    pub fn private_size(&self, start: u64, id: u64) -> Option<u64> {
        self.mappings.get(&start).filter(|it| it.id == id && !it.shared).map(Mapping::gpu_bytes)
    }

    pub fn import(&mut self, handle: u64) {
        *self.handles.entry(handle).or_default() += 1;
    }

    pub fn export(&mut self, handle: u64) {
        self.handles.entry(handle).or_insert(1);
        self.mappings.values_mut().for_each(|mapping| mapping.shared |= mapping.handle == handle);
    }

    /// Notes a handle that was got from an address.
    pub fn retain(&mut self, handle: u64) {
        if self.handles.contains_key(&handle) || self.mappings.values().any(|it| it.handle == handle && it.shared) {
            self.import(handle);
        }
    }

    pub fn release(&mut self, handle: u64) {
        if let Some(references @ 2..) = self.handles.remove(&handle) {
            self.handles.insert(handle, references - 1);
        }
    }

    pub fn map(&mut self, address: u64, size: u64, handle: u64, id: u64) {
        let on_host = !self.multicast.contains(&handle) && is_on_host(handle);
        self.mappings
            .insert(address, Mapping { id, handle, size, shared: self.handles.contains_key(&handle), on_host });
    }

    pub fn unmap(&mut self, address: u64, size: u64) {
        self.mappings.extract_if(address..address.saturating_add(size), |_, _| true).for_each(drop);
    }
}

/// Whether the driver says that a handle's memory is the host's.
fn is_on_host(handle: u64) -> bool {
    /// The host, one of its NUMA nodes, and the nearest of those.
    const HOST: RangeInclusive<i32> = 2..=4;
    let mut properties = Properties::default();
    // SAFETY: a valid place, and the driver checks the handle.
    let outcome = unsafe { sys::cuMemGetAllocationPropertiesFromHandle(&mut properties, handle) };
    outcome.is_ok() && HOST.contains(&properties.location.kind)
}

//! Memory with the driver's own handles that is shared with who knows whom. It rules a checkpoint out.

use std::collections::BTreeMap;

/// See the module. Such memory lasts while there is a handle to it or a mapping of it.
pub struct Foreign {
    /// How many references the application has to each shared handle.
    handles: BTreeMap<u64, u32>,
    /// By address, every mapping that gpunap does not track.
    mappings: BTreeMap<u64, Mapping>,
}

struct Mapping {
    handle: u64,
    size: u64,
    shared: bool,
}

impl Foreign {
    pub const NONE: Self = Self { handles: BTreeMap::new(), mappings: BTreeMap::new() };

    pub fn is_in_use(&self) -> bool {
        !self.handles.is_empty() || self.mappings.values().any(|mapping| mapping.shared)
    }

    /// The size of the shared mappings.
    pub fn bytes(&self) -> u64 {
        self.mappings.values().filter(|mapping| mapping.shared).map(|mapping| mapping.size).sum()
    }

    pub fn import(&mut self, handle: u64) {
        *self.handles.entry(handle).or_default() += 1;
    }

    pub fn export(&mut self, handle: u64) {
        self.handles.entry(handle).or_insert(1);
        self.mappings.values_mut().for_each(|mapping| mapping.shared |= mapping.handle == handle);
    }

    pub fn export_range(&mut self, address: u64, size: u64) {
        let below = self.mappings.range_mut(..address.saturating_add(size)).rev();
        below.take_while(|(start, it)| **start + it.size > address).for_each(|(_, mapping)| mapping.shared = true);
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

    pub fn map(&mut self, address: u64, size: u64, handle: u64) {
        self.mappings.insert(address, Mapping { handle, size, shared: self.handles.contains_key(&handle) });
    }

    pub fn unmap(&mut self, address: u64, size: u64) {
        self.mappings.extract_if(address..address.saturating_add(size), |_, _| true).for_each(drop);
    }
}

//! The unified address space: what lies at each address, and who may touch it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use gpunap_simctl::ledger::MAX_DEVICES;

use crate::block::{Block, GRANULE, Mapping};
use crate::context::Context;
use crate::error::{INVALID_VALUE, OUT_OF_MEMORY, Result};
use crate::multicast::Multicast;
use crate::properties::Properties;
use crate::table::{Handle, lock, serial};

/// Device addresses are taken from the kernel in pieces of at least this size, and are never given back.
const ARENA: u64 = 256 << 20;
/// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
pub const READ_WRITE: u8 = 3;

#[derive(Clone)]
pub enum Kind {
    /// From `cuMemAlloc`.
    Plain(Arc<Block>),
    /// A module's variable.
    Variable(Arc<Block>),
    /// From `cuMemAllocAsync`; `freed` once its release has been queued.
    Pool { block: Arc<Block>, pool: Handle, freed: bool },
    /// From `cuIpcOpenMemHandle`.
    Ipc { block: Arc<Block>, name: String, opens: u32 },
    /// From `cuMemMap`, with each device's access flags.
    Mapped { block: Arc<Block>, handle: u64, access: [u8; MAX_DEVICES] },
    /// From `cuMemMap` of a multicast object. Only copies and fills reach it, and only to write.
    Multicast { object: Arc<Multicast>, access: [u8; MAX_DEVICES] },
    /// From `cuMemAllocManaged`.
    Managed(Arc<Mapping>),
    /// From `cuMemHostAlloc`.
    Pinned { memory: Arc<Mapping>, flags: u32 },
    /// From `cuMemHostRegister`.
    Registered { flags: u32 },
}

#[derive(Clone)]
pub struct Region {
    pub start: u64,
    pub len: u64,
    /// A [`serial`]: work that was queued earlier cannot have meant this region.
    pub born: u64,
    /// The context whose end frees it.
    pub owner: Option<Arc<Context>>,
    pub sync_memops: bool,
    /// Waits for the last synchronous copy or fill that has returned early.
    pub unfinished: Option<Arc<dyn Fn() -> Result + Send + Sync>>,
    pub kind: Kind,
}

/// Who touches memory.
#[derive(Clone, Copy)]
pub enum Agent<'a> {
    /// A copy or a fill, which the driver routes to whichever device can do it.
    CopyEngine,
    Kernel(&'a Context),
}

impl Region {
    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// The device memory behind it. Without any, its addresses are host addresses, or a multicast object's.
    pub fn block(&self) -> Option<&Arc<Block>> {
        match &self.kind {
            Kind::Plain(block)
            | Kind::Variable(block)
            | Kind::Pool { block, .. }
            | Kind::Ipc { block, .. }
            | Kind::Mapped { block, .. } => Some(block),
            Kind::Multicast { .. } | Kind::Managed(_) | Kind::Pinned { .. } | Kind::Registered { .. } => None,
        }
    }

    /// The host memory that the driver allocated for it.
    pub fn host_memory(&self) -> Option<&Arc<Mapping>> {
        match &self.kind {
            Kind::Managed(memory) | Kind::Pinned { memory, .. } => Some(memory),
            _ => None,
        }
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned { .. } | Kind::Registered { .. })
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.kind, Kind::Mapped { .. } | Kind::Multicast { .. })
    }

    pub fn allows(&self, agent: Agent, write: bool) -> bool {
        const REGISTERED_READ_ONLY: u32 = 8;
        let enough = |flags: u8| flags == READ_WRITE || (flags != 0 && !write);
        match (&self.kind, agent) {
            (Kind::Mapped { access, .. }, Agent::CopyEngine) => access.iter().copied().any(enough),
            (Kind::Mapped { access, .. }, Agent::Kernel(context)) => enough(access[context.device]),
            (Kind::Multicast { access, .. }, Agent::CopyEngine) => write && access.iter().copied().any(enough),
            (Kind::Multicast { .. }, Agent::Kernel(_)) => false,
            (Kind::Registered { flags }, _) => !write || flags & REGISTERED_READ_ONLY == 0,
            (Kind::Pool { block, .. }, Agent::Kernel(context)) => block.device == context.device,
            (Kind::Plain(_) | Kind::Variable(_) | Kind::Ipc { .. }, Agent::Kernel(context)) => {
                self.owner.as_ref().is_some_and(|owner| context.reaches(owner))
            }
            _ => true,
        }
    }
}

/// What a `CUmemGenericAllocationHandle` stands for. It lives while it has references or mappings.
pub struct Allocation {
    pub block: Arc<Block>,
    pub properties: Properties,
    pub references: u32,
    pub mappings: u32,
}

/// Lengths by start address.
type Ranges = BTreeMap<u64, u64>;

fn containing(ranges: &Ranges, address: u64) -> Option<(u64, u64)> {
    ranges
        .range(..=address)
        .next_back()
        .map(|(&start, &len)| (start, len))
        .filter(|(start, len)| address - start < *len)
}

pub struct Space {
    arenas: Ranges,
    vacant: Ranges,
    pub reservations: Ranges,
    regions: BTreeMap<u64, Region>,
    pub allocations: BTreeMap<u64, Allocation>,
    /// Handles that have been used and are free again.
    spare_handles: BTreeSet<u64>,
}

/// Locks the address space. Nothing waits for GPU work while it holds this.
pub fn space() -> MutexGuard<'static, Space> {
    static SPACE: Mutex<Space> = Mutex::new(Space {
        arenas: Ranges::new(),
        vacant: Ranges::new(),
        reservations: Ranges::new(),
        regions: BTreeMap::new(),
        allocations: BTreeMap::new(),
        spare_handles: BTreeSet::new(),
    });
    lock(&SPACE)
}

/// The alignment of an allocation of `len` bytes, and the room that it takes.
pub fn footprint(len: u64) -> Result<(u64, u64)> {
    let align = if len > GRANULE / 2 { GRANULE } else { 512 };
    Ok((align, len.checked_next_multiple_of(align).ok_or(OUT_OF_MEMORY)?))
}

impl Space {
    /// Takes unused device addresses, at `hint` if possible.
    pub fn take_addresses(&mut self, len: u64, align: u64, hint: u64) -> Result<u64> {
        let fits = |at: u64, (start, room): (u64, u64)| at.checked_add(len).is_some_and(|end| end <= start + room);
        if hint != 0 && !self.is_device_address(hint) {
            let _ = Mapping::inaccessible(hint, len).map(|arena| (arena.address == hint).then(|| self.add(arena, len)));
        }
        let mut found = containing(&self.vacant, hint).filter(|&gap| fits(hint, gap)).map(|gap| (hint, gap));
        let (at, (start, room)) = loop {
            let gaps = self.vacant.iter().map(|(&start, &room)| (start.next_multiple_of(align), (start, room)));
            if let Some(found) = found.take().or_else(|| gaps.into_iter().find(|&(at, gap)| fits(at, gap))) {
                break found;
            }
            let size = len.checked_add(align).and_then(|size| size.checked_next_multiple_of(ARENA));
            let size = size.ok_or(OUT_OF_MEMORY)?;
            self.add(Mapping::inaccessible(0, size)?, size);
        };
        self.vacant.remove(&start);
        self.vacant
            .extend([(start, at - start), (at + len, start + room - at - len)].into_iter().filter(|gap| gap.1 > 0));
        Ok(at)
    }

    fn add(&mut self, arena: Mapping, len: u64) {
        self.arenas.insert(arena.address, len);
        self.return_addresses(arena.address, len);
        std::mem::forget(arena);
    }

    pub fn return_addresses(&mut self, start: u64, len: u64) {
        let len = len + self.vacant.remove(&(start + len)).unwrap_or(0);
        let (start, before) = containing(&self.vacant, start - 1).unwrap_or((start, 0));
        self.vacant.insert(start, before + len);
    }

    /// Whether the host would fault on this address because it is, or was, the device's.
    pub fn is_device_address(&self, address: u64) -> bool {
        containing(&self.arenas, address).is_some()
    }

    pub fn reservation(&self, address: u64) -> Option<(u64, u64)> {
        containing(&self.reservations, address)
    }

    pub fn insert(&mut self, start: u64, len: u64, owner: Option<Arc<Context>>, kind: Kind) {
        self.regions
            .insert(start, Region { start, len, born: serial(), owner, sync_memops: false, unfinished: None, kind });
    }

    /// Gives device memory an address of its own.
    pub fn place(&mut self, len: u64, owner: Option<Arc<Context>>, kind: Kind) -> Result<u64> {
        let (align, room) = footprint(len)?;
        let start = self.take_addresses(room, align, 0)?;
        self.insert(start, len, owner, kind);
        Ok(start)
    }

    pub fn remove(&mut self, start: u64) {
        let Some(region) = self.regions.remove(&start) else { return };
        if let Kind::Mapped { handle, .. } = region.kind {
            self.change_allocation(handle, |allocation| allocation.mappings -= 1);
        } else if let Some(block) = region.block() {
            self.return_addresses(start, block.len);
        }
    }

    /// Frees what belongs to a context.
    pub fn remove_owned_by(&mut self, context: Handle) {
        let owned = |region: &&Region| region.owner.as_ref().is_some_and(|owner| owner.handle == context);
        for start in self.regions().filter(owned).map(|region| region.start).collect::<Vec<_>>() {
            self.remove(start);
        }
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.values()
    }

    pub fn region(&self, address: u64) -> Option<&Region> {
        self.regions.range(..=address).next_back().map(|(_, region)| region).filter(|region| address < region.end())
    }

    pub fn region_mut(&mut self, address: u64) -> Option<&mut Region> {
        self.regions.range_mut(..=address).next_back().map(|(_, region)| region).filter(|region| address < region.end())
    }

    /// The region that starts exactly at `start`.
    pub fn starting_at(&mut self, start: u64) -> Result<&mut Region> {
        self.regions.get_mut(&start).ok_or(INVALID_VALUE)
    }

    pub fn overlaps(&self, start: u64, end: u64) -> bool {
        self.regions.range(..end).next_back().is_some_and(|(_, region)| region.end() > start)
    }

    /// Whether one copy may cover the range: it lies in one region, or in mappings that follow each other.
    pub fn copyable(&self, start: u64, len: u64, write: bool) -> bool {
        let Some(end) = start.checked_add(len) else { return false };
        let mut at = start;
        while let Some(region) = self.region(at).filter(|region| region.allows(Agent::CopyEngine, write)) {
            if !region.is_mapped() || region.end() >= end {
                return region.end() >= end && (at == start || region.is_mapped());
            }
            at = region.end();
        }
        false
    }

    /// Registers an allocation under the lowest unused handle, so that handles are soon reused.
    pub fn add_allocation(&mut self, allocation: Allocation) -> u64 {
        const FIRST: u64 = 0x0200_0000_0000;
        let handle = self.spare_handles.pop_first().unwrap_or(FIRST + self.allocations.len() as u64 * 16);
        self.allocations.insert(handle, allocation);
        handle
    }

    /// The allocation of a handle that the application has not released.
    pub fn allocation(&self, handle: u64) -> Result<&Allocation> {
        self.allocations.get(&handle).filter(|allocation| allocation.references > 0).ok_or(INVALID_VALUE)
    }

    /// Changes an allocation's counts, and frees it if nothing refers to it any more.
    pub fn change_allocation(&mut self, handle: u64, change: impl FnOnce(&mut Allocation)) {
        if let Some(allocation) = self.allocations.get_mut(&handle) {
            change(allocation);
            if allocation.references == 0 && allocation.mappings == 0 {
                self.allocations.remove(&handle);
                self.spare_handles.insert(handle);
            }
        }
    }
}

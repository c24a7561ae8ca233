//! The ledger of the application's GPU memory.

mod foreign;
pub mod marks;
mod pins;
mod renewal;
mod ties;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use foreign::Foreign;
use gpunap_driver::{Access, Context, Device, Physical, Properties, Reservation, code};
use gpunap_os::descriptors::Guarded;
use gpunap_protocol::BufferSpec;
use gpunap_protocol::job::State;
use pins::Pins;
pub use pins::{Event, Holder, Object, Part};
pub use ties::Tie;

use crate::dirty;
use crate::status;

/// GPU memory that is set aside on each device, so that a checkpoint has room to work when the GPU is full.
const RESERVE: u64 = 8 << 20;

/// The process that has exported a buffer, and its id there.
pub type Origin = (u32, u64);

/// The ledger. Hooks hold it only for calls that do not wait for the GPU; a checkpoint holds it throughout.
pub static MEMORY: Mutex<Memory> = Mutex::new(Memory {
    buffers: BTreeMap::new(),
    mappings: BTreeMap::new(),
    untracked: BTreeMap::new(),
    foreign: Foreign::NONE,
    pins: Pins::NONE,
    unused: Vec::new(),
    greens: BTreeMap::new(),
    contexts: BTreeMap::new(),
    peers: BTreeMap::new(),
    dead: Vec::new(),
    reserves: BTreeMap::new(),
    last_id: 0,
});

/// Locks [`MEMORY`].
pub fn memory() -> MutexGuard<'static, Memory> {
    crate::lock(&MEMORY)
}

/// See [`MEMORY`].
pub struct Memory {
    /// Tracked physical memory, by id.
    pub buffers: BTreeMap<u64, Buffer>,
    /// Where it is mapped, by address.
    pub mappings: BTreeMap<u64, Mapping>,
    /// Allocations that are left to the driver, by address.
    pub untracked: BTreeMap<u64, Untracked>,
    /// Shared memory that gpunap cannot account for.
    pub foreign: Foreign,
    /// See [`Pins`].
    pub pins: Pins,
    /// Each green context's primary one, which owns what is allocated in it.
    pub greens: BTreeMap<Context, Context>,
    /// Borrowed buffers that have gone, and whose lenders have not been told yet.
    pub unused: Vec<Origin>,
    /// Contexts other than the primary ones.
    pub contexts: BTreeMap<Context, Device>,
    /// For each pair of an owning and an accessing context with peer access, the latter's device.
    pub peers: BTreeMap<(Context, Context), Device>,
    /// Addresses that the application has declared dead for the next checkpoint.
    pub dead: Vec<Range<u64>>,
    /// See [`RESERVE`].
    pub reserves: BTreeMap<Device, Option<Physical>>,
    last_id: u64,
}

/// Physical memory. It lives as long as the application has a handle to it or a mapping of it.
pub struct Buffer {
    /// Its key in the ledger.
    pub id: u64,
    pub device: Device,
    pub size: u64,
    /// What it is created with.
    pub properties: Properties,
    /// What the application asked for.
    pub asked: Properties,
    /// `None` while it is off the GPU.
    pub physical: Option<Physical>,
    /// Its exported form. Memory that came from another process cannot be exported again, so this is kept.
    pub descriptor: Option<Guarded<OwnedFd>>,
    /// The application's handles.
    pub handles: u32,
    mappings: u32,
    /// Why it cannot be replaced by a copy for as long as it lives.
    pub blocker: Option<Tie>,
    /// Why it stays on the GPU during this suspend.
    pub stays: Option<Tie>,
    /// The process that it was opened or imported from, and its id there. That process saves it.
    pub lender: Option<Origin>,
    /// The processes that have opened or imported it.
    pub borrowers: BTreeSet<u32>,
    /// The borrowers that have not fetched it again since a checkpoint began. It is kept for them, also if it is freed.
    pub awaited: BTreeSet<u32>,
    /// Whether the application has imported it from a descriptor.
    pub imported: bool,
    /// Whether the application has exported it as a descriptor.
    pub exported: bool,
    /// How many of those exports no importer has answered for.
    pub unclaimed: u32,
    /// Whether it has ever been shared by CUDA IPC or pinned, so that another process or device may write it.
    pub lent: bool,
    /// Whether it has ever been pinned by a call that gpunap sees.
    was_pinned: bool,
    /// The last interval of dirty tracking in which it was mapped or unmapped.
    pub remapped: u64,
}

/// A buffer, or a part of one, at an address.
pub struct Mapping {
    pub buffer: u64,
    pub offset: u64,
    pub size: u64,
    pub access: Vec<Access>,
    /// False while it is off the GPU.
    pub mapped: bool,
    /// What the application takes it for, unless it has made the mapping itself.
    pub allocation: Option<Allocation>,
}

/// The result of `cuMemAlloc` or `cuIpcOpenMemHandle`.
pub struct Allocation {
    pub context: Context,
    /// The size that was asked for.
    pub size: u64,
    /// How often it has been opened by CUDA IPC; 0 if it was allocated.
    pub opened: u32,
    /// Whether its last opening has been closed, so that it goes once the GPU is done with it.
    pub closing: bool,
    pub sync_memops: bool,
    /// The context of its last synchronous copy or fill, if that may have returned early.
    pub unfinished: Option<Context>,
    pub _addresses: Reservation,
}

/// An allocation that the driver's checkpoint saves, or refuses.
pub struct Untracked {
    /// From [`Memory::new_id`].
    pub id: u64,
    pub size: u64,
    /// The context whose end frees it.
    pub context: Option<Context>,
    /// The GPU of the context that was current. A pool that was named may be on another.
    pub device: Option<Device>,
    /// What rules the driver's checkpoint out for as long as it lives.
    pub tie: Option<Tie>,
}

impl Buffer {
    /// A buffer with no handle or mapping yet.
    pub fn new(device: Device, size: u64, properties: Properties, physical: Physical) -> Self {
        Self {
            id: 0,
            device,
            size,
            properties,
            asked: properties,
            physical: Some(physical),
            descriptor: None,
            handles: 0,
            mappings: 0,
            blocker: None,
            stays: None,
            lender: None,
            borrowers: BTreeSet::new(),
            awaited: BTreeSet::new(),
            imported: false,
            exported: false,
            unclaimed: 0,
            lent: false,
            was_pinned: false,
            remapped: u64::MAX,
        }
    }

    /// Whether the process holds none of its memory, by handle or by descriptor.
    pub fn is_absent(&self) -> bool {
        self.physical.is_none() && self.descriptor.is_none()
    }

    fn is_to_save(&self) -> bool {
        self.lender.is_none() && self.stays.is_none()
    }

    /// Its physical memory.
    pub fn physical(&self) -> gpunap_driver::Result<&Physical> {
        self.physical.as_ref().ok_or(gpunap_driver::Error { call: "cuMemMap", code: code::INVALID_HANDLE })
    }

    /// Whether another process can stand in as its creator.
    pub fn is_shareable(&self) -> bool {
        self.properties.handle_types == Properties::DESCRIPTOR
    }

    /// Whether it can go to another process by descriptor. See also [`Memory::regain_abilities`].
    pub fn is_exportable(&self) -> bool {
        self.properties.handle_types & Properties::DESCRIPTOR != 0
    }

    /// Its descriptor, exported now if need be.
    pub fn share(&mut self) -> gpunap_driver::Result<BorrowedFd<'_>> {
        let descriptor = match self.descriptor.take() {
            Some(descriptor) => descriptor,
            None => Guarded::high(self.physical()?.export()?),
        };
        let descriptor: &Guarded<OwnedFd> = self.descriptor.insert(descriptor);
        if self.exported {
            marks::sign(descriptor.as_fd());
        }
        Ok(descriptor.as_fd())
    }

    /// Closes its descriptor, because other memory is going to take that memory's place.
    pub fn retire_descriptor(&mut self) {
        if let Some(descriptor) = self.descriptor.take().filter(|_| self.exported) {
            marks::retire(descriptor.as_fd());
        }
    }
}

impl Mapping {
    /// Maps `physical` at `address`, with the access that the mapping had.
    pub fn establish(&mut self, address: u64, physical: &Physical) -> gpunap_driver::Result<()> {
        if !self.mapped {
            physical.map(address, self.size, self.offset)?;
            self.mapped = true;
        }
        if self.access.is_empty() { Ok(()) } else { gpunap_driver::set_access(address, self.size, &self.access) }
    }

    /// Notes a change of access.
    pub fn grant(&mut self, access: Access) {
        self.access.retain(|old| old.location != access.location);
        self.access.extend(Some(access).filter(|access| access.flags != 0));
    }
}

impl Memory {
    /// Enters a buffer, and returns its id.
    pub fn add_buffer(&mut self, buffer: Buffer) -> u64 {
        if !buffer.imported {
            self.set_aside(buffer.device);
        }
        let id = self.new_id();
        self.buffers.insert(id, Buffer { id, ..buffer });
        id
    }

    /// A number that nothing else in the ledger has had.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The context that owns what is allocated in `context`.
    pub fn owner(&self, context: Context) -> Context {
        self.greens.get(&context).copied().unwrap_or(context)
    }

    /// The devices whose kernels reach an allocation in `context`, which is on `device`.
    pub fn users(&self, context: Context, device: Device) -> Vec<Device> {
        let peers = self.peers.iter().filter(|((owner, _), _)| *owner == context).map(|(_, &peer)| peer);
        std::iter::once(device).chain(peers).collect()
    }

    /// Takes the reserve of `device` if that has not been tried since the last checkpoint.
    pub fn set_aside(&mut self, device: Device) {
        self.reserves.entry(device).or_insert_with(|| Physical::create(RESERVE, &Properties::ordinary(device)).ok());
    }

    /// Enters a mapping that exists.
    pub fn add_mapping(&mut self, address: u64, mapping: Mapping) {
        let interval = dirty::remapped(address, Some(&mapping));
        if let Some(buffer) = self.buffers.get_mut(&mapping.buffer) {
            (buffer.mappings, buffer.remapped) = (buffer.mappings + 1, interval);
            buffer.lent |= buffer.lender.is_some();
        }
        self.mappings.insert(address, mapping);
    }

    /// Strikes out a mapping that has been unmapped.
    pub fn remove_mapping(&mut self, address: u64) {
        if let Some(mapping) = self.mappings.remove(&address) {
            self.revive(address..address + mapping.size);
            let interval = dirty::remapped(address, None);
            if let Some(buffer) = self.buffers.get_mut(&mapping.buffer) {
                (buffer.mappings, buffer.remapped) = (buffer.mappings - 1, interval);
            }
            self.collect(mapping.buffer);
        }
    }

    /// Unmaps and frees the allocation at `address`, which no GPU work may still use.
    pub fn discard(&mut self, address: u64) -> gpunap_driver::Result<()> {
        let mapping = self.mappings.get(&address).filter(|mapping| mapping.allocation.is_some());
        let mapping = mapping.ok_or(gpunap_driver::Error { call: "cuMemFree", code: code::INVALID_VALUE })?;
        gpunap_driver::unmap(address, mapping.size).map(|()| self.remove_mapping(address))
    }

    /// Frees a buffer if nothing refers to it any more.
    pub fn collect(&mut self, id: u64) {
        if let Some(&Buffer { handles: 0, mappings: 0, device, lender, ref awaited, .. }) = self.buffers.get(&id)
            && !awaited.iter().any(is_alive)
        {
            self.buffers.remove(&id);
            self.unused.extend(lender);
            if self.buffers.values().all(|buffer| buffer.device != device) {
                self.reserves.remove(&device);
            }
        }
    }

    /// Notes that the borrowers are about to give up what they have borrowed, and will fetch it again.
    pub fn await_borrowers(&mut self) {
        self.buffers.values_mut().for_each(|buffer| buffer.awaited.clone_from(&buffer.borrowers));
    }

    /// Notes that a borrower has fetched a buffer again, or has given it back. During a checkpoint no buffer may go.
    pub fn served(&mut self, id: u64, borrower: u32) {
        let was_awaited = self.buffers.get_mut(&id).is_some_and(|buffer| buffer.awaited.remove(&borrower));
        if was_awaited && status::state() == State::Running {
            self.collect(id);
        }
    }

    /// Frees the buffers that were kept only for borrowers, if those have been served or have ended.
    pub fn collect_all(&mut self) {
        self.buffers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.collect(id));
    }

    /// Notes a tie of the allocation at `address`, if that is left to the driver.
    pub fn tie_untracked(&mut self, address: u64, tie: Tie) {
        if let Some((start, entry)) = self.untracked.range_mut(..=address).next_back()
            && address - start < entry.size
        {
            entry.tie.get_or_insert(tie);
        }
    }

    /// Withdraws the declarations of death for a range whose memory is going away.
    pub fn revive(&mut self, gone: Range<u64>) {
        let around = |dead: &Range<u64>| [dead.start..dead.end.min(gone.start), dead.start.max(gone.end)..dead.end];
        self.dead = self.dead.iter().flat_map(around).filter(|dead| !dead.is_empty()).collect();
    }

    /// The mapping that holds `address`, and its start.
    pub fn mapping_at(&self, address: u64) -> Option<(u64, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.size).then_some((start, mapping))
    }

    /// The allocation whose mapping holds `address`, and its start.
    pub fn allocation_at(&self, address: u64) -> Option<(u64, &Allocation)> {
        self.mapping_at(address).and_then(|(start, mapping)| Some((start, mapping.allocation.as_ref()?)))
    }

    /// The same, to change.
    pub fn allocation_at_mut(&mut self, address: u64) -> Option<&mut Allocation> {
        let (start, _) = self.mapping_at(address)?;
        self.mappings.get_mut(&start)?.allocation.as_mut()
    }

    /// The mappings that overlap `size` bytes from `address`, and their starts.
    pub fn overlapping(&self, address: u64, size: u64) -> impl Iterator<Item = (u64, &Mapping)> {
        let first = self.mapping_at(address).map_or(address, |(start, _)| start);
        self.mappings.range(first..address.saturating_add(size)).map(|(&start, mapping)| (start, mapping))
    }

    /// The buffers that this process has to save, in the order in which every list of them goes.
    pub fn own(&self) -> impl Iterator<Item = (u64, &Buffer)> {
        self.buffers.iter().filter(|(_, buffer)| buffer.is_to_save()).map(|(&id, buffer)| (id, buffer))
    }

    /// The same on one device, to change.
    pub fn own_on(&mut self, device: Device) -> impl Iterator<Item = &mut Buffer> {
        self.buffers.values_mut().filter(move |buffer| buffer.is_to_save() && buffer.device == device)
    }

    /// The same on one device, for the engine.
    pub fn specs(&self, device: Device) -> Vec<BufferSpec> {
        let on_device = self.own().filter(|(_, buffer)| buffer.device == device);
        on_device.map(|(id, buffer)| BufferSpec { id, size: buffer.size, prediction: None }).collect()
    }

    /// The tracked bytes on each device that has any.
    pub fn tracked(&self) -> BTreeMap<Device, u64> {
        let mut sums = BTreeMap::new();
        self.own().for_each(|(_, buffer)| *sums.entry(buffer.device).or_default() += buffer.size);
        sums
    }

    /// The live processes with which this one shares memory that does not stay.
    pub fn sharers(&self) -> BTreeSet<u32> {
        let of = |buffer: &Buffer| {
            buffer.borrowers.iter().copied().chain(buffer.lender.map(|(pid, _)| pid)).collect::<Vec<_>>()
        };
        self.buffers
            .values()
            .filter(|buffer| buffer.stays.is_none())
            .flat_map(of)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter(is_alive)
            .collect()
    }
}

/// Whether any thread of a process runs. One that has exited has no program any more, even before it is reaped.
pub fn is_alive(pid: &u32) -> bool {
    let has_program = |task: &Path| std::fs::read(task.join("cmdline")).is_ok_and(|line| !line.is_empty());
    let process = Path::new("/proc").join(pid.to_string());
    let threads = || std::fs::read_dir(process.join("task")).into_iter().flatten().flatten();
    has_program(&process) || threads().any(|thread| has_program(&thread.path()))
}

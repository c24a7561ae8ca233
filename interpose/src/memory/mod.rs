//! The ledger of the application's GPU memory.

mod entries;
mod foreign;
pub mod marks;
mod pins;
mod renewal;
mod ties;
mod unfinished;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

pub use entries::{Allocation, Buffer, Mapping, Untracked};
use foreign::Foreign;
use gpunap_driver::{Context, Device, Physical, Properties, code};
use gpunap_protocol::BufferSpec;
use gpunap_protocol::job::State;
use pins::Pins;
pub use pins::{Event, Holder, Object, Part};
pub use ties::Tie;
pub use unfinished::Unfinished;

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
    discarded: Vec::new(),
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
    /// Imported buffers that have gone, and whose exporters have not been told yet.
    pub unused: Vec<Origin>,
    /// Contexts other than the primary ones.
    pub contexts: BTreeMap<Context, Device>,
    /// For each pair of an owning and an accessing context with peer access, the latter's device.
    pub peers: BTreeMap<(Context, Context), Device>,
    /// Addresses that the application has declared dead for the next checkpoint.
    pub discarded: Vec<Range<u64>>,
    /// See [`RESERVE`].
    pub reserves: BTreeMap<Device, Option<Physical>>,
    last_id: u64,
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
        let interval = dirty::mapped(address, mapping.size, mapping.allocation.is_none());
        if let Some(buffer) = self.buffers.get_mut(&mapping.buffer) {
            (buffer.mappings, buffer.remapped) = (buffer.mappings + 1, interval);
            buffer.lent |= buffer.exporter.is_some();
        }
        self.mappings.insert(address, mapping);
    }

    /// Strikes out a mapping that has been unmapped.
    pub fn remove_mapping(&mut self, address: u64) {
        if let Some(mapping) = self.mappings.remove(&address) {
            self.clear_discarded(address..address + mapping.size);
            let interval = dirty::unmapped(address);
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
        if let Some(&Buffer { handles: 0, mappings: 0, device, exporter, ref awaited, .. }) = self.buffers.get(&id)
            && !awaited.iter().any(is_alive)
        {
            self.buffers.remove(&id);
            self.unused.extend(exporter);
            if self.buffers.values().all(|buffer| buffer.device != device) {
                self.reserves.remove(&device);
            }
        }
    }

    /// Notes that the importers are about to give up what they have imported, and will fetch it again.
    pub fn await_importers(&mut self) {
        self.buffers.values_mut().for_each(|buffer| buffer.awaited.clone_from(&buffer.importers));
    }

    /// Notes that an importer has fetched a buffer again, or has given it back. During a checkpoint no buffer may go.
    pub fn served(&mut self, id: u64, importer: u32) {
        let was_awaited = self.buffers.get_mut(&id).is_some_and(|buffer| buffer.awaited.remove(&importer));
        if was_awaited && status::state() == State::Running {
            self.collect(id);
        }
    }

    /// Frees the buffers that were kept only for importers, if those have been served or have ended.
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
    pub fn clear_discarded(&mut self, gone: Range<u64>) {
        let around = |dead: &Range<u64>| [dead.start..dead.end.min(gone.start), dead.start.max(gone.end)..dead.end];
        self.discarded = self.discarded.iter().flat_map(around).filter(|dead| !dead.is_empty()).collect();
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

    /// The unfinished copies and fills of every allocation.
    pub fn unfinished(&mut self) -> impl Iterator<Item = &mut Unfinished> {
        self.mappings.values_mut().filter_map(|mapping| Some(&mut mapping.allocation.as_mut()?.unfinished))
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
            buffer.importers.iter().copied().chain(buffer.exporter.map(|(pid, _)| pid)).collect::<Vec<_>>()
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

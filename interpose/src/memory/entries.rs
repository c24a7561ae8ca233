//! What the ledger holds: buffers, their mappings, and what is left to the driver.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpunap_driver::{Access, Context, Device, Physical, Properties, Reservation, code};
use gpunap_os::descriptors::Guarded;

use super::{Origin, Tie, Unfinished, marks};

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
    pub(super) mappings: u32,
    /// Why it cannot be replaced by a copy for as long as it lives.
    pub blocker: Option<Tie>,
    /// Why it stays on the GPU during this suspend.
    pub stays: Option<Tie>,
    /// The process that it was opened or imported from, and its id there. That process saves it.
    pub exporter: Option<Origin>,
    /// The processes that have opened or imported it.
    pub importers: BTreeSet<u32>,
    /// The importers that have not fetched it again since a checkpoint began. It is kept for them, also if it is freed.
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
    pub(super) was_pinned: bool,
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
    /// What setting `sync_memops` has to wait for.
    pub unfinished: Unfinished,
    pub _addresses: Reservation,
}

/// An allocation that the driver's checkpoint saves, or refuses.
pub struct Untracked {
    /// From [`super::Memory::new_id`].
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
            exporter: None,
            importers: BTreeSet::new(),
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

    pub(super) fn is_to_save(&self) -> bool {
        self.exporter.is_none() && self.stays.is_none()
    }

    /// Its physical memory.
    pub fn physical(&self) -> gpunap_driver::Result<&Physical> {
        self.physical.as_ref().ok_or(gpunap_driver::Error { call: "cuMemMap", code: code::INVALID_HANDLE })
    }

    /// Whether another process can stand in as its creator.
    pub fn is_shareable(&self) -> bool {
        self.properties.handle_types == Properties::DESCRIPTOR
    }

    /// Whether it can go to another process by descriptor. See also [`super::Memory::regain_abilities`].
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

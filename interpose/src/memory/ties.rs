//! What keeps memory from being replaced by a copy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gpunap_protocol::{Bytes, Failure, Kind};

use super::{Buffer, Memory, Origin, Part, is_alive};

macro_rules! ties {
    ($($(#[$note:meta])* $tie:ident = $name:literal, $reason:literal, $refusal:literal;)*) => {
        /// How memory is tied to something that would not follow it to another place.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Tie { $($(#[$note])* $tie,)* }

        impl Tie {
            /// What it is called between processes.
            pub fn name(self) -> &'static str {
                match self { $(Self::$tie => $name,)* }
            }

            /// Undoes [`Self::name`]. A tie that only another build knows is still a tie.
            pub fn named(name: &str) -> Self {
                match name { $($name => Self::$tie,)* _ => Self::Untraceable }
            }

            /// What a report says of memory that has stayed.
            pub fn reason(self) -> &'static str {
                match self { $(Self::$tie => $reason,)* }
            }

            /// What a refusal says of the process.
            fn refusal(self) -> &'static str {
                match self { $(Self::$tie => $refusal,)* }
            }
        }
    };
}

ties! {
    Multicast = "multicast", "bound to a multicast object",
        "it uses a multicast object; start it with `gpunap run --snapshots`, or for NCCL set NCCL_NVLS_ENABLE=0";
    Endpoint = "endpoint", "bound to a logical endpoint", "it uses a logical endpoint of the NVLink fabric";
    DmaBuf = "dma-buf", "exported as a dma-buf, as for RDMA", "it has exported GPU memory as a dma-buf, as for RDMA";
    Rdma = "rdma", "registered for RDMA", "it has registered GPU memory with a network card for RDMA";
    /// See [`has_unseen_registrations`].
    UnseenRdma = "unseen-rdma", "possibly registered for RDMA",
        "it uses InfiniBand while nvidia-peermem is loaded, so a network card may be holding its GPU memory";
    Storage = "storage", "registered with GPUDirect Storage", "it has GPU memory that is registered with GPUDirect Storage";
    GdrCopy = "gdrcopy", "pinned by GDRCopy", "it has pinned GPU memory with GDRCopy";
    Fabric = "fabric", "exported as a fabric handle",
        "it has exported GPU memory in a way that gpunap cannot follow, such as a fabric handle";
    Unclaimed = "unclaimed", "exported to a process without gpunap",
        "it has exported GPU memory that no process under gpunap has imported";
    /// Other importers may have the same memory, and nobody knows which.
    Orphaned = "orphaned", "imported from a process that has freed it or ended",
        "it has imported GPU memory that its exporter has freed or left behind";
    Outsider = "outsider", "shared with a process outside the job",
        "it shares GPU memory with a process outside the job";
    Managed = "managed", "managed memory", "managed memory, which the driver cannot checkpoint";
    Untraceable = "untraceable", "shared in a way that gpunap cannot trace",
        "it shares memory that gpunap cannot trace: from a process without gpunap, or not plain device memory; \
         for NCCL, set NCCL_NVLS_ENABLE=0 and NCCL_CUMEM_HOST_ENABLE=0";
    Pool = "pool", "exported from a stream-ordered pool", "it has exported an allocation of a stream-ordered pool";
    IpcEvent = "ipc-event", "an event shared by CUDA IPC", "it shares an event by CUDA IPC";
    SmallIpc = "small-ipc", "a small allocation shared by CUDA IPC",
        "it shares an allocation of at most 1 MiB by CUDA IPC; make that allocation larger";
}

impl Memory {
    /// The buffers that cannot move now, by id.
    fn tied(&self) -> BTreeMap<u64, Tie> {
        let exporters = self.buffers.values().filter(|buffer| buffer.imported).filter_map(|it| Some(it.exporter?.0));
        let mut ended: BTreeSet<u32> = exporters.collect();
        ended.retain(|pid| !is_alive(pid));
        let unseen = has_unseen_registrations().then_some(Tie::UnseenRdma);
        let mut pinned = self.pinned();
        if has_storage_open() {
            // It pins buffers of its own without a call that gpunap sees, and has to mark whatever it pins.
            let marked = self.mappings.values().filter(|it| it.allocation.as_ref().is_some_and(|it| it.sync_memops));
            let unseen = marked.filter(|it| self.buffers.get(&it.buffer).is_some_and(|buffer| !buffer.was_pinned));
            pinned.extend(unseen.map(|mapping| (Part::Buffer(mapping.buffer), Tie::Storage)));
        }
        let tie = |buffer: &Buffer| {
            let is_orphan = buffer.imported && buffer.exporter.is_some_and(|(pid, _)| ended.contains(&pid));
            (buffer.blocker.or(pinned.get(&Part::Buffer(buffer.id)).copied()).or(unseen))
                .or((buffer.unclaimed > 0).then_some(Tie::Unclaimed))
                .or(is_orphan.then_some(Tie::Orphaned))
        };
        self.buffers.iter().filter_map(|(&id, buffer)| Some((id, tie(buffer)?))).collect()
    }

    fn pinned(&self) -> BTreeMap<Part, Tie> {
        self.pins.current().flat_map(|pin| pin.parts.iter().map(|&part| (part, pin.tie))).collect()
    }

    /// Marks the buffers that cannot move now as staying, and those for which `also` knows a reason.
    pub fn pin_tied(&mut self, also: impl Fn(&Buffer) -> Option<Tie>) {
        let tied = self.tied();
        for (id, buffer) in &mut self.buffers {
            buffer.stays = tied.get(id).copied().or_else(|| also(buffer));
        }
    }

    /// Undoes [`Self::pin_tied`].
    pub fn unpin(&mut self) {
        self.buffers.values_mut().for_each(|buffer| buffer.stays = None);
    }

    /// The imported buffers that this process has tied, and which therefore have to stay in their exporters too.
    pub fn tied_imports(&self) -> Vec<(Origin, Tie)> {
        self.tied().into_iter().filter_map(|(id, tie)| Some((self.buffers.get(&id)?.exporter?, tie))).collect()
    }

    /// The bytes that cannot move, by cause. Imported ones are left to their exporter, if that is part of the job.
    pub fn staying(&self) -> Vec<(Tie, u64)> {
        let tied = self.tied();
        let mut mapped = BTreeMap::<u64, u64>::new();
        for mapping in self.mappings.values() {
            let end = mapped.entry(mapping.buffer).or_default();
            *end = (mapping.offset + mapping.size).max(*end);
        }
        let tracked = self.buffers.iter().filter_map(|(id, buffer)| {
            let tie = buffer.stays.or_else(|| tied.get(id).copied())?;
            let counts = buffer.exporter.is_none() || matches!(tie, Tie::Orphaned | Tie::Outsider);
            counts.then(|| (tie, buffer.size.max(mapped.get(id).copied().unwrap_or(0))))
        });
        let mut sums = BTreeMap::<Tie, u64>::new();
        tracked.chain(self.tied_in_driver()).for_each(|(tie, bytes)| *sums.entry(tie).or_default() += bytes);
        sums.into_iter().filter(|&(_, bytes)| bytes > 0).collect()
    }

    /// The ties and sizes of memory that is left to the driver.
    fn tied_in_driver(&self) -> impl Iterator<Item = (Tie, u64)> {
        let allocations = self.untracked.values().filter_map(|it| Some((it.tie?, it.size)));
        let pinned = self.pinned().into_iter().filter_map(|(part, tie)| {
            let Part::InDriver(start, id) = part else { return None };
            let allocation = self.untracked.get(&start).filter(|it| it.id == id && it.tie.is_none());
            Some((tie, allocation.map(|it| it.size).or_else(|| self.foreign.private_size(start, id))?))
        });
        allocations.chain(pinned).chain(self.foreign.untraceable().map(|bytes| (Tie::Untraceable, bytes)))
    }

    /// The ties of the process that are no memory's.
    fn other_ties(&self) -> impl Iterator<Item = Tie> {
        // Events accompany memory. Where that goes to processes under gpunap, those answer for the events they open.
        let is_answered_for = || self.buffers.values().flat_map(|buffer| &buffer.importers).any(is_alive);
        let events = &self.pins.events;
        let ties = [
            (Tie::Multicast, self.foreign.has_multicast()),
            (Tie::Endpoint, !self.pins.endpoints.is_empty()),
            (Tie::IpcEvent, events.values().any(|event| event.opened) || !events.is_empty() && !is_answered_for()),
            (Tie::UnseenRdma, has_unseen_registrations()),
            (Tie::Storage, has_storage_open()),
        ];
        ties.into_iter().filter_map(|(tie, holds)| holds.then_some(tie))
    }

    /// What rules the driver's checkpoint out.
    pub fn blockers(&self) -> Vec<Failure> {
        let mut ties: BTreeMap<Tie, u64> = self.tied().into_values().map(|tie| (tie, 0)).collect();
        ties.extend(self.other_ties().map(|tie| (tie, 0)));
        self.tied_in_driver().for_each(|(tie, bytes)| *ties.entry(tie).or_default() += bytes);
        let refusal = |(tie, bytes): (Tie, u64)| match tie {
            Tie::Managed => Kind::Unsupported.because(format_args!("it has {} of {}", Bytes(bytes), tie.refusal())),
            _ => Kind::Unsupported.because(tie.refusal()),
        };
        ties.into_iter().map(refusal).collect()
    }
}

/// Whether a network card may hold any GPU memory of this process. Registering it through nvidia-peermem takes no
/// CUDA call, and shows only where it goes through libibverbs as a shared library.
fn has_unseen_registrations() -> bool {
    let has_library = |maps: Vec<u8>| String::from_utf8_lossy(&maps).contains("/libibverbs");
    has_open(&["nvidia_peermem", "nv_peer_mem"], "/dev/infiniband/uverbs")
        && !std::fs::read("/proc/thread-self/maps").is_ok_and(has_library)
}

fn has_storage_open() -> bool {
    has_open(&["nvidia_fs"], "/dev/nvidia-fs")
}

/// Whether one of these kernel modules is loaded, and the process has a device open whose path starts so.
fn has_open(modules: &[&str], device: &str) -> bool {
    let open = || std::fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
    modules.iter().any(|module| Path::new("/sys/module").join(module).exists())
        && open().flat_map(|it| it.path().read_link()).any(|it| it.to_string_lossy().starts_with(device))
}

//! One GPU, ready to fingerprint and copy.

use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use gpunap_driver::{Context, Current, Device, DeviceBuffer, Function, Module, Pinned, Stream, attribute};
use gpunap_kernels::{Fingerprint, Key, PTX, THREADS};
use gpunap_protocol::{Result, Transfer};

use crate::host::Region;
use crate::{CHUNK, GROUP};

/// Pinned host memory.
pub(crate) struct Staging {
    pin: Option<Pinned>,
    region: ManuallyDrop<Region>,
    len: usize,
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A driver that fails here may also have failed to wait for copies that still use the memory.
        if self.pin.take().is_some_and(Pinned::release) {
            // SAFETY: the region is not used again.
            unsafe { ManuallyDrop::drop(&mut self.region) };
        }
    }
}

impl Staging {
    pub(crate) fn start(&self) -> *mut u8 {
        self.region.start()
    }
}

/// Memory that transfers have finished with. Freeing it would wait for all work in the context, and hold up every
/// other transfer there meanwhile.
#[derive(Default)]
struct Spares {
    pinned: Vec<Staging>,
    keys: Vec<DeviceBuffer>,
}

/// The kernels, loaded into a context that must outlive this.
pub struct Lane {
    device: Device,
    context: Context,
    node: Option<u32>,
    module: ManuallyDrop<Module>,
    fingerprint: Function,
    pub(crate) copy: Function,
    /// As many blocks of the fingerprint kernel as the GPU runs at once.
    blocks: usize,
    spares: Mutex<Spares>,
}

impl Lane {
    /// Loads the kernels into `context`, which is on `device`.
    pub fn open(device: Device, context: Context) -> Result<Self> {
        let _current = context.enter()?;
        let module = Module::load(PTX)?;
        Ok(Self {
            device,
            context,
            node: device.numa_node(),
            fingerprint: module.function(c"gpunap_fingerprint")?,
            copy: module.function(c"gpunap_copy")?,
            blocks: 2 * device.attribute(attribute::MULTIPROCESSORS)?.max(1) as usize,
            module: ManuallyDrop::new(module),
            spares: Mutex::default(),
        })
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its context.
    pub fn context(&self) -> Context {
        self.context
    }

    pub(crate) fn enter(&self) -> Result<Current> {
        Ok(self.context.enter()?)
    }

    /// Needs the context current, now and when the result is dropped.
    pub(crate) fn staging(&self, len: usize) -> Result<Staging> {
        let region = Region::map(len, 0, None, self.node)?;
        region.populate()?;
        // SAFETY: a Staging drops its pin before its region.
        Ok(Staging { pin: Some(unsafe { Pinned::new(region.start(), len) }?), region: ManuallyDrop::new(region), len })
    }

    /// [`Self::staging`] of at least `len` bytes, which may hold what an earlier transfer has left.
    pub(crate) fn scratch(&self, len: usize) -> Result<Staging> {
        let len = len.next_power_of_two().max(4096);
        let spare = self.spares().pinned.extract_if(.., |spare| spare.len == len).next();
        spare.map_or_else(|| self.staging(len), Ok)
    }

    /// Keeps [`Self::scratch`] that the GPU has finished with for the next transfer.
    pub(crate) fn put_by(&self, scratch: Staging) {
        self.spares().pinned.push(scratch);
    }

    fn spares(&self) -> MutexGuard<'_, Spares> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let _current = self.context.enter();
        *self.spares() = Spares::default();
        // SAFETY: dropped once, here, where its context is current.
        unsafe { ManuallyDrop::drop(&mut self.module) };
    }
}

/// Fingerprints chunks under one key. Only the key lies on the GPU: the kernel reads its list from host memory and
/// writes its results there, so they never queue behind bulk copies. Needs the lane's context current.
pub(crate) struct Scanner<'a> {
    stream: Stream,
    lane: &'a Lane,
    key: &'a Key,
    key_words: DeviceBuffer,
    /// A group's addresses, then its results.
    memory: Staging,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(lane: &'a Lane, key: &'a Key) -> Result<Self> {
        let bytes: Vec<u8> = key.words().iter().flat_map(|word| word.to_le_bytes()).collect();
        let spare = lane.spares().keys.pop();
        let key_words = spare.map_or_else(|| DeviceBuffer::new(bytes.len() as u64), Ok)?;
        key_words.write(0, &bytes)?;
        Ok(Self { stream: Stream::new()?, lane, key, key_words, memory: lane.scratch(GROUP * (8 + 32))? })
    }

    /// Leaves its memory to the lane's next scanner. Only if no scan has failed, since that might still be running.
    pub(crate) fn put_by(self) {
        self.lane.put_by(self.memory);
        self.lane.spares().keys.push(self.key_words);
    }

    /// The fingerprints of the chunks at up to a group of addresses.
    pub(crate) fn scan(
        &mut self,
        addresses: impl Iterator<Item = u64>,
        account: &mut Transfer,
    ) -> Result<Vec<Fingerprint>> {
        let started = Instant::now();
        let list = self.memory.start().cast::<u64>();
        let mut count = 0;
        for address in addresses.take(GROUP) {
            // SAFETY: the list holds a group, and no launch is reading it.
            unsafe { list.add(count).write(address) };
            count += 1;
        }
        if count == 0 {
            return Ok(Vec::new());
        }
        // SAFETY: the results follow the list in the same pinned memory, and are read only after the launch has ended.
        // If the wait fails, the caller drops the scanner, whose stream goes before its memory.
        let sums = unsafe {
            let results = list.add(GROUP).cast::<[u64; 4]>();
            let args = [list as u64, count as u64, self.key_words.address(), results as u64];
            self.stream.launch(self.lane.fingerprint, count.min(self.lane.blocks) as u32, THREADS, args)?;
            self.stream.synchronize()?;
            std::slice::from_raw_parts(results, count)
        };
        let prints = sums.iter().map(|&sums| self.key.finish(sums)).collect();
        account.scanned_bytes += count as u64 * CHUNK;
        account.scan_seconds += started.elapsed().as_secs_f64();
        Ok(prints)
    }
}

//! One GPU, ready to fingerprint, compress and copy.

use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpunap_driver::{Context, Current, Device, DeviceBuffer, Function, Module, Pinned, attribute};
use gpunap_kernels::{COMPRESS_PTX, PTX};
use gpunap_os::region::Region;

use crate::Result;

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
pub(crate) struct Spares {
    pinned: Vec<Staging>,
    pub(crate) keys: Vec<DeviceBuffer>,
}

/// The kernels, loaded into a context that must outlive this.
pub struct GpuCopier {
    device: Device,
    context: Context,
    node: Option<u32>,
    modules: Vec<Module>,
    pub(crate) fingerprint: Function,
    pub(crate) copy: Function,
    /// Without it, saves are raw.
    pub(crate) compress: Option<Function>,
    pub(crate) decompress: Function,
    pub(crate) multiprocessors: usize,
    spares: Mutex<Spares>,
}

impl GpuCopier {
    /// Loads the kernels into `context`, which is on `device`.
    pub fn open(device: Device, context: Context) -> Result<Self> {
        let (mut copier, _current) = (Self::open_for_loading(device, context)?, context.enter()?);
        let module = Module::load(COMPRESS_PTX)?;
        copier.compress = Some(module.function(c"gpunap_compress")?);
        copier.modules.push(module);
        Ok(copier)
    }

    /// The same without the kernel that compresses, which is slow to load unless the driver has it in its cache.
    pub fn open_for_loading(device: Device, context: Context) -> Result<Self> {
        let _current = context.enter()?;
        let module = Module::load(PTX)?;
        Ok(Self {
            device,
            context,
            node: device.numa_node(),
            fingerprint: module.function(c"gpunap_fingerprint")?,
            copy: module.function(c"gpunap_copy")?,
            compress: None,
            decompress: module.function(c"gpunap_decompress")?,
            multiprocessors: device.attribute(attribute::MULTIPROCESSORS)?.max(1) as usize,
            modules: vec![module],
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

    pub(crate) fn spares(&self) -> MutexGuard<'_, Spares> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for GpuCopier {
    fn drop(&mut self) {
        let _current = self.context.enter();
        *self.spares() = Spares::default();
        self.modules.clear();
    }
}

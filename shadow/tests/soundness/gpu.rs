//! Runs a case on a GPU, and finds what it wrote by comparing bytes.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use gpunap_driver::sys::{self, Handle};
use gpunap_driver::{Current, Device, DeviceBuffer, Primary, Result, attribute};
use gpunap_ptxrun::Kernel;

use crate::case::{ARENA, CHUNK, Case};
use crate::ranges::Ranges;

/// Laid on both sides of every buffer, and compared like its contents.
const MARGIN: [u8; 4096] = [0xa5; 4096];

pub struct Gpu {
    arena: DeviceBuffer,
    module: Handle,
    current: Current,
    _primary: Primary,
    pub name: String,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        gpunap_driver::load(None).expect("this test needs the CUDA driver");
        gpunap_driver::init()?;
        let device = Device(0);
        let capability = [attribute::CAPABILITY_MAJOR, attribute::CAPABILITY_MINOR].map(|it| device.attribute(it));
        assert_eq!(capability, [Ok(9), Ok(0)], "Triton's part of the corpus runs only on compute capability 9.0");
        let primary = Primary::retain(device)?;
        let current = primary.context().enter()?;
        let arena = DeviceBuffer::new(ARENA as u64)?;
        Ok(Self { arena, module: 0, current, _primary: primary, name: device.name()? })
    }

    /// The base for [`Case::new`].
    pub fn base(&self) -> u64 {
        self.arena.address().next_multiple_of(CHUNK as u64)
    }

    /// Loads the module that later launches use. It lasts as long as the context.
    pub fn load(&mut self, ptx: &str) -> Result<()> {
        let ptx = CString::new(ptx).unwrap();
        // SAFETY: the place is valid, and the image is a C string.
        unsafe { sys::cuModuleLoadData(&mut self.module, ptx.as_ptr().cast()) }
    }

    /// The bytes in and around the case's buffers that the launch changed.
    pub fn changed(&self, kernel: &Kernel, case: &Case) -> Result<Ranges> {
        let windows = case.buffers.iter().map(|it| (it.address - MARGIN.len() as u64, [&MARGIN, &*it.bytes, &MARGIN]));
        let windows: Vec<_> = windows.map(|(address, parts)| (address, parts.concat())).collect();
        for (address, before) in &windows {
            // SAFETY: `before` is readable for its length, and the driver checks the device range.
            unsafe { sys::cuMemcpyHtoD_v2(*address, before.as_ptr().cast(), before.len() as u64) }?;
        }
        self.launch(kernel, case)?;
        let mut changed = Vec::new();
        for (address, before) in &windows {
            let mut after = vec![0u8; before.len()];
            // SAFETY: `after` is writable for its length, and the driver checks the device range.
            unsafe { sys::cuMemcpyDtoH_v2(after.as_mut_ptr().cast(), *address, after.len() as u64) }?;
            let lines = before.chunks(256).zip(after.chunks(256)).zip((*address..).step_by(256));
            for ((before, after), start) in lines.filter(|((before, after), _)| before != after) {
                let bytes = before.iter().zip(after).zip(start..);
                changed.extend(bytes.filter(|((before, after), _)| before != after).map(|(_, at)| at..at + 1));
            }
        }
        Ok(changed.into_iter().collect())
    }

    fn launch(&self, kernel: &Kernel, case: &Case) -> Result<()> {
        let (name, mut function) = (CString::new(kernel.name()).unwrap(), 0);
        // SAFETY: the place is valid, the module is loaded, and the name is a C string.
        unsafe { sys::cuModuleGetFunction(&mut function, self.module, name.as_ptr()) }?;
        let mut block = case.params(kernel);
        let start = block.as_mut_ptr();
        let mut params: Vec<*mut c_void> =
            kernel.params().iter().map(|it| start.wrapping_add(it.offset).cast()).collect();
        let ([gx, gy, gz], [bx, by, bz]) = (case.grid, case.block);
        // SAFETY: there is a pointer into `block` for each parameter, and the kernel reaches device memory only.
        unsafe {
            sys::cuLaunchKernel(function, gx, gy, gz, bx, by, bz, case.shared, 0, params.as_mut_ptr(), null_mut())
        }?;
        self.current.synchronize()
    }
}

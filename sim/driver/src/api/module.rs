//! Loading kernels, asking about them and launching them.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use gpunap_ptxrun::Module as Program;

use crate::abi::{In, Out, entry_points};
use crate::context::Context;
use crate::error::{FILE_NOT_FOUND, INVALID_HANDLE, INVALID_VALUE, Result, ensure, valid};
use crate::image;
use crate::module::{FUNCTIONS, Function, LIBRARIES, Launch, MODULES, Module, unload_library};
use crate::stream::Stream;
use crate::table::Handle;
use crate::work::Work;

fn from_memory(image: &In<u8>) -> Result<Program> {
    image::parse(&image::read(image)?)
}

fn from_file(path: &In<u8>) -> Result<Program> {
    image::parse(&std::fs::read(OsStr::from_bytes(path.text()?)).map_err(|_| FILE_NOT_FOUND)?)
}

fn load(out: &Out<Handle>, program: impl FnOnce() -> Result<Program>) -> Result {
    out.set_with(|| Module::load(Context::current()?, program()?, 0))
}

fn variable(module: Handle, name: &In<u8>, address: &Out<u64>, size: &Out<usize>) -> Result {
    let found = MODULES.get(module)?.variable(name.text()?)?;
    address.set_optional(found.0);
    size.set_optional(found.1);
    Ok(())
}

/// The start of `CUlaunchConfig`. Its attributes are ignored.
#[repr(C)]
struct Configuration {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: Handle,
}

/// Packs a launch's parameters from an array of pointers to them, or takes the buffer that `extra` names.
pub(super) fn pack(function: &Function, pointers: &In<In<u8>>, extra: &In<usize>) -> Result<Vec<u8>> {
    const END: usize = 0;
    const BUFFER: usize = 1;
    const BUFFER_SIZE: usize = 2;
    let mut packed = vec![0; function.kernel.params_size()];
    if extra.is_null() {
        for (index, parameter) in function.kernel.params().iter().enumerate() {
            packed[parameter.offset..][..parameter.size].copy_from_slice(pointers.at(index)?.bytes(parameter.size)?);
        }
        return Ok(packed);
    }
    valid(pointers.is_null())?;
    let (mut buffer, mut size) = (None, 0);
    for index in (0..).step_by(2) {
        match extra.at(index)? {
            END => break,
            BUFFER => buffer = Some(extra.cast::<In<u8>>().at(index + 1)?),
            BUFFER_SIZE => size = extra.cast::<In<usize>>().at(index + 1)?.get()?,
            _ => return Err(INVALID_VALUE),
        }
    }
    valid(size >= packed.len())?;
    if packed.is_empty() { Ok(packed) } else { Ok(buffer.ok_or(INVALID_VALUE)?.bytes(packed.len())?.to_vec()) }
}

fn launch(function: Handle, configuration: Configuration, pointers: &In<In<u8>>, extra: &In<usize>) -> Result {
    let Configuration { grid, block, shared, stream } = configuration;
    let (stream, mut function) = (Stream::get(stream)?, FUNCTIONS.get(function)?);
    if function.context.is_none() {
        function = FUNCTIONS.get(function.instance(&stream.context)?)?;
    } else {
        ensure(function.context == Some(Context::current()?.id), INVALID_HANDLE)?;
    }
    ensure(function.context == Some(stream.context.id), INVALID_HANDLE)?;
    let within = |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
    valid(within(grid, [i32::MAX as u32, 65_535, 65_535]) && within(block, [1024, 1024, 64]))?;
    valid(block.iter().product::<u32>() <= 1024 && shared <= 227 << 10)?;
    let parameters = pack(&function, pointers, extra)?;
    stream.submit(Work::Kernel(Launch { function, grid, block, shared, parameters }))
}

entry_points! {
    EXPORTS: Gated;

    fn cuModuleLoad @ 2000: (out: Out<Handle>, path: In<u8>) {
        load(&out, || from_file(&path))
    }

    fn cuModuleLoadData @ 2000 | cuModuleLoadFatBinary @ 2000: (out: Out<Handle>, image: In<u8>) {
        load(&out, || from_memory(&image))
    }

    fn cuModuleLoadDataEx @ 2010: (out: Out<Handle>, image: In<u8>, _count: u32, _options: usize, _values: usize) {
        load(&out, || from_memory(&image))
    }

    fn cuModuleUnload @ 2000: (module: Handle) {
        Context::current()?;
        Module::unload(module)
    }

    fn cuModuleGetFunction @ 2000: (out: Out<Handle>, module: Handle, name: In<u8>) {
        Context::current()?;
        out.set(Function::in_module(module, name.text()?)?)
    }

    fn cuModuleGetGlobal_v2 @ 3020: (address: Out<u64>, size: Out<usize>, module: Handle, name: In<u8>) {
        Context::current()?;
        variable(module, &name, &address, &size)
    }

    // The options, which follow these arguments, are ignored.
    fn cuLibraryLoadData @ 12000: (out: Out<Handle>, image: In<u8>) {
        out.set_with(|| Ok(LIBRARIES.add(from_memory(&image)?)))
    }

    fn cuLibraryLoadFromFile @ 12000: (out: Out<Handle>, path: In<u8>) {
        out.set_with(|| Ok(LIBRARIES.add(from_file(&path)?)))
    }

    fn cuLibraryUnload @ 12000: (library: Handle) {
        unload_library(library)
    }

    fn cuLibraryGetKernel @ 12000: (out: Out<Handle>, library: Handle, name: In<u8>) {
        out.set(Function::in_library(library, name.text()?)?)
    }

    fn cuLibraryGetModule @ 12000: (out: Out<Handle>, library: Handle) {
        LIBRARIES.get(library)?;
        out.set(Module::of_library(library, &Context::current()?)?)
    }

    fn cuLibraryGetGlobal @ 12000: (address: Out<u64>, size: Out<usize>, library: Handle, name: In<u8>) {
        LIBRARIES.get(library)?;
        variable(Module::of_library(library, &Context::current()?)?, &name, &address, &size)
    }

    fn cuKernelGetFunction @ 12000: (out: Out<Handle>, kernel: Handle) {
        out.set(FUNCTIONS.get(kernel)?.instance(&Context::current()?)?)
    }

    fn cuKernelGetLibrary @ 12050: (out: Out<Handle>, kernel: Handle) {
        let parent = FUNCTIONS.get(kernel)?.parent;
        LIBRARIES.get(parent).and_then(|_| out.set(parent))
    }

    fn cuFuncGetModule @ 11000: (out: Out<Handle>, function: Handle) {
        let parent = FUNCTIONS.get(function)?.parent;
        MODULES.get(parent).and_then(|_| out.set(parent))
    }

    fn cuFuncGetName @ 12030 | cuKernelGetName @ 12030: (out: Out<*const c_char>, function: Handle) {
        out.set(FUNCTIONS.get(function)?.name.as_ptr())
    }

    fn cuFuncGetParamInfo @ 12040 | cuKernelGetParamInfo @ 12040:
        (function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        let parameter = *FUNCTIONS.get(function)?.kernel.params().get(index).ok_or(INVALID_VALUE)?;
        size.set_optional(parameter.size);
        offset.set(parameter.offset)
    }

    // Attributes tune a real GPU; here they are only checked.
    fn cuFuncSetAttribute @ 9000: (function: Handle, attribute: u32, _value: i32) {
        FUNCTIONS.get(function)?;
        valid(matches!(attribute, 8 | 9 | 11..=15))
    }

    fn cuLaunchKernel @ 4000 | cuLaunchKernel_ptsz @ 7000: (
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: Handle, pointers: In<In<u8>>, extra: In<usize>
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        launch(function, Configuration { grid, block, shared, stream }, &pointers, &extra)
    }

    fn cuLaunchKernelEx @ 11060 | cuLaunchKernelEx_ptsz @ 11060:
        (configuration: In<Configuration>, function: Handle, pointers: In<In<u8>>, extra: In<usize>) {
        launch(function, configuration.get()?, &pointers, &extra)
    }
}

//! Modules, libraries, their kernels, and launches.

use std::ffi::CString;
use std::sync::{Arc, Mutex};

use gpunap_kernels::Twin;
use gpunap_ptxrun::{self as ptx, Module as Program};

use crate::block::Block;
use crate::context::Context;
use crate::error::{ILLEGAL_ADDRESS, INVALID_VALUE, LAUNCH_FAILED, NOT_FOUND, NOT_SUPPORTED, Result};
use crate::space::{Kind, footprint, space};
use crate::stream;
use crate::table::{Handle, Table, lock};
use crate::view::Memory;

/// A program loaded into one context.
pub struct Module {
    pub context: Arc<Context>,
    pub program: Program,
    /// The library that it is an instance of, or null.
    library: Handle,
}

/// A `CUfunction`, whose parent is a module, or a `CUkernel`, whose parent is a library.
pub struct Function {
    pub name: CString,
    pub parent: Handle,
    /// The id of a `CUfunction`'s context.
    pub context: Option<u64>,
    pub kernel: ptx::Kernel,
    twin: Option<Twin>,
}

pub static MODULES: Table<Module> = Table::new();
pub static LIBRARIES: Table<Program> = Table::new();
pub static FUNCTIONS: Table<Function> = Table::new();

impl Module {
    pub fn load(context: Arc<Context>, program: Program, library: Handle) -> Result<Handle> {
        let mut module = Self { context, program, library };
        for variable in module.program.variables().to_vec() {
            let address = module.allocate(&variable).inspect_err(|_| module.free_variables())?;
            module.program.place(&variable.name, address);
        }
        Ok(MODULES.add(module))
    }

    fn allocate(&self, variable: &ptx::Variable) -> Result<u64> {
        let len = variable.size.max(1);
        let block = Block::new(self.context.device, footprint(len as u64)?.1)?;
        let pin = block.pin();
        // SAFETY: the block is new, pinned and at least `len` bytes long.
        let bytes = unsafe { std::slice::from_raw_parts_mut(pin.bytes(0, len as u64), len) };
        bytes.fill(0);
        bytes.iter_mut().zip(&variable.initial).for_each(|(byte, initial)| *byte = *initial);
        space().place(len as u64, Some(self.context.clone()), Kind::Variable(block))
    }

    fn free_variables(&self) {
        self.program.variables().iter().filter_map(|variable| variable.address).for_each(|at| space().remove(at));
    }

    pub fn unload(handle: Handle) -> Result {
        let _ = stream::synchronize(&MODULES.get(handle)?.context, 0);
        MODULES.remove(handle)?.free_variables();
        FUNCTIONS.retain(|function| function.parent != handle);
        Ok(())
    }

    /// The instance of a library in a context, loaded on first use.
    pub fn of_library(library: Handle, context: &Arc<Context>) -> Result<Handle> {
        static LOADING: Mutex<()> = Mutex::new(());
        let _loading = lock(&LOADING);
        match MODULES.handles(|module| module.library == library && module.context.id == context.id).first() {
            Some(&module) => Ok(module),
            None => Self::load(context.clone(), Program::clone(&*LIBRARIES.get(library)?), library),
        }
    }

    /// The address and size of a variable.
    pub fn variable(&self, name: &[u8]) -> Result<(u64, usize)> {
        let variable = self.program.variables().iter().find(|variable| variable.name.as_bytes() == name);
        variable.and_then(|variable| Some((variable.address?, variable.size))).ok_or(NOT_FOUND)
    }
}

pub fn unload_library(library: Handle) -> Result {
    LIBRARIES.remove(library)?;
    FUNCTIONS.retain(|function| function.parent != library);
    MODULES.handles(|module| module.library == library).into_iter().try_for_each(Module::unload)
}

impl Function {
    pub fn in_module(handle: Handle, name: &[u8]) -> Result<Handle> {
        let module = MODULES.get(handle)?;
        Self::find(handle, &module.program, Some(module.context.id), name)
    }

    pub fn in_library(handle: Handle, name: &[u8]) -> Result<Handle> {
        Self::find(handle, &*LIBRARIES.get(handle)?, None, name)
    }

    fn find(parent: Handle, program: &Program, context: Option<u64>, name: &[u8]) -> Result<Handle> {
        let kernel = str::from_utf8(name).ok().and_then(|name| program.kernel(name)).ok_or(NOT_FOUND)?;
        let owned = CString::new(name).map_err(|_| INVALID_VALUE)?;
        let twin = gpunap_kernels::twin(kernel.name());
        let wanted = |function: &Self| function.parent == parent && function.name.as_bytes() == name;
        Ok(FUNCTIONS.find_or_add(wanted, || Self { name: owned, parent, context, kernel, twin }))
    }

    /// The `CUfunction` for a `CUkernel` in a context.
    pub fn instance(&self, context: &Arc<Context>) -> Result<Handle> {
        Self::in_module(Module::of_library(self.parent, context)?, self.name.as_bytes())
    }
}

/// Drops the modules of a context that has ended.
pub fn forget_context(id: u64) {
    MODULES.retain(|module| module.context.id != id);
    FUNCTIONS.retain(|function| function.context != Some(id));
}

#[derive(Clone)]
pub struct Launch {
    pub function: Arc<Function>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    /// The packed parameters.
    pub parameters: Vec<u8>,
}

impl Launch {
    pub fn run(&self, mut memory: &Memory) -> Result {
        if let Some(twin) = self.function.twin {
            let words: Vec<_> = self.parameters.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
            // SAFETY: `memory` keeps all that it resolves alive until it is dropped.
            let outcome = unsafe { twin(&words, &|address, len, write| memory.resolve(address, len, write)) };
            return outcome.map_err(|_| ILLEGAL_ADDRESS);
        }
        let outcome = self.function.kernel.launch(self.grid, self.block, self.shared, &self.parameters, &mut memory);
        outcome.map_err(|error| match error {
            ptx::Error::Fault { .. } => ILLEGAL_ADDRESS,
            ptx::Error::Unsupported { .. } => NOT_SUPPORTED,
            _ => LAUNCH_FAILED,
        })
    }
}

impl ptx::Memory for &Memory<'_> {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> std::result::Result<(), ptx::Fault> {
        self.note_read(address).map_err(|_| ptx::Fault)?;
        let source = self.resolve(address, bytes.len(), false).ok_or(ptx::Fault)?;
        // SAFETY: `resolve` vouches for this many bytes, which are not the interpreter's own.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> std::result::Result<(), ptx::Fault> {
        let target = self.resolve(address, bytes.len(), true).ok_or(ptx::Fault)?;
        // SAFETY: `resolve` vouches for this many bytes, which are not the interpreter's own.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

//! A concrete PTX interpreter: it runs a kernel thread by thread on the CPU.
//!
//! It is the oracle that shadow execution is tested against, so it shares no code with `gpunap-shadow`, and it is
//! how the simulated driver runs kernels. An instruction that it does not know is an error when a thread reaches it.
//!
//! Blocks run one after another, and the threads of a block take turns, so a kernel whose blocks wait for later
//! blocks never ends. Approximate instructions (`ex2.approx` and so on) give the precise result, which a GPU may miss
//! in the last bits. Single-precision arithmetic with directed rounding goes through double precision.
//!
//! ```
//! use gpunap_ptxrun::{Module, Region};
//!
//! let module = Module::parse(
//!     ".version 8.0 .target sm_70 .address_size 64
//!      .entry count(.param .u64 out) {
//!          .reg .b64 p;
//!          ld.param.u64 p, [out];
//!          red.global.add.u32 [p], 1;
//!      }",
//! )?;
//! let mut memory = Region { base: 0x1000, bytes: vec![0; 4] };
//! let kernel = module.kernel("count").unwrap();
//! kernel.launch([2, 1, 1], [8, 4, 1], 0, &0x1000u64.to_le_bytes(), &mut memory)?;
//! assert_eq!(memory.bytes, [64, 0, 0, 0]);
//! # Ok::<(), gpunap_ptxrun::Error>(())
//! ```
#![forbid(unsafe_code)]

mod block;
mod decode;
mod error;
mod float;
mod int;
mod ir;
mod lex;
mod matrix;
mod memory;
mod names;
mod operand;
mod parse;
mod strict;
mod thread;
mod warp;

use std::sync::Arc;

pub use error::Error;
pub use memory::{Fault, Memory, Region};

/// A parsed and decoded PTX module. Cloning it is cheap.
#[derive(Debug, Clone)]
pub struct Module {
    program: Arc<ir::Program>,
}

/// Where a kernel parameter lies in the packed parameter block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Param {
    /// Bytes from the start of the block.
    pub offset: usize,
    /// Size in bytes.
    pub size: usize,
}

/// A `.global` or `.const` variable of a module.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Variable {
    /// Its name in the PTX.
    pub name: String,
    /// Size in bytes.
    pub size: usize,
    /// Its first bytes when the module is loaded; the rest are zero.
    pub initial: Vec<u8>,
    /// Where [`Module::place`] put it.
    pub address: Option<u64>,
}

impl Module {
    /// Parses and decodes PTX text.
    pub fn parse(text: &str) -> Result<Self, Error> {
        Ok(Self { program: Arc::new(parse::module(text)?) })
    }

    /// The kernel of this name.
    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        self.kernels().find(|kernel| kernel.name() == name)
    }

    /// All kernels, in the order of their first declaration.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        let functions = self.program.functions.iter().enumerate();
        functions
            .filter(|(_, function)| function.is_kernel && function.is_defined)
            .map(|(index, _)| Kernel { program: Arc::clone(&self.program), index })
    }

    /// The module's `.global` and `.const` variables. Until one is placed, kernels can only read its initial value.
    pub fn variables(&self) -> &[Variable] {
        &self.program.variables
    }

    /// Puts a variable at `address` in global memory, for kernels looked up from now on. The caller stores the
    /// initial value there. Returns whether the module has such a variable.
    pub fn place(&mut self, name: &str, address: u64) -> bool {
        let found = Arc::make_mut(&mut self.program).variables.iter_mut().find(|variable| variable.name == name);
        found.map(|variable| variable.address = Some(address)).is_some()
    }
}

/// One kernel. It keeps its module alive.
#[derive(Debug, Clone)]
pub struct Kernel {
    program: Arc<ir::Program>,
    index: usize,
}

impl Kernel {
    fn function(&self) -> &ir::Function {
        &self.program.functions[self.index]
    }

    /// Its name in the PTX.
    pub fn name(&self) -> &str {
        &self.function().name
    }

    /// Its parameters, in order.
    pub fn params(&self) -> &[Param] {
        &self.function().params
    }

    /// Size of the packed parameter block.
    pub fn params_size(&self) -> usize {
        self.params().last().map_or(0, |param| param.offset + param.size)
    }

    /// Runs the kernel to its end. `params` is the packed parameter block. After an error, what was written stays.
    pub fn launch(
        &self,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_shared: u32,
        params: &[u8],
        memory: &mut dyn Memory,
    ) -> Result<(), Error> {
        self.run([grid, block], dynamic_shared, params, memory, None)
    }

    /// [`Self::launch`] in one dimension, for a kernel whose threads meet only at barriers of the whole block. Warps and
    /// lanes take turns in orders that follow from `seed`, and each block finds garbage in shared memory. It is an
    /// error if threads race for shared memory, or if any misses a barrier or a warp operation that the others are at.
    pub fn launch_strictly(
        &self,
        blocks: u32,
        threads: u32,
        params: &[u8],
        memory: &mut dyn Memory,
        seed: u64,
    ) -> Result<(), Error> {
        let strict = strict::Strict::new(seed, self.program.static_shared);
        self.run([[blocks, 1, 1], [threads, 1, 1]], 0, params, memory, Some(strict))
    }

    fn run(
        &self,
        [grid, block]: [[u32; 3]; 2],
        dynamic_shared: u32,
        params: &[u8],
        memory: &mut dyn Memory,
        strict: Option<strict::Strict>,
    ) -> Result<(), Error> {
        let threads = block.iter().map(|&n| u128::from(n)).product::<u128>();
        if grid.contains(&0) || !(1..=1024).contains(&threads) {
            return Err(Error::Launch(format!("grid {grid:?} with block {block:?} is empty or over 1024 threads")));
        }
        if let Some(required) = self.function().required_block.filter(|&required| required != block) {
            return Err(Error::Launch(format!("the kernel requires block {required:?}, not {block:?}")));
        }
        if dynamic_shared > 227 << 10 {
            return Err(Error::Launch(format!("{dynamic_shared} bytes of shared memory are over the 227 KiB limit")));
        }
        if params.len() < self.params_size() {
            return Err(Error::Launch(format!("{} bytes of parameters, not {}", params.len(), self.params_size())));
        }
        let shared = vec![0; self.program.static_shared + dynamic_shared as usize];
        let spaces = memory::Spaces { variables: &self.program.variables, params, shared, global: memory };
        let mut launch =
            thread::Launch { program: &self.program, grid, block, ctaid: [0; 3], dynamic_shared, spaces, strict };
        block::run_grid(&mut launch, self.index)
    }
}

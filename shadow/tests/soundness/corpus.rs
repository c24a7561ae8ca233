//! The corpus: each kernel with its PTX and its generator. The sources are in `../corpus`.

use gpunap_ptxrun::{Kernel, Module};

use crate::case::Case;
use crate::{cuda, triton};

/// What a prediction owes a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// In the source, addresses are affine in thread numbers and loop counters, and each guard bounds one index by
    /// arguments. The prediction must be proved, and tight.
    Affine,
    /// If the prediction is proved, it must be right.
    General,
}

/// Sets the dimensions and buffers of a valid launch, and returns its arguments.
pub type Generator = fn(&mut Case) -> Vec<i64>;
pub type Entry = (&'static str, Class, Generator);

/// One PTX file.
pub struct Source {
    pub ptx: &'static str,
    pub subjects: Vec<Subject>,
}

pub struct Subject {
    pub kernel: Kernel,
    pub class: Class,
    generator: Generator,
    /// The dynamic shared memory that a Triton kernel needs.
    triton_shared: Option<u32>,
}

impl Subject {
    pub fn case(&self, seed: u64, base: u64) -> Case {
        let mut case = Case::new(self.kernel.name(), seed, base);
        if let Some(shared) = self.triton_shared {
            (case.block[0], case.shared) = (128, shared);
        }
        case.args = (self.generator)(&mut case);
        case
    }
}

fn source(ptx: &'static str, entries: &[Entry]) -> Source {
    let header = ptx.lines().next().and_then(|line| line.strip_prefix("// Dynamic shared memory: "));
    let triton_shared = header.map(|bytes| bytes.parse().unwrap());
    let module = Module::parse(ptx).unwrap();
    let subjects = module.kernels().map(|kernel| {
        let entry = entries.iter().find(|(name, ..)| *name == kernel.name());
        let &(_, class, generator) = entry.unwrap_or_else(|| panic!("{} has no generator", kernel.name()));
        Subject { kernel, class, generator, triton_shared }
    });
    Source { ptx, subjects: subjects.collect() }
}

pub fn sources() -> Vec<Source> {
    macro_rules! files {
        ($folder:literal: $($name:ident => $entries:expr),*) => {
            [$(source(include_str!(concat!("../corpus/", $folder, "/", stringify!($name), ".ptx")), $entries)),*]
        };
        ($folder:literal, $entries:expr, $($name:ident)*) => { files!($folder: $($name => $entries),*) };
    }
    let cuda = files!("cuda":
        indexing => cuda::INDEXING, loops => cuda::LOOPS, cooperative => cuda::COOPERATIVE, calls => cuda::CALLS,
        irregular => crate::irregular::KERNELS);
    let triton = files!("triton", triton::KERNELS,
        add atomic_columns block_pointer cache_write embedding matmul_f16 matmul_f32 persistent rotate_heads row_norm
        row_softmax running_sum silu_bf16 strided_fill tile_fill tile_transpose unflatten);
    cuda.into_iter().chain(triton).collect()
}

//! The exported entry points, with the signatures of `cuda.h`.

mod checkpoint;
mod context;
mod copy;
mod device;
mod driver;
mod graph;
mod memory;
mod module;
mod node;
mod pointer;
mod pool;
mod stream;
mod vmm;

pub use vmm::Properties;

const EXPORTS: &[&[crate::abi::Export]] = &[
    checkpoint::EXPORTS,
    context::EXPORTS,
    copy::EXPORTS,
    device::EXPORTS,
    driver::EXPORTS,
    graph::EXPORTS,
    memory::EXPORTS,
    module::EXPORTS,
    node::EXPORTS,
    pointer::EXPORTS,
    pool::EXPORTS,
    stream::EXPORTS,
    vmm::EXPORTS,
];

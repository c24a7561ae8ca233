//! The exported entry points, with the signatures of `cuda.h`.

mod checkpoint;
mod context;
mod copy;
mod device;
mod driver;
mod event;
mod graph;
mod green;
mod memory;
mod module;
mod multicast;
mod node;
mod pointer;
mod pool;
mod rdma;
mod stream;
mod vmm;

const EXPORTS: &[&[crate::abi::Export]] = &[
    checkpoint::EXPORTS,
    context::EXPORTS,
    copy::EXPORTS,
    device::EXPORTS,
    driver::EXPORTS,
    event::EXPORTS,
    graph::EXPORTS,
    green::EXPORTS,
    memory::EXPORTS,
    module::EXPORTS,
    multicast::EXPORTS,
    node::EXPORTS,
    pointer::EXPORTS,
    pool::EXPORTS,
    rdma::EXPORTS,
    stream::EXPORTS,
    vmm::EXPORTS,
];

//! Real dumps and restores of small Python jobs. They need root and a CRIU in `GPUNAP_CRIU` or on `PATH`.

mod failures;
mod harness;
mod logs;
mod memory;
mod nccl;
mod pids;
mod shared;
mod sockets;
mod streams;
mod terminal;

//! Real dumps and restores of small Python jobs. They need root and a CRIU in `GPUNAP_CRIU` or on `PATH`.

mod checkpoints;
mod databases;
mod failures;
mod harness;
mod inputs;
mod logs;
mod memory;
mod nccl;
mod others;
mod outputs;
mod pids;
mod shared;
mod sockets;
mod state;
mod streams;
mod terminal;

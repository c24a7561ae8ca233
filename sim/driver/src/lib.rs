//! A simulated CUDA driver: a `libcuda.so.1` that needs no GPU and is as strict as the real one.
//!
//! `api` holds the entry points, which check arguments and call the model in the other modules.
//! `docs/simulator.md` describes the behaviour.

mod abi;
mod account;
mod api;
mod block;
mod checkpoint;
mod context;
mod devices;
mod error;
mod image;
mod module;
mod multicast;
mod preemption;
mod process;
mod properties;
mod settings;
mod signal;
mod space;
mod stream;
mod table;
mod view;
mod work;

/// Exists only in the simulated driver, so that a program can tell it from a real one. Returns 1.
#[unsafe(no_mangle)]
pub extern "C" fn gpunap_simulated_driver() -> i32 {
    1
}

//! The CUDA driver, loaded at run time: raw calls in [`sys`], and owning handles on top of them.

mod checkpoint;
mod context;
mod device;
mod device_map;
mod error;
mod library;
mod memory;
#[cfg(feature = "nvml")]
pub mod nvml;
mod stream;
mod structures;
pub mod sys;
mod text;
mod vmm;

pub use checkpoint::{MIN_DRIVER, Process, ProcessState};
pub use context::{Context, Created, Current, Primary};
pub use device::{Device, Uuid, attribute, init, version};
pub use device_map::{complete_device_map, host_gpus};
pub use error::{Error, Result, code};
pub use library::{SONAME, is_simulated, load, set_resolver};
pub use memory::{DeviceBuffer, Flag, Pinned};
pub use stream::{Event, Function, Module, Stream};
pub use structures::{Access, Location, Properties};
pub use vmm::{Physical, Reservation, set_access, unmap};

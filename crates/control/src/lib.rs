//! Controls jobs that run under gpunap. The `gpunap` command is one front end of this library.
//!
//! ```no_run
//! use gpunap_control::{Installed, Job, Resume, Suspend};
//!
//! # fn main() -> gpunap_control::Result<()> {
//! let job = Job::new(&Installed::at("gpunap"), 4242)?;
//! println!("{}", job.suspend(&Suspend::default())?);
//! println!("{}", job.resume(&Resume::default())?);
//! # Ok(()) }
//! ```
//!
//! Every call that changes a job is one operation, which takes the same steps in the same order:
//!
//! | Step | Module | What it makes sure of |
//! |---|---|---|
//! | Guards | `guard`, `ranks` | The job is in the right state and whole, and would live through a driver restore |
//! | Deadline | `member`, `pause` | No wait for a process outlasts the timeout, unless the process makes progress |
//! | Neighbours | `neighbours`, `kept_open` | No restored job has work on the GPU while gpunap has |
//! | Room | `room` | The GPU has the memory, and no other command counts on it |
//! | Commit or rollback | `operation` | The job ends where it was to go, or where it was |
//!
//! For a job on several nodes, [`cluster`] offers the same steps one at a time, and a coordinator.
//!
//! Calls block, and may be made from any thread. Steps are logged as `tracing` events.

pub mod cluster;
mod detached;
pub mod fit;
mod group;
mod guard;
pub mod health;
mod host;
mod job;
pub mod keeper;
pub mod kept_open;
pub mod launch;
mod member;
pub mod names;
pub mod neighbours;
pub mod network;
mod notice;
mod operation;
mod pause;
mod ranks;
mod recognise;
mod report;
mod resume;
pub mod room;
mod saveable;
pub mod snapshot;
pub mod spill;
pub mod status;
pub mod steps;
mod suspend;
mod switch;

pub use gpunap_protocol::{Failure, Kind, Result};
pub use guard::Contexts;
pub use host::{Host, Installed, Measure};
pub use job::{DEFAULT_TIMEOUT, Job};
pub use report::{Report, merged, phases_line};
pub use resume::Resume;
pub use suspend::Suspend;
pub use switch::{Switch, Switched};

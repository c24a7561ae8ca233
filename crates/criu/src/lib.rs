//! Dumps and restores the CPU side of a process tree with CRIU 4.
//!
//! ```no_run
//! # fn main() -> gpunap_criu::Result<()> {
//! # let (pid, images, work) = (1234, "images".as_ref(), "work".as_ref());
//! let criu = gpunap_criu::Criu::find()?;
//! criu.check()?;
//! let tree = criu.dump(pid, images, work)?; // the job runs on
//! // ... after a crash or a reboot:
//! let mut job = criu.restore(images, work, &tree)?;
//! let _forwarding = job.forward_signals(&[])?;
//! let status = job.wait()?;
//! # Ok(()) }
//! ```
//!
//! CRIU is the program that `GPUNAP_CRIU` names, or `criu` on `PATH`, and needs root. On Linux 6.16 and later,
//! a job with TCP or UDP sockets needs CRIU 4.2. Its log is `dump.log` or `restore.log` in
//! the work directory; `GPUNAP_CRIU_VERBOSITY=4` makes it detailed.
//!
//! For the shortest stall, take [`Criu::dump`] in its three steps: [`Criu::prepare_dump`] before the stall,
//! [`PreparedDump::capture`] within it and [`Captured::write`] after it. In between, the job's memory is held in the
//! caller's, if that takes at most half of what is free. Otherwise CRIU writes it to the files within the stall.
//!
//! `docs/snapshots.md` says what a restored job finds, and what CRIU cannot save.

mod dump;
mod error;
mod files;
mod images;
mod io_uring;
mod logs;
mod namespace;
mod occupied;
mod pages;
mod present;
mod procfs;
mod proto;
mod restore;
mod restored;
mod save;
mod signals;
mod sockets;
mod spawn;
mod streams;
mod stuck;
mod survey;
mod terminals;
mod tool;
mod tree;
mod worker;

pub use dump::{Captured, PreparedDump};
pub use error::{Error, Result};
pub use io_uring::forbid_io_uring;
pub use procfs::{descendants, parent_of, process_tree};
pub use restore::{RESTORE_LOG, RESTORE_PID_FILE};
pub use restored::{Restored, RestoredProcess};
pub use signals::Forwarding;
pub use tool::Criu;
pub use tree::{Process, Tree};

/// A process or thread id.
pub type Pid = libc::pid_t;

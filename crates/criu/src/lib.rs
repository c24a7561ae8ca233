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
//! CRIU is the program that `GPUNAP_CRIU` names, or `criu` on `PATH`. Without root, the job must be in user, mount and
//! network namespaces of its user's, and is restored into [such a network](RestoreOptions::network). On Linux 6.16 and later,
//! a job with TCP or UDP sockets needs CRIU 4.2. After a failure its log is `dump.log` or `restore.log` in the work
//! directory; `GPUNAP_CRIU_VERBOSITY=4` makes it detailed.
//!
//! For the shortest stall, take [`Criu::dump`] in its three steps: [`Criu::prepare_dump`] before the stall,
//! [`PreparedDump::capture`] within it and [`Captured::write`] after it. In between, the job's memory is held in the
//! caller's, if that takes at most half of what is free. Otherwise CRIU writes it to the files within the stall.
//!
//! The job's own files are saved among the images, or in a [`FileSink`]. `docs/files.md` says what a restored job finds,
//! and what cannot be saved.

mod dump;
mod error;
mod explain;
mod files;
mod images;
mod inject;
mod io_uring;
mod kernel_files;
mod launch;
mod map_files;
mod namespace;
mod occupied;
mod pages;
mod present;
mod privileges;
mod proc;
mod proto;
mod resident;
mod restore;
mod restored;
mod rootless;
mod settings;
mod signals;
mod sockets;
mod spawn;
mod streams;
mod stuck;
mod survey;
mod system_v;
mod terminals;
mod tool;
mod tree;
mod watches;
mod worker;

pub use dump::{Captured, DEFAULT_FILE_BUDGET, DumpOptions, PreparedDump};
pub use error::{Error, Result};
pub use files::{FileSink, FileSource, REPLICA_MARK, Replica};
pub use io_uring::forbid_io_uring;
pub use launch::{RESTORE_LOG, RESTORE_PID_FILE};
pub use namespace::is_init;
pub use restore::RestoreOptions;
pub use restored::{Restored, RestoredProcess};
pub use signals::Forwarding;
pub use sockets::bound_ports;
pub use tool::Criu;
pub use tree::{Process, Tree, Uncovered};

/// A process or thread id.
pub type Pid = libc::pid_t;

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
//! # What a restored job finds
//!
//! | It had | After a restore |
//! |---|---|
//! | A log opened with `"w"` or `>` | The log as it was at the snapshot, so it ends as an undisturbed run's would. Later output moves to `NAME.after-snapshot`. A rotated log is copied back; one that is lost starts empty |
//! | A log opened with `"a"` or `>>` | The log as it is now, because others may write to it too. Repeated steps appear twice |
//! | A standard stream on a pipe, socket or terminal | The restoring command's stream |
//! | Standard output or error on a file | That file, unless the restoring command's stream is redirected to another file. Redirect to the same file with `>>`: the shell's `>` empties it first |
//! | Shared memory and semaphores in `/dev/shm`; open files that were deleted | Their contents at the snapshot |
//! | Files open or mapped under `/tmp`, `/run` or `$TMPDIR` | Recreated if gone. Up to 64 MiB each (16 MiB if open for writing) and 256 MiB in all are saved, Python's `site-packages` excepted |
//! | Pipes, Unix sockets and TCP connections within the job | The same, with the data that was under way |
//! | A connection to anything else | A connection that the other side has closed |
//! | Process and thread ids | The same. If one is taken, the job runs in a new pid namespace, where `ps` outside shows other numbers |
//! | The monotonic clock | It continues from the snapshot |
//!
//! # Limits
//!
//! - Programs, libraries and other open files must be unchanged. Closed files, files mapped for writing outside the
//!   directories above, and files updated in place there (databases) are not rolled back.
//! - The job's TCP ports and file locks must be free. A restore waits ten seconds for them.
//! - A job that still runs loses the paths of its Unix sockets and shared memory files to its restored copy.
//! - In a new pid namespace the job reads and writes the terminal and gets its signals, but cannot open `/dev/tty`.
//! - Only descendants of the root process are saved, so a daemon that detached itself is not.
//! - CRIU cannot save io_uring, which PyTorch's `TCPStore` and uvloop open through libuv. A job that is started under
//!   [`forbid_io_uring`] finds that the kernel has none. Otherwise `USE_LIBUV=0` covers `init_process_group` alone.
//! - Nor can it save RDMA or other device descriptors, a job under a debugger, or process 1 of a container (start the
//!   container with `--init`).

mod dump;
mod error;
mod files;
mod images;
mod io_uring;
mod logs;
mod namespace;
mod occupied;
mod pages;
mod procfs;
mod proto;
mod restore;
mod restored;
mod save;
mod signals;
mod sockets;
mod spawn;
mod streams;
mod survey;
mod terminals;
mod tool;
mod tree;
mod worker;

pub use dump::{Captured, PreparedDump};
pub use error::{Error, Result};
pub use io_uring::forbid_io_uring;
pub use procfs::{descendants, process_tree};
pub use restored::{Restored, RestoredProcess};
pub use signals::Forwarding;
pub use tool::Criu;
pub use tree::{Process, Tree};

/// A process or thread id.
pub type Pid = libc::pid_t;

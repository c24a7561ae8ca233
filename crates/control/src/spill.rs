//! Moving suspended jobs to disk when host memory runs short.

use std::path::{Path, PathBuf};

use gpunap_os::{files, memory, process};
use gpunap_protocol::job::{Report, Request, State, Status};
use gpunap_protocol::{Bytes, Kind, Result, socket};
use rustix::fs::Access;

use crate::host::Host;
use crate::job::{DEFAULT_TIMEOUT, Job};
use crate::member::Member;

/// Has suspended processes spill, the longest suspended first, until process `pid` can take `wanted` bytes. Only those
/// of its user and its cgroup do, and only if they were given a folder. Returns whether any has.
pub fn make_room(host: &dyn Host, pid: u32, wanted: u64) -> bool {
    let place = |pid| (process::user(pid), std::fs::read(process::file(pid, "cgroup")).ok());
    let (names, own) = (socket::job_names(), place(pid));
    let near = process::all().into_iter().filter(|&other| place(other) == own);
    let mut parked: Vec<Member> =
        near.filter_map(|other| Member::find(other, &names)?.ok()).filter(|it| may_spill(&it.status)).collect();
    let age = |member: &Member| member.status.suspended_seconds.unwrap_or(0.0);
    parked.sort_by(|first, second| age(second).total_cmp(&age(first)));
    let mut has_spilled = false;
    for mut member in parked.into_iter().take_while(|_| memory::available_to(pid) < wanted) {
        member.patience = DEFAULT_TIMEOUT;
        match member.ask::<Report>(&Request::Spill) {
            Ok(report) => {
                let (pid, bytes) = (member.pid, Bytes(report.transfer.link_bytes));
                host.note(&format_args!("host memory is short, so process {pid} has moved {bytes} to disk"));
                has_spilled = true;
            }
            Err(failure) if matches!(failure.kind, Kind::Busy | Kind::WrongState | Kind::NoJob) => {}
            Err(failure) => host.note(&failure.during("cannot spill")),
        }
    }
    has_spilled
}

/// Makes sure that a job could spill to a folder, and returns its whole path.
pub(crate) fn check_folder(path: &Path) -> Result<PathBuf> {
    let check = || {
        if path.to_str().is_none() {
            return Err(std::io::Error::other("its name is not UTF-8"));
        }
        if rustix::fs::fstatfs(files::private_folder(path)?)?.f_type == libc::TMPFS_MAGIC {
            return Err(std::io::Error::other("it lies in memory itself"));
        }
        rustix::fs::access(path, Access::WRITE_OK | Access::EXEC_OK)?;
        path.canonicalize()
    };
    check().map_err(|error| Kind::Failed.because(format_args!("cannot spill to {}: {error}", path.display())))
}

fn may_spill(status: &Status) -> bool {
    let is_in_memory = status.disk_bytes == 0 && status.tracked_bytes > 0;
    status.state == State::Suspended && status.spill.is_some() && is_in_memory
}

impl Job {
    /// Runs an operation that saves this job, and once more if it lacked host memory and others could spill.
    pub(crate) fn with_host_memory<T>(&self, operation: impl Fn() -> Result<T>) -> Result<T> {
        let failure = match operation() {
            Err(failure) if failure.kind == Kind::NoHostMemory => failure,
            outcome => return outcome,
        };
        let members = self.group().map(|group| group.members).unwrap_or_default();
        if make_room_for(&*self.host, members) { operation() } else { Err(failure) }
    }
}

/// [`make_room`] for all that these processes would save, if they run.
pub(crate) fn make_room_for(host: &dyn Host, members: Vec<Member>) -> bool {
    /// What a save leaves free, and the driver's own state.
    const BESIDE: u64 = 2 << 30;
    let wanted: u64 = members.iter().map(|it| it.status.tracked_bytes + it.status.driver_bytes).sum();
    let runs = members.iter().all(|member| member.status.state == State::Running);
    let first = members.into_iter().next().map(|member| member.pid).filter(|_| runs);
    first.is_some_and(|pid| make_room(host, pid, wanted + BESIDE.min(2 * wanted)))
}

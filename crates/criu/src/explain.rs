//! Says what is behind a failure of CRIU's: which process, which file, and what to do.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use gpunap_os::namespace::is_rootless;
use gpunap_os::process;

use crate::error::{Error, Result};
use crate::tool::{self, Criu};
use crate::tree::Tree;
use crate::{Pid, proc, survey, system_v};

/// Words in CRIU's errors that mean the job was caught at a bad moment.
const PASSING: [&str; 5] = ["in-flight", "Dangling connection", "Control messages", "SCM", "Can't link remap"];

/// Words in CRIU's errors, and what they mean.
const MEANINGS: [(&str, &str); 10] = [
    ("No space left", "the disk is full; free some space"),
    ("File too large", "the limit on the size of files is too low; raise it with `ulimit -f`"),
    ("corked", "a UDP socket holds a datagram that is not finished; try again when it has been sent"),
    ("Too many open files", "the limit on open files is too low; raise it with `ulimit -n`"),
    ("Cannot allocate memory", "the machine or the control group is short of memory"),
    ("overmounted", "a file system has been mounted over one of the job's files; unmount it"),
    ("Can't lookup mount", "one of the job's files is on a file system that has been unmounted; mount it again"),
    (
        "Can't dump that handle",
        "the job watches a file with inotify on a file system that cannot name it, such as overlayfs, or without \
         root outside its working folder",
    ),
    ("nested", "a process of the job has namespaces of its own, as a sandbox or a container does; end that process"),
    ("CPU capabilities", "this machine's CPU lacks features that the job's had; restore on a machine of the same kind"),
];

/// Refuses a tree that is sure to fail, before it is disturbed.
pub(crate) fn check(processes: &[Pid]) -> Result<()> {
    let root = processes[0];
    let refuse = |why: &str| Err(Error::Unsupported(format!("cannot dump process {root}: {why}")));
    for (pid, status) in processes.iter().filter_map(|&pid| Some((pid, proc::status(pid)?))) {
        if status.state.starts_with('Z') && status.threads > 1 {
            return refuse(&format!("the main thread of {} has exited, which CRIU cannot save", proc::describe(pid)));
        }
        if is_rootless() && status.seccomp.is_some_and(|mode| mode != 0) {
            return refuse(&format!("{} has a seccomp filter, which only root can save", proc::describe(pid)));
        }
        // The CRIU of a snapshot that has just been killed lets go by itself.
        let is_criu = || process::command(status.tracerpid as u32).iter().any(|word| word == "swrk");
        if status.tracerpid != 0 && !is_criu() {
            let (traced, tracer) = (proc::describe(pid), proc::describe(status.tracerpid));
            return refuse(&format!("{traced} is traced by {tracer}; detach that first"));
        }
    }
    match proc::status(root) {
        None => refuse("there is no such process"),
        Some(status) if status.state.starts_with('Z') => refuse("it has exited"),
        _ if proc::own_id(root) == Some(1) => refuse("it is process 1 of its container; start that with --init"),
        Some(status) if status.nssid.as_ref().and_then(|ids| ids.last()) == Some(&0) => refuse(tool::NO_SESSION),
        _ if is_rootless() && !["user", "net", "mnt"].iter().all(|kind| proc::is_apart(root, kind)) => {
            refuse("without root, a job can be saved only if it was started with `gpunap run --snapshots` or `--to`")
        }
        Some(status) if !is_rootless() && status.euid != 0 && proc::is_apart(root, "user") => {
            refuse(&format!("it runs in a user namespace of user {}; take the snapshot as that user", status.euid))
        }
        _ => system_v::check(processes),
    }
}

fn meaning(cause: &str) -> Option<String> {
    MEANINGS.iter().find(|(words, _)| cause.contains(words)).map(|(_, meaning)| (*meaning).into())
}

fn with_advice(mut error: Error, advice: impl FnOnce(&str) -> Option<String>) -> Error {
    if let Error::Failed { cause, .. } = &mut error
        && let Some(advice) = advice(cause)
    {
        *cause = format!("{advice}. CRIU says: {cause}");
    }
    error
}

/// Explains the failed dump of a tree that runs again.
pub(crate) fn dump(error: Error, criu: &Criu, root: Pid) -> Error {
    if matches!(&error, Error::Failed { cause, .. } if PASSING.iter().any(|words| cause.contains(words))) {
        return Error::Transient(error.to_string());
    }
    with_advice(error, |cause| {
        let processes = proc::tree(root);
        let named: Option<Pid> = cause.split_once("(pid: ").and_then(|(_, rest)| rest.split(')').next()?.parse().ok());
        let named = processes.iter().find(|&&pid| named.is_some() && proc::own_id(pid) == named);
        let within = named.map(|&pid| format!("in {}, ", proc::describe(pid))).unwrap_or_default();
        let outdated = criu.warning().filter(|_| cause.contains("opt: Operation not supported"));
        let known = outdated.or_else(|| meaning(cause).map(|meaning| within + &meaning));
        known.or_else(|| named.into_iter().chain(&processes).find_map(|&pid| unsupported_in(pid)))
    })
}

/// Something that a process holds and CRIU cannot save.
fn unsupported_in(pid: Pid) -> Option<String> {
    const SAVED: [&str; 7] = ["eventfd", "eventpoll", "signalfd", "timerfd", "inotify", "fanotify", "pidfd"];
    const PROTOCOLS: [&str; 7] = ["TCP", "UDP", "UNIX", "NETLINK", "PACKET", "RAW", "PING"];
    let is_hardware = |path: &Path| {
        fs::metadata(path).is_ok_and(|file| {
            let is_virtual = matches!(libc::major(file.rdev()), 1 | 4 | 5 | 136..=143);
            file.file_type().is_block_device() || file.file_type().is_char_device() && !is_virtual
        })
    };
    let advice = "which cannot be saved; take the snapshot when the job does not use it";
    let open = process::descriptors(pid as u32).into_iter().find_map(|(link, target)| {
        let (number, shown) = (link.file_name()?.display(), target.to_string_lossy());
        let what = match shown.strip_prefix("anon_inode:").map(|kind| kind.trim_matches(['[', ']'])) {
            Some("io_uring") => {
                return Some(
                    "uses io_uring; start the job with `gpunap run --to DIR`, or set USE_LIBUV=0 for PyTorch".into(),
                );
            }
            Some(kind) if !SAVED.contains(&kind) => format!("a {kind} object"),
            None if shown.starts_with("socket:") => {
                let mut name = [0; 32];
                let length = rustix::fs::getxattr(&link, "system.sockprotoname", &mut name).ok()?;
                let name = String::from_utf8_lossy(&name[..length.saturating_sub(1)]);
                (!PROTOCOLS.iter().any(|known| name.starts_with(known))).then(|| format!("a socket for {name}"))?
            }
            _ => is_hardware(&link).then(|| format!("the device {shown}"))?,
        };
        Some(format!("has {what} open as descriptor {number}, {advice}"))
    });
    let mapped = || {
        let device = survey::mappings(&[pid]).into_iter().find(|mapping| is_hardware(&mapping.path))?;
        Some(format!("has the device {} mapped, {advice}", device.path.display()))
    };
    open.or_else(mapped).map(|problem| format!("{} {problem}", proc::describe(pid)))
}

/// Explains a failed restore.
pub(crate) fn restore(error: Error, tree: &Tree) -> Error {
    with_advice(error, |cause| {
        // CRIU gives paths without their first slash.
        let named =
            tree.files.iter().filter(|file| cause.contains(file.path().to_string_lossy().trim_start_matches('/')));
        let file = named.max_by_key(|file| file.path().as_os_str().len()).map(|file| {
            let (path, holder) = (file.path().display(), tree.describe(file.holder));
            if cause.contains("build-ID") {
                format!("{path}, which {holder} runs, is another build now; put back the one that the job ran with")
            } else {
                format!("{path}, which {holder} uses, cannot be opened as it was; check its permissions and its mount")
            }
        });
        meaning(cause).or(file)
    })
}

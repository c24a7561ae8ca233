//! Finds CRIU, checks that it can work, starts it and reads its log.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;
use std::{env, path};

use gpunap_os::files::private_folder;
use gpunap_os::namespace::is_rootless;
use rustix::fs::Access;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::error::{Context, Error, Result};
use crate::spawn::{self, Place};
use crate::{Pid, privileges, proc};

const SETTING: &str = "GPUNAP_CRIU";
const HOW_TO_GET: &str =
    "install CRIU 4.2 or later, or name it in GPUNAP_CRIU (scripts/get-criu in gpunap's repository fetches one)";

pub(crate) const NO_SESSION: &str =
    "CRIU cannot save a job whose session id is 0; start the job with `setsid --wait`, or with `gpunap run --to`";

/// A CRIU program of version 4 or later.
#[derive(Clone, Debug)]
pub struct Criu {
    program: PathBuf,
    version: String,
    pub(crate) patience: Duration,
}

impl Criu {
    /// The CRIU that `GPUNAP_CRIU` names, or else the one on `PATH` or in `/usr/sbin`.
    pub fn find() -> Result<Self> {
        let missing = || Error::Unavailable(format!("snapshots need CRIU, which is not on PATH: {HOW_TO_GET}"));
        Self::at(Self::locate().ok_or_else(missing)?)
    }

    /// Where [`find`](Self::find) would look for it.
    pub fn locate() -> Option<PathBuf> {
        if let Some(named) = env::var_os(SETTING).filter(|named| !named.is_empty()) {
            return Some(named.into());
        }
        let search = env::var_os("PATH").unwrap_or_default();
        let directories = env::split_paths(&search).chain(["/usr/local/sbin".into(), "/usr/sbin".into()]);
        directories
            .map(|directory| directory.join("criu"))
            .find(|program| fs::metadata(program).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0))
    }

    /// The CRIU at this path.
    pub fn at(program: impl AsRef<Path>) -> Result<Self> {
        let shown = program.as_ref().display();
        let unusable = |why: String| Error::Unavailable(format!("{why}: {HOW_TO_GET}"));
        let cannot_run = |error| unusable(format!("cannot run {shown}: {error}"));
        let program = path::absolute(&program).map_err(cannot_run)?;
        let (_, text) = output(&program, &["--no-default-config", "--version"]).map_err(cannot_run)?;
        let version = proc::value(&text, "Version").unwrap_or_default().to_owned();
        match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
            Some(4..) => Ok(Self { program, version, patience: Duration::from_secs(10) }),
            Some(_) => Err(unusable(format!("{shown} is CRIU {version}, which is too old"))),
            None => Err(unusable(format!("{shown} does not report a CRIU version"))),
        }
    }

    /// Sets how long a restore waits for other processes to release the job's ports and file locks.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Where the program is.
    pub fn path(&self) -> &Path {
        &self.program
    }

    /// Its version, such as `4.1.1`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Checks that this process has the privileges that dumps and restores need, or can get them in a user namespace.
    pub fn check_privileges() -> Result<()> {
        privileges::missing().map_or(Ok(()), |problem| Err(Error::Unavailable(problem)))
    }

    /// Checks that a job can be dumped if it stays in this process's session. A session has no id if it began outside
    /// the pid namespace, or if no ancestor has made one, as under the minimal init of some virtual machines.
    pub fn check_session() -> Result<()> {
        if spawn::session() == 0 { Err(Error::Unavailable(NO_SESSION.into())) } else { Ok(()) }
    }

    /// Checks that this process has the privileges, and the kernel the features, that dumps and restores need.
    pub fn check(&self) -> Result<()> {
        Self::check_privileges()?;
        // CRIU's own check tries things that need root or a writable `/proc/sys`, and that our dumps do without.
        if is_rootless() || rustix::fs::access("/proc/sys/kernel/ns_last_pid", Access::WRITE_OK) == Err(Errno::ROFS) {
            return Ok(());
        }
        let (status, text) = output(&self.program, &["--no-default-config", "check"])
            .cannot(|| format!("run {}", self.program.display()))?;
        if status.success() {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "CRIU cannot work here: {}; it needs CONFIG_CHECKPOINT_RESTORE, and in a container --privileged",
            cause(&text, status)
        )))
    }

    /// A line for the user if this CRIU passes [`check`](Self::check) but will fail on many jobs on this kernel.
    pub fn warning(&self) -> Option<String> {
        let before_4_2 = matches!(self.version.split('.').collect::<Vec<_>>()[..], ["4", "0" | "1", ..]);
        (before_4_2 && refuses_unix_options_on_tcp()).then(|| {
            format!("CRIU {} cannot save TCP or UDP sockets on Linux 6.16 and later: {HOW_TO_GET}", self.version)
        })
    }

    /// Starts a dump or restore that serves requests on its descriptor 3. `extra` become 3, 4 and so on.
    ///
    /// `work` is a folder without libraries, in which CRIU looks for plugins and leaves its statistics.
    pub(crate) fn start(
        &self,
        log: Log,
        work: &Path,
        options: &[OsString],
        extra: &[BorrowedFd],
        place: Place,
    ) -> Result<Run> {
        let input = File::open("/dev/null").cannot(|| "open /dev/null".into())?;
        let mut all: Vec<OsString> = [
            "--no-default-config",
            "--shell-job",
            "--tcp-established",
            "--file-locks",
            // The tree is checked for consistency afterwards, which needs no firewall and costs no time.
            "--network-lock=skip",
            // A restored job belongs to the control group of whoever restores it.
            "--manage-cgroups=ignore",
        ]
        .map(OsString::from)
        .into();
        all.extend([format!("-v{}", verbosity()).into(), "--libdir".into(), work.into()]);
        all.extend(is_rootless().then(|| "--unprivileged".into()));
        all.extend(["--work-dir".into(), work.into()]);
        all.extend(options.iter().cloned().chain(["swrk".into(), "3".into()]));
        let descriptors = [&[input.as_fd(), log.file.as_fd(), log.file.as_fd()], extra].concat();
        let pid = spawn::spawn(&self.program, &all, &descriptors, place)
            .cannot(|| format!("start {}", self.program.display()))?;
        tracing::debug!(pid, action = log.action, "started CRIU");
        Ok(Run { pid: Some(pid), log })
    }
}

/// Where CRIU's messages go.
#[derive(Debug)]
pub(crate) struct Log {
    action: &'static str,
    file: File,
    path: PathBuf,
    in_memory: bool,
}

impl Log {
    /// A dump's log, which reaches `folder` only after a failure. A killed command or a full disk leave no part of it.
    pub fn of_dump(folder: &Path) -> Result<Self> {
        let file = rustix::fs::memfd_create("criu-dump-log", rustix::fs::MemfdFlags::CLOEXEC).map_err(io::Error::from);
        let file = file.cannot(|| "create CRIU's log".into())?.into();
        Ok(Self { action: "dump", file, path: folder.join("dump.log"), in_memory: true })
    }

    pub fn of_restore(path: PathBuf) -> Result<Self> {
        let file = File::create(&path).cannot(|| format!("create {}", path.display()))?;
        Ok(Self { action: "restore", file, path, in_memory: false })
    }

    /// The failure that the log tells of.
    fn failure(&self, status: ExitStatus) -> Error {
        let text = proc::text(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
        let write = || {
            private_folder(self.path.parent().unwrap_or(&self.path))?;
            File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&self.path)?
                .write_all(text.as_bytes())
        };
        let log = (!self.in_memory || write().is_ok()).then(|| self.path.clone());
        Error::Failed { action: self.action, cause: cause(&text, status), log }
    }
}

/// A running CRIU. Dropping it waits for it.
#[derive(Debug)]
pub(crate) struct Run {
    pub pid: Option<Pid>,
    log: Log,
}

impl Run {
    pub fn finish(&mut self) -> Result<()> {
        let Some(pid) = self.pid.take() else { return Ok(()) };
        let status = spawn::wait(pid).cannot(|| "wait for CRIU".into())?;
        if status.success() { Ok(()) } else { Err(self.log.failure(status)) }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.pid.map(spawn::wait);
    }
}

pub(crate) fn verbosity() -> u64 {
    env::var("GPUNAP_CRIU_VERBOSITY").ok().and_then(|level| level.parse().ok()).unwrap_or(2).clamp(1, 4)
}

/// Creates a directory for its owner alone unless it exists, and returns its real path.
pub(crate) fn private_directory(path: &Path) -> Result<PathBuf> {
    private_folder(path).and_then(|_| path.canonicalize()).cannot(|| format!("create the directory {}", path.display()))
}

fn output(program: &Path, arguments: &[&str]) -> io::Result<(ExitStatus, String)> {
    let (mut reader, writer) = io::pipe()?;
    let arguments: Vec<OsString> = arguments.iter().map(OsString::from).collect();
    let input = File::open("/dev/null")?;
    let pid = spawn::spawn(program, &arguments, &[input.as_fd(), writer.as_fd(), writer.as_fd()], Place::OwnSession)?;
    drop(writer);
    let mut bytes = Vec::new();
    let read = reader.read_to_end(&mut bytes);
    let status = spawn::wait(pid)?;
    read.map(|_| (status, String::from_utf8_lossy(&bytes).into_owned()))
}

/// Whether the kernel refuses `SO_PASSCRED` on a TCP socket, which CRIU before 4.2 reads from every socket.
fn refuses_unix_options_on_tcp() -> bool {
    let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    socket.is_ok_and(|socket| sockopt::socket_passcred(socket).is_err())
}

/// The first errors in a log of CRIU's. Later ones only report that the callers gave up too.
fn cause(log: &str, status: ExitStatus) -> String {
    let mut errors: Vec<&str> = Vec::new();
    for line in log.lines() {
        let Some((place, message)) = line.split_once("Error (").and_then(|(_, rest)| rest.split_once("): ")) else {
            continue;
        };
        // CRIU tries iptables, a tun device and raising its limit on descriptors, and manages without them.
        let harmless = message.contains("RLIMIT_NOFILE for self")
            || message.contains("Unable to create tun")
            || place.starts_with("criu/util.c") && (message.contains("tables") || message.starts_with("exited"));
        if !harmless && !message.contains("FAILED") && !errors.contains(&message.trim()) {
            errors.push(message.trim());
        }
    }
    errors.truncate(3);
    match log.lines().rfind(|line| !line.trim().is_empty()) {
        _ if !errors.is_empty() => errors.join("; "),
        Some(last) => format!("it ended with {status} after \"{}\"", last.trim()),
        None => format!("it ended with {status}"),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn the_cause_is_the_first_errors() {
        let log = "Warn  (criu/a.c:1): odd\n\
                   Error (criu/util.c:6): execvp(\"iptables\", ...) failed: No such file or directory\n\
                   (00.01)  7: Error (criu/b.c:2): Can't open file x: No such file or directory\n\
                   Error (criu/c.c:3): Restoring FAILED.\n";
        assert_eq!(cause(log, ExitStatus::from_raw(256)), "Can't open file x: No such file or directory");
        assert_eq!(cause("", ExitStatus::from_raw(9)), "it ended with signal: 9 (SIGKILL)");
    }
}

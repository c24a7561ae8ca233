//! Looks at the frozen tree's descriptors and mappings, for what CRIU must be told and what it does not record.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::tree::{Lock, Process};
use crate::{Pid, procfs};

/// An open descriptor of some process.
struct Descriptor {
    pid: Pid,
    number: i32,
    target: PathBuf,
    metadata: Metadata,
    info: String,
}

impl Descriptor {
    fn read(pid: Pid, number: i32) -> Option<Self> {
        let link = format!("/proc/{pid}/fd/{number}");
        let info = procfs::text(format!("/proc/{pid}/fdinfo/{number}"));
        Some(Self { pid, number, target: fs::read_link(&link).ok()?, metadata: fs::metadata(&link).ok()?, info })
    }

    fn access(&self) -> i32 {
        let flags = procfs::value(&self.info, "flags").and_then(|flags| i32::from_str_radix(flags, 8).ok());
        flags.unwrap_or(0) & libc::O_ACCMODE
    }

    fn device(&self) -> Option<(u32, u32)> {
        let device = self.metadata.rdev();
        self.metadata.file_type().is_char_device().then(|| (libc::major(device), libc::minor(device)))
    }

    /// Whether any process has the other end of this pipe open.
    fn other_end_is_open(&self) -> bool {
        let writes = self.access() == libc::O_WRONLY;
        let link = format!("/proc/{}/fd/{}", self.pid, self.number);
        let Ok(end) = File::options().read(!writes).write(writes).custom_flags(libc::O_NONBLOCK).open(link) else {
            return false;
        };
        let mut poll = libc::pollfd { fd: end.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: `poll` is one valid entry.
        unsafe { libc::poll(&mut poll, 1, 0) };
        poll.revents & (libc::POLLERR | libc::POLLHUP) == 0
    }
}

/// A file that some process has mapped.
pub(crate) struct Mapping {
    pub pid: Pid,
    pub path: PathBuf,
    pub device: u64,
    pub inode: u64,
    /// Writes to the memory go to the file.
    pub writes_through: bool,
}

/// The files that these processes have mapped, each with the first process that has it.
pub(crate) fn mappings(processes: &[Pid]) -> Vec<Mapping> {
    let mut found: Vec<Mapping> = Vec::new();
    let mut seen = HashSet::new();
    for &pid in processes {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let lines = maps.split(|byte| *byte == b'\n').filter_map(|line| parse_mapping(pid, line));
        found.extend(lines.filter(|mapping| seen.insert((mapping.device, mapping.inode, mapping.writes_through))));
    }
    found
}

fn parse_mapping(pid: Pid, line: &[u8]) -> Option<Mapping> {
    let (head, path) = line.split_at(line.iter().position(|byte| *byte == b'/')?);
    let mut fields = str::from_utf8(head).ok()?.split_whitespace();
    let (permissions, (major, minor), inode) = (fields.nth(1)?, fields.nth(1)?.split_once(':')?, fields.next()?);
    Some(Mapping {
        pid,
        path: OsStr::from_bytes(path).into(),
        device: libc::makedev(u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?),
        inode: inode.parse().ok()?,
        writes_through: permissions.contains('w') && permissions.contains('s'),
    })
}

/// What the frozen tree holds.
#[derive(Default)]
pub(crate) struct Survey {
    pub processes: Vec<Process>,
    pub mappings: Vec<Mapping>,
    /// CRIU's names for what leads out of the tree.
    pub externals: HashSet<String>,
    /// Files that were opened in another mount namespace: CRIU's name for each, and its path.
    pub foreign_files: Vec<(String, PathBuf)>,
    /// The inodes of pipes whose other end is outside the tree.
    pub outside_pipes: HashSet<u64>,
    pub locks: Vec<Lock>,
    /// The inodes of the memfds that are not empty, with a process that has each.
    pub memfds: Vec<(Pid, u64)>,
    /// What the tree holds that CRIU is unlikely to cope with.
    pub suspects: Vec<String>,
}

impl Survey {
    pub fn take(root: Pid) -> Self {
        let pids = procfs::process_tree(root);
        let mut survey = Self { mappings: mappings(&pids), ..Self::default() };
        let mapped_memfds = survey.mappings.iter().filter(|mapping| is_memfd(&mapping.path));
        survey.memfds = mapped_memfds.map(|mapping| (mapping.pid, mapping.inode)).collect();
        let mut descriptors = Vec::new();
        for &pid in &pids {
            let name = procfs::status(pid, "Name").unwrap_or_default();
            survey.processes.push(Process { pid, own_pid: procfs::own_pid(pid).unwrap_or(pid), name });
            let numbers = procfs::numbered(&format!("/proc/{pid}/fd"));
            descriptors.extend(numbers.filter_map(|number| Descriptor::read(pid, number)));
        }
        let mounts = procfs::text(format!("/proc/{root}/mountinfo"));
        let mounts: HashSet<u64> = mounts.lines().filter_map(|line| line.split(' ').next()?.parse().ok()).collect();
        for descriptor in &descriptors {
            let (kind, inode) = (descriptor.metadata.file_type(), descriptor.metadata.ino());
            if kind.is_socket() {
                // CRIU consults this only for a Unix socket whose peer is not in the tree.
                survey.externals.insert(format!("unix[{inode}]"));
            } else if kind.is_fifo() && !descriptor.target.is_absolute() {
                survey.note_pipe(descriptor, &descriptors, root);
            } else if is_outside_terminal(descriptor, &descriptors) {
                survey.externals.insert(format!(
                    "tty[{:x}:{:x}]",
                    descriptor.metadata.rdev(),
                    descriptor.metadata.dev()
                ));
            } else if is_memfd(&descriptor.target) {
                survey.memfds.extend((descriptor.metadata.size() != 0).then_some((descriptor.pid, inode)));
            } else {
                survey.note_file(descriptor, &mounts);
            }
        }
        survey
    }

    fn note_pipe(&mut self, pipe: &Descriptor, all: &[Descriptor], root: Pid) {
        let same = |other: &&Descriptor| other.metadata.ino() == pipe.metadata.ino() && other.target == pipe.target;
        if pipe.access() == libc::O_RDWR || all.iter().filter(same).any(|other| other.access() != pipe.access()) {
            return;
        }
        // A pipe whose writer has finished keeps its data, but the job's output needs a reader in any case.
        let is_output = pipe.pid == root && (1..=2).contains(&pipe.number);
        if is_output || pipe.other_end_is_open() {
            self.outside_pipes.insert(pipe.metadata.ino());
        }
    }

    fn note_file(&mut self, file: &Descriptor, mounts: &HashSet<u64>) {
        let (pid, shown) = (file.pid, file.target.display());
        if file.target == Path::new("anon_inode:[io_uring]") {
            self.suspects.push(format!(
                "process {pid} uses io_uring; start the job with `gpunap run --to DIR`, or set USE_LIBUV=0 for PyTorch"
            ));
        } else if file.device().is_some_and(|(major, _)| !matches!(major, 1 | 4 | 5 | 136..=143)) {
            self.suspects.push(format!("process {pid} has the device {shown} open"));
        }
        let name = file.target.as_os_str().as_bytes();
        if !file.target.is_absolute() {
            return;
        }
        let mount = procfs::value(&file.info, "mnt_id").and_then(|mount| mount.parse().ok());
        if let Some(mount) = mount.filter(|mount| !mounts.contains(mount)) {
            let external = format!("file[{mount:x}:{:x}]", file.metadata.ino());
            if self.externals.insert(external.clone()) {
                let name = name.strip_suffix(b" (deleted)").filter(|_| file.metadata.nlink() == 0).unwrap_or(name);
                self.foreign_files.push((external, OsStr::from_bytes(name).into()));
            }
        }
        for lock in file.info.lines().filter_map(|line| parse_lock(line, &file.target)) {
            if !self.locks.contains(&lock) {
                self.locks.push(lock);
            }
        }
    }
}

/// CRIU counts shared anonymous memory among the memfds.
fn is_memfd(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"/memfd:") || path == Path::new("/dev/zero (deleted)")
}

/// Whether this is a terminal other than one whose master side the tree holds itself.
fn is_outside_terminal(descriptor: &Descriptor, all: &[Descriptor]) -> bool {
    match descriptor.device() {
        Some((major @ 136..=143, minor)) => {
            let index = ((major - 136) * 256 + minor).to_string();
            !all.iter().any(|other| procfs::value(&other.info, "tty-index") == Some(&index))
        }
        Some((4, _) | (5, 0 | 1)) => true,
        _ => false,
    }
}

fn parse_lock(line: &str, path: &Path) -> Option<Lock> {
    let fields: Vec<&str> = line.strip_prefix("lock:")?.split_whitespace().collect();
    let [_, kind @ ("FLOCK" | "POSIX" | "OFDLCK"), _, access, _, _, start, end] = fields[..] else { return None };
    let start: i64 = start.parse().ok()?;
    let length = end.parse::<i64>().map_or(0, |end| (end - start).saturating_add(1));
    Some(Lock {
        path: path.to_owned(),
        exclusive: access == "WRITE",
        range: (kind != "FLOCK").then_some((start, length)),
    })
}

//! Looks at the frozen tree's descriptors and mappings, for what CRIU must be told and what it does not record.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpunap_os::process::{self, ProcessId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::tree::{Lock, Process};
use crate::{Pid, proc};

/// The file system of POSIX message queues.
const MESSAGE_QUEUES: i64 = 0x1980_0202;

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
        let info = proc::text(format!("/proc/{pid}/fdinfo/{number}"));
        Some(Self { pid, number, target: fs::read_link(&link).ok()?, metadata: fs::metadata(&link).ok()?, info })
    }

    fn all(processes: &[Pid]) -> Vec<Self> {
        let of =
            |&pid: &Pid| proc::numbered(&format!("/proc/{pid}/fd")).filter_map(move |number| Self::read(pid, number));
        processes.iter().flat_map(of).collect()
    }

    fn link(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", self.pid, self.number).into()
    }

    fn flags(&self) -> i32 {
        proc::value(&self.info, "flags").and_then(|flags| i32::from_str_radix(flags, 8).ok()).unwrap_or(0)
    }

    fn access(&self) -> i32 {
        self.flags() & libc::O_ACCMODE
    }

    fn device(&self) -> Option<(u32, u32)> {
        let device = self.metadata.rdev();
        self.metadata.file_type().is_char_device().then(|| (libc::major(device), libc::minor(device)))
    }

    /// Whether any process has the other end of this pipe open.
    fn other_end_is_open(&self) -> bool {
        let writes = self.access() == libc::O_WRONLY;
        let end = match File::options().read(!writes).write(writes).custom_flags(libc::O_NONBLOCK).open(self.link()) {
            Ok(end) => end,
            // A pipe of another user's comes from outside.
            Err(error) => return error.kind() == std::io::ErrorKind::PermissionDenied,
        };
        let mut ends = [PollFd::new(&end, PollFlags::empty())];
        let _ = poll(&mut ends, Some(&Timespec::default()));
        !ends[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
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
    pub range: Range<u64>,
    /// Where it begins in the file.
    pub offset: u64,
}

/// The files that these processes have mapped, each with the first process that has it.
pub(crate) fn mappings(processes: &[Pid]) -> Vec<Mapping> {
    let mut seen = HashSet::new();
    let all = processes.iter().flat_map(|&pid| all_mappings(pid)).filter(|mapping| mapping.path.is_absolute());
    all.filter(|mapping| seen.insert((mapping.device, mapping.inode, mapping.writes_through))).collect()
}

/// Each mapping of a file or of shared memory in a process, in the order of their addresses.
pub(crate) fn all_mappings(pid: Pid) -> Vec<Mapping> {
    let maps = fs::read(process::file(pid as u32, "maps")).unwrap_or_default();
    maps.split(|byte| *byte == b'\n').filter_map(|line| parse_mapping(pid, line)).collect()
}

/// procfs cannot do this: it fails on a path that is not UTF-8.
fn parse_mapping(pid: Pid, line: &[u8]) -> Option<Mapping> {
    let (head, path) = line.split_at(line.iter().position(|byte| b"/[".contains(byte))?);
    if !path.starts_with(b"/") && !path.starts_with(b"[anon_shmem:") {
        return None;
    }
    let fields: Vec<&str> = str::from_utf8(head).ok()?.split_whitespace().collect();
    let [range, permissions, offset, device, inode, ..] = fields[..] else { return None };
    let number = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), (major, minor)) = (range.split_once('-')?, device.split_once(':')?);
    Some(Mapping {
        pid,
        path: OsStr::from_bytes(path).into(),
        device: libc::makedev(number(major)? as u32, number(minor)? as u32),
        inode: inode.parse().ok()?,
        writes_through: permissions.contains('w') && permissions.contains('s'),
        range: number(start)?..number(end)?,
        offset: number(offset)?,
    })
}

/// What the job does with a file. Where it does several things, the last of these counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    #[default]
    Mapped,
    Read,
    Appended,
    Written,
    MappedForWriting,
}

/// A file that is open or mapped, with a process that makes that use of it.
pub(crate) struct OpenFile {
    pub path: PathBuf,
    /// The device and the inode's number.
    pub inode: (u64, u64),
    pub pid: Pid,
    pub usage: Use,
}

/// The files of these processes.
pub(crate) fn open_files(processes: &[Pid]) -> Vec<OpenFile> {
    by_path(&Descriptor::all(processes), &mappings(processes))
}

fn by_path(descriptors: &[Descriptor], mappings: &[Mapping]) -> Vec<OpenFile> {
    let open = descriptors.iter().filter(|file| file.metadata.is_file()).map(|file| {
        let usage = match file.access() {
            libc::O_RDONLY => Use::Read,
            _ if file.flags() & libc::O_APPEND != 0 => Use::Appended,
            _ => Use::Written,
        };
        OpenFile { path: file.target.clone(), inode: (file.metadata.dev(), file.metadata.ino()), pid: file.pid, usage }
    });
    let mapped = mappings.iter().map(|mapping| {
        let usage = if mapping.writes_through { Use::MappedForWriting } else { Use::Mapped };
        OpenFile { path: mapping.path.clone(), inode: (mapping.device, mapping.inode), pid: mapping.pid, usage }
    });
    let mut all: Vec<OpenFile> = open.chain(mapped).filter(|file| !is_kernels(&file.path)).collect();
    all.sort_by_key(|file| file.usage);
    let strongest: BTreeMap<_, OpenFile> =
        all.into_iter().map(|file| ((file.path.clone(), file.inode.1), file)).collect();
    strongest.into_values().collect()
}

/// Whether the kernel makes up this file's contents, as it does for control groups too.
pub(crate) fn is_kernels(path: &Path) -> bool {
    path.starts_with("/proc") || path.starts_with("/sys")
}

/// A file that CRIU cannot name: it was opened in another mount namespace, or is the kernel's and may be gone.
pub(crate) struct ForeignFile {
    /// What CRIU calls it.
    pub external: String,
    pub path: PathBuf,
    /// A descriptor's link to it.
    pub link: PathBuf,
    /// It is a regular file to which its path does not lead.
    pub is_unreachable: bool,
}

/// What the frozen tree holds.
#[derive(Default)]
pub(crate) struct Survey {
    pub processes: Vec<Process>,
    pub files: Vec<OpenFile>,
    pub view: proc::View,
    /// CRIU's names for what leads out of the tree.
    pub externals: HashSet<String>,
    pub foreign_files: Vec<ForeignFile>,
    /// The inodes of pipes whose other end is outside the tree.
    pub outside_pipes: HashSet<u64>,
    pub locks: Vec<Lock>,
    /// The inodes of the memfds that are not empty, with a process that has each.
    pub memfds: Vec<(Pid, u64)>,
    /// What the tree holds that CRIU would save and could not restore.
    pub refusals: Vec<String>,
    /// The process and the number of each inotify descriptor.
    pub watchers: Vec<(Pid, i32)>,
}

impl Survey {
    pub fn take(root: Pid) -> Self {
        let pids = proc::tree(root);
        let (mappings, descriptors) = (mappings(&pids), Descriptor::all(&pids));
        let mut survey =
            Self { files: by_path(&descriptors, &mappings), view: proc::View::of(root), ..Self::default() };
        let mapped_memfds = mappings.iter().filter(|mapping| is_memfd(&mapping.path));
        survey.memfds = mapped_memfds.map(|mapping| (mapping.pid, mapping.inode)).collect();
        for &pid in &pids {
            let (name, stack) = proc::stat(pid).map(|stat| (stat.comm, stat.startstack)).unwrap_or_default();
            let (own_pid, original) = (proc::own_id(pid).unwrap_or(pid), ProcessId::of(pid as u32));
            survey.processes.push(Process {
                pid,
                own_pid,
                name,
                zombie: original.is_none(),
                original,
                stack: Some(stack).filter(|at| *at != 0),
            });
        }
        let mounts = proc::text(format!("/proc/{root}/mountinfo"));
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
        if file.target == Path::new("anon_inode:inotify") {
            self.watchers.push((file.pid, file.number));
        }
        if !file.target.is_absolute() {
            return;
        }
        let mount = proc::value(&file.info, "mnt_id").and_then(|mount| mount.parse().ok());
        let is_foreign = mount.is_some_and(|mount| !mounts.contains(&mount));
        if is_foreign && rustix::fs::statfs(file.link()).is_ok_and(|system| system.f_type == MESSAGE_QUEUES) {
            let (process, queue) = (proc::describe(file.pid), file.target.display());
            self.refusals.push(format!("{process} has the POSIX message queue {queue} open, which cannot be saved"));
        }
        if let Some(mount) = mount.filter(|_| is_foreign || is_kernels(&file.target)) {
            let external = format!("file[{mount:x}:{:x}]", file.metadata.ino());
            if self.externals.insert(external.clone()) {
                let is_file = |path: &Path| {
                    fs::metadata(self.view.at(path)).is_ok_and(|found| found.ino() == file.metadata.ino())
                };
                let name = file.target.as_os_str().as_bytes();
                let name = name.strip_suffix(b" (deleted)").filter(|_| !is_file(&file.target)).unwrap_or(name);
                let path = PathBuf::from(OsStr::from_bytes(name));
                let is_unreachable = file.metadata.is_file() && !is_file(&path);
                self.foreign_files.push(ForeignFile { external, path, link: file.link(), is_unreachable });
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
pub(crate) fn is_memfd(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"/memfd:") || path == Path::new("/dev/zero (deleted)")
}

/// Whether this is a terminal other than one whose master side the tree holds itself.
fn is_outside_terminal(descriptor: &Descriptor, all: &[Descriptor]) -> bool {
    match descriptor.device() {
        Some((major @ 136..=143, minor)) => {
            let index = ((major - 136) * 256 + minor).to_string();
            !all.iter().any(|other| proc::value(&other.info, "tty-index") == Some(&index))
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

//! Who else has the job's files, and whether the job itself still runs.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpunap_os::process::{self, ProcessId};
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use super::places::REPLICA_MARK;
use crate::tree::Tree;
use crate::{Pid, proc, survey};

/// Programs that only wait for the command that they have started, and write nothing to its output.
const WRAPPERS: [&str; 9] = ["docker-init", "flock", "nsenter", "setsid", "sudo", "time", "timeout", "tini", "unshare"];

/// A process that has a file open or mapped.
#[derive(Clone, Copy)]
pub(crate) struct Holder {
    pub pid: Pid,
    pub writes: bool,
    pub maps: bool,
}

/// The holders of some files, by path. gpunap's own processes do not count: they stand for the job.
pub(crate) struct Holders<'a>(HashMap<&'a Path, Vec<Holder>>);

impl<'a> Holders<'a> {
    /// Looks at every process but those to `skip`.
    pub fn find(paths: impl Iterator<Item = &'a Path>, skip: &[Pid]) -> Self {
        let mut wanted: HashMap<u64, Vec<(u64, &Path)>> = HashMap::new();
        for (path, file) in paths.filter_map(|path| Some((path, fs::metadata(path).ok()?))) {
            wanted.entry(file.ino()).or_default().push((file.dev(), path));
        }
        let mut found: HashMap<&Path, Vec<Holder>> = HashMap::new();
        let with_number = |inode| wanted.get(&inode).into_iter().flatten();
        for pid in
            proc::all().filter(|pid| !wanted.is_empty() && !skip.contains(pid) && *pid != std::process::id() as Pid)
        {
            let mut held = Vec::new();
            let links = fs::read_dir(process::file(pid as u32, "fd")).into_iter().flatten().flatten();
            for link in links.map(|link| link.path()) {
                // Another process's file may be on a server that does not answer.
                let Ok(file) = statx(CWD, &link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO) else { continue };
                let device = makedev(file.stx_dev_major, file.stx_dev_minor);
                for (_, path) in with_number(file.stx_ino).filter(|(wanted, _)| *wanted == device) {
                    let writes = link.symlink_metadata().is_ok_and(|link| link.mode() & libc::S_IWUSR != 0);
                    held.push((*path, Holder { pid, writes, maps: false }));
                }
            }
            for mapping in survey::mappings(&[pid]) {
                // On btrfs and overlayfs a mapping shows another device than `stat` does.
                let same = |(device, path): &&(u64, &Path)| {
                    *device == mapping.device || *path == mapping.path && !sees_another(pid, path)
                };
                let holder = Holder { pid, writes: mapping.writes_through, maps: true };
                held.extend(with_number(mapping.inode).filter(same).map(|(_, path)| (*path, holder)));
            }
            if !held.is_empty() && !stands_for_the_job(pid) {
                held.into_iter().for_each(|(path, holder)| found.entry(path).or_default().push(holder));
            }
        }
        Self(found)
    }

    pub fn of(&self, path: &Path) -> impl Iterator<Item = &Holder> {
        self.0.get(path).into_iter().flatten()
    }

    pub fn writers(&self, path: &Path) -> impl Iterator<Item = Pid> {
        self.of(path).filter(|holder| holder.writes).map(|holder| holder.pid)
    }
}

/// Whether it has another file system at a path, as a replica has at `/dev/shm`. Inode numbers repeat there.
fn sees_another(pid: Pid, path: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).ok().map(|file| file.dev());
    let view = proc::View::of(pid);
    // It may have removed its file.
    path.ancestors().take(2).find_map(|path| Some(device(&view.at(path))? != device(path)?)).unwrap_or(false)
}

fn stands_for_the_job(pid: Pid) -> bool {
    let program = |link: String| fs::metadata(link).ok().map(|file| (file.dev(), file.ino()));
    let name = process::name(pid as u32);
    name == "gpunap"
        || WRAPPERS.contains(&name.as_str())
        || program(format!("/proc/{pid}/exe")) == program("/proc/self/exe".into())
}

/// A live process of the job's original or of a restored copy that is no replica. `holders` are the processes that write its files.
pub(crate) fn running_copy(tree: &Tree, holders: &[Pid]) -> Option<Pid> {
    let originals = tree.processes.iter().filter_map(|process| process.original).filter(|_| tree.boot == proc::boot());
    let is_copy = |&pid: &Pid| {
        let Some(stat) = proc::stat(pid) else { return false };
        let holds = holders.contains(&pid);
        // Without address randomisation, the stack alone would not tell one run of a program from another.
        let matches = tree.processes.iter().any(|process| {
            let same_pid = || proc::own_id(pid) == Some(process.own_pid);
            if process.stack == Some(stat.startstack) {
                holds || same_pid()
            } else {
                holds && process.name == stat.comm && same_pid()
            }
        });
        let is_replica = || Path::new(&format!("/proc/{pid}/root{REPLICA_MARK}")).exists();
        matches && ProcessId::of(pid as u32).is_some() && !is_replica()
    };
    originals
        .filter(|original| original.is_alive())
        .map(|original| original.pid as Pid)
        .next()
        .or_else(|| proc::all().find(is_copy))
}

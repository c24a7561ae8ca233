//! Stands in for `/proc/PID/map_files`, whose links only root may follow.
//!
//! Without them CRIU refuses a mapped file that has been deleted, such as a semaphore of Python's, and parts a mapped
//! memfd from its descriptors. So while the tree is frozen, each of those folders is covered by one with ordinary links:
//!
//! | The mapped file | Its link leads to |
//! |---|---|
//! | Has a name | That name |
//! | Is open in the tree | That descriptor |
//! | Is only mapped | A memfd with what the mappings show of it, which takes its place in the restored job |

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use gpunap_os::memory::PAGE;
use gpunap_os::namespace::Namespaces;
use gpunap_os::process;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::error::{Context, Error, Result};
use crate::images::Image;
use crate::proto::Message;
use crate::spawn::{self, Place};
use crate::survey::{self, Mapping, Survey};
use crate::{Pid, proc};

const DELETED: &[u8] = b" (deleted)";

/// The covers of one dump. Dropping this removes them.
pub(crate) struct Covers {
    inside: Namespaces,
    /// For each process's own pid, the starts of the mappings whose files were opened for writing.
    writable: Vec<(Pid, Vec<u64>)>,
    /// A process beside the job that has the memfds, and the pipe at whose end it exits.
    holder: Option<(Pid, PipeWriter)>,
}

enum Target {
    Path(PathBuf),
    /// The number of a memfd among the copies.
    Copy(usize),
}

fn folder(own_pid: Pid) -> String {
    format!("/proc/{own_pid}/map_files")
}

impl Covers {
    /// Covers the folders of a frozen tree, and adds the copies to the survey's memfds.
    pub fn mount(survey: &mut Survey) -> Result<Self> {
        let root = survey.processes[0].pid;
        let inside = Namespaces::of(root as u32, &["mnt"]).cannot(|| format!("enter the namespaces of {root}"))?;
        let living = survey.processes.iter().filter(|process| !process.zombie);
        let all: Vec<(Pid, Vec<Mapping>)> = living.map(|it| (it.own_pid, survey::all_mappings(it.pid))).collect();
        let writable = all.iter().map(|(own_pid, _)| (*own_pid, Vec::new())).collect();
        let mut covers = Self { inside, writable, holder: None };
        // A dump that was killed has left its own.
        covers.unmount();

        let (open, mut targets, mut copies) = (open_files(survey), HashMap::new(), Vec::new());
        for ((_, mappings), (_, writable)) in all.iter().zip(&mut covers.writable) {
            for mapping in mappings {
                let link = format!("/proc/{}/map_files/{}", mapping.pid, entry(mapping));
                let is_writable = fs::symlink_metadata(link).is_ok_and(|link| link.mode() & libc::S_IWUSR != 0);
                writable.extend(is_writable.then_some(mapping.range.start));
                if let Entry::Vacant(unknown) = targets.entry(key(mapping)) {
                    let target = match locate(mapping, survey, &open)? {
                        Some(path) => Target::Path(path),
                        None => {
                            copies.push(new_copy(mapping).cannot(|| "create a memfd".into())?);
                            Target::Copy(copies.len() - 1)
                        }
                    };
                    unknown.insert(target);
                }
                if let Target::Copy(number) = targets[&key(mapping)] {
                    let filled = fill(&copies[number], mapping);
                    filled.cannot(|| format!("read {} in {}", mapping.path.display(), proc::describe(mapping.pid)))?;
                    survey.memfds.push((mapping.pid, mapping.inode));
                }
            }
        }
        let holder = covers.hold(root, &copies).cannot(|| "start a helper process beside the job".into())?;
        let cover = |(own_pid, mappings): &(Pid, Vec<Mapping>)| {
            mount("gpunap", folder(*own_pid), "tmpfs", MountFlags::empty(), c"mode=700")?;
            // CRIU takes a mapping's file over from the one just before it.
            let is_repeated =
                |pair: &[Mapping]| key(&pair[0]) == key(&pair[1]) && pair[0].range.end == pair[1].range.start;
            let later = mappings.windows(2).filter(|pair| !is_repeated(pair)).map(|pair| &pair[1]);
            mappings.first().into_iter().chain(later).try_for_each(|mapping| {
                let link = format!("{}/{}", folder(*own_pid), entry(mapping));
                match &targets[&key(mapping)] {
                    Target::Path(path) => symlink(path, link),
                    Target::Copy(number) => symlink(format!("/proc/{holder}/fd/{}", number + 3), link),
                }
            })
        };
        covers.inside.within(|| all.iter().try_for_each(cover)).cannot(|| "show CRIU the job's mapped files".into())?;
        Ok(covers)
    }

    /// Starts the holder, as CRIU may not see this process. Returns its own pid.
    fn hold(&mut self, root: Pid, copies: &[File]) -> io::Result<Pid> {
        if copies.is_empty() {
            return Ok(0);
        }
        let (held, hold) = io::pipe()?;
        let descriptors: Vec<_> = [held.as_fd(); 3].into_iter().chain(copies.iter().map(AsFd::as_fd)).collect();
        let arguments = ["-c", "read -r _", "gpunap-mappings"].map(Into::into);
        let pid = spawn::spawn(Path::new("/bin/sh"), &arguments, &descriptors, Place::Beside(root))?;
        self.holder = Some((pid, hold));
        proc::own_id(pid).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Corrects how each mapped file was opened, which CRIU has read from the modes of the links.
    pub fn correct(&self, images: &Path) -> Result<()> {
        const MAPPINGS: u32 = 14;
        const START: u32 = 1;
        const FILE_FLAGS: u32 = 10;
        for (own_pid, writable) in &self.writable {
            let mut memory = Image::read_single(images, &format!("mm-{own_pid}.img"))?;
            memory.entries[0].edit_nested(MAPPINGS, |mapping: &mut Message| {
                let writes = writable.binary_search(&mapping.number(START)).is_ok();
                mapping.set(FILE_FLAGS, if writes { libc::O_RDWR } else { libc::O_RDONLY } as u64);
            });
            memory.write(images)?;
        }
        Ok(())
    }

    fn unmount(&self) {
        let uncover = |(own_pid, _): &(Pid, _)| _ = unmount(folder(*own_pid), UnmountFlags::DETACH);
        let _ = self.inside.within(|| {
            self.writable.iter().for_each(uncover);
            Ok(())
        });
    }
}

impl Drop for Covers {
    fn drop(&mut self) {
        self.unmount();
        if let Some((pid, _hold)) = self.holder.take() {
            let _ = spawn::kill(pid, libc::SIGKILL).and_then(|()| spawn::wait(pid));
        }
    }
}

fn key(mapping: &Mapping) -> (u64, u64, &Path) {
    (mapping.device, mapping.inode, &mapping.path)
}

fn entry(mapping: &Mapping) -> String {
    format!("{:x}-{:x}", mapping.range.start, mapping.range.end)
}

/// A descriptor of each file that has lost its name, as the job would write its link, by inode and former name.
fn open_files(survey: &Survey) -> HashMap<(u64, PathBuf), PathBuf> {
    let mut found = HashMap::new();
    for process in &survey.processes {
        for (link, target) in process::descriptors(process.pid as u32) {
            if let Some(file) =
                target.as_os_str().as_bytes().ends_with(DELETED).then(|| fs::metadata(&link).ok()).flatten()
            {
                let own =
                    Path::new(&format!("/proc/{}/fd", process.own_pid)).join(link.file_name().unwrap_or_default());
                found.insert((file.ino(), target), own);
            }
        }
    }
    found
}

/// A path by which CRIU can open a mapping's file, if there is one.
fn locate(mapping: &Mapping, survey: &Survey, open: &HashMap<(u64, PathBuf), PathBuf>) -> Result<Option<PathBuf>> {
    let (path, name) = (&mapping.path, mapping.path.as_os_str().as_bytes());
    let refuse = |why: &str| {
        let (process, path) = (proc::describe(mapping.pid), path.display());
        Err(Error::Unsupported(format!("{process} has {path} mapped, which {why}, and only root can save that")))
    };
    // On overlayfs before Linux 6.8, a mapping shows the inode of the layer below.
    let is_it = |file: fs::Metadata| {
        let is_layered =
            || rustix::fs::statfs(survey.view.at(path)).is_ok_and(|it| it.f_type == libc::OVERLAYFS_SUPER_MAGIC);
        file.ino() == mapping.inode || is_layered()
    };
    if fs::metadata(survey.view.at(path)).is_ok_and(is_it) {
        return Ok(Some(path.clone()));
    }
    if let Some(descriptor) = open.get(&(mapping.inode, path.clone())) {
        return Ok(Some(descriptor.clone()));
    }
    if name.starts_with(b"/[aio]") || name.starts_with(b"/anon_hugepage") {
        return refuse("is the kernel's");
    }
    if !path.is_absolute() || survey::is_memfd(path) {
        return Ok(None);
    }
    if !name.ends_with(DELETED) {
        return refuse("is not at that path");
    }
    // `sem_open` maps a file, and then gives it its name.
    let parent = path.parent().unwrap_or(path);
    let mut beside = fs::read_dir(survey.view.at(parent)).into_iter().flatten().flatten();
    Ok(beside.find(|other| other.ino() == mapping.inode).map(|other| parent.join(other.file_name())))
}

fn new_copy(mapping: &Mapping) -> io::Result<File> {
    const LONGEST: usize = 249;
    let name = mapping.path.as_os_str().as_bytes();
    let name = name.strip_suffix(DELETED).unwrap_or(name);
    let name = name.strip_prefix(b"/memfd:").unwrap_or(name);
    Ok(memfd_create(OsStr::from_bytes(&name[..name.len().min(LONGEST)]), MemfdFlags::CLOEXEC)?.into())
}

/// Fails unless the file ends at `address`, which cannot be read. A full tmpfs or a protection gives the same error.
fn check_end(memory: &File, mapping: &Mapping, address: u64) -> io::Result<()> {
    const MOST_PAGES: usize = 1 << 16;
    let mut later = (address..mapping.range.end).step_by(PAGE).skip(1).take(MOST_PAGES);
    let is_empty = address == mapping.range.start && mapping.offset == 0;
    if is_empty || later.any(|page| memory.read_at(&mut [0], page).is_ok()) {
        return Err(io::Error::other("a part cannot be read, as happens when its file system is full"));
    }
    Ok(())
}

/// Adds to `copy` the pages of the file that a mapping shows. CRIU saves those that the process has made its own.
fn fill(copy: &File, mapping: &Mapping) -> io::Result<()> {
    const PIECE: usize = 1 << 20;
    const OF_FILE: u64 = 1 << 61;
    let open = |name| File::open(process::file(mapping.pid as u32, name));
    let (memory, table) = (open("mem")?, open("pagemap")?);
    let (mut piece, mut flags, mut address) = (vec![0; PIECE], [0; PIECE / PAGE * 8], mapping.range.start);
    while address < mapping.range.end {
        let length = match memory.read_at(&mut piece[..PIECE.min((mapping.range.end - address) as usize)], address) {
            Ok(length @ 1..) => length,
            Err(error) if error.raw_os_error() != Some(libc::EIO) => return Err(error),
            _ => return check_end(&memory, mapping, address),
        };
        let offset = mapping.offset + address - mapping.range.start;
        copy.set_len(copy.metadata()?.len().max(offset + length as u64))?;
        table.read_exact_at(&mut flags[..length / PAGE * 8], address / PAGE as u64 * 8)?;
        for (number, (page, flags)) in piece[..length].chunks(PAGE).zip(flags.as_chunks().0).enumerate() {
            // Reading has brought each page in, but the kernel may have dropped it again, and then it is the file's.
            let is_own = u64::from_ne_bytes(*flags) >> 62 != 0 && u64::from_ne_bytes(*flags) & OF_FILE == 0;
            if !is_own && page != [0; PAGE] {
                copy.write_all_at(page, offset + (number * PAGE) as u64)?;
            }
        }
        address += length as u64;
    }
    Ok(())
}

//! Takes the copying of the job's memory from CRIU, which does it on one thread and straight into files.
//!
//! CRIU numbers its page files in the order in which it writes them. Those of the processes are made links to
//! `/dev/null` beforehand, so CRIU only lists the pages. While the tree is still frozen, all cores copy the listed
//! pages into memory, and the files are written when the job runs again.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{ptr, slice, thread};

use crate::error::{Context, Error, Result};
use crate::images::Image;
use crate::survey::Survey;
use crate::tree::Process;
use crate::{Pid, procfs};

const PAGE: usize = 4096;
/// What a thread copies at a time: whole huge pages of the buffer.
const PIECE: usize = 4 << 20;
const MOST_THREADS: usize = 16;

/// `pagemap-PID.img`: a head, then one entry per run of pages.
mod pagemap {
    pub const FILE_NUMBER: u32 = 1;
    pub const ADDRESS: u32 = 1;
    /// The run's length in pages, before CRIU 4.2 and since.
    pub const LENGTH: [u32; 2] = [2, 5];
    pub const FLAGS: u32 = 4;
    pub const PRESENT: u64 = 4;
}

fn page_file(images: &Path, number: u64) -> PathBuf {
    images.join(format!("pages-{number}.img"))
}

/// The size of a process's private memory. Zombies have none, and get no page file.
fn private_bytes(pid: Pid) -> Option<u64> {
    let status = procfs::text(format!("/proc/{pid}/status"));
    let kilobytes = |key| procfs::value(&status, key).and_then(leading_number);
    Some((kilobytes("RssAnon")? + kilobytes("VmSwap").unwrap_or(0)) * 1024)
}

/// A buffer for each process, touched before the stall because that can cost more than the copy.
#[derive(Default)]
pub(crate) struct Room(HashMap<Pid, Buffer>);

impl Room {
    pub fn reserve(processes: &[Pid]) -> Self {
        let sizes: Vec<(Pid, u64)> = processes.iter().filter_map(|&pid| Some((pid, private_bytes(pid)?))).collect();
        let mut room = Self::default();
        if room.could_hold(sizes.iter().map(|(_, size)| size).sum()) {
            room.0.extend(sizes.into_iter().filter_map(|(pid, size)| Some((pid, Buffer::new(size as usize).ok()?))));
            let pieces = room.0.values_mut().flat_map(|buffer| buffer.bytes().chunks_mut(PIECE));
            let _ = in_parallel(pieces.collect(), |piece| {
                piece.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
                Ok(())
            });
        }
        room
    }

    fn could_hold(&self, bytes: u64) -> bool {
        bytes <= (spare_memory() + self.0.values().map(|buffer| buffer.length as u64).sum::<u64>()) / 2
    }
}

/// Diverts the page files that the frozen processes will get, and returns their numbers: none if memory is short.
pub(crate) fn divert(images: &Path, survey: &Survey, room: &mut Room) -> Vec<u64> {
    let live = survey.processes.iter().filter_map(|process| Some((process.pid, private_bytes(process.pid)?)));
    let (pids, sizes): (Vec<Pid>, Vec<u64>) = live.unzip();
    if !room.could_hold(sizes.iter().sum()) {
        *room = Room::default();
        return Vec::new();
    }
    // Each memfd takes a number just before the first process that has it.
    let memfds_of = |root: bool| -> HashSet<u64> {
        survey.memfds.iter().filter(|(pid, _)| (pids.first() == Some(pid)) == root).map(|(_, inode)| *inode).collect()
    };
    let first = memfds_of(true).len() as u64 + 1;
    let count = if memfds_of(false).is_subset(&memfds_of(true)) { pids.len() as u64 } else { 1 };
    (first..first + count).filter(|&number| symlink("/dev/null", page_file(images, number)).is_ok()).collect()
}

fn leading_number(text: &str) -> Option<u64> {
    text.split_whitespace().next()?.parse().ok()
}

/// The bytes that this process can take without pressure on the machine or its control group.
fn spare_memory() -> u64 {
    let meminfo = procfs::text("/proc/meminfo");
    let mut spare = procfs::value(&meminfo, "MemAvailable").and_then(leading_number).unwrap_or(0) * 1024;
    for line in procfs::text("/proc/self/cgroup").lines() {
        let (mount, limit, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", "memory.current", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let read = |name| procfs::text(Path::new(mount).join(group).join(name));
            if let (Some(limit), Some(used)) = (leading_number(&read(limit)), leading_number(&read(used))) {
                let idle_cache =
                    read("memory.stat").lines().find_map(|l| leading_number(l.strip_prefix("inactive_file ")?));
                spare = spare.min(limit.saturating_sub(used.saturating_sub(idle_cache.unwrap_or(0))));
            }
        }
    }
    spare
}

/// The contents of the diverted page files.
#[derive(Default)]
pub(crate) struct Pages(Vec<(PathBuf, Buffer)>);

impl Pages {
    /// Copies what CRIU wrote to the `diverted` files from the frozen processes.
    pub fn capture(images: &Path, processes: &[Process], diverted: &[u64], mut room: Room) -> Result<Self> {
        let mut pages = Self::default();
        let mut sources = Vec::new();
        for process in processes.iter().filter(|_| !diverted.is_empty()) {
            let map = Image::read_optional(images, &format!("pagemap-{}.img", process.own_pid))?.entries;
            let Some((head, runs)) = map.split_first() else { continue };
            if !diverted.contains(&head.number(pagemap::FILE_NUMBER)) {
                continue;
            }
            let runs = runs.iter().filter(|run| run.number(pagemap::FLAGS) & pagemap::PRESENT != 0).map(|run| {
                let [old, new] = pagemap::LENGTH.map(|field| run.number(field) as usize);
                (run.number(pagemap::ADDRESS), old.max(new) * PAGE)
            });
            let runs: Vec<(u64, usize)> = runs.collect();
            let length = runs.iter().map(|(_, length)| length).sum();
            let buffer = room.0.remove(&process.pid).map_or_else(|| Buffer::new(length), |old| old.resize(length));
            let buffer = buffer.cannot(|| "allocate room for the job's memory".into())?;
            // Not process_vm_readv: it pins pages, which ends their sharing between forked processes.
            let path = format!("/proc/{}/mem", process.pid);
            sources.push((File::open(&path).cannot(|| format!("open {path}"))?, runs));
            pages.0.push((page_file(images, head.number(pagemap::FILE_NUMBER)), buffer));
        }
        if pages.0.len() != diverted.len() {
            return Err(Error::Transient("CRIU numbered its page files in an unexpected way".into()));
        }
        let pieces = sources.iter().zip(&mut pages.0).flat_map(|((memory, runs), (_, buffer))| {
            split(runs, buffer.bytes()).into_iter().map(move |piece| (memory, piece))
        });
        in_parallel(pieces.collect(), |(memory, piece)| {
            piece.into_iter().try_for_each(|(address, target)| memory.read_exact_at(target, address))
        })
        .cannot(|| "read the job's memory".into())?;
        Ok(pages)
    }

    /// Replaces the links by the files that CRIU would have written.
    pub fn write(self) -> io::Result<()> {
        in_parallel(self.0, |(path, mut buffer)| {
            fs::remove_file(&path)?;
            File::options().write(true).create_new(true).mode(0o600).open(&path)?.write_all(buffer.bytes())
        })
    }
}

/// Cuts `buffer` into pieces, each a list of addresses in the process and the places for their bytes.
fn split<'a>(runs: &[(u64, usize)], mut buffer: &'a mut [u8]) -> Vec<Vec<(u64, &'a mut [u8])>> {
    let (mut pieces, mut piece) = (Vec::new(), Vec::new());
    let mut room = PIECE;
    for &(mut address, mut left) in runs {
        while left > 0 {
            if room == 0 {
                pieces.push(std::mem::take(&mut piece));
                room = PIECE;
            }
            let length = left.min(room);
            let target;
            (target, buffer) = buffer.split_at_mut(length);
            piece.push((address, target));
            (address, left, room) = (address + length as u64, left - length, room - length);
        }
    }
    pieces.push(piece);
    pieces
}

fn in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) -> io::Result<()> + Sync) -> io::Result<()> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(items.len());
    let items = Mutex::new(items.into_iter());
    let drain = || std::iter::from_fn(|| items.lock().ok()?.next()).try_for_each(&work);
    thread::scope(|scope| {
        let helpers: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, drain).ok()).collect();
        let own = drain();
        let joined =
            helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        joined.chain([own]).collect()
    })
}

/// Anonymous memory in huge pages, whose first touch is many times cheaper than that of a file's pages.
struct Buffer {
    start: *mut u8,
    length: usize,
}

// SAFETY: a buffer is the only owner of its memory, which is not tied to a thread.
unsafe impl Send for Buffer {}

impl Buffer {
    fn new(length: usize) -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let mapped = Self::mapped(length);
        // SAFETY: this creates a new mapping, and gives advice on that alone.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), mapped, access, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            libc::madvise(start, mapped, libc::MADV_HUGEPAGE);
            libc::madvise(start, mapped, libc::MADV_DONTFORK);
            Ok(Self { start: start.cast(), length })
        }
    }

    fn resize(mut self, length: usize) -> io::Result<Self> {
        let (old, new) = (Self::mapped(self.length), Self::mapped(length));
        // SAFETY: this is the buffer's own mapping, which nothing borrows. It stays as it is if the call fails.
        let start = unsafe { libc::mremap(self.start.cast(), old, new, libc::MREMAP_MAYMOVE) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        (self.start, self.length) = (start.cast(), length);
        Ok(self)
    }

    /// The kernel aligns a mapping to huge pages if its length is a multiple of them.
    fn mapped(length: usize) -> usize {
        length.max(1).next_multiple_of(2 << 20)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping has at least this length, is initialised, and is borrowed with the buffer.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing borrows it any more.
        unsafe { libc::munmap(self.start.cast(), Self::mapped(self.length)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_cut_at_the_ends_of_pieces() {
        let runs = [(0x1000, PAGE), (0x4000_0000, PIECE), (0x8000_0000, PAGE)];
        let mut buffer = vec![0; PIECE + 2 * PAGE];
        let pieces = split(&runs, &mut buffer);
        let shape: Vec<Vec<_>> =
            pieces.iter().map(|piece| piece.iter().map(|(at, to)| (*at, to.len())).collect()).collect();
        let rest = 0x4000_0000 + (PIECE - PAGE) as u64;
        assert_eq!(shape, [[(0x1000, PAGE), (0x4000_0000, PIECE - PAGE)], [(rest, PAGE), (0x8000_0000, PAGE)]]);
    }
}

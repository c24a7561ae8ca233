//! Takes the copying of the job's memory from CRIU, which does it on one thread and straight into files.
//!
//! CRIU numbers its page files in the order in which it writes them. Those of the processes are made links to
//! `/dev/null` beforehand, so CRIU only lists the pages. Meanwhile the [`resident`] ones are copied into memory, and
//! while the tree is still frozen, so is the rest of CRIU's list. The files are written when the job runs again.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use gpunap_os::files::write_all_at;
use gpunap_os::memory::PAGE;
use gpunap_os::threads::try_in_parallel;
use memmap2::{Advice, MmapMut, RemapOptions};

use crate::error::{Context, Error, Result};
use crate::resident::{self, Run};
use crate::survey::Survey;
use crate::tree::Process;
use crate::{Pid, images, proc};

/// What a thread copies at a time: whole huge pages of the buffer.
const PIECE: usize = 4 << 20;
const MOST_THREADS: usize = 16;
/// A mapping is searched for resident pages if it is at most this many times the size of all the process's.
const SPARSEST: u64 = 8;

fn page_file(images: &Path, number: u64) -> PathBuf {
    images.join(format!("pages-{number}.img"))
}

/// The size of a process's private memory. Zombies have none, and get no page file.
fn private_bytes(pid: Pid) -> Option<u64> {
    let status = proc::status(pid)?;
    Some((status.rssanon? + status.vmswap.unwrap_or(0)) * 1024)
}

/// A buffer for each process, touched before the stall because that can cost more than the copy.
#[derive(Default)]
pub(crate) struct Buffers(HashMap<Pid, Buffer>);

impl Buffers {
    /// `growth` has what some processes will add before they are frozen.
    pub fn reserve(processes: &[Pid], growth: &[(Pid, u64)]) -> Self {
        let more = |pid| growth.iter().find(|(growing, _)| *growing == pid).map_or(0, |(_, bytes)| *bytes);
        let sizes: Vec<(Pid, u64)> =
            processes.iter().filter_map(|&pid| Some((pid, private_bytes(pid)? + more(pid)))).collect();
        let mut buffers = Self::default();
        if buffers.could_hold(sizes.iter().map(|(_, size)| size).sum()) {
            buffers.0.extend(sizes.into_iter().filter_map(|(pid, size)| Some((pid, Buffer::new(size as usize).ok()?))));
            let pieces = buffers.0.values_mut().flat_map(|buffer| buffer.bytes().chunks_mut(PIECE));
            let _ = in_parallel(pieces.collect(), cores(), |piece| {
                piece.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
                Ok(())
            });
        }
        buffers
    }

    /// Copies what it can of the frozen processes' pages, on the cores that CRIU leaves. After a failure it has none.
    pub fn copy_resident(&mut self) {
        for (&pid, buffer) in &mut self.0 {
            buffer.held = resident::runs(pid, SPARSEST * buffer.length as u64, buffer.length).unwrap_or_default();
        }
        let reads = self.0.iter_mut().filter(|(_, buffer)| !buffer.held.is_empty());
        let reads = reads.map(|(&pid, buffer)| (pid, &buffer.held[..], &mut buffer.memory[..]));
        if let Err(error) = read(reads.collect(), cores().div_ceil(2)) {
            tracing::debug!(%error, "cannot copy the job's memory beside CRIU");
            self.0.values_mut().for_each(|buffer| buffer.held.clear());
        }
    }

    fn could_hold(&self, bytes: u64) -> bool {
        bytes <= (gpunap_os::memory::available() + self.0.values().map(|buffer| buffer.length as u64).sum::<u64>()) / 2
    }
}

/// Diverts the page files that the frozen processes will get, and returns their numbers: none if memory is short.
pub(crate) fn divert(images: &Path, survey: &Survey, buffers: &mut Buffers) -> Vec<u64> {
    let live = survey.processes.iter().filter_map(|process| Some((process.pid, private_bytes(process.pid)?)));
    let (pids, sizes): (Vec<Pid>, Vec<u64>) = live.unzip();
    if !buffers.could_hold(sizes.iter().sum()) {
        *buffers = Buffers::default();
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

/// The contents of the diverted page files, each as the parts of a buffer.
#[derive(Default)]
pub(crate) struct Pages(Vec<(PathBuf, Buffer, Vec<Range<usize>>)>);

impl Pages {
    /// Completes the copy of what CRIU wrote to the `diverted` files from the frozen processes.
    pub fn capture(images: &Path, processes: &[Process], diverted: &[u64], mut buffers: Buffers) -> Result<Self> {
        let (mut pages, mut rests) = (Self::default(), Vec::new());
        for process in processes.iter().filter(|_| !diverted.is_empty()) {
            let runs = images::page_runs(images, process.own_pid)?;
            let Some((number, runs)) = runs.filter(|(number, _)| diverted.contains(number)) else { continue };
            let old = buffers.0.remove(&process.pid);
            let held = old.as_ref().map_or(&[][..], |old| &old.held);
            let (start, (parts, rest)) = (resident::bytes(held), resident::locate(&runs, held));
            let length = start + resident::bytes(&rest);
            let buffer = old.map_or_else(|| Buffer::new(length), |old| old.grow(length));
            let buffer = buffer.cannot(|| "allocate a buffer for the job's memory".into())?;
            tracing::debug!(process.pid, beside = start, after = length - start, "bytes copied beside and after CRIU");
            rests.push((process.pid, rest, start));
            pages.0.push((page_file(images, number), buffer, parts));
        }
        if pages.0.len() != diverted.len() {
            return Err(Error::Transient("CRIU numbered its page files in an unexpected way".into()));
        }
        let reads = rests.iter().zip(&mut pages.0);
        let reads = reads.map(|((pid, rest, start), (_, buffer, _))| (*pid, &rest[..], &mut buffer.memory[*start..]));
        read(reads.collect(), cores()).cannot(|| "read the job's memory".into())?;
        Ok(pages)
    }

    /// Replaces the links by the files that CRIU would have written.
    pub fn write(self) -> io::Result<()> {
        in_parallel(self.0, cores(), |(path, buffer, parts)| {
            fs::remove_file(&path)?;
            let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            write_all_at(&file, &parts.into_iter().map(|part| &buffer.memory[part]).collect::<Vec<_>>(), 0)
        })
    }
}

/// Copies each process's runs back to back into its buffer.
fn read(reads: Vec<(Pid, &[Run], &mut [u8])>, threads: usize) -> io::Result<()> {
    // Not process_vm_readv: it pins pages, which ends their sharing between forked processes.
    let files = reads.iter().map(|(pid, ..)| File::open(format!("/proc/{pid}/mem"))).collect::<io::Result<Vec<_>>>()?;
    let pieces = files
        .iter()
        .zip(reads)
        .flat_map(|(memory, (_, runs, buffer))| split(runs, buffer).into_iter().map(move |piece| (memory, piece)));
    in_parallel(pieces.collect(), threads, |(memory, piece)| {
        piece.into_iter().try_for_each(|(address, target)| memory.read_exact_at(target, address))
    })
}

/// Cuts `buffer` into pieces, each a list of addresses in the process and the places for their bytes.
fn split<'a>(runs: &[Run], mut buffer: &'a mut [u8]) -> Vec<Vec<(u64, &'a mut [u8])>> {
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

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS)
}

fn in_parallel<T: Send>(items: Vec<T>, threads: usize, work: impl Fn(T) -> io::Result<()> + Sync) -> io::Result<()> {
    try_in_parallel(items, threads, |(), item| work(item)).map(drop)
}

/// Anonymous memory in huge pages, whose first touch is many times cheaper than that of a file's pages.
struct Buffer {
    memory: MmapMut,
    length: usize,
    /// The process's pages that lie back to back at its start.
    held: Vec<Run>,
}

impl Buffer {
    fn new(length: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(Self::mapped(length))?;
        let _ = [Advice::HugePage, Advice::DontFork].map(|advice| memory.advise(advice));
        Ok(Self { memory, length, held: Vec::new() })
    }

    fn grow(mut self, length: usize) -> io::Result<Self> {
        let length = length.max(self.length);
        // SAFETY: the mapping is anonymous, so it cannot come to reach past the end of a file.
        unsafe { self.memory.remap(Self::mapped(length), RemapOptions::new().may_move(true)) }?;
        Ok(Self { length, ..self })
    }

    /// The kernel aligns a mapping to huge pages if its length is a multiple of them.
    fn mapped(length: usize) -> usize {
        length.max(1).next_multiple_of(2 << 20)
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory[..self.length]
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

//! The pages that can be copied while CRIU is still at work on their frozen process.
//!
//! They are those of private mappings that are writable and not executable. CRIU puts its own code into executable
//! mappings and its data into a shared one. The kernel still updates each thread's `rseq` area, which it sets anew after
//! a restore. So the copy is as good as one taken afterwards.

use gpunap_os::memory::PAGE;
use gpunap_os::process;
use procfs::process::{MemoryPageFlags, PageInfo, Process};

use crate::Pid;

/// The address and length of some whole pages.
pub(crate) type Run = (u64, usize);

pub(crate) fn bytes(runs: &[Run]) -> usize {
    runs.iter().map(|(_, length)| length).sum()
}

/// Up to `most` bytes of a process's own resident pages, in order, from mappings no larger than `largest`.
pub(crate) fn runs(pid: Pid, largest: u64, most: usize) -> Option<Vec<Run>> {
    let (maps, mut pagemap) = (process::maps(pid as u32)?, Process::new(pid).ok()?.pagemap().ok()?);
    let mappings = maps.lines().filter_map(|line| {
        let (range, _) = line.split_once(' ').filter(|(_, rest)| rest.starts_with("rw-p"))?;
        let [start, end] = <[_; 2]>::from(range.split_once('-')?).map(|it| u64::from_str_radix(it, 16).ok());
        Some(start?..end?).filter(|range| range.end - range.start <= largest)
    });
    let (mut runs, mut room) = (Vec::<Run>::new(), most / PAGE);
    for mapping in mappings {
        let pages = pagemap.get_range_info(mapping.start as usize / PAGE..mapping.end as usize / PAGE).ok()?;
        for (address, _) in mapping.step_by(PAGE).zip(pages).filter(|(_, page)| is_own(page)).take(room) {
            room -= 1;
            match runs.last_mut().filter(|(start, length)| start + *length as u64 == address) {
                Some((_, length)) => *length += PAGE,
                None => runs.push((address, PAGE)),
            }
        }
    }
    // Mappings can change between two reads of the list, as CRIU adds its own.
    runs.is_sorted_by(|(start, length), (next, _)| start + *length as u64 <= *next).then_some(runs)
}

fn is_own(page: &PageInfo) -> bool {
    let is_anonymous = |flags: &MemoryPageFlags| !flags.contains(MemoryPageFlags::FILE);
    matches!(page, PageInfo::MemoryPage(flags) if flags.contains(MemoryPageFlags::PRESENT) && is_anonymous(flags))
}

/// Where the `wanted` runs lie in a buffer that has the `held` ones back to back, and after those the runs that are
/// returned too.
pub(crate) fn locate(wanted: &[Run], held: &[Run]) -> (Vec<std::ops::Range<usize>>, Vec<Run>) {
    let offsets: Vec<usize> = held.iter().scan(0, |sum, run| Some(std::mem::replace(sum, *sum + run.1))).collect();
    let (mut parts, mut rest, mut end) = (Vec::new(), Vec::new(), bytes(held));
    for &(mut address, mut left) in wanted {
        while left > 0 {
            let next = held.partition_point(|&(start, length)| start + length as u64 <= address);
            let (offset, length) = match held.get(next) {
                Some(&(start, length)) if start <= address => {
                    let skipped = (address - start) as usize;
                    (offsets[next] + skipped, left.min(length - skipped))
                }
                later => {
                    let length = later.map_or(left, |(start, _)| left.min((start - address) as usize));
                    rest.push((address, length));
                    end += length;
                    (end - length, length)
                }
            };
            parts.push(offset..offset + length);
            (address, left) = (address + length as u64, left - length);
        }
    }
    (parts, rest)
}

#[cfg(test)]
mod tests {
    use memmap2::{Advice, MmapMut};

    use super::*;

    #[test]
    fn every_wanted_byte_is_found_among_the_held_or_added_after_them() {
        let runs_of = |set: u32| {
            let addresses: Vec<u64> = (0..7).filter(|address| set >> address & 1 == 1).collect();
            addresses.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run.len())).collect::<Vec<Run>>()
        };
        let all = |runs: &[Run]| runs.iter().flat_map(|&(start, len)| start..start + len as u64).collect::<Vec<_>>();
        for (wanted, held) in (0..1 << 14).map(|sets| (sets >> 7, sets & 127)) {
            let (parts, rest) = locate(&runs_of(wanted), &runs_of(held));
            let buffer = [all(&runs_of(held)), all(&rest)].concat();
            let found: Vec<u64> = parts.into_iter().flat_map(|part| buffer[part].to_vec()).collect();
            assert_eq!((found, rest), (all(&runs_of(wanted)), runs_of(wanted & !held)));
        }
    }

    #[test]
    fn only_written_pages_of_data_are_resident_and_no_more_than_fit() {
        let [mut data, mut code] = [(); 2].map(|()| MmapMut::map_anon(8 * PAGE).unwrap());
        data.advise(Advice::NoHugePage).unwrap();
        [1, 2, 5].into_iter().for_each(|page| (data[page * PAGE], code[page * PAGE]) = (1, 1));
        let (code, pid) = (code.make_exec().unwrap(), std::process::id() as Pid);
        let found = std::iter::repeat_with(|| runs(pid, u64::MAX, usize::MAX)).take(9).flatten().next().unwrap();
        let lacking = |start: *const u8| locate(&[(start as u64, 8 * PAGE)], &found).1;
        let at = |page: usize, count: usize| (data[page * PAGE..].as_ptr() as u64, count * PAGE);
        assert_eq!(lacking(data.as_ptr()), [at(0, 1), at(3, 2), at(6, 2)]);
        assert_eq!(bytes(&lacking(code.as_ptr())), 8 * PAGE);
        assert_eq!(runs(pid, u64::MAX, 3 * PAGE + 1).map(|runs| bytes(&runs)), Some(3 * PAGE));
        assert_eq!(runs(pid, 0, usize::MAX), Some(Vec::new()));
    }
}

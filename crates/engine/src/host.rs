//! Host memory and cores.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use gpunap_protocol::{Kind, Result};

const HUGE_PAGE: usize = 2 << 20;
const PAGE: usize = 4096;

/// A private or file-backed mapping that asks for huge pages, and that children and core dumps leave out.
pub(crate) struct Region {
    address: usize,
    len: usize,
}

impl Region {
    /// Maps `len` bytes at a multiple of `align`, from a file and offset or from nowhere, preferably on `node`.
    pub(crate) fn map(len: usize, align: usize, file: Option<(&File, u64)>, node: Option<u32>) -> io::Result<Self> {
        let align = align.max(HUGE_PAGE);
        let anonymous = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let (flags, descriptor, offset) =
            file.map_or((anonymous, -1, 0), |(file, at)| (libc::MAP_SHARED, file.as_raw_fd(), at));
        // SAFETY: the first call takes unused addresses, and all later ones stay inside those.
        unsafe {
            let room = libc::mmap(std::ptr::null_mut(), len + align, libc::PROT_NONE, anonymous, -1, 0);
            if room == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let region = Self { address: (room as usize).next_multiple_of(align), len };
            let (start, before) = (region.start().cast::<libc::c_void>(), region.address - room as usize);
            if before > 0 {
                libc::munmap(room, before);
            }
            libc::munmap(start.add(len), align - before);
            let access = libc::PROT_READ | libc::PROT_WRITE;
            if libc::mmap(start, len, access, flags | libc::MAP_FIXED, descriptor, offset as i64) == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
                libc::madvise(start, len, advice);
            }
            if let Some(mask) = node.and_then(|node| 1u64.checked_shl(node)) {
                libc::syscall(
                    libc::SYS_mbind,
                    start,
                    len,
                    libc::MPOL_PREFERRED,
                    &raw const mask,
                    u64::BITS as usize + 1,
                    0,
                );
            }
            Ok(region)
        }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives every page its memory now.
    pub(crate) fn populate(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        unsafe { populate(self.start(), self.len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, which is not used again.
        unsafe { libc::munmap(self.start().cast(), self.len) };
    }
}

/// Gives every page of a range its memory, and keeps the contents.
///
/// # Safety
/// The range must be a writable mapping that nobody else is writing to.
pub unsafe fn populate(start: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: the caller vouches for the range.
    if unsafe { libc::madvise(start.cast(), len, libc::MADV_POPULATE_WRITE) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    // Linux before 5.14 lacks the advice.
    if error.raw_os_error() != Some(libc::EINVAL) {
        return Err(error);
    }
    for offset in (0..len).step_by(PAGE) {
        // SAFETY: inside the range, and it writes back what it read.
        unsafe { start.add(offset).write_volatile(start.add(offset).read_volatile()) };
    }
    Ok(())
}

/// How many threads should copy: enough to fill the link, leaving two cores free where there are that many.
pub fn workers() -> usize {
    const ENOUGH: usize = 14;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.saturating_sub(2).clamp(cores.min(2), ENOUGH)
}

/// Runs `work` on every input, on up to `threads` threads and this one, and returns the outcomes in order.
///
/// It gets by with the threads that it can start, and a panic becomes that input's failure.
pub fn in_parallel<I: Send, T: Send>(
    inputs: Vec<I>,
    threads: usize,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let helpers = threads.min(inputs.len()).saturating_sub(1);
    let queue = std::sync::Mutex::new(inputs.into_iter().enumerate());
    let drain = || {
        let next = || queue.lock().ok()?.next();
        std::iter::from_fn(next).map(|(index, input)| (index, catch(|| work(input)))).collect::<Vec<_>>()
    };
    let mut outcomes = std::thread::scope(|scope| {
        let started: Vec<_> = (0..helpers).flat_map(|_| worker().spawn_scoped(scope, drain)).collect();
        let mut outcomes = drain();
        outcomes.extend(started.into_iter().flat_map(|helper| helper.join().unwrap_or_default()));
        outcomes
    });
    outcomes.sort_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

/// Turns a panic into a failure.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Kind::Failed.because(format_args!("internal error: {}", text.unwrap_or("panic"))))
    })
}

/// The name of gpunap's threads.
pub const THREAD_NAME: &str = "gpunap-worker";

/// A builder for one of gpunap's threads.
pub fn worker() -> std::thread::Builder {
    std::thread::Builder::new().name(THREAD_NAME.into())
}

/// The bytes that this process can still take without meeting the OOM killer, on the machine and in its cgroups.
pub fn available() -> u64 {
    available_to("self")
}

/// The same for the process that has this name in `/proc`.
pub fn available_to(process: impl std::fmt::Display) -> u64 {
    let machine = field(Path::new("/proc/meminfo"), "MemAvailable:").map_or(u64::MAX, |kib| kib << 10);
    let groups = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default();
    let in_groups = groups.lines().filter_map(|line| {
        let (root, names, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", ["memory.max", "memory.current", ""], path),
            [_, "memory", path] => {
                ("/sys/fs/cgroup/memory", ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"], path)
            }
            _ => return None,
        };
        let own = Path::new(root).join(path.trim_start_matches('/'));
        own.ancestors().take_while(|group| group.starts_with(root)).filter_map(|group| room_in(group, names)).min()
    });
    in_groups.fold(machine, u64::min)
}

fn room_in(group: &Path, [limit, usage, prefix]: [&str; 3]) -> Option<u64> {
    let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    let cache = |list| field(&group.join("memory.stat"), &format!("{prefix}{list}_file ")).unwrap_or(0);
    Some(number(limit)?.saturating_sub(number(usage)?.saturating_sub(cache("active") + cache("inactive"))))
}

/// This process's private resident memory.
pub fn resident() -> u64 {
    field(Path::new("/proc/self/status"), "RssAnon:").unwrap_or(0) << 10
}

fn field(file: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

//! The control page: the memory through which other processes reach a simulated driver.
//!
//! It is a memfd that they open through `/proc/PID/fd`. Nothing in it depends on a pid or a path, so CRIU can dump
//! it, and each restored copy of a process has its own.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

pub use crate::futex::{futex_wait, futex_wake};
use crate::rules::Rules;
pub use crate::rules::base_name;

/// The owner's descriptor rests at this offset, which tells it from a visitor's descriptor for another page.
const OWNER_OFFSET: u64 = 7_777;

/// A process's checkpoint state, numbered as `CUprocessState`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// CUDA calls run.
    Running = 0,
    /// CUDA calls wait.
    Locked = 1,
    /// CUDA calls wait, and the process holds nothing of any device.
    Checkpointed = 2,
    /// A restore failed, for good.
    Failed = 3,
}

/// The page's layout. All zeroes is its initial value.
#[repr(C)]
pub struct Page {
    state: AtomicU32,
    /// Whether a thread serves requests, as one does from `cuInit` on.
    pub serving: AtomicBool,
    posted: AtomicU32,
    answered: AtomicU32,
    action: AtomicU32,
    argument: AtomicU32,
    result: AtomicI32,
    /// Injected faults.
    pub rules: Rules,
    argument_high: AtomicU32,
    /// How often the driver has restored the process.
    pub restores: AtomicU32,
}

impl Page {
    /// Makes the calling process's page. The file must stay open for others to find it.
    pub fn create() -> io::Result<(&'static Self, File)> {
        let mut file = File::from(memfd_create("gpunap-sim-control", MemfdFlags::CLOEXEC)?);
        file.set_len(size_of::<Self>().next_multiple_of(4096) as u64)?;
        let page = std::mem::ManuallyDrop::new(map(&file)?).as_ptr().cast();
        file.seek(SeekFrom::Start(OWNER_OFFSET))?;
        // SAFETY: the mapping is never removed, and holds a `Page`.
        Ok((unsafe { &*page }, file))
    }

    /// The checkpoint state.
    pub fn state(&self) -> State {
        match self.state.load(SeqCst) {
            0 => State::Running,
            1 => State::Locked,
            2 => State::Checkpointed,
            _ => State::Failed,
        }
    }

    /// Publishes the checkpoint state.
    pub fn set_state(&self, state: State) {
        self.state.store(state as u32, SeqCst);
    }

    /// Answers each [`Remote::request`] with `handle(action, argument)`.
    pub fn serve(&self, handle: impl Fn(u32, u64) -> i32) -> ! {
        loop {
            let posted = self.posted.load(SeqCst);
            if posted == self.answered.load(SeqCst) {
                futex_wait(&self.posted, posted, Duration::from_secs(1));
                continue;
            }
            let argument = u64::from(self.argument_high.load(SeqCst)) << 32 | u64::from(self.argument.load(SeqCst));
            self.result.store(handle(self.action.load(SeqCst), argument), SeqCst);
            self.answered.store(posted, SeqCst);
            futex_wake(&self.answered);
        }
    }
}

fn map(file: &File) -> io::Result<MmapRaw> {
    if file.metadata()?.len() < size_of::<Page>() as u64 {
        return Err(io::Error::new(ErrorKind::InvalidData, "the control page is of another build"));
    }
    MmapRaw::map_raw(file)
}

/// A view of some process's page.
pub struct Remote {
    page: MmapRaw,
    link: PathBuf,
}

impl Remote {
    /// Opens the page of a process, given its pid or the id of one of its threads. Fails with `NotFound` if it is
    /// gone or has made no call to the simulated driver.
    pub fn open(pid: u32) -> io::Result<Self> {
        let owner = format!("pos:\t{OWNER_OFFSET}\n");
        // A main thread that has exited shows no descriptors.
        let tasks = fs::read_dir(format!("/proc/{pid}/task"))?.flatten().map(|task| task.path());
        let has_files = |task: &PathBuf| fs::read_dir(task.join("fd")).map_or(true, |mut open| open.next().is_some());
        let process = PathBuf::from(format!("/proc/{pid}"));
        let task = std::iter::once(process.clone()).chain(tasks).find(has_files).unwrap_or(process);
        for entry in fs::read_dir(task.join("fd"))? {
            let entry = entry?;
            let link = entry.path();
            let info = || fs::read_to_string(task.join("fdinfo").join(entry.file_name()));
            if is_page(&link) && info().is_ok_and(|info| info.starts_with(&owner)) {
                let page = map(&OpenOptions::new().read(true).write(true).open(&link)?)?;
                return Ok(Self { page, link });
            }
        }
        Err(io::Error::new(ErrorKind::NotFound, format!("process {pid} has not called the simulated driver")))
    }

    /// Has the process's restore thread carry out a request, and returns its answer.
    pub fn request(&self, action: u32, argument: u64) -> io::Result<i32> {
        let turn = File::open(&self.link)?;
        crate::ledger::lock_exclusive(&turn)?;
        // The previous caller may have died before its answer came.
        let result = self.await_answer().and_then(|_| {
            self.action.store(action, SeqCst);
            self.argument.store(argument as u32, SeqCst);
            self.argument_high.store((argument >> 32) as u32, SeqCst);
            self.posted.fetch_add(1, SeqCst);
            futex_wake(&self.posted);
            self.await_answer()
        });
        turn.unlock().and(result)
    }

    fn await_answer(&self) -> io::Result<i32> {
        loop {
            let alive = is_page(&self.link);
            let answered = self.answered.load(SeqCst);
            if answered == self.posted.load(SeqCst) {
                return Ok(self.result.load(SeqCst));
            }
            if !alive {
                return Err(io::Error::new(ErrorKind::NotFound, "the process has gone"));
            }
            futex_wait(&self.answered, answered, Duration::from_millis(50));
        }
    }
}

fn is_page(link: &std::path::Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:gpunap-sim-control"))
}

impl Deref for Remote {
    type Target = Page;

    fn deref(&self) -> &Page {
        // SAFETY: mapped until `self` drops, and holds a `Page`.
        unsafe { &*self.page.as_ptr().cast() }
    }
}

/// The checkpoint state of a process on the simulated driver.
pub fn state(pid: u32) -> io::Result<State> {
    Ok(Remote::open(pid)?.state())
}

/// How often the simulated driver has restored a process, the times before a snapshot of it included.
pub fn restores(pid: u32) -> io::Result<u32> {
    Ok(Remote::open(pid)?.restores.load(SeqCst))
}

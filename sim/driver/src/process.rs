//! What every entry point goes through, and what the driver keeps for the process and for each thread.

use std::cell::Cell;
use std::fs::File;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use gpunap_simctl::page::Page;

use crate::error::{Error, NOT_INITIALIZED, NOT_PERMITTED, OPERATING_SYSTEM, Result, UNKNOWN};
use crate::error::{ensure, to_code};
use crate::table::{lock, serial};
use crate::{checkpoint, devices};

/// What an entry point needs before it runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// Nothing.
    Free,
    /// `cuInit`.
    Control,
    /// `cuInit`, and a process that is not locked.
    Gated,
}

static PAGE: AtomicPtr<Page> = AtomicPtr::new(ptr::null_mut());
static INITIALISED: AtomicBool = AtomicBool::new(false);
/// Set in the child of a process that had initialised the driver. Such a child takes none of our locks.
static FORKED: AtomicBool = AtomicBool::new(false);
static SETUP: Mutex<()> = Mutex::new(());

// No thread-local of the driver has a destructor: programs call CUDA from their own destructors and exit handlers.
thread_local! {
    static PER_THREAD: Cell<bool> = const { Cell::new(false) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

/// Runs the body of the entry point `symbol`.
pub fn call(symbol: &str, class: Class, per_thread: bool, body: &mut dyn FnMut() -> Result) -> i32 {
    let run = || {
        if FORKED.load(SeqCst) {
            return if class == Class::Free { body() } else { Err(NOT_INITIALIZED) };
        }
        if let Some(code) = page()?.rules.check(symbol) {
            return Err(Error(code));
        }
        if class == Class::Free {
            return body();
        }
        ensure(INITIALISED.load(SeqCst), NOT_INITIALIZED)?;
        ensure(!IN_CALLBACK.get(), NOT_PERMITTED)?;
        let _inside = (class == Class::Gated).then(checkpoint::enter);
        PER_THREAD.set(per_thread);
        body()
    };
    to_code(catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(UNKNOWN)))
}

/// Whether the running entry point is a per-thread-stream variant.
pub fn per_thread_variant() -> bool {
    PER_THREAD.get()
}

/// Identifies the calling thread. Unlike a thread id, it is never reused.
pub fn thread() -> u64 {
    if THREAD.get() == 0 {
        THREAD.set(serial());
    }
    THREAD.get()
}

/// Runs a host function of the application, in which CUDA calls are forbidden.
pub fn callback(run: impl FnOnce()) {
    IN_CALLBACK.set(true);
    run();
    IN_CALLBACK.set(false);
}

/// This process's control page, made on first use.
pub fn page() -> Result<&'static Page> {
    // SAFETY: the pointer is null or refers to a page that stays mapped.
    let existing = || unsafe { PAGE.load(SeqCst).as_ref() };
    if let Some(page) = existing() {
        return Ok(page);
    }
    let _setup = lock(&SETUP);
    if let Some(page) = existing() {
        return Ok(page);
    }
    let (page, file) = Page::create()?;
    std::mem::forget(Held::new(file)?);
    // SAFETY: the handler makes only calls that are safe after a fork, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
    PAGE.store(ptr::from_ref(page).cast_mut(), SeqCst);
    Ok(page)
}

/// `cuInit`.
pub fn initialise() -> Result {
    ensure(!FORKED.load(SeqCst), NOT_INITIALIZED)?;
    let page = page()?;
    let _setup = lock(&SETUP);
    if !INITIALISED.load(SeqCst) {
        devices::choose()?;
        checkpoint::start_restore_thread(page)?;
        INITIALISED.store(true, SeqCst);
    }
    Ok(())
}

/// One bit for each descriptor that a forked child must close.
static HELD: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

/// A descriptor that a forked child does not keep, so that the child keeps no device memory alive.
pub struct Held(File);

impl Held {
    pub fn new(file: File) -> Result<Self> {
        let fd = file.as_raw_fd() as usize;
        HELD.get(fd / 64).ok_or(OPERATING_SYSTEM)?.fetch_or(1 << (fd % 64), SeqCst);
        Ok(Self(file))
    }
}

impl Deref for Held {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let fd = self.0.as_raw_fd() as usize;
        HELD[fd / 64].fetch_and(!(1 << (fd % 64)), SeqCst);
    }
}

extern "C" fn after_fork() {
    FORKED.store(INITIALISED.load(SeqCst), SeqCst);
    PAGE.store(ptr::null_mut(), SeqCst);
    for (index, word) in HELD.iter().enumerate().filter(|(_, word)| word.load(SeqCst) != 0) {
        let bits = word.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| bits & (1 << bit) != 0) {
            // SAFETY: the descriptor is ours, and its owner is never used or dropped in the child.
            unsafe { libc::close((index * 64 + bit) as i32) };
        }
    }
}

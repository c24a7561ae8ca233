//! A suspended process that is told to end.
//!
//! Its handler for TERM, or its teardown after `exit`, would wait at the gate for ever. So its keeper resumes it, and
//! the handler can still save its work. If the GPU has no room, its CUDA calls fail as they do when the driver is shut
//! down. No signal is sent, blocked or swallowed: the application's handlers are only looked over the shoulder.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpunap_os::threads;
use gpunap_protocol::job::State;
use gpunap_protocol::{Kind, Result, keeper};

use super::PROCESS;
use crate::{gate, log, status, try_lock};

const SIGNALS: [i32; 2] = [libc::SIGTERM, libc::SIGINT];
/// How long an `exit` may take before it counts as waiting for the GPU. It may be doing so inside the driver.
const EXITING: Duration = Duration::from_secs(1);
/// How long it may take once its CUDA calls fail, and how long another command may keep the resume away.
const LAST_CHANCE: Duration = Duration::from_secs(5);
/// How many seconds an INT counts. Many programs go on after one.
const INT_COUNTS: i64 = 10;
const TICK: Duration = Duration::from_millis(50);
const NO_STATUS: i64 = i64::MIN;

/// The application's handler for each of [`SIGNALS`].
static HANDLERS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
/// Whether the application has replaced a wrapper, and may call it from its new handler. Wrapping that would loop.
static IS_CHAINED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
/// Until which second of the monotonic clock it counts as told to end.
static TOLD_UNTIL: AtomicI64 = AtomicI64::new(0);
static EXIT_STATUS: AtomicI64 = AtomicI64::new(NO_STATUS);
static IS_TENDED: AtomicBool = AtomicBool::new(false);

type Handler = extern "C" fn(i32, *mut libc::siginfo_t, *mut c_void);

unsafe extern "C" {
    fn on_exit(function: extern "C" fn(i32, *mut c_void), argument: *mut c_void) -> i32;
}

fn seconds() -> i64 {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_sec
}

extern "C" fn note_signal(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    TOLD_UNTIL.fetch_max(if signal == libc::SIGINT { seconds() + INT_COUNTS } else { i64::MAX }, SeqCst);
    let handler = HANDLERS[usize::from(signal != SIGNALS[0])].load(SeqCst);
    // SAFETY: it was stored before this function could run, and is the application's handler. On x86-64 the kernel
    // passes all three arguments to every handler, and one that takes only the first ignores the others.
    (unsafe { std::mem::transmute::<usize, Handler>(handler) })(signal, info, context);
}

extern "C" fn note_exit(status: i32, _: *mut c_void) {
    EXIT_STATUS.store(status.into(), SeqCst);
}

/// Replaces a signal's handler with what `change` makes of it, if anything.
fn swap_handler(signal: i32, change: impl FnOnce(usize) -> Option<usize>) {
    // SAFETY: all zeros is a valid sigaction, and only its handler is changed, for one that calls or was the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        if libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && let Some(new) = change(action.sa_sigaction)
        {
            action.sa_sigaction = new;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

/// While this lives, the signals that ask a process to end are noted.
pub struct Watch {
    is_wrapped: [bool; 2],
}

impl Watch {
    pub fn start() -> Self {
        let (ours, mut is_wrapped) = (note_signal as Handler as usize, [false; 2]);
        for (index, signal) in SIGNALS.into_iter().enumerate().filter(|(index, _)| !IS_CHAINED[*index].load(SeqCst)) {
            swap_handler(signal, |old| {
                is_wrapped[index] = ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&old);
                is_wrapped[index].then(|| HANDLERS[index].store(old, SeqCst)).map(|()| ours)
            });
        }
        // SAFETY: the function lives as long as the process. Those that are registered last run first.
        unsafe { on_exit(note_exit, std::ptr::null_mut()) };
        Self { is_wrapped }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        for (index, signal) in SIGNALS.into_iter().enumerate().filter(|(index, _)| self.is_wrapped[*index]) {
            swap_handler(signal, |now| {
                let is_ours = now == note_signal as Handler as usize;
                IS_CHAINED[index].store(!is_ours && ![libc::SIG_DFL, libc::SIG_IGN].contains(&now), SeqCst);
                is_ours.then(|| HANDLERS[index].load(SeqCst))
            });
        }
        TOLD_UNTIL.store(0, SeqCst);
        gate::refuse(|| false);
    }
}

/// Whether its gate stays closed until somebody acts. A paused process that no command has lacks shared memory.
fn is_stranded() -> bool {
    match status::state() {
        State::Paused => try_lock(&PROCESS).is_some(),
        state => matches!(state, State::Suspended | State::Failed),
    }
}

fn exit_status() -> Option<i32> {
    EXIT_STATUS.load(SeqCst).try_into().ok()
}

/// Sees to it that a process ends that has been told to, and cannot. To be called every now and then.
pub fn tend() {
    let is_stuck = seconds() < TOLD_UNTIL.load(SeqCst) && gate::has_waiters() || exit_status().is_some();
    if is_stuck && is_stranded() && !IS_TENDED.swap(true, SeqCst) {
        let started = threads::worker().spawn(|| {
            let _ = threads::catch(help);
            IS_TENDED.store(false, SeqCst);
        });
        IS_TENDED.fetch_and(started.is_ok(), SeqCst);
    }
}

fn wait_while(limit: Duration, holds: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while holds() && started.elapsed() < limit {
        std::thread::sleep(TICK);
    }
    holds()
}

fn help() -> Result<()> {
    wait_while(EXITING, || !gate::has_waiters());
    log::note("it has been told to end; asking for a resume");
    wait_while(LAST_CHANCE, || is_stranded() && ask_keeper().is_err_and(|failure| failure.kind == Kind::Busy));
    if wait_while(EXITING, || status::state() != State::Running && !is_stranded()) || !is_stranded() {
        return Ok(());
    }
    log::note("it cannot be resumed; its CUDA calls fail from now on");
    gate::refuse(is_stranded);
    wait_while(Duration::MAX, || is_stranded() && exit_status().is_none());
    if let Some(status) = exit_status().filter(|_| wait_while(LAST_CHANCE, is_stranded)) {
        // SAFETY: the application has asked for this, and its teardown waits for a driver that will not come back.
        unsafe { libc::_exit(status) }
    }
    Ok(())
}

/// Has the keeper resume this process.
pub fn ask_keeper() -> Result<()> {
    let _limit = gpunap_os::descriptors::RaisedLimit::raise();
    let name = status::published().keeper.clone().ok_or_else(|| Kind::Failed.because("it has no keeper"))?;
    let channel = keeper::connect(&name)?;
    channel.set_timeout(Some(Duration::from_secs(60)))?;
    channel.ask(&keeper::Request::Resume)
}

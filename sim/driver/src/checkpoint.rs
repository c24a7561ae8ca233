//! The checkpoint state machine, and the gate at which calls wait while the process is locked.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use gpunap_simctl::State;
use gpunap_simctl::page::{Page, futex_wait, futex_wake};

use crate::devices::Moves;
use crate::error::{ILLEGAL_STATE, INVALID_VALUE, NOT_READY, NOT_SUPPORTED, Result, ensure, to_code};
use crate::space::{Kind, space};
use crate::{account, block, context, multicast, stream, table};

/// The name of the thread that acts for other processes.
pub const RESTORE_THREAD: &str = "cuda-sim";

pub const LOCK: u32 = 0;
pub const CHECKPOINT: u32 = 1;
pub const RESTORE: u32 = 2;
pub const UNLOCK: u32 = 3;

/// The number of calls in progress, plus [`CLOSED`]. It is no mutex, because CRIU freezes threads that wait here.
static GATE: AtomicU32 = AtomicU32::new(0);
const CLOSED: u32 = 1 << 31;

/// The real driver keeps a checkpoint in one populated mapping, whose size tells how much room a restore needs.
static STAGING: Mutex<Option<block::Mapping>> = Mutex::new(None);
/// Nothing is kept in ours, so it need not grow with large jobs.
const MOST_STAGED: u64 = 1 << 30;

/// A call in progress.
pub struct Inside;

/// Waits until the process is not locked.
pub fn enter() -> Inside {
    while let Err(seen) = GATE.fetch_update(SeqCst, SeqCst, |gate| (gate & CLOSED == 0).then_some(gate + 1)) {
        futex_wait(&GATE, seen, Duration::from_secs(1));
    }
    Inside
}

impl Drop for Inside {
    fn drop(&mut self) {
        if GATE.fetch_sub(1, SeqCst) == CLOSED + 1 {
            futex_wake(&GATE);
        }
    }
}

fn open_gate() {
    GATE.fetch_and(!CLOSED, SeqCst);
    futex_wake(&GATE);
}

/// Starts the thread that acts for other processes.
pub fn start_restore_thread(page: &'static Page) -> Result {
    let serve = move || {
        page.serving.store(true, SeqCst);
        page.serve(|action, argument| to_code(act(page, action, argument)))
    };
    // The thread inherits a full mask, so that it never takes a signal that the application expects elsewhere.
    // SAFETY: zeroes are a valid `sigset_t`, and the caller's mask is put back.
    unsafe {
        let (mut all, mut previous) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut previous);
        let thread = std::thread::Builder::new().name(RESTORE_THREAD.into()).spawn(serve);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const previous, std::ptr::null_mut());
        thread?;
    }
    while !page.serving.load(SeqCst) {
        std::thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}

/// Takes one step in this process. `argument` is the timeout of [`LOCK`] in ms or 0, and the [`Moves`] of [`RESTORE`].
pub fn act(page: &Page, action: u32, argument: u64) -> Result {
    static STEP: Mutex<()> = Mutex::new(());
    let _step = table::lock(&STEP);
    let from = |state| ensure(page.state() == state, ILLEGAL_STATE);
    match action {
        LOCK => {
            from(State::Running)?;
            let deadline = (argument > 0).then(|| Instant::now() + Duration::from_millis(argument));
            lock(deadline).inspect_err(|_| open_gate())?;
            page.set_state(State::Locked);
        }
        CHECKPOINT => {
            from(State::Locked)?;
            checkpoint()?;
            page.set_state(State::Checkpointed);
        }
        RESTORE => {
            from(State::Checkpointed)?;
            Moves(argument).apply();
            account::rejoin().inspect_err(|_| page.set_state(State::Failed))?;
            *table::lock(&STAGING) = None;
            context::lose_preemption();
            page.restores.fetch_add(1, SeqCst);
            page.set_state(State::Locked);
        }
        UNLOCK => {
            from(State::Locked)?;
            page.set_state(State::Running);
            open_gate();
        }
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

fn lock(deadline: Option<Instant>) -> Result {
    let mut gate = GATE.fetch_or(CLOSED, SeqCst) | CLOSED;
    while gate != CLOSED {
        ensure(deadline.is_none_or(|deadline| Instant::now() < deadline), NOT_READY)?;
        futex_wait(&GATE, gate, Duration::from_millis(5));
        gate = GATE.load(SeqCst);
    }
    let Some(deadline) = deadline.filter(|_| stream::any_pending()) else { return stream::drain(|_| true, None) };
    // A kernel cannot be interrupted, so the thread that has to give up in time must not be the one that runs it.
    let (sender, drained) = mpsc::channel();
    let runner = std::thread::Builder::new()
        .name("cuda-sim-drain".into())
        .spawn(move || sender.send(stream::drain(|_| true, Some(deadline))))?;
    let outcome = drained.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|_| NOT_READY)?;
    let _ = runner.join();
    outcome
}

/// Blocks that were never shared are private host memory already, so leaving the books frees the device.
fn checkpoint() -> Result {
    let space = space();
    let managed = space.regions().any(|region| matches!(region.kind, Kind::Managed(_)));
    ensure(!managed && !block::any_imported() && !multicast::any(), NOT_SUPPORTED)?;
    let allocations = space.allocations.values().map(|allocation| &allocation.block);
    space
        .regions()
        .filter_map(|region| region.block())
        .chain(allocations)
        .try_for_each(|block| block.make_private())?;
    *table::lock(&STAGING) = block::Mapping::populated(account::leave().min(MOST_STAGED)).ok();
    Ok(())
}

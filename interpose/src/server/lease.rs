//! Going back when the caller of an operation on several nodes has died.
//!
//! The other nodes undo their parts then. A process that stayed where the operation has taken it would leave the job in
//! two states.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpunap_protocol::Kind;
use gpunap_protocol::job::{State, SuspendOptions};

use crate::process::{PROCESS, Process, ending};
use crate::{log, status, try_lock};

/// How often a resume is asked for that finds no room, or another command at work.
const ASK_AGAIN: Duration = Duration::from_millis(250);
/// How long a commit waits for the keeper to give up a resume that it has been asked for.
const GIVING_UP: Duration = Duration::from_secs(8);

/// Goes up with each return, and with whatever calls one off.
static COUNT: AtomicU64 = AtomicU64::new(0);
/// Whether the keeper may be at work on a return.
static IS_ASKING: AtomicBool = AtomicBool::new(false);

/// See [`gpunap_protocol::job::Request::Lease`].
pub(super) struct Lease {
    back_to: Option<State>,
}

impl Lease {
    /// The connection has to have the process.
    pub fn new(back_to: Option<State>) -> Self {
        let started = Instant::now();
        while back_to.is_none() && IS_ASKING.load(SeqCst) && started.elapsed() < GIVING_UP {
            std::thread::sleep(Duration::from_millis(5));
        }
        Self { back_to }
    }

    /// The connection has ended, and still has the process. A resume is undone now, and a suspend by the result.
    pub fn end(self, process: &mut Process) -> Option<Return> {
        match (self.back_to, status::state()) {
            (None, _) => call_off(),
            (Some(State::Suspended), State::Paused) => {
                let undo = SuspendOptions { undo: true, keep_context: Some(Default::default()), ..Default::default() };
                let _ = process.act("end of lease", |process| process.suspend(&undo, None));
            }
            (Some(State::Running), State::Suspended) => return Some(Return(COUNT.fetch_add(1, SeqCst) + 1)),
            _ => {}
        }
        None
    }
}

/// The process need not return any more, if it was to.
pub(super) fn call_off() {
    COUNT.fetch_add(1, SeqCst);
}

/// A suspend that is to be undone. That holds until the process has run, or another operation has committed.
pub(super) struct Return(u64);

impl Return {
    fn is_due(&self) -> bool {
        COUNT.load(SeqCst) == self.0 && !matches!(status::state(), State::Running | State::Failed)
    }

    /// The keeper resumes the process, since that takes room and neighbours into account. No connection may have it.
    pub fn carry_out(self) {
        while self.is_due() {
            let asks = try_lock(&PROCESS).is_some_and(|_process| {
                self.is_due() && status::state() == State::Suspended && !IS_ASKING.swap(true, SeqCst)
            });
            if asks {
                let outcome = ending::ask_keeper();
                IS_ASKING.store(false, SeqCst);
                let may_pass = |kind| matches!(kind, Kind::Busy | Kind::NoGpuMemory | Kind::Timeout);
                if let Some(failure) = outcome.err().filter(|failure| !may_pass(failure.kind)) {
                    return log::note(format_args!("end of lease: it stays suspended: {failure}"));
                }
            }
            std::thread::sleep(ASK_AGAIN);
        }
    }
}

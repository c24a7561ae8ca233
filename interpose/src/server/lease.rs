//! Going back when the caller of an operation on several nodes has died.
//!
//! The other nodes undo their parts then. A process that stayed where the operation has taken it would leave the job in
//! two states.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use gpunap_protocol::Kind;
use gpunap_protocol::job::{State, SuspendOptions};

use crate::process::{Process, ending};
use crate::{log, status};

/// How often a resume is asked for that finds no room, or another command at work.
const ASK_AGAIN: Duration = Duration::from_millis(250);

/// How many leases there have been. A new one replaces those before.
static COUNT: AtomicU64 = AtomicU64::new(0);

/// See [`gpunap_protocol::job::Request::Lease`].
pub(super) struct Lease {
    back_to: Option<State>,
    number: u64,
}

impl Lease {
    pub fn new(back_to: Option<State>) -> Self {
        Self { back_to, number: COUNT.fetch_add(1, SeqCst) + 1 }
    }

    /// The connection has ended, and still has the process. A resume is undone now, and a suspend by the result.
    pub fn end(self, process: &mut Process) -> Option<Return> {
        let state = status::state();
        if (self.back_to, state) == (Some(State::Suspended), State::Paused) {
            let undo = SuspendOptions { undo: true, keep_context: Some(Default::default()), ..Default::default() };
            let _ = process.act("end of lease", |process| process.suspend(&undo, None));
        }
        let must_return = (self.back_to, state) == (Some(State::Running), State::Suspended);
        must_return.then(|| Return { lease: self.number, checkpoints: status::published().checkpoints })
    }
}

/// A suspend that is to be undone, unless another command takes charge of the process first.
pub(super) struct Return {
    lease: u64,
    checkpoints: u64,
}

impl Return {
    fn is_due(&self) -> bool {
        let is_same_suspend = status::published().checkpoints == self.checkpoints;
        is_same_suspend && status::state() == State::Suspended && COUNT.load(SeqCst) == self.lease
    }

    /// The keeper resumes the process, since that takes room and neighbours into account. No connection may have it.
    pub fn carry_out(self) {
        while self.is_due() {
            match ending::ask_keeper() {
                Err(failure) if !matches!(failure.kind, Kind::Busy | Kind::NoGpuMemory | Kind::Timeout) => {
                    return log::note(format_args!("end of lease: it stays suspended: {failure}"));
                }
                _ => std::thread::sleep(ASK_AGAIN),
            }
        }
    }
}

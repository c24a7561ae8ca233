//! Passes signals on to a restored job, as if it stood in this process's place.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::{io, mem, ptr};

use crate::error::checked;
use crate::{Pid, proc, spawn};

const FORWARDED: [c_int; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];

/// The signals with which somebody asks a job to end.
const REQUESTS: [c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

static ROOT: AtomicI32 = AtomicI32::new(0);
static DETACHED: AtomicBool = AtomicBool::new(false);
static LEADS_SESSION: AtomicBool = AtomicBool::new(false);
static TOLD_TO_END: AtomicBool = AtomicBool::new(false);

/// Forwards signals while it lives, then puts the previous handlers back. There can be one at a time.
#[must_use]
pub struct Forwarding {
    previous: Vec<(c_int, libc::sigaction)>,
}

impl Forwarding {
    /// Does for an ordinary child what [`crate::Restored::forward_signals`] does for a restored job.
    pub fn to_child(child: Pid, except: &[c_int]) -> io::Result<Self> {
        let detached = proc::stat(child).map(|stat| stat.session) != Some(spawn::session());
        Self::start(child, detached, except)
    }

    /// Whether somebody asks a job to end with this signal.
    pub fn is_request_to_end(signal: c_int) -> bool {
        REQUESTS.contains(&signal)
    }

    /// Whether such a signal has come for the job since the last call.
    pub fn take_request_to_end(&self) -> bool {
        TOLD_TO_END.swap(false, SeqCst)
    }

    /// A `detached` root leads a process group that this process's terminal does not reach.
    pub(crate) fn start(root: Pid, detached: bool, except: &[c_int]) -> io::Result<Self> {
        ROOT.compare_exchange(0, root, SeqCst, SeqCst).map_err(|_| io::Error::other("they go to another job"))?;
        DETACHED.store(detached, SeqCst);
        TOLD_TO_END.store(false, SeqCst);
        LEADS_SESSION.store(spawn::session() == std::process::id() as Pid, SeqCst);
        let mut forwarding = Self { previous: Vec::new() };
        let signals = FORWARDED.into_iter().chain(detached.then_some(libc::SIGTSTP));
        for signal in signals.filter(|signal| !except.contains(signal)) {
            // SAFETY: zeroes are a valid `sigaction`, and `forward` makes only async-signal-safe calls.
            unsafe {
                let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
                checked(libc::sigaction(signal, ptr::null(), &mut previous))?;
                // Under nohup, a hang-up is meant for nobody.
                if (signal, previous.sa_sigaction) == (libc::SIGHUP, libc::SIG_IGN) {
                    continue;
                }
                action.sa_sigaction = forward as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                checked(libc::sigaction(signal, &action, ptr::null_mut()))?;
                forwarding.previous.push((signal, previous));
            }
        }
        Ok(forwarding)
    }
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        for (signal, previous) in &self.previous {
            // SAFETY: `previous` is what the kernel reported for this signal.
            unsafe { libc::sigaction(*signal, previous, ptr::null_mut()) };
        }
        ROOT.store(0, SeqCst);
    }
}

extern "C" fn forward(signal: c_int, details: *mut libc::siginfo_t, _context: *mut c_void) {
    let (root, detached) = (ROOT.load(SeqCst), DETACHED.load(SeqCst));
    if root == 0 {
        return;
    }
    // SAFETY: the kernel passes valid details to an SA_SIGINFO handler, and all calls are async-signal-safe.
    unsafe {
        let errno = *libc::__errno_location();
        let from_terminal = (*details).si_code == libc::SI_KERNEL;
        if REQUESTS.contains(&signal) && (from_terminal || (*details).si_pid() != root) {
            TOLD_TO_END.store(true, SeqCst);
        }
        if signal == libc::SIGTSTP {
            // The kernel discards SIGTSTP for a group with no parent in its session.
            libc::kill(-root, libc::SIGSTOP);
            libc::raise(libc::SIGSTOP);
            libc::kill(-root, libc::SIGCONT);
        } else if from_terminal && detached {
            libc::kill(-root, signal);
        } else if from_terminal {
            // The job is in our group and got it too, except for a hang-up, which goes to the session's leader alone.
            if signal == libc::SIGHUP && LEADS_SESSION.load(SeqCst) {
                libc::kill(root, signal);
            }
        } else if (*details).si_pid() != root {
            libc::kill(root, signal);
        }
        *libc::__errno_location() = errno;
    }
}

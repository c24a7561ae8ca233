//! The signals of `--on-signal`, which may go to every process of a group or cgroup.
//!
//! | Who else gets one | What keeps it from harm |
//! |---|---|
//! | The job | `interpose/src/shield.rs` drops it while the socket here is bound |
//! | Helpers, and a keeper that the supervisor starts | They inherit the signals blocked |
//! | CRIU | It is started with them ignored |

use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gpunap_criu::Forwarding;
use gpunap_os::namespace::Namespaces;
use gpunap_protocol::{Result, socket};
use parking_lot::Mutex;
use rustix::net::SocketType;
use signal_hook::iterator::{Handle, Signals};

/// Tells the job's processes the signals and the socket.
const VARIABLE: &str = "GPUNAP_WARNING";
/// How long a warning may take to reach the last process of the job.
const SPREAD: Duration = Duration::from_secs(1);

/// Listens for warnings until it is dropped, which the thread that made it must do.
pub struct Warnings {
    signals: Vec<i32>,
    shared: Arc<Shared>,
    listener: Handle,
}

struct Shared {
    socket_name: String,
    /// It changes only under the lock of `state`.
    is_raised: Arc<AtomicBool>,
    state: Mutex<State>,
}

struct State {
    /// The job's.
    network: Namespaces,
    /// The socket, and since when it has been needed.
    shield: Option<(UnixDatagram, Instant)>,
}

impl Shared {
    fn shield(&self, state: &mut State) {
        let bind = || socket::bind_in(&state.network, &self.socket_name, SocketType::DGRAM).map(UnixDatagram::from);
        let socket = state.shield.take().map_or_else(bind, |(socket, _)| Ok(socket));
        let socket = socket.inspect_err(|error| tracing::warn!(%error, "cannot keep the warning from the job"));
        state.shield = socket.ok().map(|socket| (socket, Instant::now()));
    }
}

impl Warnings {
    /// A thread of its own takes the signals, so that they interrupt nothing and the job is shielded at once.
    pub fn listen(signals: &[i32], token: &str, network: Namespaces, is_raised: Arc<AtomicBool>) -> Result<Self> {
        let shared = Arc::new(Shared {
            socket_name: format!("gpunap/warning/{token}"),
            is_raised,
            state: Mutex::new(State { network, shield: None }),
        });
        let (mut incoming, theirs) = (Signals::new(signals)?, shared.clone());
        let listener = incoming.handle();
        std::thread::Builder::new().name("warnings".into()).spawn(move || {
            for signal in incoming.forever() {
                let mut state = theirs.state.lock();
                theirs.shield(&mut state);
                theirs.is_raised.store(true, Relaxed);
                tracing::info!(signal, "warned");
            }
        })?;
        mask(libc::SIG_BLOCK, signals);
        Ok(Self { signals: signals.into(), shared, listener })
    }

    /// Follows the job into another network.
    pub fn move_to(&self, network: Namespaces) {
        *self.shared.state.lock() = State { network, shield: None };
    }

    /// Sets up a job that is about to be started.
    pub fn prepare(&self, command: &mut Command) {
        let signals = self.signals.clone();
        match signals.iter().fold(0u64, |bits, signal| bits | 1 << signal) {
            0 => command.env_remove(VARIABLE),
            bits => command.env(VARIABLE, format!("{bits}:{}", self.shared.socket_name)),
        };
        // SAFETY: the calls are async-signal-safe, and ignoring a signal is always sound.
        unsafe {
            command.pre_exec(move || {
                // This reaches programs without the preload too. A job needs the others to end its own processes.
                for &signal in signals.iter().filter(|&&signal| !Forwarding::is_request_to_end(signal)) {
                    libc::signal(signal, libc::SIG_IGN);
                }
                mask(libc::SIG_UNBLOCK, &signals);
                Ok(())
            })
        };
    }

    /// Shields the job for a moment. A snapshot may hold a warning that had not been delivered yet.
    pub fn shield(&self) {
        self.shared.shield(&mut self.shared.state.lock());
    }

    /// Whether a warning has come since the last call. The job stays shielded at least until the next.
    pub fn take(&self) -> bool {
        let mut state = self.shared.state.lock();
        let is_raised = self.shared.is_raised.swap(false, Relaxed);
        state.shield.take_if(|(_, since)| !is_raised && since.elapsed() > SPREAD);
        is_raised
    }
}

impl Drop for Warnings {
    fn drop(&mut self) {
        self.listener.close();
        mask(libc::SIG_UNBLOCK, &self.signals);
    }
}

/// Blocks or unblocks signals in this thread.
fn mask(how: i32, signals: &[i32]) {
    // SAFETY: zeros are an empty set, and the calls only read and write that.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.iter().for_each(|&signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(how, &set, std::ptr::null_mut());
    }
}

//! The control socket, and the thread that listens on it.

mod session;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpunap_driver::Device;
use gpunap_engine::host;
use gpunap_protocol::descriptors::Guarded;
use gpunap_protocol::job::State;
use gpunap_protocol::{Channel, Result, keeper, socket};

use crate::job::status;
use crate::memory::MEMORY;
use crate::{fork, lock, lock_within};

const MAX_SESSIONS: usize = 128;
/// How often a process with a keeper looks whether its memory has grown.
const TICK: Duration = Duration::from_millis(100);

/// Starts listening, once. If that fails, the application runs on without a control socket.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // This library has a Rust runtime of its own, so the hook is not the application's.
        std::panic::set_hook(Box::new(|_| {}));
        // SAFETY: called once, here.
        unsafe { fork::watch() };
        // A library's constructor may come to wait at the gate while it holds the dynamic loader's lock. So whatever a
        // checkpoint needs from the loader is fetched now.
        gpunap_driver::sys::resolve_all();
        crate::job::staging::prepare();
        drop(status::board());
        let _ = Server::new().and_then(|server| without_signals(|| host::worker().spawn(move || server.run())));
    });
}

/// Runs `spawn` with all signals blocked. Its thread and theirs inherit that, so the application's never land there.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid sigset_t, and the old mask is put back.
    unsafe {
        let (mut all, mut old): (libc::sigset_t, libc::sigset_t) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let outcome = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, std::ptr::null_mut());
        outcome
    }
}

/// What sessions share with the listening thread.
struct Shared {
    /// Wakes the listening thread. Other processes write to it through `/proc`.
    doorbell: Guarded<PipeWriter>,
    /// The connection that has parked the process.
    parker: Mutex<Option<Arc<Channel>>>,
}

impl Shared {
    /// Has the listening thread close every socket, `channel` last.
    fn park(&self, channel: Arc<Channel>) {
        *lock(&self.parker) = Some(channel);
        let _ = (&*self.doorbell).write(&[0]);
    }
}

struct Server {
    listener: Option<Guarded<UnixListener>>,
    bell: Guarded<PipeReader>,
    shared: Arc<Shared>,
    sessions: Vec<(JoinHandle<()>, Weak<Channel>)>,
    /// The tracked bytes that the keeper knows of.
    announced: BTreeMap<Device, u64>,
    announced_at: Instant,
}

impl Server {
    fn new() -> io::Result<Self> {
        let (bell, doorbell) = io::pipe()?;
        let shared = Arc::new(Shared { doorbell: Guarded::new(doorbell), parker: Mutex::new(None) });
        Ok(Self {
            listener: Some(listen()?),
            bell: Guarded::new(bell),
            shared,
            sessions: Vec::new(),
            announced: BTreeMap::new(),
            announced_at: Instant::now(),
        })
    }

    fn run(mut self) {
        loop {
            if host::catch(|| self.step()).is_err() {
                std::thread::sleep(TICK);
            }
        }
    }

    fn step(&mut self) -> Result<()> {
        let listener = match &self.listener {
            Some(listener) => listener,
            None => self.listener.insert(listen()?),
        };
        let keeper = status::board().keeper.clone();
        let mut watched = [listener.as_raw_fd(), self.bell.as_raw_fd()].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        let timeout = if keeper.is_some() { TICK.as_millis() as i32 } else { -1 };
        // SAFETY: the list is writable for its length.
        unsafe { libc::poll(watched.as_mut_ptr(), 2, timeout) };
        if watched[1].revents != 0 {
            self.hear_bell()?;
            let parker = lock(&self.shared.parker).take();
            return parker.map_or(Ok(()), |parker| self.stay_parked(parker));
        }
        if let Some(keeper) = keeper.filter(|_| self.announced_at.elapsed() >= TICK || self.announced.is_empty()) {
            self.announced_at = Instant::now();
            let _ = self.announce(&keeper);
        }
        if watched[0].revents != 0 { self.accept() } else { Ok(()) }
    }

    fn hear_bell(&self) -> io::Result<usize> {
        (&*self.bell).read(&mut [0; 512])
    }

    fn accept(&mut self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        let channel = Arc::new(Channel::from(listener.accept()?.0));
        self.sessions.retain(|(thread, _)| !thread.is_finished());
        if socket::is_trusted(channel.stream()) && self.sessions.len() < MAX_SESSIONS {
            let (watch, shared) = (Arc::downgrade(&channel), self.shared.clone());
            self.sessions.push((host::worker().spawn(move || session::serve(channel, &shared))?, watch));
        }
        Ok(())
    }

    /// CRIU cannot dump a connection to the outside, and a restored copy must not claim the original's name.
    fn stay_parked(&mut self, parker: Arc<Channel>) -> Result<()> {
        self.listener = None;
        for (thread, channel) in self.sessions.drain(..) {
            if let Some(channel) = channel.upgrade().filter(|channel| !Arc::ptr_eq(channel, &parker)) {
                let _ = channel.stream().shutdown(Shutdown::Both);
            }
            let _ = thread.join();
        }
        name_thread(socket::PARKED_THREAD);
        drop(parker);
        while self.hear_bell().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
        self.announced.clear();
        let listening = listen().map(|listener| self.listener = Some(listener));
        name_thread(host::THREAD_NAME);
        Ok(listening?)
    }

    /// Tells the keeper how much it should be ready for.
    fn announce(&mut self, keeper: &str) -> Result<()> {
        let running = status::state() == State::Running;
        let tracked = running.then(|| lock_within(&MEMORY, Duration::ZERO)).flatten().map(|memory| memory.tracked());
        for (device, bytes) in tracked.unwrap_or_default() {
            if self.announced.insert(device, bytes) != Some(bytes) {
                let channel = keeper::connect(keeper)?;
                channel.set_timeout(Some(Duration::from_secs(1)))?;
                channel.ask::<()>(&keeper::Request::Prepare { gpu: device.uuid()?.to_string(), bytes })?;
            }
        }
        Ok(())
    }
}

fn listen() -> io::Result<Guarded<UnixListener>> {
    let listener = Guarded::new(socket::listen_as_job()?);
    listener.set_nonblocking(true).map(|()| listener)
}

fn name_thread(name: &str) {
    // SAFETY: the name is a C string.
    unsafe { libc::prctl(libc::PR_SET_NAME, CString::new(name).unwrap_or_default().as_ptr()) };
}

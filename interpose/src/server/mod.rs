//! The control socket, and the thread that listens on it.

mod lease;
mod session;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpunap_driver::Device;
use gpunap_os::descriptors::{Guarded, RaisedLimit};
use gpunap_os::threads::{self, without_signals};
use gpunap_protocol::job::{Driver, SPILL_VARIABLE, State};
use gpunap_protocol::{Channel, Hello, Result, keeper, socket};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::memory::MEMORY;
use crate::process::{ending, spares, staging};
use crate::route::real;
use crate::{fork, lock, lock_within, status};

const MAX_SESSIONS: usize = 128;
/// How often a process with a keeper looks whether its memory has grown, and a suspended one whether it has to end.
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
        staging::prepare();
        introduce();
        let _ = Server::new().and_then(|server| without_signals(|| threads::worker().spawn(move || server.run())));
    });
}

/// Publishes what never changes.
fn introduce() {
    let driver = Driver {
        version: gpunap_driver::version().unwrap_or(0),
        simulated: gpunap_driver::is_simulated(),
        path: real::library().map(|(path, _)| path).unwrap_or_default(),
        environment: Driver::own_environment(),
    };
    let keeper = std::env::var(keeper::VARIABLE).ok().filter(|name| !name.is_empty());
    let spill = std::env::var_os(SPILL_VARIABLE).and_then(|path| std::path::absolute(path).ok());
    let mut published = status::published();
    published.spill = spill.and_then(|path| path.into_os_string().into_string().ok());
    (published.hello, published.driver, published.keeper) = (Hello::own(), driver, keeper);
}

/// What sessions share with the listening thread.
struct Shared {
    /// Wakes the listening thread. Other processes write to it through `/proc`.
    wake_pipe: Guarded<PipeWriter>,
    /// The connection that has detached the process.
    detacher: Mutex<Option<Arc<Channel>>>,
}

impl Shared {
    /// Has the listening thread close every socket, `channel` last.
    fn detach(&self, channel: Arc<Channel>) {
        *lock(&self.detacher) = Some(channel);
        let _ = (&*self.wake_pipe).write(&[0]);
    }
}

struct Server {
    listener: Option<Guarded<UnixListener>>,
    wakes: Guarded<PipeReader>,
    shared: Arc<Shared>,
    sessions: Vec<(JoinHandle<()>, Weak<Channel>)>,
    /// The tracked bytes that the keeper knows of.
    announced: BTreeMap<Device, u64>,
    announced_at: Instant,
}

impl Server {
    fn new() -> io::Result<Self> {
        let (wakes, wake_pipe) = io::pipe()?;
        let shared = Arc::new(Shared { wake_pipe: Guarded::new(wake_pipe), detacher: Mutex::new(None) });
        Ok(Self {
            listener: Some(listen()?),
            wakes: Guarded::new(wakes),
            shared,
            sessions: Vec::new(),
            announced: BTreeMap::new(),
            announced_at: Instant::now(),
        })
    }

    fn run(mut self) {
        loop {
            if threads::catch(|| self.step()).is_err() {
                std::thread::sleep(TICK);
            }
        }
    }

    fn step(&mut self) -> Result<()> {
        let listener = match &self.listener {
            Some(listener) => listener,
            None => self.listener.insert(listen()?),
        };
        let keeper = status::published().keeper.clone();
        self.sessions.retain(|(thread, _)| !thread.is_finished());
        let state = status::state();
        ending::tend();
        if state == State::Suspended && self.sessions.is_empty() {
            spares::top_up();
        }
        let must_tick = keeper.is_some() || state != State::Running || !self.sessions.is_empty();
        let mut watched = [PollFd::new(&**listener, PollFlags::IN), PollFd::new(&*self.wakes, PollFlags::IN)];
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(TICK).ok().filter(|_| must_tick).as_ref());
        let [is_called, is_woken] = watched.map(|it| !it.revents().is_empty());
        if is_woken {
            self.read_wakes()?;
            let detacher = lock(&self.shared.detacher).take();
            return detacher.map_or(Ok(()), |detacher| self.stay_detached(detacher));
        }
        if let Some(keeper) = keeper.filter(|_| self.announced_at.elapsed() >= TICK || self.announced.is_empty()) {
            self.announced_at = Instant::now();
            let _ = self.announce(&keeper);
        }
        if is_called { self.accept() } else { Ok(()) }
    }

    fn read_wakes(&self) -> io::Result<usize> {
        (&*self.wakes).read(&mut [0; 512])
    }

    fn accept(&mut self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        let first = listener.accept();
        let is_crowded = first.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(Errno::MFILE));
        let again = |error| {
            let _limit = is_crowded.then(RaisedLimit::raise).ok_or(error)?;
            spares::release_some();
            listener.accept()
        };
        let channel = Arc::new(Channel::from(first.or_else(again)?.0));
        if socket::is_trusted(channel.stream()) && self.sessions.len() < MAX_SESSIONS {
            let (watch, shared) = (Arc::downgrade(&channel), self.shared.clone());
            self.sessions.push((threads::worker().spawn(move || session::serve(channel, &shared, is_crowded))?, watch));
        }
        Ok(())
    }

    /// CRIU cannot dump a connection to the outside, and a restored copy must not claim the original's name.
    fn stay_detached(&mut self, detacher: Arc<Channel>) -> Result<()> {
        // First, so that the process is known by its socket or by this name at every moment.
        name_thread(socket::DETACHED_THREAD);
        self.listener = None;
        for (thread, channel) in self.sessions.drain(..) {
            if let Some(channel) = channel.upgrade().filter(|channel| !Arc::ptr_eq(channel, &detacher)) {
                let _ = channel.stream().shutdown(Shutdown::Both);
            }
            let _ = thread.join();
        }
        drop(detacher);
        while self.read_wakes().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
        self.announced.clear();
        let listening = listen().map(|listener| self.listener = Some(listener));
        name_thread(threads::THREAD_NAME);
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
                channel.ask::<()>(&keeper::Request::Prepare {
                    pid: None,
                    gpu: device.uuid()?.to_string(),
                    bytes,
                    packed: true,
                })?;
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
    let _ = rustix::thread::set_name(&CString::new(name).unwrap_or_default());
}

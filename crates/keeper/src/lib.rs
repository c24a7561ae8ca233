//! The keeper: the engine in a process outside the job.
//!
//! It takes a job's buffers by descriptor, so it copies while the driver's checkpoint runs, and its pinned pool costs
//! that checkpoint nothing. It never holds the only copy of anything: a job keeps its descriptors until the save has
//! ended, and then holds the pool's memory file.

mod allocate;
mod client;
mod connection;
mod events;
mod gpu;
mod keeper;
mod processes;
mod sizing;
mod transfer;

use std::ffi::CString;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Instant;

use gpunap_control::{Host, room};
use gpunap_os::descriptors::{self, RaisedLimit};
use gpunap_os::memory;
use gpunap_os::threads::worker;
use gpunap_protocol::keeper::NAME;
use gpunap_protocol::{Result, socket};
use parking_lot::Mutex;

use connection::Connection;
use gpu::Gpus;
use keeper::Keeper;
use processes::Processes;

/// What a scheduler may send to every process of a cgroup. The job needs its keeper most then, and the keeper exits
/// after the last job anyway.
const WARNINGS: [i32; 8] = {
    use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU]
};
/// Enough for the buffers of most jobs.
const DESCRIPTORS: usize = 8000;

/// Listens on `name`, and serves from a detached child. The caller's process returns at once. `start_log` is called in
/// the child, and returns the path of its log.
pub fn serve(
    host: Arc<dyn Host>,
    name: &str,
    simulated: bool,
    budget: Option<u64>,
    start_log: impl FnOnce() -> Option<PathBuf>,
) -> Result<()> {
    let Some(listener) = detach(name)? else { return Ok(()) };
    let (log, _limit) = (start_log(), RaisedLimit::raise());
    descriptors::make_room(DESCRIPTORS);
    std::env::set_current_dir("/")?;
    let mut seed = [[0; 4]; 8];
    socket::random(seed.as_flattened_mut())?;
    let keeper: &'static Keeper = Box::leak(Box::new(Keeper {
        host: host.clone(),
        log,
        gpus: Gpus::new(simulated, move || room::load_driver(&*host, simulated)),
        budget: budget.unwrap_or_else(|| memory::available() / 2),
        first_save: budget.unwrap_or(sizing::FIRST_SAVE),
        seed: seed.map(u32::from_ne_bytes),
        processes: Processes::new()?,
        copies: 0.into(),
        watching: Once::new(),
        connections: Mutex::new((0, Instant::now())),
    }));
    tracing::info!(name, keeper.budget, "the keeper has started");
    worker().spawn(move || {
        loop {
            Connection::accept(keeper, &listener)
        }
    })?;
    keeper.maintain()
}

/// Listens on `name` and forks. Only the child gets the socket.
fn detach(name: &str) -> Result<Option<UnixListener>> {
    // What is inherited may be a pipe whose reader waits for the job's end.
    let inherited =
        std::fs::read_dir("/proc/self/fd")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for descriptor in inherited.filter(|&number: &i32| number > 2).collect::<Vec<_>>() {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    for signal in WARNINGS {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let listener = socket::listen(name)?;
    // SAFETY: this is the only thread, so the child may go on as usual.
    match unsafe { libc::fork() } {
        0 => {}
        -1 => return Err(std::io::Error::last_os_error().into()),
        _ => return Ok(None),
    }
    let _ = rustix::process::setsid();
    // Callers are told the pid of whoever has called this last.
    let _ = rustix::net::listen(&listener, -1);
    let _ = rustix::thread::set_name(&CString::new(NAME).unwrap_or_default());
    Ok(Some(listener))
}

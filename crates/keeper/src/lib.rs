//! The keeper: the engine in a process outside the job.
//!
//! It takes a job's buffers by descriptor, so it copies while the driver's checkpoint runs, and its pinned pool costs
//! that checkpoint nothing. It never holds the only copy of anything: a job keeps its descriptors until the save has
//! ended, and then holds the pool's memory file.

mod allocate;
mod gpu;
mod tenant;
mod transfer;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpunap_control::keeper::Guard;
use gpunap_control::{Host, Job, Resume};
use gpunap_engine::host;
use gpunap_os::process::ProcessId;
use gpunap_protocol::descriptors::RaisedLimit;
use gpunap_protocol::keeper::{Event, NAME, Request, Status};
use gpunap_protocol::{Channel, Failure, Hello, Kind, Result, socket};

use allocate::Room;
use gpu::Gpus;
use tenant::Tenant;

/// How long it stays without a job.
const LINGER: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(50);

/// How long a process that has been told to end waits for room to do so.
const LAST_WAIT: Duration = Duration::from_secs(3);

struct Keeper {
    host: Arc<dyn Host>,
    log: Option<PathBuf>,
    gpus: Gpus,
    budget: u64,
    /// By process and GPU.
    tenants: Mutex<BTreeMap<(ProcessId, String), Arc<Tenant>>>,
    /// Processes that it stays for.
    attached: Mutex<Vec<ProcessId>>,
    connections: AtomicUsize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Listens on `name`, and serves from a detached child. The caller's process returns at once. `start_log` is called in
/// the child, and returns the path of its log.
pub fn serve(
    host: Arc<dyn Host>,
    name: &str,
    simulated: bool,
    budget: Option<u64>,
    start_log: impl FnOnce() -> Option<PathBuf>,
) -> Result<()> {
    // What is inherited may be a pipe whose reader waits for the job's end.
    let inherited =
        std::fs::read_dir("/proc/self/fd")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for descriptor in inherited.filter(|&number: &i32| number > 2).collect::<Vec<_>>() {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    let listener = socket::listen(name)?;
    let process_name = std::ffi::CString::new(NAME).unwrap_or_default();
    // SAFETY: this is the only thread, so the child may go on as usual. The name is a C string.
    unsafe {
        if libc::fork() != 0 {
            return Ok(());
        }
        libc::setsid();
        // Callers are told the pid of whoever has called this last.
        libc::listen(std::os::fd::AsRawFd::as_raw_fd(&listener), -1);
        libc::prctl(libc::PR_SET_NAME, process_name.as_ptr());
    }
    let log = start_log();
    tracing::info!(name, "the keeper has started");
    std::env::set_current_dir("/")?;
    let _limit = RaisedLimit::raise();
    let keeper = Keeper {
        gpus: Gpus::new(host.clone(), simulated),
        host,
        log,
        budget: budget.unwrap_or_else(|| host::available() / 2),
        tenants: Mutex::default(),
        attached: Mutex::default(),
        connections: AtomicUsize::new(0),
    };
    let keeper: &'static Keeper = Box::leak(Box::new(keeper));
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten().filter(socket::is_trusted) {
            let visit = Visit::begin(keeper);
            let _ = host::worker().spawn(move || visit.serve(stream.into()));
        }
    });
    keeper.keep_house()
}

/// A connection, which keeps the keeper alive.
struct Visit(&'static Keeper);

impl Visit {
    fn begin(keeper: &'static Keeper) -> Self {
        let _not_leaving = lock(&keeper.attached);
        keeper.connections.fetch_add(1, Ordering::AcqRel);
        Self(keeper)
    }

    fn serve(self, channel: Channel) {
        if let Err(failure) = host::catch(|| self.0.answer(&channel)) {
            let _ = channel.send(&Err::<(), _>(failure));
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Keeper {
    fn answer(&self, channel: &Channel) -> Result<()> {
        channel.set_timeout(Some(Duration::from_secs(60)))?;
        let (request, descriptors) = channel.receive_with()?;
        channel.set_timeout(None)?;
        let life = |pid: Option<u32>| {
            let pid = pid.map_or_else(|| socket::peer(channel.stream()).map(|peer| peer.pid as u32), Ok)?;
            ProcessId::of(pid).ok_or_else(|| Kind::NoJob.because(format_args!("the keeper sees no process {pid}")))
        };
        match request {
            Request::Status => return channel.send(&Ok::<_, Failure>(self.status())),
            Request::Save { pid, order, piecemeal } => {
                return self.tenant(life(pid)?, &order.gpu)?.using(&self.gpus, piecemeal, |gpu, shelf| {
                    transfer::save(&gpu.lane, shelf, &order, pid.is_some(), piecemeal, channel)
                });
            }
            Request::Load { order, headroom, mut reserve, check } => {
                let tenant = self.tenant(life(None)?, &order.gpu)?;
                // A new context would take its memory without regard to the reserve.
                if reserve.take_if(|_| !tenant.is_on_gpu()).is_some() {
                    channel.receive::<()>()?;
                }
                let room = Room { headroom, reserve, vacating: descriptors.first().map(AsFd::as_fd) };
                let transfer = tenant.using(&self.gpus, false, |gpu, shelf| {
                    transfer::load(&gpu.lane, shelf, &order, room, check, channel)
                })?;
                return channel.send(&Ok::<_, Failure>(Event::Done(transfer)));
            }
            Request::Guard { pid, wake_pipe, generation, descriptors } => {
                let (life, descriptors) = (life(Some(pid))?, channel.receive_descriptors(descriptors)?);
                let guard = Guard::new(life, wake_pipe, generation, descriptors)?;
                let _ = channel.send(&Ok::<(), Failure>(()));
                return channel.receive::<()>().or_else(|_| guard.roll_back(&self.host));
            }
            Request::Attach => lock(&self.attached).push(life(None)?),
            Request::Prepare { gpu, bytes } => self.tenant(life(None)?, &gpu)?.expect(bytes),
            Request::Open { pid } => {
                let mut tenants = self.all().into_iter().filter(|(life, _)| life.pid == pid).peekable();
                tenants.peek().ok_or_else(|| Kind::WrongState.because("the keeper does not know its GPUs yet"))?;
                tenants.try_for_each(|(_, tenant)| tenant.using(&self.gpus, false, |_, _| Ok(())))?;
            }
            Request::Resume => {
                let how = Resume { wait: LAST_WAIT, timeout: LAST_WAIT, ..Resume::default() };
                Job::new(&self.host, life(None)?.pid)?.resume_with_peers(&how)?;
            }
            Request::Forget => {
                let caller = life(None)?;
                self.all().into_iter().filter(|(life, _)| *life == caller).for_each(|(_, tenant)| tenant.forget());
            }
            Request::Release => {
                self.all().into_iter().for_each(|(_, tenant)| tenant.leave_gpu());
            }
        }
        channel.send(&Ok::<(), Failure>(()))
    }

    fn tenant(&self, life: ProcessId, gpu: &str) -> Result<Arc<Tenant>> {
        let mut tenants = lock(&self.tenants);
        Ok(tenants.entry((life, gpu.to_owned())).or_insert_with(|| Arc::new(Tenant::new(gpu))).clone())
    }

    fn all(&self) -> Vec<(ProcessId, Arc<Tenant>)> {
        lock(&self.tenants).iter().map(|((life, _), tenant)| (*life, tenant.clone())).collect()
    }

    fn status(&self) -> Status {
        let tenants = self.all();
        Status {
            hello: Hello::own(),
            log: self.log.clone(),
            pid: std::process::id(),
            gpu_bytes: self.gpus.bytes(),
            budget_bytes: self.budget,
            preparing: tenants.iter().any(|(_, tenant)| tenant.is_unsettled()),
            host_bytes: tenants.iter().map(|(life, tenant)| (life.pid, tenant.host_bytes())).collect(),
        }
    }

    /// Prepares and trims pools, forgets processes that have ended, and exits when none is left.
    fn keep_house(&self) -> ! {
        let mut needed_at = Instant::now();
        loop {
            let ended: Vec<_> = lock(&self.tenants).extract_if(.., |(life, _), _| !life.is_alive()).collect();
            drop(ended);
            let tenants = self.all();
            let mut worked = false;
            for (_, tenant) in &tenants {
                let held: u64 = tenants.iter().map(|(_, tenant)| tenant.host_bytes()).sum();
                worked |= host::catch(|| tenant.tend(&self.gpus, self.budget.saturating_sub(held))).unwrap_or(false);
            }
            let mut attached = lock(&self.attached);
            attached.retain(|life| life.is_alive());
            if !attached.is_empty() || self.connections.load(Ordering::Acquire) > 0 || !lock(&self.tenants).is_empty() {
                needed_at = Instant::now();
            } else if needed_at.elapsed() > LINGER {
                std::process::exit(0);
            }
            drop((attached, tenants));
            if !worked {
                std::thread::sleep(TICK);
            }
        }
    }
}

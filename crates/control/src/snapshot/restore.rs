//! Restoring a snapshot.
//!
//! CRIU brings the processes back detached while this command loads their GPU memory. They get it only when every byte
//! has passed its checksum.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_criu::{Criu, Pid, Replica, RestoreOptions, Restored};
use gpunap_os::descriptors::RaisedLimit;
use gpunap_os::files::private_folder;
use gpunap_os::process::ProcessId;
use gpunap_os::threads::in_parallel;
use gpunap_protocol::job::{Attach, Driver};
use gpunap_protocol::{Bytes, Failure, Kind, Result};
use gpunap_store::{Snapshot, Store};

use super::load::{Loaded, load};
use super::machine;
use super::metadata::Metadata;
use super::open::{open_private, read_mending};
use super::record::Record;
use super::replica::{self, Site};
use super::saved_files::Source;
use super::stores::{criu_failure, find_criu, log_folder, own_io, store_failure};
use super::watchdog::RestoreWatchdog;
use super::work_folder::WorkFolder;
use crate::group::Group;
use crate::host::Host;
use crate::job::DEFAULT_TIMEOUT;
use crate::network::Network;
use crate::report::{phase, phases_line};
use crate::{detached, neighbours, notice};

/// What to restore, and where.
#[derive(Default)]
pub struct Options {
    /// The snapshots to try, the best first. If it is empty, all are tried, the newest first.
    pub order: Vec<u64>,
    /// Pairs of recorded and present GPU UUIDs.
    pub device_map: Vec<(String, String)>,
    /// The most host memory that a new keeper prepares ahead of need.
    pub keeper_budget: Option<u64>,
    /// Files and folders that stay as they are.
    pub leave: Vec<PathBuf>,
    /// The job's network. Without root, it gets a new one by default.
    pub network: Option<Arc<Network>>,
    /// Start one more copy beside any others, and only read the store.
    pub replica: Option<replica::Options>,
}

impl Options {
    /// The ids of the snapshots to try, of which there is at least one.
    pub(super) fn candidates(&self, store: &Store) -> Result<Vec<u64>> {
        let mut ids = self.order.clone();
        if ids.is_empty() {
            ids.extend(store.ids().map_err(store_failure)?.into_iter().rev());
        }
        let none = || Kind::NoJob.because(format_args!("{} holds no snapshot", store.name()));
        if ids.is_empty() { Err(none()) } else { Ok(ids) }
    }
}

/// A restored job, which is ended if this process dies before it waits for the job or lets it go.
pub struct Started {
    /// The snapshot that it runs from.
    pub id: u64,
    /// Where it is to be found, if it is a replica.
    pub replica: Option<replica::Report>,
    job: Restored,
    watchdog: RestoreWatchdog,
}

impl Started {
    /// Passes this process's signals on to the job until it ends.
    pub fn wait(mut self) -> Result<ExitStatus> {
        let forwarding = self.job.forward_signals(&[]);
        drop(self.watchdog);
        forwarding.and_then(|_forwarding| self.job.wait()).map_err(criu_failure)
    }

    /// Lets the job outlive this process.
    pub fn into_job(self) -> Restored {
        self.job
    }
}

/// Restores the job of the store in `folder`, unless it still runs, as a child of this thread.
///
/// If a snapshot cannot be restored, the host is told why and the next is tried. After a failure the job's files are as
/// they were found.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn start(host: &Arc<dyn Host>, folder: &Path, options: &Options) -> Result<Started> {
    let (store, criu) = (open_private(host, folder)?, find_criu(&**host)?);
    let record = Record::of(&store).unwrap_or_default().unwrap_or_default();
    options.replica.is_none().then(|| record.check_ended(&store)).transpose()?;
    if options.replica.is_none() && record.finished && store.ids().is_ok_and(|ids| !ids.is_empty()) {
        host.note(&format_args!("the job of {} has finished; its last part runs again", folder.display()));
    }
    let watchdog = RestoreWatchdog::start(&**host)?;
    // SAFETY: the caller vouches for the environment.
    let (id, job, site) = unsafe { try_each(host, &criu, &store, options, &watchdog) }?;
    Ok(Started { id, replica: site.map(|site| site.started(id, job.root() as u32)), job, watchdog })
}

/// [`start`] from a store that is open, without a look at its record. Returns the snapshot's id and the job, which is
/// ended if this process dies before it has dropped `watchdog`.
///
/// # Safety
/// No other thread may be using the environment.
pub(crate) unsafe fn restore(
    host: &Arc<dyn Host>,
    criu: &Criu,
    store: &Store,
    options: &Options,
    watchdog: &RestoreWatchdog,
) -> Result<(u64, Restored)> {
    // SAFETY: the caller vouches for the environment.
    unsafe { try_each(host, criu, store, options, watchdog) }.map(|(id, job, _)| (id, job))
}

unsafe fn try_each(
    host: &Arc<dyn Host>,
    criu: &Criu,
    store: &Store,
    options: &Options,
    watchdog: &RestoreWatchdog,
) -> Result<(u64, Restored, Option<Site>)> {
    let _limit = RaisedLimit::raise();
    let network = match options {
        Options { network: None, replica: None, .. } => Network::for_snapshots(&**host)?,
        _ => options.network.clone(),
    };
    // What is wrong with a replica's ports or network is so for every snapshot.
    let mut is_hopeless = false;
    let mut attempt =
        Attempt { host, criu, store, options, watchdog, network, started: Instant::now(), has_waited: false };
    let mut last: Option<Failure> = None;
    for id in options.candidates(store)? {
        last.into_iter().for_each(|failure| host.note(&failure.and("trying the one before")));
        let mut is_final = false;
        // SAFETY: the caller vouches for the environment.
        let run = |snapshot: &Snapshot| unsafe { attempt.run(snapshot, &mut is_hopeless) };
        let failure = match read_mending(&**host, store, id, &mut is_final, run) {
            Ok((restored, site, how)) => {
                restored.notes().iter().for_each(|note| host.note(note));
                let (folder, root) = (store.name(), restored.root());
                host.note(&format_args!("restored snapshot {id} from {folder} as process {root}{how}"));
                return Ok((id, restored, site));
            }
            Err(failure) => failure.during(format_args!("cannot restore snapshot {id}")),
        };
        // An older snapshot would run beside the job, or go behind one that may be whole.
        if is_final || is_hopeless || failure.kind == Kind::WrongState {
            return Err(failure);
        }
        attempt.has_waited |= failure.kind == Kind::Busy;
        last = Some(failure);
    }
    Err(last.unwrap_or_else(|| Kind::Failed.because("internal error: no snapshot was tried")))
}

/// What the attempts at one snapshot after another share.
struct Attempt<'a> {
    host: &'a Arc<dyn Host>,
    criu: &'a Criu,
    store: &'a Store,
    options: &'a Options,
    watchdog: &'a RestoreWatchdog,
    network: Option<Arc<Network>>,
    started: Instant,
    /// An earlier attempt has waited in vain for a port or a lock.
    has_waited: bool,
}

impl Attempt<'_> {
    /// Returns the job, its site if it is a replica, and the end of a line that says how long it took.
    unsafe fn run(&self, snapshot: &Snapshot, is_hopeless: &mut bool) -> Result<(Restored, Option<Site>, String)> {
        let (host, started) = (self.host, self.started);
        // SAFETY: the caller vouches for the environment.
        let metadata = unsafe { machine::open(snapshot) }?;
        metadata.check_kind(self.options.replica.is_some())?;
        let (sizes, before) = (snapshot.summary().sizes, own_io().0);
        let all = sizes.written + sizes.reused + sizes.files;
        let _progress = host.progress("restoring", Box::new(move || (own_io().0 - before, Some(all))));
        let (images, placed) = std::thread::scope(|scope| {
            let images = scope.spawn(|| snapshot.verified_files_dir().map_err(store_failure));
            let placed = machine::place(host, &metadata, &self.options.device_map).and_then(|it| Ok((it.claim()?, it)));
            (joined(images), placed)
        });
        let ((_claim, placement), images) = (placed?, images?);
        let site = self.options.replica.as_ref().map(|options| Site::prepare(&**host, options, &images)).transpose();
        let site = site.inspect_err(|failure| *is_hopeless = failure.kind != Kind::Damaged)?;
        let network = site.as_ref().map(|site| &site.network).or(self.network.as_deref()).map(Network::holder);
        let mut phases = vec![phase("check", started)];

        let moved = |gpu| placement.moved(gpu);
        let gpus = metadata.processes.iter().flat_map(|it| &it.needs).map(|need| moved(&need.gpu).to_owned()).collect();
        let driver = metadata.driver.clone().unwrap_or_default();
        let _held = neighbours::hold(&driver, &gpus, &BTreeSet::new(), DEFAULT_TIMEOUT)?;
        let _notice = notice::hold_memory_of(None)?;
        let loading = Instant::now();
        let (restored, loaded) = std::thread::scope(|scope| {
            let loaded = scope.spawn(|| load(snapshot, &metadata, moved).map(|it| (it, phase("GPU data", loading))));
            let restored = self.restore_processes(snapshot, &images, &metadata, network, site.as_ref());
            phases.push(phase("CRIU", loading));
            restored.iter().for_each(|restored| super::mailbox::tell_restored(restored.root() as u32));
            (restored, joined(loaded))
        });
        let mut restored = restored?;
        let handed = loaded.and_then(|(loaded, took)| {
            phases.push(took);
            let handing = Instant::now();
            let keeper = self.keeper(&metadata, network);
            hand_over(&restored, &metadata, &loaded, &placement.device_map, keeper)?;
            phases.push(phase("driver restore", handing));
            Ok(loaded.transfer)
        });
        let transfer = match handed {
            Ok(transfer) => transfer,
            Err(failure) if has_succeeded(&mut restored, &metadata) => {
                host.note(&failure.and("the job has ended with status 0 before it needed its GPU memory"));
                return Ok((restored, site, String::new()));
            }
            Err(failure) => return Err(restored.roll_back().err().into_iter().fold(failure, Failure::and)),
        };
        if driver.simulated || metadata.driver.is_none() {
            return Ok((restored, site, String::new()));
        }
        let (seconds, rate) =
            (started.elapsed().as_secs_f64(), transfer.moved_bytes as f64 / transfer.seconds.max(1e-9) / 1e9);
        let (bytes, phases) = (Bytes(transfer.moved_bytes), phases_line(&phases));
        Ok((restored, site, format!(" in {seconds:.2} s: read {bytes} at {rate:.1} GB/s ({phases})")))
    }

    /// A keeper that the job can reach, if it had one.
    fn keeper(&self, metadata: &Metadata, network: Option<u32>) -> Option<String> {
        let wanted =
            metadata.driver.as_ref().filter(|_| metadata.processes.iter().any(|process| process.has_keeper))?;
        let here = Driver { environment: Driver::own_environment(), ..wanted.clone() };
        crate::keeper::attach_beside(&**self.host, &here, self.options.keeper_budget, network).ok()
    }

    /// Puts the files back and runs CRIU, in a temporary folder that the watchdog knows of.
    fn restore_processes(
        &self,
        snapshot: &Snapshot,
        images: &Path,
        metadata: &Metadata,
        network: Option<u32>,
        site: Option<&Site>,
    ) -> Result<Restored> {
        let (work, libraries) = (WorkFolder::create(self.watchdog)?, machine::library_folder(&**self.host));
        let mut leave = self.options.leave.clone();
        leave.extend(site.and(metadata.driver.as_ref()).and_then(machine::simulated_devices));
        let streams = site.and_then(|site| site.streams.as_ref());
        let options = RestoreOptions {
            files: Some(&Source(snapshot)),
            leave: &leave,
            replaced: Some(&self.store.path().join("replaced")),
            notify: Some(&|news| self.host.note(&news)),
            at_once: self.has_waited,
            network: network.map(|holder| holder as Pid),
            replica: site.map(|site| Replica { id: &site.id, folder: &site.folder }),
            libraries: libraries.as_deref(),
            streams: streams.map(|[input, log]| [input.as_fd(), log.as_fd(), log.as_fd()]),
        };
        let restored = self.criu.restore_as(images, &work.path, &metadata.tree, options).map_err(|mut error| {
            if let gpunap_criu::Error::Failed { log, .. } = &mut error {
                *log = log
                    .as_deref()
                    .and_then(|log| keep_log(log, &site.map_or_else(|| log_folder(self.store), Site::log_folder)));
            }
            criu_failure(error)
        })?;
        self.watchdog.hold(restored.processes().iter().map(|process| process.pid as u32));
        Ok(restored)
    }
}

/// Copies a log into a folder, if that can be written.
fn keep_log(log: &Path, folder: &Path) -> Option<PathBuf> {
    let kept = folder.join(log.file_name()?);
    private_folder(folder).ok()?;
    let mut copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(&kept).ok()?;
    std::io::Write::write_all(&mut copy, &fs::read(log).ok()?).ok().map(|()| kept)
}

/// Whether a job that could not be given its GPU memory had no more use for it, and has ended with status 0.
///
/// The root's status is not enough: a shell that runs `python train.py | tee log` has 0 whatever became of Python.
fn has_succeeded(job: &mut Restored, metadata: &Metadata) -> bool {
    const EXITING: Duration = Duration::from_secs(1);
    let started = Instant::now();
    while job.try_wait().is_ok_and(|status| status.is_none()) && started.elapsed() < EXITING {
        std::thread::sleep(Duration::from_millis(5));
    }
    let is_success = |status: Option<ExitStatus>| status.is_some_and(|status| status.success());
    is_success(job.try_wait().ok().flatten())
        && metadata.processes.iter().all(|process| is_success(job.status_of(process.pid as Pid)))
        && job.kill().is_ok()
}

fn joined<T>(thread: std::thread::ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error")))
}

/// Gives the restored processes their memory, and lets them run.
fn hand_over(
    restored: &Restored,
    metadata: &Metadata,
    loaded: &Loaded,
    device_map: &[(String, String)],
    keeper: Option<String>,
) -> Result<()> {
    let members = in_parallel(
        metadata.processes.iter().zip(&loaded.descriptors).collect(),
        usize::MAX,
        |(process, descriptors)| {
            let id = restored.pid_of(process.pid as Pid).and_then(|pid| ProcessId::of(pid as u32));
            let id =
                id.ok_or_else(|| Kind::Failed.because(format_args!("process {} did not come back", process.pid)))?;
            let member = detached::wake(id, process.wake_pipe, DEFAULT_TIMEOUT)?;
            let keeper = keeper.clone().filter(|_| process.has_keeper);
            let request = Attach {
                generation: process.generation,
                restored: true,
                room_checked: true,
                device_map: device_map.to_vec(),
                keeper,
                ..Attach::default()
            };
            detached::attach(&member, request, descriptors).map(|_| member)
        },
    );
    Group { root: restored.root() as u32, members: members.into_iter().collect::<Result<_>>()? }.unpause()
}

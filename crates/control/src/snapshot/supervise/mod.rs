//! `gpunap run --to DIR`: periodic snapshots, a last one on a warning, and restores after a crash.

mod claim;
mod last;
mod origin;
mod root;
mod warning;

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_criu::{Criu, Forwarding};
use gpunap_os::namespace::Namespaces;
use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Kind, Result};

use self::claim::Claim;
use self::origin::Origin;
use self::root::Root;
use self::warning::Warnings;
use super::mailbox::RequestSocket;
use super::metadata::run_of;
use super::restore;
use super::stores::{criu_failure, exit_code, find_criu};
use super::take::{self, Taken};
use super::watchdog::RestoreWatchdog;
use crate::host::Host;
use crate::job::Job;
use crate::launch::{Launch, Prepared};
use crate::network::Network;

const TICK: Duration = Duration::from_millis(20);
const SWEEP: Duration = Duration::from_secs(5);
/// A job that runs on for this long after a request to end has taken it for something else, such as a reload.
const OBEYING: Duration = Duration::from_secs(600);

/// How to supervise.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The store.
    pub folder: PathBuf,
    /// Take a snapshot this long after the start or the last one.
    pub every: Option<Duration>,
    /// How many snapshots to keep, beside those that a restart may need.
    pub keep: u32,
    /// Restore the job after a crash, up to this many times.
    pub restart: u32,
    /// On any of these signals, take a snapshot and stop the job. They must be standard signals that can be caught.
    pub on_signal: Vec<i32>,
    /// How long a snapshot waits for the job's GPU work to end, and after a warning, for any obstacle to go.
    pub timeout: Duration,
    /// The most bytes of the job's files that a snapshot copies.
    pub file_budget: u64,
    /// Files and folders that are neither saved nor rolled back.
    pub leave: Vec<PathBuf>,
}

/// How a supervised job has ended.
#[derive(Debug)]
pub enum Ending {
    /// With this status, as a shell reports it. After 0 it has finished.
    Exited(i32),
    /// It was stopped before its end. The same call continues it.
    Stopped,
    /// Its program could not be started.
    CannotRun(std::io::Error),
}

/// Fails unless a job that this process becomes or starts could be saved without a supervisor.
pub fn check_unsupervised(host: &dyn Host) -> Result<()> {
    find_criu(host)?;
    // In a new session, the job would miss the terminal's signals, and nobody would pass them on.
    Criu::check_session().map_err(criu_failure)
}

/// Starts a job, or continues it from its snapshots, and looks after it to its end.
///
/// This takes over the process: it handles signals, adopts orphans, and after a crash kills the job's. A limit on
/// file size kills a caller that neither ignores nor handles `SIGXFSZ`.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn supervise(host: &Arc<dyn Host>, launch: &Launch, plan: &Plan) -> Result<Ending> {
    let is_unfit = |signal: &&i32| !(1..32).contains(*signal) || signal_hook::consts::FORBIDDEN.contains(signal);
    if let Some(signal) = plan.on_signal.iter().find(is_unfit) {
        return Err(Kind::Unsupported.because(format_args!("signal {signal} cannot be a warning")));
    }
    let (criu, origin) = (find_criu(&**host)?, Origin::here(&launch.command));
    let claim = Claim::new(host, &plan.folder, &origin, plan.timeout)?;
    // Before orphans are adopted, as its helper is none of the job's.
    let network = Network::for_snapshots(&**host)?;
    let inside = way_into(network.as_deref())?;
    let warnings = Warnings::listen(&plan.on_signal, &claim.record.token, inside, claim.is_warned.clone())?;
    root::adopt_orphans()?;
    let mut supervisor =
        Supervisor { host, launch, plan, criu, origin, claim, network, warnings, restarts: 0, counted: Instant::now() };
    let ending = supervisor.run();
    if let Err(failure) = supervisor.claim.finish(&**host) {
        host.note(&failure.during("the bucket is not up to date"));
    }
    // The end of a container's first process is pasta's too.
    if std::process::id() == 1 && matches!(ending, Ok(Ending::Exited(_))) {
        supervisor.network.iter().for_each(|network| network.await_delivery());
    }
    ending
}

fn way_into(network: Option<&Network>) -> Result<Namespaces> {
    Ok(network.map(Network::namespaces).transpose()?.unwrap_or_default())
}

/// It is made by [`supervise`] alone, whose caller vouches for the environment.
struct Supervisor<'a> {
    host: &'a Arc<dyn Host>,
    launch: &'a Launch,
    plan: &'a Plan,
    criu: Criu,
    origin: Origin,
    claim: Claim,
    network: Option<Arc<Network>>,
    warnings: Warnings,
    restarts: u32,
    /// Up to when the history has the job's running time.
    counted: Instant,
}

/// How one run of the job has ended.
enum End {
    /// It was saved and killed on a warning.
    Saved,
    /// After somebody told it to.
    Told(ExitStatus),
    Untold(ExitStatus),
}

impl Supervisor<'_> {
    fn run(&mut self) -> Result<Ending> {
        loop {
            let ids = self.claim.survey()?;
            let newest = ids.last().copied();
            // Until the job is on record, the next `gpunap run` would start a second one beside it.
            let watchdog = RestoreWatchdog::start(&**self.host)?;
            let mut root = match newest {
                Some(_) => match self.restore(ids, &watchdog) {
                    Err(failure) if self.claim.store.is_copy() && self.warnings.take() => {
                        self.host.note(&failure.and("a warning has come, and the same line continues the job"));
                        return Ok(Ending::Stopped);
                    }
                    outcome => outcome?,
                },
                None => match self.start(&watchdog)? {
                    Ok(root) => root,
                    Err(error) => return Ok(Ending::CannotRun(error)),
                },
            };
            let forwarding = root.forward_signals(&self.plan.on_signal)?;
            (self.claim.record.running, self.counted) = (run_of(root.pid()), Instant::now());
            self.save_record();
            drop(watchdog);
            self.host.started();
            let end = self.watch(&mut root, &forwarding)?;
            drop(forwarding);
            self.count_time();
            let status = match self.judge(end, newest) {
                Ok(ending) => return Ok(ending),
                Err(status) => status,
            };
            self.claim.survey()?;
            let pause = self.claim.record.history.crash(exit_code(status));
            tracing::info!(%status, ?pause, self.restarts, "the job has crashed");
            self.save_record();
            if self.restarts == self.plan.restart {
                return Ok(Ending::Exited(exit_code(status)));
            }
            self.restarts += 1;
            let again = if pause.is_zero() { String::new() } else { format!(" in {} s", pause.as_secs()) };
            self.host.note(&format_args!(
                "the job ended with {status}; restart {} of {}{again}",
                self.restarts, self.plan.restart
            ));
            root.clear_up();
            if self.is_warned_within(pause) {
                self.host.note(&"a warning has come before the restart; the same line continues the job");
                return Ok(Ending::Stopped);
            }
            self.replace_lost_network()?;
        }
    }

    fn replace_lost_network(&mut self) -> Result<()> {
        if self.network.take_if(|network| network.is_lost()).is_some() {
            self.host.note(&"the job's network has been killed too, so it gets a new one");
            self.network = Network::for_snapshots(&**self.host)?;
            self.warnings.move_to(way_into(self.network.as_deref())?);
        }
        Ok(())
    }

    /// Starts the job afresh. The inner error is its program's.
    fn start(&mut self, watchdog: &RestoreWatchdog) -> Result<std::io::Result<Root>> {
        let Prepared { mut command, note } =
            Launch { saveable: true, ..self.launch.clone() }.prepare_in(&**self.host, self.network.clone())?;
        self.warnings.prepare(&mut command);
        if Criu::check_session().is_err() {
            // SAFETY: it is one system call.
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        }
        Ok(command.spawn().map(|child| {
            watchdog.hold([child.id()].into_iter());
            tracing::info!(pid = child.id(), "started the job");
            note.iter().filter(|_| self.restarts == 0).for_each(|note| self.host.note(note));
            self.claim.record.history.begin(None);
            Root::Started(child)
        }))
    }

    fn restore(&mut self, ids: Vec<u64>, watchdog: &RestoreWatchdog) -> Result<Root> {
        let Self { host, claim: Claim { store, record, .. }, .. } = self;
        host.note(&format_args!("continuing from {}", self.plan.folder.display()));
        self.origin.changes(record).iter().filter(|_| self.restarts == 0).for_each(|changes| host.note(changes));
        let (newest, order) = (ids.last().copied(), record.history.best_first(ids));
        tracing::info!(?order, "restoring");
        if let Some(best) = order.first().filter(|&&best| Some(best) != newest) {
            host.note(&format_args!(
                "going back to snapshot {best}: the later ones lost a process, led to a crash, or could not be restored"
            ));
        }
        let (leave, keeper_budget) = (self.plan.leave.clone(), self.launch.keeper_budget);
        let options = restore::Options {
            order,
            leave,
            keeper_budget,
            network: self.network.clone(),
            ..restore::Options::default()
        };
        self.warnings.shield();
        // SAFETY: the caller of `supervise` vouches for other threads, and ours do not use the environment.
        let (id, restored) = unsafe { restore::restore(host, &self.criu, store, &options, watchdog) }?;
        self.warnings.shield();
        record.history.pass_over(options.order.iter().copied().take_while(|&tried| tried != id));
        record.history.begin(Some(id));
        let root = Root::Restored(restored.into());
        // Such a store was not made by a supervisor, or by one that did not record its folder.
        let found = record.directory.is_none().then(|| std::fs::read_link(process::file(root.pid(), "cwd")));
        match found.and_then(|path| Some(path.ok()?.to_string_lossy().into_owned())) {
            found if found.is_some() && found == self.origin.directory => record.directory = found,
            Some(found) => host.note(&format_args!("the job works in {found}, not in this folder")),
            None => {}
        }
        Ok(root)
    }

    /// Takes snapshots until the job ends.
    fn watch(&mut self, root: &mut Root, forwarding: &Forwarding) -> Result<End> {
        let (socket, process) = (RequestSocket::of(root.pid())?, ProcessId::of(root.pid()));
        let has_ended = || !process.is_some_and(ProcessId::is_alive);
        let (mut last, mut swept, mut told) = (Instant::now(), Instant::now(), None::<Instant>);
        loop {
            let status = root.try_wait()?;
            // Also after the job's end: a signal to all of a cgroup may reach the job first.
            std::thread::sleep(TICK);
            let is_warned = self.warnings.take();
            if forwarding.take_request_to_end() {
                tracing::info!("the job has been told to end");
                told = Some(Instant::now());
            }
            if let Some(status) = status {
                let is_told = is_warned || told.is_some_and(|when| when.elapsed() < OBEYING);
                return Ok(if is_told { End::Told(status) } else { End::Untold(status) });
            }
            let requests = socket.requests();
            if is_warned || requests.any() || self.plan.every.is_some_and(|every| last.elapsed() >= every) {
                let outcome = Job::new(self.host, root.pid()).and_then(|job| match is_warned {
                    true => last::insist(&job, self.plan.timeout, || self.snapshot(&job, true)),
                    false => self.snapshot(&job, false),
                });
                if requests.any() && outcome.is_ok() {
                    self.claim.record.history.note_progress();
                }
                requests.answer(&outcome);
                match outcome {
                    Ok(taken) => {
                        self.host.note(&taken.headline());
                        if is_warned {
                            return Ok(End::Saved);
                        }
                    }
                    Err(_) if has_ended() => told = is_warned.then(Instant::now).or(told),
                    Err(failure) => self.host.note(&failure.during("no snapshot")),
                }
                last = Instant::now();
            }
            if swept.elapsed() > SWEEP {
                root.reap_orphans();
                swept = Instant::now();
            }
        }
    }

    fn snapshot(&mut self, job: &Job, stop: bool) -> Result<Taken> {
        let writer = self.claim.writer()?;
        let Plan { timeout, file_budget, ref leave, .. } = *self.plan;
        let options = take::Options { stop, keep: None, timeout, file_budget, leave: leave.clone() };
        let taken = take::take(job, &self.criu, &writer, &options, &|| Ok(()))?;
        self.count_time();
        if let Err(failure) = self.claim.prune(&writer, self.plan.keep as usize) {
            self.host.note(&failure.during("cannot remove old snapshots"));
        }
        self.claim.publish();
        Ok(taken)
    }

    /// The supervisor's own ending, or else the status of a crash. `before` is the newest snapshot from before the run.
    fn judge(&mut self, end: End, before: Option<u64>) -> std::result::Result<Ending, ExitStatus> {
        let (End::Told(status) | End::Untold(status)) = end else { return Ok(Ending::Stopped) };
        if status.signal() == Some(libc::SIGKILL) && self.claim.was_stopped(before) {
            self.host.note(&"`gpunap snapshot --stop` has ended the job");
            return Ok(Ending::Stopped);
        }
        match (end, exit_code(status)) {
            (End::Told(_), 0) => {
                self.host.note(&"the job was told to stop, so it has not finished; the same line runs it again");
                Ok(Ending::Stopped)
            }
            (_, 0) => {
                (self.claim.record.finished, self.claim.record.running) = (true, None);
                self.save_record();
                Ok(Ending::Exited(0))
            }
            (End::Untold(_), code) if !Forwarding::is_request_to_end(code - 128) => Err(status),
            (_, code) => Ok(Ending::Exited(code)),
        }
    }

    fn is_warned_within(&self, pause: Duration) -> bool {
        let started = Instant::now();
        while !self.warnings.take() {
            if started.elapsed() >= pause {
                return false;
            }
            std::thread::sleep(TICK);
        }
        true
    }

    fn count_time(&mut self) {
        self.claim.record.history.advance(std::mem::replace(&mut self.counted, Instant::now()).elapsed());
    }

    fn save_record(&self) {
        if let Err(failure) = self.claim.writer().and_then(|writer| self.claim.save(&writer)) {
            self.host.note(&failure.during("cannot record the job's state"));
        }
        self.claim.publish();
    }
}

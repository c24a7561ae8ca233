//! `gpunap run --to DIR`: periodic snapshots, and restores after a crash.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gpunap_criu::{Criu, Forwarding, Pid, Restored};
use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Kind, Result};
use gpunap_store::{Store, Writer};
use serde_json::json;

use super::mailbox::Doorbell;
use super::metadata::{Metadata, run_of};
use super::record::{self, Record};
use super::restore;
use super::stores::{criu_failure, exit_code, open_private, open_writer, store_failure};
use super::take::{self, Taken, kill_tree};
use super::watchdog::RestoreWatchdog;
use crate::host::Host;
use crate::job::Job;

/// The exit status after a snapshot and stop: `EX_TEMPFAIL`, to be run again.
const STOPPED: i32 = 75;
const TICK: Duration = Duration::from_millis(20);
/// Ways to end that somebody has asked for, and that are no crash.
const REQUESTS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

static WARNED: AtomicBool = AtomicBool::new(false);

/// How to supervise.
pub struct Plan {
    /// Take a snapshot this long after the start or the last one.
    pub every: Option<Duration>,
    /// How many snapshots to keep.
    pub keep: u32,
    /// Restore the job after a crash, up to this many times.
    pub restart: u32,
    /// On this signal, take a snapshot and stop the job.
    pub on_signal: Option<i32>,
    /// How long a snapshot waits for the job's GPU work to end.
    pub timeout: Duration,
}

/// The job's root process, a child of this one.
enum Root {
    Started(u32),
    Restored(Restored),
}

impl Root {
    fn pid(&self) -> u32 {
        match self {
            Self::Started(pid) => *pid,
            Self::Restored(restored) => restored.root() as u32,
        }
    }

    fn forward_signals(&self, except: &[i32]) -> Result<Forwarding> {
        match self {
            Self::Started(pid) => Ok(Forwarding::to_child(*pid as Pid, except)?),
            Self::Restored(restored) => restored.forward_signals(except).map_err(criu_failure),
        }
    }

    fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        match self {
            Self::Started(pid) => Ok(reap(*pid)),
            Self::Restored(restored) => restored.try_wait().map_err(criu_failure),
        }
    }

    /// Ends what a crashed root has left behind, which would hold its successor's GPU memory, ports and pids.
    fn clear_up(self) {
        if let Self::Restored(mut restored) = self {
            let _ = restored.kill();
        }
        kill_tree(std::process::id());
        process::tree(std::process::id()).into_iter().for_each(|pid| _ = reap(pid));
    }
}

fn reap(pid: u32) -> Option<ExitStatus> {
    let mut status = 0;
    // SAFETY: `status` is a valid place.
    (unsafe { libc::waitpid(pid as i32, &mut status, libc::WNOHANG) } > 0).then(|| ExitStatus::from_raw(status))
}

struct Supervisor<'a> {
    host: &'a Arc<dyn Host>,
    criu: &'a Criu,
    folder: &'a Path,
    plan: &'a Plan,
    command: Vec<String>,
}

/// Runs the job to its end, and returns the status to exit with. `start` starts it afresh, with a signal to ignore.
pub fn supervise(
    host: &Arc<dyn Host>,
    criu: &Criu,
    folder: &Path,
    plan: &Plan,
    command: &[OsString],
    keeper_budget: Option<u64>,
    start: impl Fn(Option<i32>) -> Result<u32>,
) -> Result<i32> {
    let supervisor = Supervisor {
        host,
        criu,
        folder,
        plan,
        command: command.iter().map(|word| word.to_string_lossy().into()).collect(),
    };
    let _sole = supervisor.claim()?;
    listen(plan.on_signal);
    let mut restarts = 0;
    loop {
        let store = open_private(folder)?;
        // Until the job is on record, the next `gpunap run` would start a second one beside it.
        let watchdog = RestoreWatchdog::start(&**host)?;
        let newest = store.ids().map_err(store_failure)?.pop();
        let mut root = if newest.is_none() {
            // A scheduler may warn every process of the job, and most would die of it.
            let pid = start(plan.on_signal.filter(|signal| !REQUESTS.contains(signal)))?;
            watchdog.hold([pid].into_iter());
            Root::Started(pid)
        } else {
            host.note(&format_args!("continuing from {}", folder.display()));
            let options = restore::Options { keeper_budget, ..restore::Options::default() };
            // SAFETY: this is the only thread of ours, and the driver's do not use the environment.
            Root::Restored(unsafe { restore::restore(host, criu, &store, &options, &watchdog) }?.1)
        };
        let forwarding = root.forward_signals(plan.on_signal.as_slice())?;
        supervisor.record(false, Some(root.pid()));
        drop(watchdog);
        let Some(status) = supervisor.watch(&mut root)? else { return Ok(STOPPED) };
        drop(forwarding);
        if status.signal() == Some(libc::SIGKILL) && was_stopped(&store, newest) {
            host.note(&"`gpunap snapshot --stop` has ended the job");
            return Ok(STOPPED);
        }
        let code = exit_code(status);
        if code == 0 {
            supervisor.record(true, None);
        }
        if code == 0 || REQUESTS.contains(&(code - 128)) || restarts == plan.restart {
            return Ok(code);
        }
        restarts += 1;
        host.note(&format_args!("the job ended with {status}; restart {restarts} of {}", plan.restart));
        root.clear_up();
    }
}

/// Whether the store's last snapshot is newer than `before`, and was to end the job.
fn was_stopped(store: &Store, before: Option<u64>) -> bool {
    let id = store.ids().unwrap_or_default().pop().filter(|&id| Some(id) > before);
    id.and_then(|id| Metadata::parse(store.snapshot(id).ok()?.metadata()).ok()).is_some_and(|metadata| metadata.stop)
}

/// Notes the warning signal, and has orphans of the job come to this process.
fn listen(warning: Option<i32>) {
    extern "C" fn note(_: i32) {
        WARNED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, and prctl takes no pointer here.
    unsafe {
        warning.into_iter().for_each(|signal| _ = libc::signal(signal, note as *const () as usize));
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
    }
}

impl Supervisor<'_> {
    /// Makes sure that the folder is new or this job's, and locks other supervisors out until the result is dropped.
    fn claim(&self) -> Result<File> {
        let folder = self.folder.display();
        let refuse = |reason: String| Err(Kind::WrongState.because(reason));
        drop(self.writer()?);
        let (store, lock) = (open_private(self.folder)?, File::open(self.folder)?);
        if let Err(std::fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Kind::Busy.because(format_args!("another `gpunap run` is using {folder}")));
        }
        let newest = record::newest(&store)?;
        let record = Record::of(&store)
            .map_err(|failure| match failure.kind {
                Kind::Damaged => failure.and("if the job has not finished, remove the store's file `job` to continue"),
                _ => failure,
            })?
            .or_else(|| newest.as_ref().map(|it| Record { command: it.command.clone(), ..Record::default() }));
        record.iter().try_for_each(|record| record.check_ended(&store))?;
        match record {
            Some(Record { command, .. }) if command != self.command && newest.is_some() => refuse(format!(
                "{folder} holds snapshots of another command ({}); use another folder, or `gpunap restore {folder}`",
                command.join(" ")
            )),
            Some(Record { command, finished: true, .. }) if command == self.command => {
                refuse(format!("the job of {folder} has finished; to run it again, remove that folder or use another"))
            }
            _ => Ok(lock),
        }
    }

    /// The store's writer. It is held only while needed, so that `gpunap snapshot` can add to the same store.
    fn writer(&self) -> Result<Writer> {
        let deadline = Instant::now() + self.plan.timeout;
        loop {
            match open_writer(self.folder) {
                Err(failure) if failure.kind == Kind::Busy && Instant::now() < deadline => std::thread::sleep(TICK),
                outcome => return outcome,
            }
        }
    }

    fn record(&self, finished: bool, root: Option<u32>) {
        let record = Record { command: self.command.clone(), finished, running: root.and_then(run_of) };
        if let Err(failure) =
            self.writer().and_then(|writer| writer.set_job_record(&json!(record)).map_err(store_failure))
        {
            self.host.note(&failure.during("cannot record the job's state"));
        }
    }

    /// Takes snapshots until the job ends. `None` if it was stopped on the warning signal.
    fn watch(&self, root: &mut Root) -> Result<Option<ExitStatus>> {
        let (mut last, mut swept) = (Instant::now(), Instant::now());
        let doorbell = Doorbell::of(root.pid())?;
        loop {
            if let Some(status) = root.try_wait()? {
                return Ok(Some(status));
            }
            let stop = WARNED.swap(false, Ordering::Relaxed);
            let requests = doorbell.requests();
            if stop || requests.any() || self.plan.every.is_some_and(|every| last.elapsed() >= every) {
                let outcome = self.snapshot(root.pid(), stop);
                requests.answer(&outcome);
                match outcome {
                    Ok(taken) => self.host.note(&taken.headline()),
                    Err(_) if ProcessId::of(root.pid()).is_none() => continue,
                    Err(failure) => self.host.note(&failure.during("no snapshot")),
                }
                if stop && ProcessId::of(root.pid()).is_none() {
                    return Ok(None);
                }
                last = Instant::now();
            }
            if swept.elapsed() > Duration::from_secs(5) {
                process::tree(std::process::id())
                    .into_iter()
                    .filter(|&pid| pid != root.pid())
                    .for_each(|pid| _ = reap(pid));
                swept = Instant::now();
            }
            std::thread::sleep(TICK);
        }
    }

    fn snapshot(&self, pid: u32, stop: bool) -> Result<Taken> {
        let writer = self.writer()?;
        let options = take::Options {
            stop,
            keep: Some(self.plan.keep as usize),
            timeout: self.plan.timeout,
            ..take::Options::default()
        };
        let take = || take::take(&Job::new(self.host, pid)?, self.criu, &writer, &options);
        // A warning comes once, so a passing obstacle must not cost its snapshot.
        (0..4).fold(take(), |outcome, _| {
            outcome.or_else(|failure| if stop && failure.kind == Kind::Busy { take() } else { Err(failure) })
        })
    }
}

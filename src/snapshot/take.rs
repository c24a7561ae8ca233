//! Taking a snapshot.
//!
//! ```text
//! the stall:   drain → park → CRIU → unpark → run on
//!                      └ the keeper copies changed chunks ┘
//! afterwards:  write CRIU's pages and the changed chunks → commit
//! ```

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use gpunap_criu::{Captured, Criu, Pid, PreparedDump};
use gpunap_engine::host;
use gpunap_protocol::descriptors::RaisedLimit;
use gpunap_protocol::job::State;
use gpunap_protocol::{Bytes, Kind, Result};
use gpunap_store::{CHUNK, Pending, Writer};
use serde::Serialize;
use serde_json::json;

use super::parked::{Lodger, keeper_for};
use super::{Library, Metadata, criu_failure, key, store_failure, with_work_folder};
use crate::job::{self, Job, about};
use crate::output::{self, Account, phase};
use crate::process::{self, Life};

/// How to take a snapshot.
#[derive(Clone, Copy)]
pub struct Options {
    /// End the job once the snapshot is durable.
    pub stop: bool,
    /// How long to wait for its GPU work.
    pub timeout: Duration,
}

/// The account of a snapshot.
pub struct Taken {
    pub id: u64,
    stopped: bool,
    /// How long the job could not use the GPU.
    stall_seconds: f64,
    write_seconds: f64,
    sizes: gpunap_store::Sizes,
    account: Account,
}

/// Adds a snapshot of the job at `root` to a store. Unless it succeeds with `stop`, the job runs on.
pub fn take(criu: &Criu, writer: &Writer, root: u32, options: Options) -> Result<Taken> {
    let started = Instant::now();
    let _limit = RaisedLimit::raise();
    // SAFETY: ignoring a signal is always sound. A limit on file size then gives an error in place of killing us.
    let before = unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let outcome = with_work_folder(|work| take_in(criu, writer, root, options, work, started));
    // SAFETY: puts back what was there.
    unsafe { libc::signal(libc::SIGXFSZ, before) };
    outcome
}

fn take_in(criu: &Criu, writer: &Writer, root: u32, options: Options, work: &Path, started: Instant) -> Result<Taken> {
    let job = find(root)?;
    let tree = process::tree(root);
    let libraries = tree.iter().filter_map(|&pid| process::preload(pid)).collect::<BTreeSet<_>>();
    let libraries = libraries.into_iter().map(Library::at).collect::<Result<_>>()?;
    let (simulated, driver) = (job.is_simulated(), job.members.first().map(|member| member.status.driver.clone()));
    let keepers = job.members.iter().map(keeper_for).collect::<Result<Vec<_>>>()?;
    let mut pending = writer.begin().map_err(store_failure)?;
    let dump = criu.prepare_dump(root as Pid, pending.files_dir(), work).map_err(criu_failure)?;
    let mut phases = vec![phase("prepare", started)];

    let stalled = Instant::now();
    job.pause(options.timeout)?;
    phases.push(phase("drain", stalled));
    let lodgers = job.members.into_iter().zip(keepers).map(|(member, keeper)| Lodger::new(member, keeper));
    let mut stall = Stall { root, lodgers: lodgers.collect::<Result<_>>()?, phases };
    let captured = stall.capture(dump, options.stop).map_err(|failure| stall.abandon(failure))?;
    let stall_seconds = stalled.elapsed().as_secs_f64();

    let writing = Instant::now();
    let processes = stall.lodgers.iter().filter_map(Lodger::describe).collect::<Vec<_>>();
    let write = || {
        let tree = std::thread::scope(|scope| {
            let pages = scope.spawn(|| captured.write().map_err(criu_failure));
            let chunks = write_chunks(&mut pending, &stall.lodgers, &processes);
            chunks.and(pages.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error while writing pages"))))
        })?;
        let metadata = Metadata {
            command: process::command(root),
            driver,
            libraries,
            processes,
            tree,
            stop: options.stop,
            root: super::record::run_of(root),
        };
        pending.commit(json!(metadata)).map_err(store_failure)
    };
    let committed = write().map_err(|failure| stall.abandon(failure))?;
    stall.phases.push(phase("write", writing));
    let write_seconds = writing.elapsed().as_secs_f64();
    if options.stop {
        kill_tree(root);
        stall.lodgers.iter_mut().for_each(Lodger::stand_down);
    }
    let reports = stall.lodgers.into_iter().map(|lodger| (lodger.member.pid, lodger.report)).collect();
    let seconds = started.elapsed().as_secs_f64();
    let account = Account { done: "snapshot of", pid: root, simulated, seconds, phases: stall.phases, reports };
    Ok(Taken { id: committed.id, stopped: options.stop, stall_seconds, write_seconds, sizes: committed.sizes, account })
}

/// A running job under the preload, which need not have reached CUDA yet.
pub fn find(root: u32) -> Result<Job> {
    let job = Job::find_any(root)?;
    if job.members.is_empty() && !process::has_preload(root) {
        return Job::find(root);
    }
    match job.members.iter().map(|member| (member.pid, member.status.state)).find(|(_, state)| *state != State::Running)
    {
        Some((pid, State::Suspended)) => {
            Err(Kind::WrongState.because(format_args!("process {pid} is suspended; `gpunap resume {root}` first")))
        }
        Some((pid, state)) => {
            Err(Kind::Busy.because(format_args!("process {pid} is {state}; try again when that is done")))
        }
        None => Ok(job),
    }
}

/// The job from its pause until it runs again.
struct Stall {
    root: u32,
    lodgers: Vec<Lodger>,
    phases: Vec<gpunap_protocol::job::Phase>,
}

impl Stall {
    /// Takes one step in all processes at once.
    fn step(&mut self, name: &str, step: impl Fn(&mut Lodger) -> Result<()> + Sync) -> Result<()> {
        let started = Instant::now();
        let named = |lodger: &mut Lodger| step(lodger).map_err(|failure| about(lodger.member.pid, failure));
        let outcome = host::in_parallel(self.lodgers.iter_mut().collect(), usize::MAX, named).into_iter().collect();
        self.phases.push(phase(name, started));
        outcome
    }

    /// Takes everything that must be taken at a standstill. With `stay`, the job stays off the GPU afterwards.
    fn capture(&mut self, dump: PreparedDump, stay: bool) -> Result<Captured> {
        self.step("export", Lodger::export)?;
        self.step("park", Lodger::park)?;
        let dumping = Instant::now();
        let captured = dump.capture().map_err(criu_failure)?;
        self.phases.push(phase("CRIU", dumping));
        let is_lodger = |pid: u32| self.lodgers.iter().any(|lodger| lodger.member.pid == pid);
        if let Some(late) = Job::find_any(self.root)?.members.iter().find(|member| !is_lodger(member.pid)) {
            return Err(Kind::Busy.because(format_args!("process {} has just begun to use CUDA; try again", late.pid)));
        }
        if !stay {
            self.step("unpark", Lodger::unpark)?;
        }
        self.step("wait for keeper", Lodger::collect)?;
        if !stay {
            job::proceed(self.lodgers.iter().map(|lodger| &lodger.member).collect())?;
            self.step("release", Lodger::release)?;
        }
        Ok(captured)
    }

    /// Lets the job run on after a failure.
    fn abandon(&mut self, failure: gpunap_protocol::Failure) -> gpunap_protocol::Failure {
        let unparked = self.step("unpark", Lodger::unpark);
        let released =
            self.step("release", |lodger| if lodger.member.channel().is_ok() { lodger.release() } else { Ok(()) });
        match unparked.and(released) {
            Ok(()) => failure.and("the job runs on"),
            Err(second) if second.kind == Kind::NoJob => second,
            Err(second) => failure.and(format_args!("bringing the job back failed too: {second}")),
        }
    }
}

/// Writes the chunks that the store lacks, straight from the keeper's pool.
fn write_chunks(pending: &mut Pending, lodgers: &[Lodger], processes: &[super::Process]) -> Result<()> {
    let mut shelves = HashMap::new();
    for (number, (lodger, process)) in lodgers.iter().zip(processes).enumerate() {
        for (shelf, order) in lodger.shelves.iter().zip(&process.orders) {
            for item in &order.items {
                let tags = shelf.prints(item)?.iter().map(|print| print.to_bytes()).collect();
                let needed = pending.add_buffer(key(number, item), tags).map_err(store_failure)?;
                if needed
                    .iter()
                    .any(|&chunk| shelf.chunk(item.id, chunk as usize).is_none_or(|bytes| bytes.len() != CHUNK))
                {
                    return Err(
                        Kind::Damaged.because(format_args!("the host copy of buffer {} is incomplete", item.id))
                    );
                }
                shelves.insert(key(number, item), shelf);
            }
        }
    }
    pending
        .write_from_memory(|key, chunk| shelves[&key].chunk(key.id, chunk as usize).unwrap_or_default())
        .map_err(store_failure)
}

/// Kills a process and all below it, and waits for their end.
pub fn kill_tree(root: u32) {
    // Stopped first, so that none reacts to another's end or leaves a new child behind.
    let mut victims = BTreeSet::new();
    let signal = |life: &Life, signal| {
        // SAFETY: takes no pointers.
        life.goes_on() && unsafe { libc::kill(life.pid as i32, signal) } == 0
    };
    let is_ours = |&pid: &u32| pid == std::process::id() || process::name(pid) == crate::keeper::NAME;
    loop {
        let found = process::tree(root).into_iter().filter(|pid| !is_ours(pid)).filter_map(Life::of);
        let new: Vec<Life> = found.filter(|life| victims.insert(*life)).collect();
        if new.is_empty() {
            break;
        }
        new.iter().for_each(|life| _ = signal(life, libc::SIGSTOP));
    }
    victims.retain(|life| signal(life, libc::SIGKILL));
    let deadline = Instant::now() + Duration::from_secs(60);
    while victims.iter().any(|life| life.goes_on()) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Taken {
    fn written_bytes(&self) -> u64 {
        self.sizes.written + self.sizes.files
    }

    fn write_gb_per_s(&self) -> Option<f64> {
        (!self.account.simulated).then(|| self.written_bytes() as f64 / self.write_seconds / 1e9)
    }

    /// One line that says what happened.
    pub fn headline(&self) -> String {
        let (written, reused) = (Bytes(self.written_bytes()), Bytes(self.sizes.reused));
        let mut line = format!("snapshot {} of {}: wrote {written}", self.id, self.account.pid);
        line.extend(self.write_gb_per_s().map(|rate| format!(" at {rate:.1} GB/s")));
        line += &format!(", reused {reused}; ");
        line + &match (self.stopped, self.account.simulated) {
            (true, _) => "the job is stopped".into(),
            (false, true) => "the job runs on (simulated driver)".into(),
            (false, false) => {
                format!("the job stalled for {:.2} s of {:.2} s", self.stall_seconds, self.account.seconds)
            }
        }
    }
}

impl Serialize for Taken {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let own = json!({
            "snapshot": self.id,
            "stopped": self.stopped,
            "stall_seconds": self.stall_seconds,
            "written_bytes": self.written_bytes(),
            "reused_bytes": self.sizes.reused,
            "cpu_bytes": self.sizes.files,
            "write_gb_per_s": self.write_gb_per_s(),
        });
        output::merged(json!(self.account), own).serialize(serializer)
    }
}

impl fmt::Display for Taken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        if self.account.simulated { Ok(()) } else { write!(f, "\n  {}", output::phases_line(&self.account.phases)) }
    }
}

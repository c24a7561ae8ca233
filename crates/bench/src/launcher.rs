//! Starts workloads side by side, and hands each out only when all that were started are idle.

use std::cell::Cell;
use std::collections::VecDeque;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::job::Job;
use crate::options::Peer;
use crate::rig::Rig;
use crate::{GIB, Result, procfs};

/// An allowance for a process's context and code.
const CONTEXT_BYTES: u64 = 3 * GIB / 2;
const PREPARE_LIMIT: Duration = Duration::from_secs(30);

/// Which process of a case serves a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Keeper,
    InProcess,
    /// Without the preload.
    Plain,
}

impl From<Peer> for Role {
    fn from(peer: Peer) -> Self {
        match peer {
            Peer::Gpunap => Self::Keeper,
            Peer::InProcess => Self::InProcess,
            Peer::CudaCheckpoint | Peer::Tuned | Peer::Framework => Self::Plain,
        }
    }
}

/// A workload to start.
#[derive(Clone, Debug)]
pub struct Spec {
    pub role: Role,
    /// A script of `bench/`, or `None` for the built-in workload.
    pub script: Option<&'static str>,
    pub args: Vec<String>,
    /// The GPU memory that it will take, about.
    pub bytes: u64,
    /// Whether it has to be fit for snapshots.
    pub snapshots: bool,
}

impl Spec {
    pub fn random(role: Role, bytes: u64, buffers: u64) -> Self {
        Self {
            role,
            script: None,
            args: vec![format!("--size={bytes}B"), format!("--buffers={buffers}")],
            bytes,
            snapshots: false,
        }
    }

    /// The GPU memory that it needs, and the host memory that a keeper prepares for it.
    fn needs(&self) -> [u64; 2] {
        [self.bytes + CONTEXT_BYTES, if self.role == Role::Keeper { self.bytes } else { 0 }]
    }
}

/// A workload that is ready.
pub struct Subject {
    pub job: Job,
    pub spec: Spec,
    /// Its first answer, with `start_seconds` and, under a keeper, `prepare_seconds` and `prepared`.
    pub ready: Value,
    /// Its host memory before any checkpoint.
    pub baseline_bytes: u64,
    _lease: Lease,
}

/// A share of the launcher's memory, given back on drop.
struct Lease(Rc<Cell<[u64; 2]>>, [u64; 2]);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.update(|[gpu, host]| [gpu - self.1[0], host - self.1[1]]);
    }
}

pub struct Launcher<'a> {
    rig: &'a Rig,
    python: &'a Path,
    run_options: Vec<String>,
    early: bool,
    /// Each with the number of its case, in the order in which they will be taken.
    waiting: VecDeque<(usize, Spec)>,
    started: VecDeque<(usize, Role, Result<Subject>)>,
    used: Rc<Cell<[u64; 2]>>,
    room: [u64; 2],
    count: usize,
}

impl<'a> Launcher<'a> {
    pub fn new(rig: &'a Rig, python: &'a Path, run_options: Vec<String>, early: bool) -> Self {
        // The rest of the host's memory is for the peers' copies and for stores on tmpfs.
        let room = [rig.gpu.free_bytes.saturating_sub(GIB), procfs::host_memory("MemAvailable:") / 5 * 2];
        let room = if rig.gpu.simulated { [4 * CONTEXT_BYTES, room[1]] } else { room };
        let (waiting, started, used) = Default::default();
        Self { rig, python, run_options, early, waiting, started, used, room, count: 0 }
    }

    pub fn plan(&mut self, case: usize, specs: Vec<Spec>) {
        self.waiting.extend(specs.into_iter().map(|spec| (case, spec)));
    }

    /// Whether these fit on the GPU at once.
    pub fn holds(&self, specs: &[Spec]) -> bool {
        specs.iter().map(|spec| spec.needs()[0]).sum::<u64>() <= self.room[0]
    }

    /// The case's next workload in this role.
    pub fn take(&mut self, case: usize, role: Role) -> Result<Subject> {
        loop {
            let found = self.started.iter().position(|entry| (entry.0, entry.1) == (case, role));
            if let Some((.., subject)) = found.and_then(|index| self.started.remove(index)) {
                return subject;
            }
            let found = self.waiting.iter().position(|(owner, spec)| (*owner, spec.role) == (case, role));
            let wanted =
                found.and_then(|index| self.waiting.remove(index)).ok_or("the case planned no such workload")?;
            self.start_wave(wanted);
        }
    }

    /// Ends what a case has left unused.
    pub fn finish(&mut self, case: usize) {
        self.waiting.retain(|entry| entry.0 != case);
        self.started.retain(|entry| entry.0 != case);
    }

    /// Starts `first` and as many after it as fit, and waits for them all.
    fn start_wave(&mut self, first: (usize, Spec)) {
        let (case, mut next, mut wave) = (first.0, Some(first), Vec::new());
        while let Some((owner, spec)) = next.take() {
            let needs = spec.needs();
            self.used.update(|[gpu, host]| [gpu + needs[0], host + needs[1]]);
            // Two vLLMs that compile at once must not share a cache; one that starts later finds the first one's.
            let cache = wave.iter().filter(|(_, other, ..): &&(_, Spec, _, _)| other.script == spec.script).count();
            let job = self.spawn(&spec, cache);
            wave.push((owner, spec, job, Lease(self.used.clone(), needs)));
            let fits = |spec: &Spec| (0..2).all(|kind| self.used.get()[kind] + spec.needs()[kind] <= self.room[kind]);
            if self.waiting.front().is_some_and(|(owner, spec)| (self.early || *owner == case) && fits(spec)) {
                next = self.waiting.pop_front();
            }
        }
        for (owner, spec, job, lease) in wave {
            self.started.push_back((owner, spec.role, job.and_then(|job| self.await_ready(job, spec, lease))));
        }
    }

    fn spawn(&mut self, spec: &Spec, cache: usize) -> Result<Job> {
        let rig = self.rig;
        let program = if spec.script.is_some() { self.python } else { rig.executable() };
        let mut command = match spec.role {
            Role::Keeper if spec.snapshots => {
                rig.preloaded(&[&self.run_options[..], &["--snapshots".into()]].concat(), program)
            }
            Role::Keeper => rig.preloaded(&self.run_options, program),
            Role::InProcess => rig.preloaded(&[&self.run_options[..], &["--no-keeper".into()]].concat(), program),
            Role::Plain => rig.bare(program),
        };
        if spec.role == Role::Plain {
            rig.make_tunable(&mut command);
        }
        if let Some(script) = spec.script {
            command.arg(rig.path(script)).args(rig.gpu.simulated.then_some("--rehearse"));
            for variable in ["VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"] {
                command.env(variable, rig.path(&format!("cache-{cache}")).join(variable));
            }
        } else {
            command.arg("workload");
        }
        self.count += 1;
        command.args(&spec.args);
        Job::start(command, &rig.path(&format!("{}.log", self.count)), rig.limit)
    }

    fn await_ready(&self, mut job: Job, spec: Spec, lease: Lease) -> Result<Subject> {
        let answer = job.expect_until(&["ready"], job.started + 3 * self.rig.limit);
        let answer = answer.map_err(|cause| format!("{cause}\n{}", job.stderr()))?;
        let mut ready = answer.fields;
        ready["start_seconds"] = json!((answer.at - job.started).as_secs_f64());
        if spec.role == Role::Keeper {
            ready["prepared"] = json!(await_keeper(self.rig, job.pid())?);
            ready["prepare_seconds"] = json!(answer.at.elapsed().as_secs_f64());
        }
        let baseline_bytes = procfs::memory(&procfs::tree(job.pid()));
        Ok(Subject { job, spec, ready, baseline_bytes, _lease: lease })
    }
}

/// Waits until the keeper is idle, and says whether it has prepared memory for the job.
pub fn await_keeper(rig: &Rig, pid: u32) -> Result<bool> {
    // A job asks only once its allocations have settled, so an idle keeper may have work coming.
    const QUIET: Duration = Duration::from_secs(3);
    let (start, mut busy) = (Instant::now(), Instant::now());
    loop {
        let Some(keeper) = keeper_of(rig, pid)? else { return Ok(false) };
        if keeper.preparing {
            busy = Instant::now();
        } else if keeper.host_bytes.iter().any(|&(owner, bytes)| owner == pid && bytes > 0) {
            return Ok(true);
        }
        if busy.elapsed() > QUIET || start.elapsed() > PREPARE_LIMIT {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// What a job's keeper says, if it has one.
pub fn keeper_of(rig: &Rig, pid: u32) -> Result<Option<gpunap_protocol::keeper::Status>> {
    Ok(serde_json::from_value(rig.control("status", pid, &[])?.1["keeper"].take()).ok())
}

//! Starts workloads side by side, and hands each out only when all that were started are idle.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use gpunap_os::process;
use gpunap_protocol::dirty::Mode;
use serde_json::{Value, json};

use crate::job::Job;
use crate::options::Peer;
use crate::rig::Rig;
use crate::{Doing, GIB, Result, memory};

/// An allowance for a process's context and code.
const CONTEXT_BYTES: u64 = 3 * GIB / 2;
/// An allowance for the host memory of a framework's process.
const FRAMEWORK_BYTES: u64 = 5 * GIB;
const PREPARE_LIMIT: Duration = Duration::from_secs(30);

/// Which process of a case serves a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Keeper,
    /// The same under the baseline binary.
    Baseline,
    InProcess,
    /// Without the preload, for the driver's own checkpoint.
    Plain,
    /// With nothing preloaded at all, and never checkpointed.
    Bare,
    /// Under the preload in this mode, and never checkpointed. It has no keeper, whose preparing would disturb others.
    Preload(Mode),
}

impl Role {
    pub fn has_keeper(self) -> bool {
        matches!(self, Self::Keeper | Self::Baseline)
    }

    /// The rig whose gpunap starts and controls a workload in this role.
    pub fn rig(self, rig: &Rig) -> &Rig {
        rig.baseline().filter(|_| self == Self::Baseline).unwrap_or(rig)
    }
}

impl From<Peer> for Role {
    fn from(peer: Peer) -> Self {
        match peer {
            Peer::Gpunap | Peer::KeepContext => Self::Keeper,
            Peer::Baseline => Self::Baseline,
            Peer::InProcess => Self::InProcess,
            Peer::CudaCheckpoint | Peer::Tuned | Peer::Framework => Self::Plain,
        }
    }
}

/// A workload to start.
#[derive(Clone, Debug)]
pub struct Spec {
    pub role: Role,
    /// A script of `bench/workloads`, or `None` for the built-in workload.
    pub script: Option<&'static str>,
    pub args: Vec<String>,
    /// The GPU memory that it will take, about.
    pub bytes: u64,
    /// Whether it has to be fit for snapshots.
    pub snapshots: bool,
    /// How many ranks torchrun is to start, for a script that needs it.
    pub ranks: Option<u32>,
    /// Whether it counts as ready only once its keeper is idle.
    pub awaits_keeper: bool,
}

impl Spec {
    pub fn random(role: Role, bytes: u64, buffers: u64) -> Self {
        Self {
            role,
            script: None,
            args: vec![format!("--size={bytes}B"), format!("--buffers={buffers}")],
            bytes,
            snapshots: false,
            ranks: None,
            awaits_keeper: true,
        }
    }

    pub fn script(role: Role, file: &'static str, args: Vec<String>, bytes: u64) -> Self {
        Self { role, script: Some(file), args, bytes, snapshots: false, ranks: None, awaits_keeper: true }
    }

    /// The GPU memory that it needs, and the host memory that a keeper prepares for it.
    fn needs(&self) -> [u64; 2] {
        [self.bytes + CONTEXT_BYTES, if self.role.has_keeper() { self.bytes } else { 0 }]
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
    /// The cases that no other's workloads may start before the end of.
    alone: Vec<usize>,
    used: Rc<Cell<[u64; 2]>>,
    host_bytes: u64,
    room: [u64; 2],
    count: usize,
}

impl<'a> Launcher<'a> {
    pub fn new(rig: &'a Rig, python: &'a Path, run_options: Vec<String>, early: bool) -> Self {
        // The rest of the host's memory is for the peers' copies and for stores on tmpfs.
        let host_bytes = gpunap_os::memory::available();
        let room = [rig.gpu.free_bytes.saturating_sub(GIB), host_bytes / 5 * 2];
        let room = if rig.gpu.simulated { [4 * CONTEXT_BYTES, room[1]] } else { room };
        let (waiting, started, alone, used) = Default::default();
        Self { rig, python, run_options, early, waiting, started, alone, used, host_bytes, room, count: 0 }
    }

    pub fn plan(&mut self, case: usize, specs: Vec<Spec>) {
        self.waiting.extend(specs.into_iter().map(|spec| (case, spec)));
    }

    /// Keeps the GPU empty for a case that starts its workloads with [`Self::start_together`].
    pub fn reserve(&mut self, case: usize) {
        self.alone.push(case);
    }

    /// How many of this workload may run at once.
    pub fn capacity(&self, spec: &Spec) -> usize {
        // More would start no sooner than in two waves, and make a round long enough for the machine to drift.
        const MOST: u64 = 24;
        if self.rig.gpu.simulated {
            return 6;
        }
        let on_host = if spec.script.is_some() { self.host_bytes / FRAMEWORK_BYTES } else { MOST };
        (self.room[0] / spec.needs()[0]).min(on_host).min(MOST) as usize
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

    /// Starts these side by side, and waits for them all.
    pub fn start_together(&mut self, specs: Vec<Spec>) -> Result<Vec<Subject>> {
        self.start_all(specs).collect()
    }

    /// Starts `first` and as many after it as fit, and waits for them all.
    fn start_wave(&mut self, (case, first): (usize, Spec)) {
        let (mut owners, mut specs) = (vec![(case, first.role)], vec![first]);
        while let Some((owner, spec)) = self.waiting.front() {
            let is_due = *owner == case || self.early && !self.alone.iter().any(|alone| (case..*owner).contains(alone));
            let needed = |kind: usize| specs.iter().chain([spec]).map(|spec| spec.needs()[kind]).sum::<u64>();
            if !is_due || (0..2).any(|kind| self.used.get()[kind] + needed(kind) > self.room[kind]) {
                break;
            }
            owners.push((*owner, spec.role));
            specs.extend(self.waiting.pop_front().map(|(_, spec)| spec));
        }
        let subjects: Vec<_> = self.start_all(specs).collect();
        self.started.extend(owners.into_iter().zip(subjects).map(|((owner, role), subject)| (owner, role, subject)));
    }

    /// Starts all at once. Each item then waits for its workload to be ready.
    fn start_all(&mut self, specs: Vec<Spec>) -> impl Iterator<Item = Result<Subject>> {
        let mut jobs = Vec::new();
        for (index, spec) in specs.iter().enumerate() {
            // Two vLLMs that compile at once must not share a cache; one that starts later finds the first one's.
            let cache = specs[..index].iter().filter(|other| other.script == spec.script).count();
            jobs.push(self.spawn(spec, cache));
        }
        jobs.into_iter().zip(specs).map(|(job, spec)| {
            let needs = spec.needs();
            self.used.update(|[gpu, host]| [gpu + needs[0], host + needs[1]]);
            let lease = Lease(self.used.clone(), needs);
            self.await_ready(job?, spec, lease)
        })
    }

    fn spawn(&mut self, spec: &Spec, cache: usize) -> Result<Job> {
        let rig = spec.role.rig(self.rig);
        let program = if spec.script.is_some() { self.python } else { rig.executable() };
        let mut command = match spec.role {
            Role::Keeper | Role::Baseline if spec.snapshots => {
                rig.preloaded(&[&self.run_options[..], &["--snapshots".into()]].concat(), program)
            }
            Role::Keeper | Role::Baseline => rig.preloaded(&self.run_options, program),
            Role::InProcess => rig.preloaded(&[&self.run_options[..], &["--no-keeper".into()]].concat(), program),
            Role::Preload(mode) => rig.preloaded(&[format!("--dirty={mode}"), "--no-keeper".into()], program),
            Role::Plain | Role::Bare => rig.bare(program),
        };
        if spec.role == Role::Plain {
            rig.make_tunable(&mut command);
        }
        if let Some(ranks) = spec.ranks {
            add_torchrun(&mut command, ranks)?;
        }
        if let Some(script) = spec.script {
            command.arg(rig.path(script)).args(rig.gpu.simulated.then_some("--rehearse"));
            // A seed of its own would give each process dictionaries that are a little faster or slower.
            command.env("PYTHONHASHSEED", "0");
            for variable in ["VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"] {
                let fresh = || rig.path(&format!("cache-{cache}")).join(variable).into();
                command.env(variable, std::env::var_os(variable).unwrap_or_else(fresh));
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
        // Ranks are only checked, so they need not wait for what would speed up their first cycle.
        if spec.role.has_keeper() && spec.awaits_keeper && spec.ranks.is_none() {
            ready["prepared"] = json!(await_keeper(spec.role.rig(self.rig), job.pid())?);
            ready["prepare_seconds"] = json!(answer.at.elapsed().as_secs_f64());
        }
        let baseline_bytes = memory::on_host(&process::tree(job.pid()));
        Ok(Subject { job, spec, ready, baseline_bytes, _lease: lease })
    }
}

/// Turns a Python command into torchrun's, with a meeting place on this machine alone.
fn add_torchrun(python: &mut Command, ranks: u32) -> Result<()> {
    let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|probe| probe.local_addr());
    let port = free.doing("finding a free port")?.port();
    python.args(["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]);
    python.args([format!("--master-port={port}"), format!("--nproc-per-node={ranks}")]);
    Ok(())
}

/// Waits until the keeper is idle, and says whether it has prepared memory for the job.
pub fn await_keeper(rig: &Rig, pid: u32) -> Result<bool> {
    // A job asks only once its allocations have settled, so an idle keeper may have work coming.
    const QUIET: Duration = Duration::from_secs(3);
    let (start, mut busy) = (Instant::now(), Instant::now());
    let pids = process::tree(pid);
    loop {
        let Some(keeper) = keeper_of(rig, pid)? else { return Ok(false) };
        if keeper.preparing {
            busy = Instant::now();
        } else if keeper.host_bytes.iter().any(|&(owner, bytes)| pids.contains(&owner) && bytes > 0) {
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

//! Models as real jobs.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_control::names::{self, Names};
use gpunap_control::{Contexts, Failure, Host, Job, Kind, Result, Resume, Suspend, Switch, fit};
use gpunap_os::descriptors::RaisedLimit;
use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::job::{Driver, MemoryRequirement, State, Status};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, Signal};

use crate::backend::{Backend, Depth, Found, Seen};
use crate::config::{Config, KEY_VARIABLE, Model, PORT, may_exist};
use crate::record::{Folder, Record};

/// How long a server gets to end by itself.
const GRACE: Duration = Duration::from_secs(10);
/// The exit status of a restore that lacks room.
const NO_GPU_MEMORY: i32 = 7;

#[derive(Default)]
struct Entry {
    record: Option<Record>,
    /// Unless an earlier `serve` started it.
    child: Option<Child>,
    /// What it had on the GPUs when it was last seen awake.
    size: Option<(Driver, Vec<MemoryRequirement>)>,
    is_from_snapshot: bool,
    /// Its last start was from its snapshot, and failed.
    avoids_snapshot: bool,
    is_over: bool,
}

/// See the module.
pub struct Jobs {
    config: Arc<Config>,
    host: Arc<dyn Host>,
    names: Names,
    folder: Folder,
    entries: Vec<Mutex<Entry>>,
    /// The limit on descriptors that jobs inherit. This process needs two for each request.
    descriptors: Rlimit,
    _raised: RaisedLimit,
}

impl Jobs {
    /// Takes over what an earlier `serve` has left, and ends those of its jobs that these settings would not start.
    pub fn open(config: Arc<Config>, host: Arc<dyn Host>, home: &Path) -> Result<Self> {
        let folder = Folder::open(&config, home)?;
        let entries = config.models.iter().map(|_| Mutex::default()).collect();
        let (descriptors, _raised) = (rustix::process::getrlimit(Resource::Nofile), RaisedLimit::raise());
        let jobs = Self { config, host, names: Names::below(home), folder, entries, descriptors, _raised };
        for record in jobs.folder.records() {
            let is_same = |model: &Model| model.name == record.name && jobs.recipe(model) == record.recipe;
            if let Some(model) = jobs.config.models.iter().position(is_same).filter(|_| record.root.is_alive()) {
                jobs.entries[model].lock().record = Some(record);
                continue;
            }
            if record.root.is_alive() {
                jobs.note(&format_args!("{}: ending its job, whose settings have changed or gone", record.name));
            }
            // Its session may have ended long ago, and the number be another's.
            kill(&record, |pid| process::maps(pid).is_some_and(|maps| maps.contains("/libgpunap")));
            jobs.folder.forget(&record.name);
        }
        Ok(jobs)
    }

    pub fn logs(&self) -> &Path {
        &self.folder.logs
    }

    fn recipe(&self, Model { command, snapshot, port, gpus, env, .. }: &Model) -> u64 {
        let snapshot = snapshot.as_deref().map(Path::to_string_lossy);
        let all = serde_json::json!([command, snapshot, port, gpus, env, self.config.simulated]);
        xxhash_rust::xxh3::xxh3_64(all.to_string().as_bytes())
    }

    fn job(&self, model: usize) -> Result<Job> {
        let root = self.entries[model].lock().record.as_ref().map(|record| record.root).filter(|it| it.is_alive());
        Job::new(&self.host, root.ok_or_else(|| Kind::Failed.because("its job has ended"))?.pid)
    }

    fn statuses(&self, model: usize) -> Result<Vec<Status>> {
        match self.job(model)?.status() {
            Ok(overview) => Ok(overview.processes.into_iter().map(|process| process.status).collect()),
            Err(failure) if failure.kind == Kind::NoJob => Ok(Vec::new()),
            Err(failure) => Err(failure),
        }
    }

    /// Its own port, if nothing else listens there, or a free one that no other model is about to take.
    fn port(&self, model: usize) -> Result<u16> {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).and_then(|it| Ok(it.local_addr()?.port()));
        if let Some(port) = self.config.models[model].port {
            return bind(port).map_err(|error| Kind::Failed.because(format_args!("cannot use port {port}: {error}")));
        }
        let given = self.entries.iter().filter_map(|entry| Some(entry.lock().record.as_ref()?.port));
        let taken: BTreeSet<u16> = given.chain(self.config.models.iter().filter_map(|it| it.port)).collect();
        let free = (0..100).map(|_| bind(0)).find(|port| !port.as_ref().is_ok_and(|port| taken.contains(port)));
        Ok(free.ok_or_else(|| Kind::Failed.because("there is no free port"))??)
    }

    fn command(&self, model: &Model, store: Option<&Path>, port: u16) -> Result<Command> {
        let mut command = Command::new(self.host.command()?);
        let filled = |word: &String| word.replace(PORT, &port.to_string());
        match store {
            Some(store) => command.arg("restore").arg(store),
            None => command
                .args(["run", "--name", &model.name])
                .args(self.config.simulated.then_some("--sim"))
                .arg("--")
                .args(model.command.iter().map(filled)),
        };
        command.env_remove(KEY_VARIABLE).envs(model.env.iter().map(|(name, value)| (name, filled(value))));
        if !model.gpus.is_empty() {
            command.env("CUDA_VISIBLE_DEVICES", visible(&model.gpus, std::env::var("CUDA_VISIBLE_DEVICES").ok())?);
        }
        let (log, descriptors) = (self.folder.open_log(&model.name)?, self.descriptors);
        command.current_dir(&self.config.folder).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let prepare =
            move || Ok(rustix::process::setsid().and(rustix::process::setrlimit(Resource::Nofile, descriptors))?);
        // SAFETY: these are two plain system calls, which allocate nothing.
        unsafe { command.pre_exec(prepare) };
        Ok(command)
    }
}

/// Numbers count among the GPUs that `serve` itself may see.
fn visible(gpus: &[String], own: Option<String>) -> Result<String> {
    let one = |gpu: &String| match (gpu.parse::<usize>(), &own) {
        (Ok(number), Some(own)) => {
            own.split_terminator(',').nth(number).map(|it| it.trim().to_owned()).ok_or_else(|| {
                Kind::Failed.because(format_args!("CUDA_VISIBLE_DEVICES is '{own}', which has no GPU number {number}"))
            })
        }
        _ => Ok(gpu.clone()),
    };
    Ok(gpus.iter().map(one).collect::<Result<Vec<_>>>()?.join(","))
}

/// Kills what is left of a job, with the orphans in its session that `is_its` picks.
fn kill(record: &Record, is_its: impl Fn(u32) -> bool) {
    let is_reused = ProcessId::of(record.root.pid).is_some_and(|now| now != record.root);
    let session = |pid| procfs::process::Process::new(pid as i32).and_then(|it| it.stat()).map(|it| it.session as u32);
    let in_session = |&pid: &u32| !is_reused && session(pid).is_ok_and(|it| it == record.root.pid) && is_its(pid);
    let known = [&record.root].into_iter().chain(&record.below).filter(|it| it.is_alive()).map(|it| it.pid);
    for victim in known.chain(process::all().into_iter().filter(in_session)) {
        process::kill_tree(victim, is_keeper);
    }
}

fn is_keeper(pid: u32) -> bool {
    process::name(pid) == gpunap_protocol::keeper::NAME
}

/// A process's memory as if it were spread evenly over its GPUs.
fn spread(status: &Status, bytes: u64) -> impl Iterator<Item = MemoryRequirement> {
    let tracked_bytes = bytes / status.gpus.len().max(1) as u64;
    status.gpus.iter().map(move |gpu| MemoryRequirement { gpu: gpu.clone(), tracked_bytes, ..Default::default() })
}

impl Backend for Jobs {
    fn find(&self, model: usize) -> Option<Found> {
        self.entries[model].lock().record.as_ref().map(|it| Found { port: it.port, was_ready: it.is_ready })
    }

    fn start(&self, index: usize) -> Result<u16> {
        let (model, port) = (&self.config.models[index], self.port(index)?);
        self.names.check_free(&model.name)?;
        let entry = &mut *self.entries[index].lock();
        if entry.is_over {
            return Err(Kind::Failed.because("serve is ending"));
        }
        let is_usable = |store: &&Path| model.command.is_empty() || may_exist(store) && !entry.avoids_snapshot;
        let store = model.snapshot.as_deref().filter(is_usable);
        let mut child = self.command(model, store, port)?.spawn()?;
        let Some(root) = ProcessId::of(child.id()) else {
            return Err(Kind::Failed.because(format_args!("it ended at once ({})", child.wait()?)));
        };
        let (name, scope, recipe) = (model.name.clone(), names::scope(), self.recipe(model));
        let record = Record { name, scope, recipe, root, below: BTreeSet::new(), port, is_ready: false };
        (entry.child, entry.is_from_snapshot, entry.avoids_snapshot) = (Some(child), store.is_some(), false);
        self.folder.write(entry.record.insert(record))?;
        match store.map(|_| self.names.give(&model.name, root.pid)) {
            Some(Err(failure)) if failure.kind != Kind::NoJob => Err(failure),
            _ => Ok(port),
        }
    }

    fn ready(&self, model: usize) {
        // The first look at a GPU's free memory loads NVML, which no request should wait for.
        let size = self.entries[model].lock().size.clone().filter(|(driver, _)| !driver.simulated);
        size.into_iter().for_each(|(driver, needs)| _ = fit::fits(&self.host, &driver, &needs));
        if let Some(record) = &mut self.entries[model].lock().record {
            let below = process::tree(record.root.pid).into_iter().skip(1).filter(|&pid| !is_keeper(pid));
            (record.below, record.is_ready) = (below.filter_map(ProcessId::of).collect(), true);
            if let Err(error) = self.folder.write(record) {
                self.note(&format_args!("cannot write to {}: {error}", self.folder.path.display()));
            }
        }
    }

    fn ended(&self, model: usize) -> Option<Failure> {
        let name = &self.config.models[model].name;
        self.folder.rotate_log(name);
        let entry = &mut *self.entries[model].lock();
        let was_ready = entry.record.as_ref().filter(|record| !record.root.is_alive())?.is_ready;
        let status = entry.child.as_mut().and_then(|child| child.wait().ok());
        let is_failed_restore = entry.is_from_snapshot && !was_ready;
        let lacked_room = is_failed_restore && status.and_then(|it| it.code()) == Some(NO_GPU_MEMORY);
        entry.avoids_snapshot = is_failed_restore && !lacked_room;
        let how = match (status.and_then(|it| it.code()), status.and_then(|it| it.signal())) {
            (Some(127), _) => "its program was not found".into(),
            (Some(code), _) => format!("it exited with status {code}"),
            (_, Some(signal)) => format!("it was killed by signal {signal}"),
            _ => "it has ended".into(),
        };
        Some(if lacked_room {
            Kind::NoGpuMemory.because("its snapshot does not fit")
        } else {
            Kind::Failed.because(how)
        })
    }

    fn look(&self, model: usize) -> Result<Seen> {
        let all = self.statuses(model)?;
        if let Some(odd) = all.iter().find(|it| ![State::Running, State::Suspended].contains(&it.state)) {
            return Err(match odd.state {
                State::Failed => Kind::Damaged.because("it has lost its GPU state"),
                state => Kind::Busy.because(format_args!("it is {state}")),
            });
        }
        let depth = |it: &Status| if it.context_stays { Depth::ContextKept } else { Depth::OffGpu };
        let parked = all.iter().filter(|it| it.state == State::Suspended).map(depth).min();
        if let Some(first) = all.first().filter(|_| parked.is_none()) {
            let size = all.iter().flat_map(|it| spread(it, it.tracked_bytes + it.driver_bytes)).collect();
            self.entries[model].lock().size = Some((first.driver.clone(), size));
        }
        let gpus = all.iter().flat_map(|it| it.gpus.iter().chain(it.needs.iter().map(|need| &need.gpu)));
        Ok(Seen {
            parked,
            gpus: gpus.cloned().collect(),
            gpu_bytes: all.iter().map(|it| it.tracked_bytes).sum(),
            host_bytes: all.iter().map(|it| it.host_bytes).sum(),
        })
    }

    fn fits(&self, model: usize, leaving: Option<usize>) -> Option<bool> {
        let (driver, mut needs) = match self.statuses(model) {
            Ok(all) => (all.first()?.driver.clone(), all.into_iter().flat_map(|it| it.needs).collect()),
            Err(_) => self.entries[model].lock().size.clone()?,
        };
        let leaving = leaving.map_or(Ok(Vec::new()), |leaving| self.statuses(leaving)).ok()?;
        let moving = |it: &Status| it.tracked_bytes.saturating_sub(it.stays.iter().map(|stays| stays.bytes).sum());
        for mut freed in leaving.iter().flat_map(|it| spread(it, moving(it))) {
            for need in needs.iter_mut().filter(|need| need.gpu == freed.gpu) {
                for part in [&mut need.tracked_bytes, &mut need.stack_bytes, &mut need.driver_bytes] {
                    let covered = freed.tracked_bytes.min(*part);
                    (*part, freed.tracked_bytes) = (*part - covered, freed.tracked_bytes - covered);
                }
                need.margin_bytes = need.margin_bytes.min(need.driver_bytes);
            }
        }
        fit::fits(&self.host, &driver, &needs).ok()
    }

    fn park(&self, model: usize, depth: Depth) -> Result<(Depth, u64)> {
        let contexts = match depth {
            Depth::ContextKept => Contexts::Keep,
            Depth::OffGpu => Contexts::Free,
            Depth::OnDisk => Contexts::FreeIfSafe,
        };
        let to = (depth == Depth::OnDisk).then(|| self.config.disk.as_ref().unwrap_or(&self.folder.path).clone());
        let report = match self.job(model)?.suspend(&Suspend { contexts, to, ..Suspend::default() }) {
            // A job from an earlier gpunap's snapshot cannot keep its context.
            Err(failure) if failure.kind == Kind::Unsupported && contexts == Contexts::Keep => {
                return self.park(model, Depth::OffGpu);
            }
            outcome => outcome?,
        };
        Ok((depth, report.transfer().moved_bytes))
    }

    fn wake(&self, model: usize) -> Result<u64> {
        Ok(self.job(model)?.resume(&Resume::default())?.transfer().moved_bytes)
    }

    fn switch(&self, leaving: usize, model: usize) -> Result<(u64, u64)> {
        let how = Switch { contexts: Contexts::Keep, ..Switch::default() };
        let done = self.job(leaving)?.switch(&self.job(model)?, &how)?;
        Ok((done.out.transfer().moved_bytes, done.incoming.transfer().moved_bytes))
    }

    fn stop(&self, model: usize, for_good: bool) {
        // A parked server could not finish a CUDA call, and so could not end by itself.
        let may_end_itself = for_good && self.look(model).is_ok_and(|seen| seen.parked.is_none());
        let entry = &mut *self.entries[model].lock();
        entry.is_over |= for_good;
        let Some(record) = entry.record.take() else { return };
        let since = Instant::now();
        if may_end_itself && record.root.signal(Signal::TERM) {
            while record.root.is_alive() && since.elapsed() < GRACE {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        kill(&record, |_| true);
        entry.child.take().into_iter().for_each(|mut child| _ = child.try_wait());
        self.folder.forget(&record.name);
    }

    fn note(&self, text: &dyn Display) {
        self.host.note(text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpu_numbers_count_among_the_visible() {
        let gpus = ["1", "GPU-ab"].map(String::from);
        assert_eq!(visible(&gpus, None).unwrap(), "1,GPU-ab");
        assert_eq!(visible(&gpus, Some("4,6".into())).unwrap(), "6,GPU-ab");
        assert!(visible(&gpus, Some("4".into())).unwrap_err().message.contains("no GPU number 1"));
    }
}

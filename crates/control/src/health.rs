//! The checks of `gpunap doctor`. None of them makes a context or pauses a job.

use std::fmt::Display;
use std::fs;
use std::sync::Arc;

use gpunap_criu::Criu;
use gpunap_driver::{Device, MIN_DRIVER, attribute};
use gpunap_os::namespace::is_rootless;
use gpunap_os::{memory, process};
use gpunap_protocol::job::{self, Request, State};
use gpunap_protocol::{Bytes, Failure, Feature, Kind, Result, socket};
use procfs::process::LimitValue;
use serde::Serialize;

use crate::group::Group;
use crate::guard::{self, Contexts, Decision};
use crate::host::Host;
use crate::member::Member;
use crate::network::Pasta;
use crate::{ranks, recognise, room};

/// Descriptors that a checkpoint needs besides one for each buffer.
const SPARE_FILES: u64 = 128;
/// The buffers of a large job, for when there is none to ask.
const MANY_BUFFERS: u64 = 2048;
/// What the driver takes of the host's memory for one context, at least.
const DRIVER_STATE: u64 = 256 << 20;

/// How a check has turned out.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Nothing is in the way.
    Ok,
    /// It costs speed, rules out snapshots, or may make a suspend fail.
    Warning,
    /// A suspend would be refused.
    Blocks,
}

/// One check.
#[derive(Serialize)]
pub struct Finding {
    /// What was looked at.
    pub name: &'static str,
    /// How it has turned out.
    pub verdict: Verdict,
    /// What was found, and what to do about it.
    pub detail: String,
}

/// All checks, and what follows from them.
#[derive(Serialize)]
pub struct Diagnosis {
    /// Whether no check blocks, whatever state the job is in.
    pub can_suspend: bool,
    /// For a job: whether a plain suspend would keep its contexts on the GPU.
    pub keeps_context: Option<bool>,
    /// For a job: whether it would be allowed the driver's checkpoint, and has no ranks on other nodes.
    pub can_snapshot: Option<bool>,
    /// The checks.
    pub checks: Vec<Finding>,
    /// What a suspend would fail with.
    #[serde(skip)]
    pub failure: Option<Failure>,
}

/// Checks the machine and, if there is a pid, that job. It loads the driver into the caller, as the job sees it.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn diagnose(host: &Arc<dyn Host>, pid: Option<u32>) -> Diagnosis {
    let mut group = pid.map(Group::find);
    let found = group.as_ref().and_then(|group| group.as_ref().ok());
    if let Some(group) = found {
        // SAFETY: the caller vouches for that.
        unsafe { room::adopt_environment(&group.driver()) };
    }
    let (mut checks, mut decision) = (gpus(&**host, found), None);
    let elsewhere = found.and_then(ranks::on_other_nodes);
    checks.extend(machine());
    match &mut group {
        Some(Ok(group)) => decision = Some(job(group, &mut checks)),
        Some(Err(failure)) => checks.push(Finding::blocks("job", failure)),
        None => {}
    }
    checks.extend(elsewhere.iter().map(|refusal| Finding::new("nodes", Verdict::Warning, refusal)));
    let blocker = checks.iter().find(|finding| finding.verdict == Verdict::Blocks);
    let failure = group
        .and_then(Result::err)
        .or_else(|| blocker.map(|finding| Kind::Unsupported.because(&finding.detail).during("a suspend would fail")));
    Diagnosis {
        can_suspend: failure.is_none(),
        keeps_context: decision.as_ref().map(|decision| matches!(decision, Some(Decision::KeepFor(_)))),
        can_snapshot: decision
            .map(|decision| failure.is_none() && elsewhere.is_none() && decision == Some(Decision::Free)),
        checks,
        failure,
    }
}

impl Finding {
    fn new(name: &'static str, verdict: Verdict, detail: impl Display) -> Self {
        Self { name, verdict, detail: detail.to_string() }
    }

    fn ok(name: &'static str, detail: impl Display) -> Self {
        Self::new(name, Verdict::Ok, detail)
    }

    fn blocks(name: &'static str, detail: impl Display) -> Self {
        Self::new(name, Verdict::Blocks, detail)
    }

    /// Makes it a warning with this advice, if `condition` holds.
    fn warn_if(self, condition: bool, advice: impl Display) -> Self {
        if condition { Self::new(self.name, Verdict::Warning, format_args!("{}; {advice}", self.detail)) } else { self }
    }
}

/// The driver and the GPUs that this process, or `job`, sees.
fn gpus(host: &dyn Host, job: Option<&Group>) -> Vec<Finding> {
    // A job speaks for itself: it may use only some of the GPUs, or a driver that this process cannot load.
    let grave = if job.is_some() { Verdict::Warning } else { Verdict::Blocks };
    let survey = || -> Result<Vec<Finding>> {
        room::load_driver(host, job.is_some_and(|job| job.driver().simulated))?;
        let mut findings = vec![driver(gpunap_driver::version()?, grave)];
        for device in Device::all()? {
            findings.extend(gpu(device, grave)?);
        }
        Ok(findings)
    };
    survey().unwrap_or_else(|failure| {
        vec![Finding::new("driver", grave, failure.and("`gpunap run --sim` and `gpunap demo` need no GPU"))]
    })
}

fn driver(version: i32, grave: Verdict) -> Finding {
    let release = || {
        let text = fs::read_to_string("/proc/driver/nvidia/version").ok()?;
        let is_release = |word: &&str| word.contains('.') && word.split('.').all(|part| part.parse::<u32>().is_ok());
        text.split_whitespace().find(is_release).map(|release| format!("NVIDIA {release}"))
    };
    let name = if gpunap_driver::is_simulated() { "simulated".into() } else { release().unwrap_or("NVIDIA".into()) };
    let detail = format!("{name}, CUDA {}.{}", version / 1000, version % 1000 / 10);
    match version {
        MIN_DRIVER.. => Finding::ok("driver", detail),
        _ => Finding::new("driver", grave, format!("{detail}, cannot checkpoint; install NVIDIA driver 570 or later")),
    }
}

fn gpu(device: Device, grave: Verdict) -> Result<Vec<Finding>> {
    const PROHIBITED: i32 = 2;
    let number = device.0;
    let detail = format!("{number}: {}, {}, {}", device.name()?, Bytes(device.total_memory()?), device.uuid()?);
    let mode = match device.attribute(attribute::COMPUTE_MODE)? {
        0 => Finding::ok("compute mode", format!("{number}: default")),
        PROHIBITED => Finding::new("compute mode", grave, format!("{number}: prohibited; no process may use it")),
        _ => Finding::ok("compute mode", format!("{number}: exclusive"))
            .warn_if(true, "the keeper cannot open the GPU beside a job: suspends are slower, and snapshots fail"),
    };
    let unsupported = |name, on| match on {
        true => Finding::new(name, grave, format!("{number}: {name} is on, and the driver cannot checkpoint under it")),
        false => Finding::ok(name, format!("{number}: off")),
    };
    Ok(vec![
        Finding::ok("GPU", detail)
            .warn_if(!device.has(attribute::VMM), "without virtual memory management, the driver moves all data"),
        mode,
        unsupported("MPS", device.has(attribute::MPS)),
        unsupported("MIG", device.is_mig()),
    ])
}

/// What does not depend on a GPU or a job.
fn machine() -> Vec<Finding> {
    let anonymous = huge_page_setting("enabled");
    let shared = huge_page_setting("shmem_enabled");
    let pool_is_huge = match shared.as_str() {
        "absent" | "deny" => false,
        "never" => gpunap_engine::has_huge_tmpfs(),
        _ => true,
    };
    let (files, available) = (most_files(std::process::id()), memory::available());
    vec![
        criu(),
        match Criu::check_privileges() {
            Ok(()) if is_rootless() => Finding::ok("privileges", "enough for snapshots, in a user namespace"),
            Ok(()) => Finding::ok("privileges", "enough for snapshots"),
            Err(error) => Finding::new("privileges", Verdict::Warning, error),
        },
        network(),
        Finding::ok("huge pages", &anonymous).warn_if(
            !["always", "madvise"].contains(&anonymous.as_str()),
            "copies are slower; write madvise to /sys/kernel/mm/transparent_hugepage/enabled",
        ),
        Finding::ok("keeper's pages", if pool_is_huge { "huge" } else { "4 KiB" }).warn_if(
            !pool_is_huge,
            "its pool is slow to prepare; write advise to /sys/kernel/mm/transparent_hugepage/shmem_enabled",
        ),
        Finding::ok("open files", files.map_or("no hard limit".into(), |most| format!("hard limit {most}"))).warn_if(
            files.is_some_and(|most| most < MANY_BUFFERS + SPARE_FILES),
            "the keeper and snapshots need one for each buffer; raise `ulimit -Hn`",
        ),
        Finding::ok("host memory", format!("{} available, cgroup limits included", Bytes(available)))
            .warn_if(available < DRIVER_STATE, "the driver's own checkpoint needs more"),
    ]
}

fn network() -> Finding {
    const NAME: &str = "network";
    match Pasta::find() {
        Ok(Some(pasta)) => {
            let found = Finding::ok(NAME, format!("pasta at {}", pasta.path.display()));
            pasta.warning().into_iter().fold(found, |found, problem| found.warn_if(true, problem))
        }
        Ok(None) => Finding::ok(NAME, "none, by GPUNAP_NETWORK"),
        Err(failure) if is_rootless() => Finding::new(NAME, Verdict::Warning, failure),
        Err(failure) => Finding::ok(NAME, format!("the machine's; for a replica, {failure}")),
    }
}

fn criu() -> Finding {
    let criu = match Criu::find() {
        Ok(criu) => criu,
        Err(error) => return Finding::new("CRIU", Verdict::Warning, error),
    };
    let found = Finding::ok("CRIU", format!("{} at {}", criu.version(), criu.path().display()));
    // Missing privileges have a line of their own.
    let failure = Criu::check_privileges().ok().and_then(|()| criu.check().err()).map(|error| error.to_string());
    let session = Criu::check_session().err().map(|error| error.to_string());
    let problems = failure.or_else(|| criu.warning()).into_iter().chain(session);
    problems.fold(found, |found, problem| found.warn_if(true, problem))
}

/// The choice in brackets in one of the kernel's files on huge pages.
fn huge_page_setting(file: &str) -> String {
    let text = fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{file}")).unwrap_or_default();
    text.split(['[', ']']).nth(1).unwrap_or("absent").into()
}

fn limited(limit: LimitValue) -> Option<u64> {
    if let LimitValue::Value(most) = limit { Some(most) } else { None }
}

/// A process's hard limit on open files, if it has one.
fn most_files(pid: u32) -> Option<u64> {
    limited(process::limits(pid)?.max_open_files.hard_limit)
}

/// What a plain suspend would meet, and what it would decide unless it is refused. The guards are those that it asks.
fn job(group: &mut Group, findings: &mut Vec<Finding>) -> Option<Decision> {
    let try_lock = guard::predict(group, Contexts::FreeIfSafe) == Ok(Decision::Free);
    for member in &mut group.members {
        let can_ask = member.has(Feature::Diagnostics) && member.status.state == State::Running;
        let asked = can_ask.then(|| member.ask::<job::Diagnosis>(&Request::Diagnose { try_lock }).ok()).flatten();
        let sticky_error = asked.and_then(|diagnosis| {
            member.status.blockers = diagnosis.blockers;
            diagnosis.sticky_error
        });
        findings.push(process(member, sticky_error));
    }
    findings.push(match guard::whole(guard::sharing(group)) {
        Err(failure) => Finding::blocks("sharing", failure.and("`--keep-context` leaves that memory where it is")),
        Ok(()) => Finding::ok("sharing", "no GPU memory is shared with another job"),
    });
    let decision = guard::predict(group, Contexts::FreeIfSafe);
    findings.push(match &decision {
        Ok(Decision::KeepFor(obstacle)) => {
            let stays = group.members.iter().flat_map(|member| &member.status.stays).map(|it| it.bytes).sum();
            Finding::ok("contexts", obstacle).warn_if(
                true,
                format_args!(
                    "a suspend keeps the contexts and {} on the GPU, and --free-context, snapshots and cuda-checkpoint \
                     are refused",
                    Bytes(stays)
                ),
            )
        }
        Ok(_) => Finding::ok("contexts", "a suspend frees the whole GPU"),
        Err(failure) => Finding::blocks("contexts", failure),
    });
    findings.extend(preemption(group));
    let on_gpu = group.members.iter().filter(|member| matches!(member.status.state, State::Running | State::Paused));
    let need = |Member { status, .. }: &Member| {
        status.tracked_bytes.saturating_sub(status.host_bytes) + status.driver_bytes + DRIVER_STATE
    };
    let (needed, available) = (on_gpu.map(need).sum(), memory::available_to(group.members[0].pid));
    findings.push(
        Finding::ok("job's memory", format!("a suspend needs about {} of {}", Bytes(needed), Bytes(available)))
            .warn_if(needed > available, "unless much is zeros, keep the data on disk with `--to DIR`"),
    );
    decision.ok()
}

fn process(member @ Member { pid, status, .. }: &Member, sticky_error: Option<Failure>) -> Finding {
    let (tracked, left) = (Bytes(status.tracked_bytes), Bytes(status.driver_bytes));
    let detail = format!("{pid} is {}, with {tracked} tracked and {left} left to the driver", status.state);
    let files = status.buffers.max(process::descriptors(*pid).len() as u64) + SPARE_FILES;
    let address_space = process::limits(*pid).and_then(|limits| limited(limits.max_address_space.soft_limit));
    match (status.state, sticky_error) {
        (State::Failed | State::Locked, _) => Finding::blocks("process", guard::wrong_state(member, *pid)),
        (_, Some(error)) => {
            Finding::blocks("process", format!("a context of process {pid} has failed for good ({error}); restart it"))
        }
        _ => Finding::ok("process", detail)
            .warn_if(status.state == State::Suspended, "it has to be resumed before another suspend")
            .warn_if(
                most_files(*pid).is_some_and(|most| most < files),
                format_args!("the keeper and snapshots need it to have a hard limit of {files} open files"),
            )
            .warn_if(address_space.is_some(), "its `ulimit -v` may leave no room for a host copy"),
    }
}

/// A process without gpunap that NVML lists on a GPU of a member's.
fn stranger_on(gpu: &str, member: &Member) -> Option<u32> {
    let uuid = gpu.parse().ok().filter(|_| !member.status.driver.simulated)?;
    gpunap_driver::nvml::users(uuid).into_iter().find(|&pid| recognise::uses_cuda_without_preload(pid))
}

/// Warns of each GPU that a restored process of the job shares.
fn preemption(group: &Group) -> Vec<Finding> {
    let restored = || group.members.iter().filter(|member| member.status.driver_restored);
    let names = socket::job_names();
    let pids = process::all().into_iter().filter(|_| restored().next().is_some());
    let mut others: Vec<Member> = pids.filter_map(|pid| Member::find(pid, &names)?.ok()).collect();
    others.retain(|other| {
        other.status.state != State::Suspended && other.status.driver.machine() == group.driver().machine()
    });
    let neighbour = |member: &Member, gpu: &String| {
        let known = others.iter().find(|other| other.pid != member.pid && other.status.gpus.contains(gpu));
        known.map(|other| other.pid).or_else(|| stranger_on(gpu, member))
    };
    let mut shared = std::collections::BTreeMap::new();
    for (member, gpu) in restored().flat_map(|member| member.status.gpus.iter().map(move |gpu| (member, gpu))) {
        shared.extend(neighbour(member, gpu).map(|other| (gpu, (member.pid, other))));
    }
    let warn = |(gpu, (pid, other))| {
        Finding::ok(
            "preemption",
            format!("the driver has restored process {pid}, which shares {gpu} with process {other}"),
        )
        .warn_if(
            true,
            "a kernel of its that runs for seconds can fault it. `--keep-context` avoids the driver's restore",
        )
    };
    shared.into_iter().map(warn).collect()
}

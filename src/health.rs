//! The checks of `gpunap doctor`. None of them makes a context or disturbs a job.

use std::fmt::Display;
use std::fs;

use gpunap_criu::Criu;
use gpunap_driver::{Device, MIN_DRIVER, attribute};
use gpunap_engine::host;
use gpunap_protocol::job::State;
use gpunap_protocol::{Bytes, Result};
use serde::Serialize;

use crate::job::{Job, Member, room};

/// Descriptors that a checkpoint needs besides one for each buffer.
const SPARE_FILES: u64 = 128;
/// The buffers of a large job, for when there is none to ask.
const MANY_BUFFERS: u64 = 2048;
/// What the driver takes of the host's memory for one context, at least.
const DRIVER_STATE: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// It costs speed, rules out snapshots, or may make a suspend fail.
    Warning,
    /// A suspend would be refused.
    Blocks,
}

#[derive(Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub verdict: Verdict,
    pub detail: String,
}

impl Finding {
    fn new(name: &'static str, verdict: Verdict, detail: impl Display) -> Self {
        Self { name, verdict, detail: detail.to_string() }
    }

    fn ok(name: &'static str, detail: impl Display) -> Self {
        Self::new(name, Verdict::Ok, detail)
    }

    pub fn blocks(name: &'static str, detail: impl Display) -> Self {
        Self::new(name, Verdict::Blocks, detail)
    }

    /// Makes it a warning with this advice, if `condition` holds.
    fn warn_if(self, condition: bool, advice: impl Display) -> Self {
        if condition { Self::new(self.name, Verdict::Warning, format_args!("{}; {advice}", self.detail)) } else { self }
    }
}

/// The driver and the GPUs that this process, or `job`, sees.
pub fn gpus(job: Option<&Job>) -> Vec<Finding> {
    // A job speaks for itself: it may use only some of the GPUs, or a driver that this process cannot load.
    let grave = if job.is_some() { Verdict::Warning } else { Verdict::Blocks };
    let survey = || -> Result<Vec<Finding>> {
        room::load_driver(job.is_some_and(Job::is_simulated))?;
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
pub fn host() -> Vec<Finding> {
    let anonymous = huge_page_setting("enabled");
    let shared = huge_page_setting("shmem_enabled");
    let pool_is_huge = match shared.as_str() {
        "absent" | "deny" => false,
        "never" => gpunap_engine::has_huge_tmpfs(),
        _ => true,
    };
    let (files, available) = (limit("self", "open files", 1), host::available());
    vec![
        criu(),
        match Criu::check_privileges() {
            Ok(()) => Finding::ok("privileges", "enough for snapshots"),
            Err(error) => Finding::new("privileges", Verdict::Warning, error),
        },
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

/// A process's soft (0) or hard (1) limit, if it has one.
fn limit(process: impl Display, name: &str, which: usize) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{process}/limits")).ok()?;
    let values = text.lines().find_map(|line| line.strip_prefix("Max ")?.strip_prefix(name))?;
    values.split_whitespace().nth(which)?.parse().ok()
}

/// What a suspend of `job` would meet. Its processes and their sharing are judged by the very code that a suspend asks.
pub fn job(job: &Job) -> Vec<Finding> {
    let mut findings: Vec<Finding> = job.members.iter().flat_map(member).collect();
    findings.push(match job.check_whole() {
        Err(failure) => Finding::blocks("sharing", failure),
        Ok(()) => Finding::ok("sharing", "no GPU memory is shared with another job"),
    });
    let on_gpu = job.members.iter().filter(|member| matches!(member.status.state, State::Running | State::Paused));
    let need = |Member { status, .. }: &Member| {
        status.tracked_bytes.saturating_sub(status.host_bytes) + status.driver_bytes + DRIVER_STATE
    };
    let (needed, available) = (on_gpu.map(need).sum(), host::available_to(job.members[0].pid));
    findings.push(
        Finding::ok("job's memory", format!("a suspend needs about {} of {}", Bytes(needed), Bytes(available)))
            .warn_if(needed > available, "unless much is zeros, keep the data on disk with `--to DIR`"),
    );
    findings
}

fn member(Member { pid, status, .. }: &Member) -> Vec<Finding> {
    let (tracked, left) = (Bytes(status.tracked_bytes), Bytes(status.driver_bytes));
    let detail = format!("{pid} is {}, with {tracked} tracked and {left} left to the driver", status.state);
    let open = fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count) as u64;
    let files = open.max(status.buffers) + SPARE_FILES;
    let mut findings = vec![match status.state {
        State::Failed => Finding::blocks("process", format!("the driver has lost the GPU state of process {pid}")),
        State::Locked => Finding::blocks("process", format!("cuda-checkpoint has locked process {pid}")),
        _ => Finding::ok("process", detail)
            .warn_if(status.state == State::Suspended, "it has to be resumed before another suspend")
            .warn_if(
                limit(pid, "open files", 1).is_some_and(|most| most < files),
                format_args!("the keeper and snapshots need it to have a hard limit of {files} open files"),
            )
            .warn_if(limit(pid, "address space", 0).is_some(), "its `ulimit -v` may leave no room for a host copy"),
    }];
    findings.extend(status.blockers.iter().map(|blocker| Finding::blocks("process", format!("{pid}: {blocker}"))));
    findings
}

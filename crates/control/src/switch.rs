//! Handing the GPU from one job to another.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use gpunap_os::descriptors::is_readable;
use gpunap_os::threads::catch;
use gpunap_protocol::job::{MemoryRequirement, Request, ResumeOptions, SuspendOptions};
use gpunap_protocol::{Kind, Result, keeper};
use serde::Serialize;

use crate::guard::{Contexts, Purpose};
use crate::job::{DEFAULT_TIMEOUT, Job};
use crate::operation::{Operation, Parts};
use crate::report::Report;

/// How often the GPU's free memory is looked at.
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// The size of the driver's state is only an estimate, and its restore must not run short. So that waits until this
/// much of the buffers fits as well, or a quarter of them.
const CUSHION: u64 = 512 << 20;

/// How to switch.
#[derive(Clone, Debug)]
pub struct Switch {
    /// Whether the outgoing job's contexts leave the GPU too.
    pub contexts: Contexts,
    /// How long to wait for GPU work to end, and for a process that makes no progress.
    pub timeout: Duration,
}

impl Default for Switch {
    fn default() -> Self {
        Self { contexts: Contexts::default(), timeout: DEFAULT_TIMEOUT }
    }
}

/// What a switch has done.
#[derive(Clone, Debug, Serialize)]
pub struct Switched {
    /// The whole switch.
    pub seconds: f64,
    /// Whether the incoming job began to come before the other had left.
    pub overlapped: bool,
    /// The suspend.
    pub out: Report,
    /// The resume.
    #[serde(rename = "in")]
    pub incoming: Report,
}

impl Job {
    /// Suspends this job while it resumes `incoming`. If either fails, both end up as they were.
    pub fn switch(&self, incoming: &Job, how: &Switch) -> Result<Switched> {
        self.with_host_memory(|| self.switch_once(incoming, how))
    }

    fn switch_once(&self, incoming: &Job, how: &Switch) -> Result<Switched> {
        let started = Instant::now();
        let begin = |job: &Job, purpose| Operation::begin(&self.host, job.group()?, purpose, how.timeout, started);
        let mut waiting = begin(incoming, Purpose::SwitchIn)?;
        let mut out = begin(self, Purpose::Suspend(how.contexts))?;
        let runs = format!("{} runs again", self.pid());
        out.pair_with(&waiting);
        let mut prepare = || {
            out.pause()?;
            out.hold_neighbours(waiting.group.gpus())?;
            // The first connections may have been idle for too long.
            if started.elapsed() > DEFAULT_TIMEOUT / 2 {
                waiting = begin(incoming, Purpose::SwitchIn)?;
            }
            line_up(&mut waiting, &out)
        };
        prepare().map_err(|failure| out.roll_back(failure, &runs))?;
        let switched = exchange(&out, &mut waiting, started).and_then(|switched| {
            waiting.unpause()?;
            Ok(Switched { seconds: started.elapsed().as_secs_f64(), ..switched })
        });
        switched.map_err(|failure| {
            // If the incoming job cannot be put back, it stays paused until the other has its memory.
            let failure = waiting.roll_back(failure, "");
            waiting.claim = Default::default();
            out.roll_back(failure, &runs)
        })
    }
}

/// Has the incoming job claim its room, and rely on the other's hold on the neighbours.
pub(crate) fn line_up(incoming: &mut Operation, out: &Operation) -> Result<()> {
    incoming.pair_with(out);
    incoming.share_neighbours();
    incoming.claim = incoming.gpus.claim(incoming.group.needs())?;
    Ok(())
}

/// Unloads the paused job while it loads the other, which is paused afterwards.
pub(crate) fn exchange(out: &Operation, incoming: &mut Operation, started: Instant) -> Result<Switched> {
    let (vacating, leaving) = std::io::pipe()?;
    // A keeper that made its context later could take room that the incoming job's driver has counted on.
    let opened = out.group.all(|member| member.keeper()?.ask::<()>(&keeper::Request::Open { pid: member.pid }));
    let (left, early) = std::thread::scope(|scope| {
        let early = scope.spawn(|| {
            let parts = catch(|| resume_early(incoming, vacating.as_fd(), opened.is_ok()));
            parts.map(|parts| parts.map(|parts| incoming.report("resumed", parts)))
        });
        // The outgoing job undoes no failure by itself, since the other may be counting on the room.
        let options = SuspendOptions { streaming: true, hand_off: true, ..SuspendOptions::default() };
        let left = out.unload(&options, None).map(|parts| out.report("suspended", parts));
        drop(leaving);
        (left, early.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error"))))
    });
    let (out, overlapped) = (left?, matches!(early, Ok(Some(_))));
    let report = match early {
        Ok(Some(report)) => report,
        Err(failure) if failure.kind != Kind::NoGpuMemory => return Err(failure),
        _ => {
            incoming.group.members.iter_mut().try_for_each(|member| member.refresh())?;
            let parts = incoming.load(ResumeOptions::default(), Duration::ZERO)?;
            incoming.report("resumed", parts)
        }
    };
    Ok(Switched { seconds: started.elapsed().as_secs_f64(), overlapped, out, incoming: report })
}

/// Brings a job back, paused, while `vacating` says that the other is leaving. `None` if that ends before it can start.
fn resume_early(job: &mut Operation, vacating: BorrowedFd, may_load_ahead: bool) -> Result<Option<Parts>> {
    // Only a keeper can take the room buffer by buffer.
    let is_kept = job.group.needs().all(|need| need.kept || need.tracked_bytes == 0);
    let first_parts: Vec<_> = job.group.members.iter().flat_map(|member| first_part(&member.status.needs)).collect();
    let is_streaming = loop {
        if job.gpus.check(job.group.needs(), Some(&job.claim)).is_ok() {
            break false;
        } else if is_kept && job.gpus.check(&first_parts, Some(&job.claim)).is_ok() {
            break true;
        } else if is_readable(vacating, LOOK_AGAIN) {
            return Ok(None);
        }
        // This keeps the connections from falling idle.
        job.group.members.iter_mut().try_for_each(|member| member.refresh())?;
    };
    if is_readable(vacating, Duration::ZERO) {
        return Ok(None);
    }
    if is_streaming {
        let reserve = first_parts.iter().map(|it| it.tracked_bytes + it.driver_bytes + it.stack_bytes).max();
        let request = Request::RestoreContext { reserve: reserve.unwrap_or(0) };
        let ahead = Some(vacating).filter(|_| may_load_ahead && job.group.members.len() == 1);
        let restored = job.group.all(|member| member.ask_with::<()>(&request, ahead));
        restored.map_err(|failure| job.roll_back(failure, ""))?;
        job.end_step("find room, driver restore");
    }
    job.load_now(ResumeOptions { room_checked: true, ..ResumeOptions::default() }, Some(vacating)).map(Some)
}

/// The room that a process's driver waits for. How its state is spread over its GPUs is not known, so each may get all.
fn first_part(needs: &[MemoryRequirement]) -> impl Iterator<Item = MemoryRequirement> {
    let driver_bytes = needs.iter().map(|need| need.driver_bytes).sum();
    let first = move |it: &MemoryRequirement| MemoryRequirement {
        tracked_bytes: CUSHION.min(it.tracked_bytes / 4),
        driver_bytes,
        ..it.clone()
    };
    needs.iter().map(first)
}

impl fmt::Display for Switched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.out, self.incoming)
    }
}

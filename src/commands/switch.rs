//! `gpunap switch`.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use gpunap_protocol::descriptors::RaisedLimit;
use gpunap_protocol::job::{Need, Report, Request, ResumeOptions, State, SuspendOptions};
use gpunap_protocol::{Failure, Kind, Result, keeper};
use serde::Serialize;

use super::resume;
use super::suspend::paused;
use crate::job::{Job, Member, room};
use crate::output::{Account, Format, phase};
use crate::units;

/// How often the GPU's free memory is looked at.
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// The size of the driver's state is only an estimate, and its restore must not run short. So that waits until this
/// much of the buffers fits as well, or a quarter of them.
const CUSHION: u64 = 512 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
One job comes in while the other goes out, on the two directions of the link. If the GPU lacks room for both, IN
takes it buffer by buffer as OUT gives it up; that needs their keepers. If either fails, both end up as they were.

Example:
  gpunap switch 4242 5151")]
pub struct Args {
    /// The running job
    #[arg(value_parser = super::pid)]
    out: u32,
    /// The suspended job
    #[arg(value_name = "IN", value_parser = super::pid)]
    incoming: u32,
    /// How long to wait for OUT's GPU work to end
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Switched {
    seconds: f64,
    overlapped: bool,
    out: Account,
    #[serde(rename = "in")]
    incoming: Account,
}

pub fn run(args: Args) -> Result<()> {
    args.format.show(switch(&args))
}

fn switch(args: &Args) -> Result<Switched> {
    let started = Instant::now();
    // The limit also counts the descriptors that the incoming job has yet to read.
    let _limit = RaisedLimit::raise();
    let waiting = suspended(args.incoming)?;
    // SAFETY: this is the only thread.
    unsafe { room::adopt_environment(&waiting.members[0].status.driver) };
    let (vacating, leaving) = std::io::pipe()?;
    let job = paused(args.out, args.timeout)?;
    // A keeper that made its context later could take room that the incoming job's driver has counted on.
    let opened = job.each(|member| {
        let keeper = member.keeper()?;
        keeper.set_timeout(Some(args.timeout))?;
        keeper.ask::<()>(&keeper::Request::Open { pid: member.pid })
    });
    let may_load_ahead = opened.iter().all(Result::is_ok);
    let (out, early) = std::thread::scope(|scope| {
        let early = scope.spawn(|| come_in_early(waiting, vacating.as_fd(), may_load_ahead, started));
        let out = hand_off(&job, started);
        drop(leaving);
        (out, early.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error"))))
    });
    let overlapped = matches!(early, Ok(Some(_)));
    let (incoming, account) = match early {
        Ok(Some((incoming, account))) => (Some(incoming), Ok(account)),
        Err(failure) if failure.kind != Kind::NoGpuMemory => (None, Err(failure)),
        _ => (None, out.as_ref().map_err(Failure::clone).and_then(|_| come_in_late(args.incoming, started))),
    };
    let finish = || {
        let (out, account) = (out?, account?);
        incoming.as_ref().map_or(Ok(()), Job::proceed)?;
        Ok(Switched { seconds: started.elapsed().as_secs_f64(), overlapped, out, incoming: account })
    };
    let runs = format!("{} runs again", job.root);
    // If the incoming job cannot be put back, it stays paused until the other has its memory.
    finish().map_err(|failure| resume::go_back(job, incoming.iter().fold(failure, put_back), &runs))
}

fn suspended(pid: u32) -> Result<Job> {
    let mut job = Job::find(pid)?;
    job.check_whole()?;
    job.select(&[State::Suspended], State::Running, "name the running job first, and the suspended one second")?;
    Ok(job)
}

/// Suspends a paused job. A failure is not undone here, since the other job may be counting on the room.
fn hand_off(job: &Job, started: Instant) -> Result<Account> {
    let drain = phase("drain", started);
    let request = Request::Suspend(SuspendOptions { piecemeal: true, hand_off: true, ..SuspendOptions::default() });
    let suspend = |member: &Member| Ok((member.pid, member.ask(&request)?));
    let reports = job.showing_progress("switching", || job.each(suspend)).into_iter().collect::<Result<_>>()?;
    Ok(Account::new("suspended", job, started, drain, reports))
}

/// Brings a job back, paused, while `vacating` says that the other is leaving. `None` if that ends before it can start.
fn come_in_early(
    job: Job,
    vacating: BorrowedFd,
    may_load_ahead: bool,
    started: Instant,
) -> Result<Option<(Job, Account)>> {
    // Only a keeper can take the room buffer by buffer.
    let is_kept = job.needs().all(|need| need.kept || need.tracked_bytes == 0);
    let first_parts: Vec<Need> = job.members.iter().flat_map(|member| first_part(&member.status.needs)).collect();
    let is_piecemeal = loop {
        if room::check(job.needs(), job.is_simulated()).is_ok() {
            break false;
        } else if is_kept && room::check(first_parts.iter(), job.is_simulated()).is_ok() {
            break true;
        } else if room::is_closed(vacating, LOOK_AGAIN) {
            return Ok(None);
        }
    };
    if room::is_closed(vacating, Duration::ZERO) {
        return Ok(None);
    }
    // The old connections may have been idle for too long.
    let job = suspended(job.root)?;
    let mut first = phase("find room", started);
    if is_piecemeal {
        let reserve =
            first_parts.iter().map(|it| it.tracked_bytes + it.driver_bytes + it.stack_bytes).max().unwrap_or(0);
        let ahead = Some(vacating).filter(|_| may_load_ahead && job.members.len() == 1);
        job.all_or_nothing(|member| member.ask_with::<()>(&Request::Enter { reserve }, ahead), &Request::Withdraw)?;
        first = phase("find room, driver restore", started);
    }
    let request = Request::Resume(ResumeOptions { room_checked: true, ..ResumeOptions::default() });
    let resume = |member: &Member| member.ask_with(&request, Some(vacating));
    let reports = job.all_or_nothing(resume, &Request::Suspend(SuspendOptions::default()))?;
    let account = Account::new("resumed", &job, started, first, reports);
    Ok(Some((job, account)))
}

/// The room that a process's driver waits for. How its state is spread over its GPUs is not known, so each may get all.
fn first_part(needs: &[Need]) -> impl Iterator<Item = Need> {
    let driver_bytes = needs.iter().map(|need| need.driver_bytes).sum();
    needs.iter().map(move |it| Need { tracked_bytes: CUSHION.min(it.tracked_bytes / 4), driver_bytes, ..it.clone() })
}

fn come_in_late(pid: u32, started: Instant) -> Result<Account> {
    resume::resume(pid, ResumeOptions::default(), started, Duration::ZERO)
}

/// Suspends the incoming job again, and adds to `failure` if that does not work.
fn put_back(failure: Failure, job: &Job) -> Failure {
    let outcomes = job.each(|member| member.ask::<Report>(&Request::Suspend(SuspendOptions::default())));
    match outcomes.into_iter().find_map(Result::err) {
        Some(second) => failure.and(format_args!("{} could not be suspended again: {second}", job.root)),
        None => failure,
    }
}

impl fmt::Display for Switched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.out, self.incoming)
    }
}

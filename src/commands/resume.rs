//! `gpunap resume`.

use std::time::{Duration, Instant};

use gpunap_protocol::job::{Report, Request, ResumeOptions, State, SuspendOptions};
use gpunap_protocol::{Failure, Kind, Result};

use crate::job::{Job, room};
use crate::output::{Account, Format, phase};
use crate::units;

/// How long the memory of a job or keeper that has failed may take to become free.
const FREEING: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap resume 4242
  gpunap resume 4242 --wait=10m    when the GPU is still taken")]
pub struct Args {
    /// The job: this process and all below it
    #[arg(value_parser = super::pid)]
    pid: u32,
    /// Prove that every chunk is as it was
    #[arg(long)]
    check: bool,
    /// Give the host copy back; the next suspend then copies everything that is not zeros
    #[arg(long)]
    drop_cache: bool,
    /// Wait for the GPU to have room, for ever or for this long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "3650d", value_parser = units::duration)]
    wait: Option<Duration>,
    /// The same, where it follows `--wait` after a space.
    #[arg(hide = true, value_name = "DURATION", requires = "wait", value_parser = units::duration)]
    spaced_wait: Option<Duration>,
    /// Go ahead despite a failed check, shared memory that is lost, or too little room for the driver's state. If the driver then fails, the job is lost
    #[arg(long, conflicts_with_all = ["wait", "check"])]
    force: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let options =
        ResumeOptions { check: args.check, drop_cache: args.drop_cache, force: args.force, room_checked: false };
    let started = Instant::now();
    args.format.show(Job::find(args.pid).and_then(|job| {
        // A lender that ran alone could end before its borrowers have their memory back.
        if !args.force && job.members.iter().any(|member| member.status.state == State::Suspended) {
            job.check_whole()?;
        }
        // SAFETY: this is the only thread.
        unsafe { room::adopt_environment(&job.members[0].status.driver) };
        drop(job);
        resume(args.pid, options, started, args.spaced_wait.or(args.wait).unwrap_or_default())
    }))
}

fn find(pid: u32) -> Result<Job> {
    let mut job = Job::find(pid)?;
    job.select(&[State::Suspended, State::Paused], State::Running, "there is nothing to resume")?;
    Ok(job)
}

/// Resumes the job at `pid`, or leaves it suspended. While its GPUs lack room, tries again for as long as `wait`.
pub fn resume(pid: u32, options: ResumeOptions, started: Instant, wait: Duration) -> Result<Account> {
    let mut first = true;
    loop {
        let job = find(pid)?;
        // For a single process, its keeper makes sure of the room by taking it, which is quicker than asking.
        let is_kept = matches!(&job.members[..], [only] if only.status.needs.iter().all(|need| need.kept));
        let room_checked = !(std::mem::take(&mut first) && is_kept);
        match attempt(&job, ResumeOptions { room_checked, ..options }, started) {
            Err(failure) if failure.kind == Kind::NoGpuMemory && !room_checked => continue,
            Err(failure) if failure.kind == Kind::NoGpuMemory && started.elapsed() < wait => {}
            Err(failure) if failure.kind == Kind::NoGpuMemory => {
                let advice = if wait.is_zero() { "use `gpunap resume --wait`" } else { "wait longer" };
                return Err(failure.and(format_args!("the job stays suspended: make room, or {advice}")));
            }
            outcome => return outcome.map_err(|failure| job.aftermath(failure)),
        }
        drop(job);
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// One try at [`resume`].
pub fn attempt(job: &Job, options: ResumeOptions, started: Instant) -> Result<Account> {
    if options.room_checked && !options.force {
        room::check(job.needs(), job.is_simulated())?;
    }
    let room = phase("find room", started);
    let (request, undo) = (Request::Resume(options), Request::Suspend(SuspendOptions::default()));
    let reports = job.showing_progress("resuming", || job.all_or_nothing(|member| member.ask(&request), &undo))?;
    job.proceed()?;
    Ok(Account::new("resumed", job, started, room, reports))
}

/// Lets a job run again that has failed to leave, once it has room, and adds to `failure` that it `runs`, or why not.
pub fn go_back(mut job: Job, failure: Failure, runs: &str) -> Failure {
    let started = Instant::now();
    loop {
        job.refresh();
        if job.members.is_empty() {
            return failure;
        }
        match attempt(&job, ResumeOptions { room_checked: true, ..ResumeOptions::default() }, started) {
            Ok(_) => return failure.and(runs),
            Err(second) if second.kind == Kind::NoGpuMemory && started.elapsed() < FREEING => {}
            Err(second) if second.kind != Kind::NoGpuMemory => return job.aftermath(failure.and(second)),
            Err(second) => {
                // A process that ran alone could end, and take memory along that the others share.
                job.each(|member| member.ask::<Report>(&Request::Suspend(SuspendOptions::default())));
                return job.aftermath(failure.and(second));
            }
        }
        std::thread::sleep(FREEING / 300);
    }
}

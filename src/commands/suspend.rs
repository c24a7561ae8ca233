//! `gpunap suspend`.

use std::fs::{DirBuilder, File};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpunap_protocol::job::{Request, State, SuspendOptions};
use gpunap_protocol::{Kind, Result};

use super::resume;
use crate::job::{Job, Member, room};
use crate::output::{Account, Format, phase};
use crate::units;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap suspend 4242
  gpunap suspend 4242 --to /scratch    when the data does not fit into free RAM")]
pub struct Args {
    /// The job: this process and all below it
    #[arg(value_parser = super::pid)]
    pid: u32,
    /// Copy everything, also zeros and unchanged chunks
    #[arg(long)]
    full: bool,
    /// Have the next resume prove that every chunk is as it was
    #[arg(long)]
    check: bool,
    /// Keep the data in an unnamed file in this folder, not in memory. The resume then checks it
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// How long to wait for the job's GPU work to end
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let options = SuspendOptions { full: args.full, check: args.check, piecemeal: true, hand_off: false };
    let started = Instant::now();
    let suspend = || {
        let folder = args.to.as_deref().map(open_folder).transpose()?;
        leave(paused(args.pid, args.timeout)?, options, folder, started)
    };
    args.format.show(suspend())
}

/// The job at `pid`, brought to a standstill.
pub fn paused(pid: u32, timeout: Duration) -> Result<Job> {
    let mut job = Job::find(pid)?;
    job.select(&[State::Running, State::Paused], State::Suspended, &format!("`gpunap resume {pid}` brings it back"))?;
    job.pause(timeout).map(|()| job)
}

/// Suspends a paused job, or lets it run on.
fn leave(mut job: Job, options: SuspendOptions, folder: Option<File>, started: Instant) -> Result<Account> {
    let drain = phase("drain", started);
    let folder = folder.as_ref().map(File::as_fd);
    let suspend = |member: &Member| Ok((member.pid, member.ask_with(&Request::Suspend(options), folder)?));
    let failure = match job.showing_progress("suspending", || job.each(suspend)).into_iter().collect::<Result<_>>() {
        Ok(reports) => return Ok(Account::new("suspended", &job, started, drain, reports)),
        Err(failure) if failure.kind == Kind::NoHostMemory => failure.and("`--to DIR` keeps it on disk instead"),
        Err(failure) => failure,
    };
    job.refresh();
    if job.members.iter().any(|member| member.status.state == State::Suspended) {
        // SAFETY: this is the only thread.
        unsafe { room::adopt_environment(&job.members[0].status.driver) };
        return Err(resume::go_back(job, failure, "the job runs on"));
    }
    let _ = job.proceed();
    Err(job.aftermath(failure))
}

fn open_folder(path: &Path) -> Result<File> {
    let opened = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
    opened.map_err(|error| Kind::Failed.because(format_args!("cannot use {} as a folder: {error}", path.display())))
}

//! `gpunap resume`.

use std::time::Duration;

use gpunap_control::cluster::{Options, Verb};
use gpunap_control::{Failure, Kind, Result, Resume};
use gpunap_protocol::units;

use super::cluster::SlurmArgs;
use crate::host::{Target, job};
use crate::output::{Format, advise_timeout};
use crate::progress;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap resume 4242
  gpunap resume 4242 --wait=10m    when the GPU is still taken
  gpunap resume --slurm 1234       a Slurm job, on all its nodes or on none")]
pub struct Args {
    /// The job: this process and all below it
    #[arg(value_name = "PID|NAME", value_parser = super::target, required_unless_present = "slurm")]
    job: Option<Target>,
    #[command(flatten)]
    slurm: SlurmArgs,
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
    /// How long to wait for other commands, for a restored neighbour's GPU work, or for a process that makes no progress
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let Args { check, drop_cache, force, timeout, .. } = args;
    let wait = args.spaced_wait.or(args.wait).unwrap_or_default();
    let advise = |failure: Failure| match failure.kind {
        Kind::NoGpuMemory if wait.is_zero() => failure.and("make room, or use `gpunap resume --wait`"),
        Kind::NoGpuMemory => failure.and("make room, or wait longer"),
        _ => advise_timeout(failure),
    };
    let Some(target) = &args.job else {
        let options = Options { check, drop_cache, force, wait, timeout, ..Options::default() };
        return args.slurm.operate(Verb::Resume, options, args.format, advise);
    };
    let how = Resume { check, drop_cache, force, wait, timeout };
    let outcome = job(target).and_then(|job| progress::showing(&job, "resuming", || job.resume(&how)));
    args.format.show(outcome.map_err(advise))
}

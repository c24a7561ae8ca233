//! `gpunap suspend`.

use std::path::PathBuf;
use std::time::Duration;

use gpunap_control::cluster::{Options, Verb};
use gpunap_control::{Contexts, Failure, Kind, Result, Suspend};
use gpunap_protocol::units;

use super::cluster::SlurmArgs;
use crate::host::{Target, job};
use crate::output::{Format, advise_timeout};
use crate::progress;

/// What becomes of a job's CUDA contexts.
#[derive(clap::Args)]
pub struct ContextArgs {
    /// Free only the bulk memory and skip the driver's checkpoint: faster, and safe for every kind of job
    #[arg(long, conflicts_with = "free_context")]
    keep_context: bool,
    /// Free the whole GPU, or fail with the reason [default: free it where that is safe]
    #[arg(long)]
    free_context: bool,
}

impl ContextArgs {
    pub fn choice(&self) -> Contexts {
        match (self.keep_context, self.free_context) {
            (true, _) => Contexts::Keep,
            (_, true) => Contexts::Free,
            _ => Contexts::FreeIfSafe,
        }
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap suspend 4242
  gpunap suspend 4242 --keep-context    for the quickest way out and back
  gpunap suspend 4242 --to /scratch     when the data does not fit into free RAM
  gpunap suspend --slurm 1234           a Slurm job, on all its nodes or on none")]
pub struct Args {
    /// The job: this process and all below it
    #[arg(value_name = "PID|NAME", value_parser = super::target, required_unless_present = "slurm")]
    job: Option<Target>,
    #[command(flatten)]
    slurm: SlurmArgs,
    #[command(flatten)]
    contexts: ContextArgs,
    /// Copy everything, also zeros and unchanged chunks
    #[arg(long)]
    full: bool,
    /// Have the next resume prove that every chunk is as it was
    #[arg(long)]
    check: bool,
    /// Keep the data in an unnamed file in this folder, not in memory. The resume then checks it
    #[arg(long, value_name = "DIR", value_parser = super::folder::parser())]
    to: Option<PathBuf>,
    /// How long to wait for the job's GPU work to end, or for a process that makes no progress
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let Args { full, check, to, timeout, .. } = args;
    let contexts = args.contexts.choice();
    let advise = |failure: Failure| match failure.kind {
        Kind::NoHostMemory => failure.and("`--to DIR` keeps it on disk instead"),
        _ => advise_timeout(failure),
    };
    let Some(target) = &args.job else {
        let options = Options {
            contexts,
            full,
            check,
            to: to.map(std::path::absolute).transpose()?,
            timeout,
            ..Options::default()
        };
        return args.slurm.operate(Verb::Suspend, options, args.format, advise);
    };
    let how = Suspend { contexts, full, check, to, timeout };
    let outcome = job(target).and_then(|job| progress::showing(&job, "suspending", || job.suspend(&how)));
    args.format.show(outcome.map_err(advise))
}

//! `gpunap snapshot`.

use std::path::PathBuf;
use std::time::Duration;

use gpunap_control::snapshot::take::Options;
use gpunap_protocol::{Result, units};

use crate::host::{Target, job};
use crate::output::{Format, advise_timeout};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  gpunap run --snapshots -- python train.py &
  gpunap snapshot $! --to ckpt")]
pub struct Args {
    /// The job: this process and all below it
    #[arg(value_name = "PID|NAME", value_parser = super::target)]
    job: Target,
    /// The store: a new or empty folder, one with earlier snapshots, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "DIR", value_parser = super::folder::store())]
    to: PathBuf,
    /// End the job once the snapshot is durable
    #[arg(long)]
    stop: bool,
    /// Then remove all but this many snapshots
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
    /// How long to wait for the job's GPU work to end, and with --stop for an upload
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    files: FileArgs,
    #[command(flatten)]
    format: Format,
}

/// What a snapshot does about the job's files.
#[derive(clap::Args)]
pub struct FileArgs {
    /// The most bytes of the job's files that a snapshot copies [default: 4G]
    #[arg(long, value_name = "SIZE", requires = "to", value_parser = units::size)]
    file_budget: Option<u64>,
    /// Neither save nor roll back this file, or those in this folder; may be repeated
    #[arg(long, value_name = "PATH", requires = "to", value_parser = super::folder::parser())]
    leave: Vec<PathBuf>,
}

impl FileArgs {
    /// The default options with these.
    pub fn options(&self) -> Options {
        let default = Options::default();
        Options { file_budget: self.file_budget.unwrap_or(default.file_budget), leave: self.leave.clone(), ..default }
    }
}

pub fn run(args: Args) -> Result<()> {
    crate::host::survive_file_size_limit()?;
    let options = Options {
        stop: args.stop,
        keep: args.keep.map(|keep| keep as usize),
        timeout: args.timeout,
        ..args.files.options()
    };
    args.format.show(job(&args.job).and_then(|job| job.snapshot(&args.to, &options)).map_err(advise_timeout))
}

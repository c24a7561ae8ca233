//! `gpunap restore`.

use std::path::PathBuf;

use gpunap_control::snapshot::check::check;
use gpunap_control::snapshot::exit_code;
use gpunap_control::snapshot::restore::{Options, start};
use gpunap_driver::Uuid;
use gpunap_protocol::{Result, units};

use crate::host::host;
use crate::output::Format;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  gpunap restore ckpt >> train.log")]
pub struct Args {
    /// The store: a folder, or s3://BUCKET/PREFIX
    #[arg(value_parser = super::folder::store())]
    dir: PathBuf,
    /// This snapshot [default: the newest that can be restored]
    #[arg(long, value_name = "ID")]
    snapshot: Option<u64>,
    /// Which GPU takes the place of which, by UUID [default: the same, or else a free one of the same model]
    #[arg(long, value_name = "OLD=NEW,...", value_delimiter = ',', value_parser = pair)]
    device_map: Vec<(String, String)>,
    /// The most host memory that a new keeper prepares ahead of need [default: half of what is available]
    #[arg(long, value_name = "SIZE", env = "GPUNAP_KEEPER_BUDGET", value_parser = units::size)]
    keeper_budget: Option<u64>,
    /// Do not roll back this file, or those in this folder; may be repeated
    #[arg(long, value_name = "PATH", value_parser = super::folder::parser())]
    leave: Vec<PathBuf>,
    /// Change nothing, and say whether each snapshot could be restored here and now
    #[arg(long)]
    check: bool,
    /// Print the check as one JSON object
    #[arg(long, requires = "check")]
    json: bool,
}

fn pair(text: &str) -> std::result::Result<(String, String), String> {
    let (old, new) = text.split_once('=').ok_or("write OLD=NEW, with the UUIDs that `nvidia-smi -L` lists")?;
    Ok((old.parse::<Uuid>()?.to_string(), new.parse::<Uuid>()?.to_string()))
}

/// Stays in the foreground, and exits with the job's status.
pub fn run(args: Args) -> Result<()> {
    let Args { device_map, keeper_budget, leave, .. } = args;
    let options = Options { order: args.snapshot.into_iter().collect(), device_map, keeper_budget, leave };
    if args.check {
        // SAFETY: this is the only thread.
        let outcome = unsafe { check(&host(), &args.dir, &options) };
        let failure = outcome.as_ref().ok().and_then(|check| check.failure.clone());
        return Format { json: args.json }.show(outcome).and(failure.map_or(Ok(()), Err));
    }
    crate::host::survive_file_size_limit()?;
    // SAFETY: this is the only thread.
    let job = unsafe { start(&host(), &args.dir, &options) }?;
    std::process::exit(exit_code(job.wait()?))
}

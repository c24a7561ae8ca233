//! `gpunap snapshot`.

use std::path::PathBuf;
use std::time::Duration;

use gpunap_protocol::Result;

use crate::output::{self, Format};
use crate::process::{self, Life};
use crate::snapshot::take::{Options, Taken, find, take};
use crate::snapshot::{find_criu, open_writer, record, store_failure};
use crate::units;

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  gpunap run --snapshots -- python train.py &
  gpunap snapshot $! --to ckpt")]
pub struct Args {
    /// The job: this process and all below it
    #[arg(value_parser = super::pid)]
    pid: u32,
    /// The store: a new or empty folder, or one with earlier snapshots
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// End the job once the snapshot is durable
    #[arg(long)]
    stop: bool,
    /// Then remove all but this many snapshots
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
    /// How long to wait for the job's GPU work to end
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    args.format.show(snapshot(&args))
}

/// The job of a `gpunap restore` or `gpunap run --to`, whose pid is the one that the shell gives.
fn supervised(pid: u32) -> Option<u32> {
    if !process::is_supervisor(pid) {
        return None;
    }
    // Orphans of the job are its children too, and younger than the root.
    let below = process::tree(pid).into_iter().skip(1).filter(|&pid| process::has_preload(pid));
    below
        .filter_map(Life::of)
        .reduce(|oldest, life| if life.is_older_than(oldest) { life } else { oldest })
        .map(|life| life.pid)
}

fn snapshot(args: &Args) -> Result<Taken> {
    // Before the store is made, so that a wrong pid leaves nothing behind.
    let root = supervised(args.pid).unwrap_or(args.pid);
    drop(find(root)?);
    let criu = find_criu()?;
    let writer = open_writer(&args.to)?;
    record::check_owner(&writer, root)?;
    let taken = take(&criu, &writer, root, Options { stop: args.stop, timeout: args.timeout })?;
    if let Some(Err(error)) = args.keep.map(|keep| writer.prune(keep as usize)) {
        output::note(store_failure(error).during("cannot remove old snapshots"));
    }
    Ok(taken)
}

//! `gpunap restore`.

use std::path::PathBuf;

use gpunap_control::snapshot::restore::{Options, restore};
use gpunap_control::snapshot::watchdog::RestoreWatchdog;
use gpunap_control::snapshot::{Record, exit_code, find_criu, open_private};
use gpunap_driver::Uuid;
use gpunap_protocol::{Kind, Result, units};

use crate::host::host;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  gpunap restore ckpt >> train.log")]
pub struct Args {
    /// The store
    dir: PathBuf,
    /// This snapshot [default: the newest that is whole]
    #[arg(long, value_name = "ID")]
    snapshot: Option<u64>,
    /// Which GPU takes the place of which, by UUID [default: the same, or else a free one of the same model]
    #[arg(long, value_name = "OLD=NEW,...", value_delimiter = ',', value_parser = pair)]
    device_map: Vec<(String, String)>,
    /// The most host memory that a new keeper prepares ahead of need [default: half of what is available]
    #[arg(long, value_name = "SIZE", env = "GPUNAP_KEEPER_BUDGET", value_parser = units::size)]
    keeper_budget: Option<u64>,
}

fn pair(text: &str) -> std::result::Result<(String, String), String> {
    let (old, new) = text.split_once('=').ok_or("write OLD=NEW, with the UUIDs that `nvidia-smi -L` lists")?;
    Ok((old.parse::<Uuid>()?.to_string(), new.parse::<Uuid>()?.to_string()))
}

/// Stays in the foreground, and exits with the job's status.
pub fn run(args: Args) -> Result<()> {
    let store = open_private(&args.dir)?;
    let options = Options { snapshot: args.snapshot, device_map: args.device_map, keeper_budget: args.keeper_budget };
    let criu = find_criu(&*host())?;
    let record = Record::of(&store).unwrap_or_default().unwrap_or_default();
    record.check_ended(&store)?;
    if record.finished && store.ids().is_ok_and(|ids| !ids.is_empty()) {
        output::note(format_args!("the job of {} has finished; its last part runs again", args.dir.display()));
    }
    let watchdog = RestoreWatchdog::start(&*host())?;
    // SAFETY: this is the only thread.
    let mut job = unsafe { restore(&host(), &criu, &store, &options, &watchdog) }?;
    let forwarding = job.forward_signals(&[]);
    drop(watchdog);
    let status = forwarding.and_then(|_forwarding| job.wait()).map_err(|error| Kind::Failed.because(error))?;
    std::process::exit(exit_code(status))
}

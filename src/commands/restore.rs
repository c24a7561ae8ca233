//! `gpunap restore`.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;

use gpunap_control::snapshot::check::check;
use gpunap_control::snapshot::exit_code;
use gpunap_control::snapshot::replica::{self, Wanted};
use gpunap_control::snapshot::restore::{Options, start};
use gpunap_driver::Uuid;
use gpunap_protocol::{Result, units};

use crate::host::{host, names};
use crate::output::{self, Format};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap restore ckpt >> train.log
  gpunap restore warm --replica --port 8001:8000 --detach --json")]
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
    #[arg(long, group = "report")]
    check: bool,
    /// Print the check, or the replica once it is ready, as one JSON object
    #[arg(long, requires = "report")]
    json: bool,
    /// Start one more copy beside any others, with a network and files of its own. The store is only read, and all
    /// copies begin with the same random state
    #[arg(long, group = "report", help_heading = "Replicas")]
    replica: bool,
    /// Lead a port of the machine, or with 0 any free one, to a port of the replica; may be repeated
    #[arg(long, value_name = "[ADDRESS:]OUTER:INNER", requires = "replica", value_parser = port, help_heading = "Replicas")]
    port: Vec<Wanted>,
    /// Return once the replica is ready, and send its output to a log
    #[arg(long, requires = "replica", help_heading = "Replicas")]
    detach: bool,
    /// A name for the replica, which other commands take in place of its pid
    #[arg(long, requires = "replica", value_parser = super::name, help_heading = "Replicas")]
    name: Option<String>,
}

fn port(text: &str) -> std::result::Result<Wanted, String> {
    let parse = || {
        let (outer, inner) = text.rsplit_once(':')?;
        let (address, outer) = match outer.parse::<SocketAddr>() {
            Ok(both) => (Some(both.ip()), both.port()),
            Err(_) => (None, outer.parse().ok()?),
        };
        Some(Wanted { address, outer, inner: inner.parse::<NonZeroU16>().ok()?.get() })
    };
    parse().ok_or_else(|| "write the machine's port and then the job's, as in 8001:8000 or 127.0.0.1:8001:8000".into())
}

fn pair(text: &str) -> std::result::Result<(String, String), String> {
    let (old, new) = text.split_once('=').ok_or("write OLD=NEW, with the UUIDs that `nvidia-smi -L` lists")?;
    Ok((old.parse::<Uuid>()?.to_string(), new.parse::<Uuid>()?.to_string()))
}

/// Unless it detaches, it stays in the foreground and exits with the job's status.
pub fn run(args: Args) -> Result<()> {
    let Args { device_map, keeper_budget, leave, .. } = args;
    let replica = args.replica.then_some(replica::Options { ports: args.port, detach: args.detach });
    let (order, format) = (args.snapshot.into_iter().collect(), Format { json: args.json });
    let options = Options { order, device_map, keeper_budget, leave, replica, network: None };
    if args.check {
        // SAFETY: this is the only thread.
        let outcome = unsafe { check(&host(), &args.dir, &options) };
        let failure = outcome.as_ref().ok().and_then(|check| check.failure.clone());
        return format.show(outcome).and(failure.map_or(Ok(()), Err));
    }
    crate::host::survive_file_size_limit()?;
    let named = args.name.iter().try_for_each(|name| names()?.check_free(name));
    // SAFETY: this is the only thread.
    let job = match named.and_then(|()| unsafe { start(&host(), &args.dir, &options) }) {
        Ok(job) => job,
        Err(failure) => return format.show(Err::<&str, _>(failure)),
    };
    if let Some(report) = &job.replica {
        let named = args.name.iter().try_for_each(|name| names()?.give(name, report.pid));
        named.err().into_iter().for_each(output::note);
        format.show(Ok(report))?;
    }
    crate::start_report::started();
    if args.detach {
        drop(job.into_job());
        return Ok(());
    }
    std::process::exit(exit_code(job.wait()?))
}

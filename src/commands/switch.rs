//! `gpunap switch`.

use std::time::Duration;

use gpunap_control::{Result, Switch};
use gpunap_protocol::units;

use super::suspend::ContextArgs;
use crate::host::{Target, job};
use crate::output::{Format, advise_timeout};
use crate::progress;

#[derive(clap::Args)]
#[command(after_help = "\
One job comes in while the other goes out, on the two directions of the link. If the GPU lacks room for both, IN
takes it buffer by buffer as OUT gives it up; that needs their keepers. If either fails, both end up as they were.

Example:
  gpunap switch 4242 5151")]
pub struct Args {
    /// The running job
    #[arg(value_parser = super::target)]
    out: Target,
    /// The suspended job
    #[arg(value_name = "IN", value_parser = super::target)]
    incoming: Target,
    #[command(flatten)]
    contexts: ContextArgs,
    /// How long to wait for OUT's GPU work to end, or for a process that makes no progress
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let how = Switch { contexts: args.contexts.choice(), timeout: args.timeout };
    let switch = || {
        let (incoming, out) = (job(&args.incoming)?, job(&args.out)?);
        progress::showing(&out, "switching", || out.switch(&incoming, &how))
    };
    args.format.show(switch().map_err(advise_timeout))
}

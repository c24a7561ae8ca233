//! `gpunap log`.

use gpunap_control::Result;

use crate::host::{Target, job};
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  gpunap log 4242")]
pub struct Args {
    /// The job: this process and all below it
    #[arg(value_name = "PID|NAME", value_parser = super::target)]
    job: Target,
}

pub fn run(args: Args) -> Result<()> {
    let job = job(&args.job)?;
    for (pid, lines) in job.log()? {
        lines.iter().for_each(|line| output::line(format_args!("{pid} {line}")));
    }
    for keeper in job.status()?.keepers {
        keeper.log.iter().for_each(|log| output::line(format_args!("Keeper {} logs to {}", keeper.pid, log.display())));
    }
    Ok(())
}

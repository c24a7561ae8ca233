//! `gpunap keeper`.

use gpunap_control::Result;

use crate::host::{Target, host, job};
use crate::{log, output};

const EXAMPLE: &str = "Example:\n  gpunap suspend 4242 && gpunap keeper release 4242";

#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLE)]
pub enum Command {
    /// Have a job's keeper give up its own GPU memory until it is next needed
    #[command(after_help = EXAMPLE)]
    Release {
        /// The job
        #[arg(value_name = "PID|NAME", value_parser = super::target)]
        job: Target,
    },
    /// Become the keeper
    #[command(hide = true)]
    Serve {
        name: String,
        #[arg(long)]
        sim: bool,
        #[arg(long)]
        budget: Option<u64>,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve { name, sim, budget } => gpunap_keeper::serve(host(), &name, sim, budget, log::to_keeper_file),
        Command::Release { job: target } => {
            let job = job(&target)?;
            job.release_keeper()?;
            output::line(format_args!("the keeper of {} holds no GPU memory", job.pid()));
            Ok(())
        }
    }
}

//! `gpunap keeper`.

use gpunap_protocol::Result;
use gpunap_protocol::keeper::Request;

use crate::job::Job;
use crate::output;

const EXAMPLE: &str = "Example:\n  gpunap suspend 4242 && gpunap keeper release 4242";

#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLE)]
pub enum Command {
    /// Have a job's keeper give up its own GPU memory until it is next needed
    #[command(after_help = EXAMPLE)]
    Release {
        /// The job
        #[arg(value_parser = super::pid)]
        pid: u32,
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
        Command::Serve { name, sim, budget } => crate::keeper::serve(&name, sim, budget),
        Command::Release { pid } => {
            Job::find(pid)?
                .each(|member| member.keeper()?.ask(&Request::Release))
                .into_iter()
                .collect::<Result<()>>()?;
            output::line(format_args!("the keeper of {pid} holds no GPU memory"));
            Ok(())
        }
    }
}

//! `gpunap lib-path`.

use gpunap_protocol::Result;

use crate::libraries::{PRELOAD, simulated_driver};
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  LD_PRELOAD=$(gpunap lib-path) python train.py")]
pub struct Args {
    /// The simulated driver's path instead
    #[arg(long)]
    sim: bool,
}

pub fn run(args: Args) -> Result<()> {
    output::line(if args.sim { simulated_driver() } else { PRELOAD.path() }?.display());
    Ok(())
}

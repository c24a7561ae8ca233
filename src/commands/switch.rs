//! `gpunap switch`.

use std::fmt;
use std::time::{Duration, Instant};

use gpunap_protocol::job::{ResumeOptions, State, SuspendOptions};
use gpunap_protocol::{Kind, Result};
use serde::Serialize;

use super::resume::resume;
use super::suspend::{leave, paused};
use crate::job::{Job, room};
use crate::output::{Account, Format};
use crate::units;

#[derive(clap::Args)]
#[command(after_help = "\
If the GPU has room for both jobs, one comes in while the other goes out, on the two directions of the link.
Otherwise IN waits for OUT to leave. If either fails, both end up as they were.

Example:
  gpunap switch 4242 5151")]
pub struct Args {
    /// The running job
    #[arg(value_parser = super::pid)]
    out: u32,
    /// The suspended job
    #[arg(value_name = "IN", value_parser = super::pid)]
    incoming: u32,
    /// How long to wait for OUT's GPU work to end
    #[arg(long, default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Switched {
    seconds: f64,
    overlapped: bool,
    out: Account,
    #[serde(rename = "in")]
    incoming: Account,
}

pub fn run(args: Args) -> Result<()> {
    args.format.show(switch(&args))
}

fn switch(args: &Args) -> Result<Switched> {
    let started = Instant::now();
    let mut waiting = Job::find(args.incoming)?;
    waiting.select(&[State::Suspended], State::Running, "name the running job first, and the suspended one second")?;
    // SAFETY: this is the only thread.
    unsafe { room::adopt_environment(&waiting.members[0].status.driver) };
    drop(waiting);
    let job = paused(args.out, args.timeout)?;
    let come_in = |pid| resume(pid, ResumeOptions::default(), started, Duration::ZERO);
    let (out, early) = std::thread::scope(|scope| {
        let incoming = scope.spawn(|| come_in(args.incoming));
        let out = leave(job, SuspendOptions::default(), None, started);
        (out, incoming.join().unwrap_or_else(|_| Err(Kind::Failed.because("internal error"))))
    });
    let overlapped = early.is_ok();
    let out = out.inspect_err(|_| {
        let undo = || leave(paused(args.incoming, args.timeout)?, SuspendOptions::default(), None, started);
        _ = overlapped.then(undo);
    })?;
    let incoming =
        early.or_else(|failure| if failure.kind == Kind::NoGpuMemory { come_in(args.incoming) } else { Err(failure) });
    let incoming = incoming.map_err(|failure| match come_in(args.out) {
        Ok(_) => failure.and(format_args!("{} runs again", args.out)),
        Err(second) => failure.and(second),
    })?;
    Ok(Switched { seconds: started.elapsed().as_secs_f64(), overlapped, out, incoming })
}

impl fmt::Display for Switched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.out, self.incoming)
    }
}

//! `gpunap doctor`.

use std::fmt;

use gpunap_protocol::{Failure, Kind, Result};
use serde::Serialize;

use crate::health::{self, Finding, Verdict};
use crate::job::{Job, room};
use crate::output::Format;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap doctor         this machine
  gpunap doctor 4242    also that job

It fails if something blocks a suspend. Warnings are about speed and snapshots.")]
pub struct Args {
    /// A job to check as well: this process and all below it
    #[arg(value_parser = super::pid)]
    pid: Option<u32>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Diagnosis {
    can_suspend: bool,
    checks: Vec<Finding>,
}

pub fn run(args: Args) -> Result<()> {
    let job = args.pid.map(Job::find);
    let found = job.as_ref().and_then(|job| job.as_ref().ok());
    if let Some(job) = found {
        // SAFETY: this is the only thread.
        unsafe { room::adopt_environment(&job.members[0].status.driver) };
    }
    let mut checks = health::gpus(found);
    checks.extend(health::host());
    checks.extend(match &job {
        Some(Ok(job)) => health::job(job),
        Some(Err(failure)) => vec![Finding::blocks("job", failure)],
        None => Vec::new(),
    });
    let blocker = checks.iter().find(|finding| finding.verdict == Verdict::Blocks);
    let outcome: Option<Failure> = match job {
        Some(Err(failure)) => Some(failure),
        _ => blocker.map(|finding| Kind::Unsupported.because(&finding.detail).during("a suspend would fail")),
    };
    args.format.show(Ok(Diagnosis { can_suspend: outcome.is_none(), checks }))?;
    outcome.map_or(Ok(()), Err)
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |Finding { name, verdict, detail }: &Finding| {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Blocks => "BLOCKS",
            };
            format!("{verdict:8} {name:17} {detail}")
        };
        f.write_str(&self.checks.iter().map(line).collect::<Vec<_>>().join("\n"))?;
        if self.can_suspend { f.write_str("\nNothing blocks a suspend.") } else { Ok(()) }
    }
}

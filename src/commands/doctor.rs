//! `gpunap doctor`.

use gpunap_control::Result;
use gpunap_control::health::{self, Diagnosis, Finding, Verdict};

use crate::host::{Target, host};
use crate::output::Format;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap doctor         this machine
  gpunap doctor 4242    also that job

It fails if something blocks a suspend. Warnings are about speed, snapshots, and what a suspend leaves on the GPU.")]
pub struct Args {
    /// A job to check as well: this process and all below it
    #[arg(value_name = "PID|NAME", value_parser = super::target)]
    job: Option<Target>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let pid = match args.job.as_ref().map(Target::pid).transpose() {
        Ok(pid) => pid,
        Err(failure) => return args.format.show(Err::<&str, _>(failure)),
    };
    // SAFETY: this is the only thread.
    let mut diagnosis = unsafe { health::diagnose(&host(), pid) };
    let failure = diagnosis.failure.take();
    args.format.show_as(Ok(diagnosis), text)?;
    failure.map_or(Ok(()), Err)
}

fn text(diagnosis: &Diagnosis) -> String {
    let line = |Finding { name, verdict, detail }: &Finding| {
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Blocks => "BLOCKS",
        };
        format!("{verdict:8} {name:17} {detail}")
    };
    let summary = diagnosis.can_suspend.then(|| "Nothing blocks a suspend.".into());
    diagnosis.checks.iter().map(line).chain(summary).collect::<Vec<_>>().join("\n")
}

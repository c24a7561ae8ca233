//! `--slurm`, and the two commands behind every operation on several nodes.

use std::time::Duration;

use gpunap_control::cluster::slurm::{self, SlurmJob};
use gpunap_control::cluster::{self, Options, Refusal, Survey, Verb};
use gpunap_control::{Failure, Result};
use gpunap_protocol::units;
use serde_json::json;

use crate::host::host;
use crate::output::{self, Format};

/// A Slurm job in place of a pid.
#[derive(clap::Args)]
pub struct SlurmArgs {
    /// The tasks of this Slurm job, on all its nodes
    #[arg(long, value_name = "JOBID", conflicts_with = "job", value_parser = slurm::job_id)]
    slurm: Option<String>,
    /// With --slurm: how long the command and a node wait for a word from each other [default: 10s]
    #[arg(long, value_name = "DURATION", requires = "slurm", conflicts_with = "job", value_parser = lease)]
    lease: Option<Duration>,
}

fn lease(text: &str) -> std::result::Result<Duration, String> {
    units::duration(text).and_then(cluster::check_lease)
}

impl SlurmArgs {
    pub fn is_given(&self) -> bool {
        self.slurm.is_some()
    }

    fn find(&self) -> Result<SlurmJob> {
        SlurmJob::find(&host(), self.slurm.as_deref().unwrap_or_default())
    }

    fn with_lease(&self, options: Options) -> Options {
        Options { lease: self.lease.unwrap_or(options.lease), ..options }
    }

    /// Suspends or resumes the job, and prints the outcome.
    pub fn operate(
        &self,
        verb: Verb,
        options: Options,
        format: Format,
        advise: impl Fn(Failure) -> Failure,
    ) -> Result<()> {
        match self.find().map_err(Refusal::from).and_then(|job| job.operate(verb, self.with_lease(options))) {
            Ok(done) => format.show(Ok(done)),
            Err(Refusal { failure, nodes }) => {
                let refusal = Refusal { failure: advise(failure), nodes };
                if format.json {
                    output::line(json!({ "error": refusal }));
                }
                Err(refusal.failure)
            }
        }
    }

    pub fn survey(&self) -> Result<Survey> {
        self.find()?.survey(self.with_lease(Options::default()))
    }
}

#[derive(clap::Args)]
pub struct AgentArgs {
    /// What the coordinator calls this node
    #[arg(long, allow_hyphen_values = true)]
    node: String,
}

/// `gpunap agent`.
pub fn agent(args: AgentArgs) -> Result<()> {
    cluster::serve(&host(), &args.node, std::io::stdin(), std::io::stdout())
}

/// `gpunap coordinate`.
pub fn coordinate() -> Result<()> {
    cluster::coordinate(std::io::stdin(), std::io::stdout())
}

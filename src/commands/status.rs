//! `gpunap status`.

use std::fmt;

use gpunap_control::cluster::Survey;
use gpunap_control::status::{self, Overview, Process};
use gpunap_os::process;
use gpunap_protocol::job::State;
use gpunap_protocol::{Bytes, Result};

use super::cluster::SlurmArgs;
use crate::host::{Target, host, job, names};
use crate::output::Format;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap status
  gpunap status 4242 --json
  gpunap status --slurm 1234
  gpunap status --prometheus > gpunap.tmp && mv gpunap.tmp gpunap.prom")]
pub struct Args {
    /// The job: this process and all below it [default: every job that you may see]
    #[arg(value_name = "PID|NAME", value_parser = super::target)]
    job: Option<Target>,
    #[command(flatten)]
    slurm: SlurmArgs,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "slurm"])]
    prometheus: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    if args.slurm.is_given() {
        return args.format.show_as(args.slurm.survey(), by_node);
    }
    let overview = args.job.as_ref().map_or_else(|| Ok(status::everyone(&*host())), |it| job(it)?.status()).map(named);
    if args.prometheus {
        let Overview { processes, silent, unreachable, keepers, .. } = overview?;
        let processes = processes.iter().map(|row| (row.pid, row.name.as_str(), &row.status));
        return args.format.show(Ok(super::prometheus::text(processes, silent.len() + unreachable.len(), &keepers)));
    }
    args.format.show_as(overview, |overview| Table(overview).to_string())
}

fn by_node(survey: &Survey) -> String {
    let table = |(node, overview)| format!("Node {node}:\n{}\n\n", Table(overview));
    let silent = survey.silent.iter().map(|(node, why)| format!("Node {node} cannot be asked: {why}.\n\n"));
    let state = match &*survey.state {
        "mixed" => "Its processes are in different states; `gpunap resume --slurm` lets all run".into(),
        "unknown" => "The job's state is unknown".into(),
        state => format!("The job is {state}"),
    };
    survey.nodes.iter().map(table).chain(silent).chain([state + "."]).collect()
}

fn named(mut overview: Overview) -> Overview {
    let mut found = names().map(|names| names.of(overview.processes.iter().map(|it| it.pid))).unwrap_or_default();
    overview.processes.iter_mut().for_each(|process| process.job = found.remove(&process.pid));
    overview
}

struct Table<'a>(&'a Overview);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Overview { processes, silent, unreachable, keepers, .. } = self.0;
        if processes.is_empty() && silent.is_empty() && unreachable.is_empty() {
            return f.write_str("No process uses CUDA under gpunap. Start one with `gpunap run -- COMMAND`.");
        }
        write!(
            f,
            "{:>8}  {:15}  {:15}  {:>10}  {:>15}  {:>14}  {:>16}",
            "PID", "NAME", "STATE", "TRACKED", "PREDICTED DIRTY", "LEFT TO DRIVER", "HOST MEMORY HELD"
        )?;
        if processes.iter().any(|process| process.job.is_some()) {
            f.write_str("  JOB")?;
        }
        for Process { pid, name, job, status } in processes {
            let state = match status.progress_bytes {
                0 => status.state.to_string(),
                done => format!("{} {}%", status.state, (done * 100 / status.tracked_bytes.max(1)).min(100)),
            };
            let [tracked, driver, host] = [status.tracked_bytes, status.driver_bytes, status.host_bytes].map(Bytes);
            let dirty = status.dirty.predicted_bytes.map_or("-".into(), |bytes| Bytes(bytes).to_string());
            write!(f, "\n{pid:>8}  {name:15}  {state:15}  {tracked:>10}  {dirty:>15}  {driver:>14}  {host:>16}")?;
            job.iter().try_for_each(|job| write!(f, "  {job}"))?;
        }
        for (pids, state) in [(silent, "not answering"), (unreachable, "in another network namespace")] {
            pids.iter().try_for_each(|&pid| write!(f, "\n{pid:>8}  {:15}  {state}", process::name(pid)))?;
        }
        for Process { pid, status, .. } in processes {
            if status.state == State::Locked {
                write!(
                    f,
                    "\nProcess {pid} is held by cuda-checkpoint, whose actions restore and unlock bring it back."
                )?;
            }
            for (bytes, place) in
                [(status.shared_bytes, "in host memory that others hold"), (status.disk_bytes, "on disk")]
            {
                if bytes > 0 {
                    write!(f, "\nProcess {pid} has {} {place}.", Bytes(bytes))?;
                }
            }
            if status.context_stays {
                write!(f, "\nProcess {pid} has given up its buffers, and keeps its context on the GPU.")?;
            }
            match &status.stalled {
                Some(cause) if status.state == State::Failed => write!(f, "\nProcess {pid} is lost: {cause}.")?,
                Some(cause) => write!(f, "\nProcess {pid} keeps trying to load its buffers: {cause}.")?,
                None if status.driver.version != 0 => write!(f, "\nProcess {pid} {}.", status.dirty)?,
                None => {}
            }
            if status.dirty.missed_bytes > 0 {
                let missed = Bytes(status.dirty.missed_bytes);
                write!(f, "\nIn process {pid}, fingerprints have found {missed} that predictions missed.")?;
            }
            let so =
                if status.suspend_blocker.is_some() { "cannot be suspended" } else { "cannot give up its context" };
            status.blockers.iter().try_for_each(|blocker| write!(f, "\nProcess {pid} {so}: {blocker}."))?;
        }
        for keeper in keepers {
            let (gpu, budget) = (Bytes(keeper.gpu_bytes), Bytes(keeper.budget_bytes));
            let doing = if keeper.preparing { "is preparing" } else { "prepares" };
            write!(
                f,
                "\nKeeper {} holds {gpu} of GPU memory, and {doing} up to {budget} of host memory ahead.",
                keeper.pid
            )?;
        }
        Ok(())
    }
}

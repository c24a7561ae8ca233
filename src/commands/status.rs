//! `gpunap status`.

use std::fmt;

use gpunap_protocol::job::{State, Status};
use gpunap_protocol::{Bytes, Kind, Result, keeper, socket};
use serde::Serialize;

use crate::job::{Job, Member};
use crate::output::Format;
use crate::process;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap status
  gpunap status 4242 --json
  gpunap status --prometheus > gpunap.tmp && mv gpunap.tmp gpunap.prom")]
pub struct Args {
    /// The job: this process and all below it [default: every job that you may see]
    #[arg(value_parser = super::pid)]
    pid: Option<u32>,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Row {
    pid: u32,
    name: String,
    #[serde(flatten)]
    status: Status,
}

#[derive(Serialize)]
struct Overview {
    processes: Vec<Row>,
    /// Processes that do not answer.
    silent: Vec<u32>,
    /// The first of `keepers`. One job seldom has more.
    keeper: Option<keeper::Status>,
    keepers: Vec<keeper::Status>,
}

pub fn run(args: Args) -> Result<()> {
    let overview = match args.pid {
        Some(pid) => Job::find(pid).map(|job| overview(job.members, Vec::new())),
        None => Ok(everyone()),
    };
    if args.prometheus {
        let Overview { processes, silent, keepers, .. } = overview?;
        let processes = processes.iter().map(|row| (row.pid, row.name.as_str(), &row.status));
        return args.format.show(Ok(super::prometheus::text(processes, silent.len(), &keepers)));
    }
    args.format.show(overview)
}

fn everyone() -> Overview {
    let names = socket::job_names();
    let visible = |&pid: &u32| socket::user() == 0 || process::user(pid) == Some(socket::user());
    let (mut members, mut silent) = (Vec::new(), Vec::new());
    for pid in process::all().into_iter().filter(visible) {
        match Member::find(pid, &names) {
            Some(Ok(member)) => members.push(member),
            Some(Err(failure)) => {
                silent.extend((failure.kind == Kind::Timeout).then_some(pid));
                crate::output::note(failure);
            }
            None => {}
        }
    }
    overview(members, silent)
}

fn overview(members: Vec<Member>, silent: Vec<u32>) -> Overview {
    let mut keepers: Vec<keeper::Status> = Vec::new();
    let mut row = |member: Member| {
        let keeper = member.keeper_status();
        let kept = keeper
            .iter()
            .flat_map(|keeper| &keeper.host_bytes)
            .filter(|(pid, _)| *pid == member.pid)
            .map(|(_, bytes)| bytes);
        // The keeper knows best what it holds: it prepares and trims in the background.
        let host_bytes =
            kept.copied().reduce(|a, b| a + b).filter(|&bytes| bytes > 0).unwrap_or(member.status.host_bytes);
        keepers.extend(keeper.filter(|keeper| keepers.iter().all(|known| known.pid != keeper.pid)));
        Row { pid: member.pid, name: process::name(member.pid), status: Status { host_bytes, ..member.status } }
    };
    let processes = members.into_iter().map(&mut row).collect();
    Overview { processes, silent, keeper: keepers.first().cloned(), keepers }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.processes.is_empty() && self.silent.is_empty() {
            return f.write_str("No process uses CUDA under gpunap. Start one with `gpunap run -- COMMAND`.");
        }
        write!(
            f,
            "{:>8}  {:15}  {:15}  {:>10}  {:>15}  {:>14}  {:>16}",
            "PID", "NAME", "STATE", "TRACKED", "PREDICTED DIRTY", "LEFT TO DRIVER", "HOST MEMORY HELD"
        )?;
        for Row { pid, name, status } in &self.processes {
            let state = match status.progress_bytes {
                0 => status.state.to_string(),
                done => format!("{} {}%", status.state, (done * 100 / status.tracked_bytes.max(1)).min(100)),
            };
            let [tracked, driver, host] = [status.tracked_bytes, status.driver_bytes, status.host_bytes].map(Bytes);
            let dirty = status.dirty.predicted_bytes.map_or("-".into(), |bytes| Bytes(bytes).to_string());
            write!(f, "\n{pid:>8}  {name:15}  {state:15}  {tracked:>10}  {dirty:>15}  {driver:>14}  {host:>16}")?;
        }
        self.silent.iter().try_for_each(|&pid| write!(f, "\n{pid:>8}  {:15}  not answering", process::name(pid)))?;
        for Row { pid, status, .. } in &self.processes {
            if status.state == State::Locked {
                write!(
                    f,
                    "\nProcess {pid} is held by cuda-checkpoint, whose actions restore and unlock bring it back."
                )?;
            }
            if status.context_stays {
                write!(f, "\nProcess {pid} has given up its buffers, and keeps its context on the GPU.")?;
            }
            if let Some(cause) = &status.stalled {
                write!(f, "\nProcess {pid} keeps trying to load its buffers: {cause}.")?;
            }
            if status.dirty.missed_bytes > 0 {
                let missed = Bytes(status.dirty.missed_bytes);
                write!(f, "\nIn process {pid}, fingerprints have found {missed} that predictions missed.")?;
            }
            status
                .blockers
                .iter()
                .try_for_each(|blocker| write!(f, "\nProcess {pid} cannot be suspended: {blocker}."))?;
        }
        for keeper in &self.keepers {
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

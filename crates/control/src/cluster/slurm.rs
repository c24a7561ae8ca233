//! Slurm as the carrier: it knows a job's nodes and processes, and `srun` starts the agents and moves their lines.

use std::collections::BTreeMap;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Kind, Result, socket};
use rustix::process::Signal;

use super::coordinator;
use super::message::{self, Answer};
use super::outcome::{Done, Refusal, Survey};
use super::part::retry;
pub use super::plan::job_id;
use super::plan::{Options, Plan, Roots, Verb};
use crate::host::{self, Host, Printed};

/// Runs the agent. It says at once that it has reached its node, and if the agent ends, which `srun` only tells people.
const TASK: &str = r#"printf '\n{"node":"%s","reached":null}\n' "$SLURMD_NODENAME"
"$0" agent --node "$SLURMD_NODENAME"
printf '\n{"node":"%s","lost":"its agent has ended with status %s"}\n' "$SLURMD_NODENAME" $?"#;
/// The variables that say how to reach the cluster. Slurm's others describe the caller's own job, or its wishes.
const KEPT: [&str; 4] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET"];
/// How long `srun` may take to end after its agents have been told to.
const ENDING: Duration = Duration::from_secs(3);
/// How long Slurm's other commands may take.
const ANSWER: Duration = Duration::from_secs(60);
/// How often a job's processes are asked for. `scontrol` fails if any of its steps ends meanwhile.
const LISTINGS: usize = 20;

/// A job that Slurm runs.
pub struct SlurmJob {
    host: Arc<dyn Host>,
    id: String,
    nodes: Vec<String>,
}

impl SlurmJob {
    /// The running job with this id, if it is this user's.
    pub fn find(host: &Arc<dyn Host>, id: &str) -> Result<Self> {
        let absent = || Kind::NoJob.because(format_args!("Slurm has no job {id}; `squeue --me` lists yours"));
        let listed = ask("squeue", &["--noheader", "--states=all", "--format=%A %T %U %N", &format!("--jobs={id}")]);
        let listed = listed.map_err(|it| if it.message.contains("Invalid job id") { absent() } else { it })?;
        let rows: Vec<Vec<&str>> = listed.lines().map(|line| line.split_whitespace().collect()).collect();
        let refusal = |kind: Kind, reason: &str| Err(kind.because(format_args!("Slurm job {id} {reason}")));
        match &rows.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
            [] => Err(absent()),
            [[_, _, user, ..]] if socket::user() != 0 && user.parse() != Ok(socket::user()) => {
                refusal(Kind::NoJob, "belongs to another user; run this as that user")
            }
            [[id, "RUNNING", _, nodes]] => {
                let nodes = ask("scontrol", &["show", "hostnames", nodes])?.lines().map(String::from).collect();
                Ok(Self { host: host.clone(), id: (*id).into(), nodes })
            }
            [[_, state, ..]] => refusal(Kind::WrongState, &format!("is {}, and not running", state.to_lowercase())),
            _ => refusal(
                Kind::Unsupported,
                "has several parts; of an array, name one task, and a heterogeneous job is not supported",
            ),
        }
    }

    /// Suspends or resumes all its tasks.
    pub fn operate(&self, verb: Verb, options: Options) -> std::result::Result<Done, Refusal> {
        self.carry(verb, options, coordinator::operate)
    }

    /// The state of all its tasks.
    pub fn survey(&self, options: Options) -> Result<Survey> {
        let survey = |plan: &Plan, orders: &mut dyn Write, answers| Ok(coordinator::survey(plan, orders, answers)?);
        self.carry(Verb::Status, options, survey).map_err(|refusal| refusal.failure)
    }

    fn carry<T>(
        &self,
        verb: Verb,
        options: Options,
        coordinate: impl FnOnce(&Plan, &mut dyn Write, Receiver<Answer>) -> std::result::Result<T, Refusal>,
    ) -> std::result::Result<T, Refusal> {
        let nodes = self.nodes.iter().map(|node| (node.clone(), Roots::default())).collect();
        let plan = Plan { verb, nodes, slurm: Some(self.id.clone()), options };
        let Srun { mut child, mut orders, lines, complaints } = self.start()?;
        let ((sender, answers), (alive, ended)) = (mpsc::channel(), mpsc::channel::<()>());
        std::thread::spawn(move || {
            // To the very end, so that `srun` never waits for a reader.
            join(message::lines(lines)).for_each(|answer| _ = sender.send(answer));
            drop(alive);
        });
        let outcome = coordinate(&plan, &mut orders, answers);
        drop(orders);
        if ended.recv_timeout(ENDING) == Err(mpsc::RecvTimeoutError::Timeout) {
            // Slurm kills the agents that are left, and their processes then go back by themselves.
            ProcessId::of(child.id()).map(|srun| srun.signal(Signal::TERM));
        }
        // A node that is down keeps `srun` waiting.
        std::thread::spawn(move || child.wait());
        outcome.map_err(|Refusal { failure, nodes }| match first_error(complaints) {
            Some(line) if !nodes.is_empty() || verb == Verb::Status => {
                Refusal { failure: failure.and(format_args!("Slurm says: {line}")), nodes }
            }
            _ => Refusal { failure, nodes },
        })
    }

    /// Starts one agent on each node, beside the job's own steps.
    fn start(&self) -> Result<Srun> {
        let ((input, orders), (lines, output)) = (std::io::pipe()?, std::io::pipe()?);
        let complaints =
            rustix::fs::memfd_create("srun", rustix::fs::MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
        let (complaints, count) = (std::fs::File::from(complaints), self.nodes.len());
        let mut srun = command("srun");
        srun.args([format!("--jobid={}", self.id), format!("--nodes={count}"), format!("--ntasks={count}")]);
        srun.args(["--ntasks-per-node=1", "--overlap", "--cpu-bind=none", "--mpi=none", "--job-name=gpunap"]);
        // One agent's end must not end the others, which have to undo.
        srun.args(["--kill-on-bad-exit=0", "--wait=0", "--no-kill"]);
        srun.args(["--quiet", "--label", "--input=all", "--chdir=/", "/bin/sh", "-c", TASK]).arg(self.host.command()?);
        // Out of reach of a Ctrl-C, so that it passes on the end of the orders.
        srun.process_group(0).stdin(input).stdout(output).stderr(complaints.try_clone()?);
        Ok(Srun { child: srun.spawn().map_err(|error| cannot_run("srun", error))?, orders, lines, complaints })
    }
}

struct Srun {
    child: Child,
    orders: std::io::PipeWriter,
    lines: std::io::PipeReader,
    complaints: std::fs::File,
}

/// `srun` also warns of things that are beside the point.
fn first_error(mut file: impl Read + Seek) -> Option<String> {
    file.rewind().ok()?;
    let mut lines = message::lines(file).map(|line| String::from_utf8_lossy(&line).into_owned());
    lines.find(|line| !line.starts_with("srun: ") || line.contains("error") || line.contains("fatal"))
}

/// The answers in lines that `srun` has labelled with their task. It cuts long lines, and mixes the tasks' pieces.
fn join(lines: impl Iterator<Item = Vec<u8>>) -> impl Iterator<Item = Answer> {
    let mut begun: BTreeMap<Vec<u8>, Vec<u8>> = BTreeMap::new();
    lines.filter_map(move |line| {
        let colon = line.iter().position(|&byte| byte == b':')?;
        let (so_far, piece) = (begun.entry(line[..colon].into()).or_default(), line.get(colon + 2..)?);
        so_far.extend(piece);
        let whole = serde_json::from_slice(piece).or_else(|_| serde_json::from_slice(so_far));
        if !whole.as_ref().is_err_and(serde_json::Error::is_eof) {
            so_far.clear();
        }
        whole.ok()
    })
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if ["SLURM_", "SRUN_", "SQUEUE_"].iter().any(|prefix| name.starts_with(prefix)) && !KEPT.contains(&&*name) {
            command.env_remove(name);
        }
    }
    command.env_remove("LD_PRELOAD");
    command
}

fn cannot_run(program: &str, error: std::io::Error) -> gpunap_protocol::Failure {
    let kind = if error.kind() == std::io::ErrorKind::TimedOut { Kind::Timeout } else { Kind::Unsupported };
    kind.because(format_args!("cannot run Slurm's {program}: {error}"))
}

/// What one of Slurm's commands prints.
fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let Printed { output, complaint, has_succeeded } =
        host::run(command(program).args(arguments), ANSWER).map_err(|error| cannot_run(program, error))?;
    match has_succeeded {
        true => Ok(output),
        false => {
            Err(Kind::Failed
                .because(format_args!("{program}: {}", complaint.lines().last().unwrap_or("it has failed"))))
        }
    }
}

/// This user's processes in all of a job's steps on this node.
pub(super) fn pids(job: &str, node: &str) -> Result<Vec<u32>> {
    let listed = retry(LISTINGS, Kind::Failed, || ask("scontrol", &["listpids", job, node]))?;
    let pids = listed.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok());
    Ok(pids.filter(|&pid| socket::user() == 0 || process::user(pid) == Some(socket::user())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbers_are_ids() {
        assert_eq!([" 12", "12_3"].map(|id| job_id(id).unwrap()), ["12", "12_3"]);
        for text in ["", "-1", "+1", "1,2", "1_", "1_2_3", "1.0", "1+0", "99999999999", "train"] {
            assert!(job_id(text).is_err(), "{text}");
        }
    }

    #[test]
    fn pieces_are_joined_task_by_task_wherever_they_were_cut() {
        let long = r#"{"node":"ü: b","done":[-1.5e3,true,null,"  \n"]}"#.as_bytes();
        for cut in 0..long.len() {
            let lines = [
                [b" 0: ", &long[..cut]].concat(),
                br#"10: {"node":"killed","do"#.into(),
                br#" 1: a greeting"#.into(),
                br#" 1: {"node":"a","done":null}"#.into(),
                br#"10: {"node":"killed","lost":"why"}"#.into(),
                [b" 0: ", &long[cut..]].concat(),
            ];
            let nodes: Vec<_> = join(lines.into_iter()).map(|answer| answer.node).collect();
            assert_eq!(nodes, ["a", "killed", "ü: b"], "cut at {cut}");
        }
    }
}

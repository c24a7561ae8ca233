//! The `gpunap` command.

mod commands;
mod dropin;
mod host;
mod libraries;
mod log;
mod output;
mod progress;
mod start_report;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use gpunap_protocol::{Kind, Result};

use commands::{completions, inspect, lib_path, restore, resume, run, status, suspend, switch, upload, verify};

/// Checkpoint and restore for unmodified CUDA programs, at PCIe speed.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  gpunap run -- python serve.py &    start a job
  gpunap suspend $!                  free its GPU
  gpunap resume $!                   bring it back
  gpunap demo                        try all that on a built-in workload"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log the steps on standard error; repeat it for more. GPUNAP_LOG chooses by module
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program under gpunap
    Run(run::Args),
    /// Move a job's GPU state to the host and free the GPU
    Suspend(suspend::Args),
    /// Bring a suspended job back to the GPU
    Resume(resume::Args),
    /// Hand the GPU from one job to another
    Switch(switch::Args),
    /// Put one endpoint in front of many model servers, and wake each for its requests
    Serve(commands::serve::Args),
    /// Save a whole job to a folder while it keeps running
    Snapshot(commands::snapshot::Args),
    /// Bring a job back from a snapshot, and wait for it
    Restore(restore::Args),
    /// List the snapshots in a folder
    Inspect(inspect::Args),
    /// Check every byte of the snapshots in a folder
    Verify(verify::Args),
    /// Send an s3:// store the snapshots that could not be uploaded when they were taken
    Upload(upload::Args),
    /// Show a job's state and memory, or every job's
    Status(status::Args),
    /// Check this machine, and what would block a job's suspend
    Doctor(commands::doctor::Args),
    /// Show which kernels of a job dirty how much, or what one launch from a file writes
    Explain(commands::explain::Args),
    /// Show what gpunap has done inside a job's processes, and where its keeper logs
    Log(commands::log::Args),
    /// Print the path of the library to preload
    LibPath(lib_path::Args),
    /// Control the helper process that copies for jobs
    #[command(subcommand)]
    Keeper(commands::keeper::Command),
    /// Suspend, resume and verify a built-in workload
    #[command(after_help = "Examples:\n  gpunap demo\n  gpunap demo --sim    without a GPU")]
    Demo(gpunap_bench::DemoArgs),
    /// Time gpunap beside cuda-checkpoint and the bare link
    #[command(after_help = "Examples:\n  gpunap bench --list\n  gpunap bench --size 8G --json results.json")]
    Bench(gpunap_bench::BenchArgs),
    /// Print a script that has a shell complete gpunap's commands and options
    Completions(completions::Args),
    #[command(hide = true)]
    Workload(gpunap_bench::WorkloadArgs),
    #[command(hide = true)]
    Agent(commands::cluster::AgentArgs),
    #[command(hide = true)]
    Coordinate,
    #[command(hide = true)]
    WatchRestore,
    #[command(hide = true)]
    HoldNetwork,
    #[command(hide = true)]
    FreeMemory {
        gpu: String,
        #[arg(long)]
        sim: bool,
    },
}

impl Command {
    /// Whether its output is all that it does.
    fn only_reports(&self) -> bool {
        use Command::{Completions, Doctor, Explain, Inspect, LibPath, Log, Status, Verify};
        matches!(
            self,
            Inspect(_) | Verify(_) | Status(_) | Doctor(_) | Explain(_) | Log(_) | LibPath(_) | Completions(_)
        )
    }

    fn run(self) -> Result<()> {
        let failed = |message| Kind::Failed.because(message);
        match self {
            Self::Run(args) => run::run(args),
            Self::Suspend(args) => suspend::run(args),
            Self::Resume(args) => resume::run(args),
            Self::Switch(args) => switch::run(args),
            Self::Serve(args) => commands::serve::run(args),
            Self::Snapshot(args) => commands::snapshot::run(args),
            Self::Restore(args) => restore::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Verify(args) => verify::run(args),
            Self::Upload(args) => upload::run(args),
            Self::Status(args) => status::run(args),
            Self::Doctor(args) => commands::doctor::run(args),
            Self::Explain(args) => commands::explain::run(args),
            Self::Log(args) => commands::log::run(args),
            Self::LibPath(args) => lib_path::run(args),
            Self::Keeper(command) => commands::keeper::run(command),
            Self::Demo(args) => gpunap_bench::demo(args).map_err(failed),
            Self::Bench(args) => gpunap_bench::bench(args).map_err(failed),
            Self::Completions(args) => completions::run(args, &Cli::command()),
            Self::Workload(args) => gpunap_bench::workload(args).map_err(failed),
            Self::Agent(args) => commands::cluster::agent(args),
            Self::Coordinate => commands::cluster::coordinate(),
            Self::WatchRestore => gpunap_control::snapshot::watchdog::serve(),
            Self::HoldNetwork => gpunap_control::network::serve(),
            Self::FreeMemory { gpu, sim } => {
                output::line(serde_json::json!(gpunap_control::room::measure(&*host::host(), &gpu, sim)));
                Ok(())
            }
        }
    }
}

fn main() -> ExitCode {
    if dropin::is_wanted() {
        // Its callers read standard error, so a setting that cannot be used is not mentioned there.
        let _ = log::to_stderr(0);
        return dropin::main();
    }
    // SAFETY: this is the only thread, and it has opened nothing yet.
    unsafe { start_report::listen() };
    let Cli { command, verbose } = Cli::try_parse().inspect_err(start_report::misused).unwrap_or_else(|it| it.exit());
    // The keeper has a file for its log.
    let is_keeper = matches!(command, Command::Keeper(commands::keeper::Command::Serve { .. }));
    let only_reports = command.only_reports();
    let logging = if is_keeper { Ok(()) } else { log::to_stderr(verbose) };
    match logging.and_then(|()| command.run()).and_then(|()| if only_reports { output::is_whole() } else { Ok(()) }) {
        Ok(()) => {
            start_report::started();
            ExitCode::SUCCESS
        }
        Err(failure) => {
            output::note(&failure);
            start_report::failed(&failure);
            ExitCode::from(output::exit_code(failure.kind))
        }
    }
}

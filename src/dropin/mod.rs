//! The command as a stand-in for NVIDIA's `cuda-checkpoint`. Its callers parse what it prints, so that is the same.

mod options;
mod refusal;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use gpunap_control::steps::{Outcome, Target};
use gpunap_control::{Failure, Kind};
use gpunap_driver::ProcessState;

use crate::host::host;
use crate::output;
use options::{Action, Operation, Options};

/// Whether the command was started under the name `cuda-checkpoint`.
pub fn is_wanted() -> bool {
    std::env::args_os().next().is_some_and(|path| Path::new(&path).file_name() == Some("cuda-checkpoint".as_ref()))
}

/// Does what the arguments ask. It leaves no child: CRIU reads its output until every writer has gone.
pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if let Some((_, program)) = words.split_first().filter(|(first, _)| *first == "--launch-job" || *first == "-j") {
        output::note(launch_job(program));
        return ExitCode::FAILURE;
    }
    let complaint = match Options::parse(words.iter().map(|word| word.to_string_lossy().into_owned())) {
        Ok(None) => {
            output::line(options::HELP);
            return ExitCode::SUCCESS;
        }
        Ok(Some(options)) => match run(&options) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(refusal) => {
                let (pid, error) = (options.pid, refusal::text(&refusal));
                let line = match options.operation {
                    Operation::GetState => format!("Error getting process state for process ID {pid}: \"{error}\""),
                    Operation::GetRestoreTid => format!("Could not find restore thread for process ID {pid}"),
                    Operation::Toggle => format!("Error toggling CUDA in process ID {pid}: \"{error}\""),
                    Operation::Action(action) => {
                        format!("Could not {} on process ID {pid}: \"{error}\"", action.name())
                    }
                };
                refusal::reason(&refusal).iter().fold(line, |line, reason| format!("{line}\ngpunap: {reason}"))
            }
        },
        Err(mistake) => format!("{mistake}; see `cuda-checkpoint --help`"),
    };
    let _ = std::io::stderr().write_all(format!("{complaint}\n").as_bytes());
    ExitCode::FAILURE
}

/// Becomes the program, under gpunap, which then knows what its processes share. Returns only a failure.
fn launch_job(program: &[OsString]) -> Failure {
    let program = program.strip_prefix(&["--".into()]).unwrap_or(program);
    let error = match host().command() {
        Ok(_) if program.is_empty() => return Kind::Failed.because("--launch-job needs a program"),
        Ok(gpunap) => Command::new(gpunap).arg0("gpunap").args(["run", "--no-keeper", "--"]).args(program).exec(),
        Err(failure) => return failure,
    };
    error.into()
}

fn run(options: &Options) -> Outcome<()> {
    let target = Target::find(&host(), options.pid)?;
    match options.operation {
        Operation::GetState => output::line(match target.state()? {
            ProcessState::Running => "running",
            ProcessState::Locked | ProcessState::Checkpointing => "locked",
            ProcessState::Checkpointed | ProcessState::Restoring => "checkpointed",
            ProcessState::Failed => "failed",
        }),
        Operation::GetRestoreTid => output::line(target.restore_thread()?),
        Operation::Toggle => target.toggle(options.timeout, &options.device_map)?,
        Operation::Action(Action::Lock) => target.lock(options.timeout)?,
        Operation::Action(Action::Checkpoint) => target.checkpoint()?,
        Operation::Action(Action::Restore) => target.restore(&options.device_map)?,
        Operation::Action(Action::Unlock) => target.unlock()?,
    }
    Ok(())
}

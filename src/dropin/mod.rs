//! The command as a stand-in for NVIDIA's `cuda-checkpoint`. Its callers parse what it prints, so that is the same.

mod options;
mod refusal;
mod target;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use gpunap_driver::ProcessState;

use crate::output;
use options::{Action, Operation, Options};
use refusal::Outcome;
use target::Target;

/// Whether the command was started under the name `cuda-checkpoint`.
pub fn is_wanted() -> bool {
    std::env::args_os().next().is_some_and(|path| Path::new(&path).file_name() == Some("cuda-checkpoint".as_ref()))
}

/// Does what the arguments ask. It starts no child: CRIU reads its output until every writer has gone.
pub fn main() -> ExitCode {
    let complaint = match Options::parse(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned())) {
        Ok(None) => {
            output::line(options::HELP);
            return ExitCode::SUCCESS;
        }
        Ok(Some(options)) => match run(&options) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(refusal) => {
                let (pid, error) = (options.pid, refusal.text());
                let line = match options.operation {
                    Operation::GetState => format!("Error getting process state for process ID {pid}: \"{error}\""),
                    Operation::GetRestoreTid => format!("Could not find restore thread for process ID {pid}"),
                    Operation::Toggle => format!("Error toggling CUDA in process ID {pid}: \"{error}\""),
                    Operation::Action(action) => {
                        format!("Could not {} on process ID {pid}: \"{error}\"", action.name())
                    }
                };
                refusal.reason.iter().fold(line, |line, reason| format!("{line}\ngpunap: {reason}"))
            }
        },
        Err(mistake) => format!("{mistake}; see `cuda-checkpoint --help`"),
    };
    let _ = std::io::stderr().write_all(format!("{complaint}\n").as_bytes());
    ExitCode::FAILURE
}

fn run(options: &Options) -> Outcome<()> {
    let target = Target::find(options.pid)?;
    match options.operation {
        Operation::GetState => output::line(match target.state()? {
            ProcessState::Running => "running",
            ProcessState::Locked => "locked",
            ProcessState::Checkpointed => "checkpointed",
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

//! What the library needs from the program that uses it.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use gpunap_protocol::job::Driver;
use gpunap_protocol::{Kind, Result};

/// Gives the bytes that a step has moved, and how many it will if that is known.
pub type Measure = Box<dyn Fn() -> (u64, Option<u64>) + Send>;

/// An installation of gpunap, and a way to reach the user.
pub trait Host: Send + Sync {
    /// The `gpunap` command, which also runs as the keeper and as short-lived helpers.
    fn command(&self) -> Result<PathBuf>;

    /// The path of that command's `libgpunap.so`.
    fn preload(&self) -> Result<PathBuf>;

    /// The path of its simulated driver.
    fn simulator(&self) -> Result<PathBuf>;

    /// Tells the user something that is no failure.
    fn note(&self, text: &dyn std::fmt::Display) {
        tracing::warn!("{text}");
    }

    /// Learns that the job runs, which this process has started or restored and now waits for.
    fn started(&self) {}

    /// Shows how far a step is that may take long, until the result is dropped.
    fn progress(&self, _doing: &'static str, _measure: Measure) -> Box<dyn Send> {
        Box::new(())
    }
}

/// The host of a program other than `gpunap` itself. Its notes are logged.
pub struct Installed(PathBuf);

impl Installed {
    /// Uses the command at this path, or with this name on `PATH`.
    pub fn at(command: impl Into<PathBuf>) -> Arc<dyn Host> {
        Arc::new(Self(command.into()))
    }
}

impl Host for Installed {
    fn command(&self) -> Result<PathBuf> {
        Ok(self.0.clone())
    }

    fn preload(&self) -> Result<PathBuf> {
        output(Command::new(&self.0).arg("lib-path")).map(PathBuf::from)
    }

    fn simulator(&self) -> Result<PathBuf> {
        output(Command::new(&self.0).args(["lib-path", "--sim"])).map(PathBuf::from)
    }
}

/// The command, set to see the GPUs that a job with this driver sees.
pub(crate) fn command_for(host: &dyn Host, driver: &Driver) -> Result<Command> {
    let mut command = Command::new(host.command()?);
    command.env_remove("LD_PRELOAD");
    Driver::own_environment().into_iter().for_each(|(name, _)| _ = command.env_remove(name));
    command.envs(driver.environment.iter().filter(|(name, _)| Driver::reads(name)).cloned());
    Ok(command)
}

/// Runs the command, and returns the line that it prints.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let failed = |cause: &dyn std::fmt::Display| Kind::Failed.because(format_args!("cannot run {program}: {cause}"));
    let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = started.map_err(|error| failed(&error))?;
    let line = child.stdout.take().map_or(Ok(String::new()), std::io::read_to_string)?;
    let complaint = child.stderr.take().map_or(Ok(String::new()), std::io::read_to_string)?;
    // Waiting fails where SIGCHLD is ignored, so the output has to tell.
    let _ = child.wait();
    if line.is_empty() { Err(failed(&complaint.trim())) } else { Ok(line.trim_end().into()) }
}

//! What the library needs from the program that uses it.

use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpunap_os::descriptors::is_readable;
use gpunap_protocol::job::Driver;
use gpunap_protocol::{Kind, Result};

/// How long a helper may take. The first context on an idle machine can take tens of seconds.
const HELPER: Duration = Duration::from_secs(120);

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
    let Printed { output, complaint, .. } = run(command, HELPER).map_err(|error| failed(&error))?;
    // The status is not known where SIGCHLD is ignored, so the output has to tell.
    if output.is_empty() { Err(failed(&complaint.trim())) } else { Ok(output.trim_end().into()) }
}

/// What a program has left behind.
pub(crate) struct Printed {
    pub output: String,
    pub complaint: String,
    pub has_succeeded: bool,
}

/// Runs a program, and kills it if its output has not ended within `limit`.
pub(crate) fn run(command: &mut Command, limit: Duration) -> io::Result<Printed> {
    let mut errors = std::fs::File::from(rustix::fs::memfd_create("errors", rustix::fs::MemfdFlags::CLOEXEC)?);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(errors.try_clone()?).spawn()?;
    let (started, mut pipe) = (Instant::now(), child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
    let (mut output, mut complaint, mut piece) = (Vec::new(), Vec::new(), [0; 4096]);
    loop {
        if is_readable(&pipe, limit.saturating_sub(started.elapsed())) {
            match pipe.read(&mut piece)? {
                0 => break,
                count => output.extend(&piece[..count]),
            }
        } else if started.elapsed() >= limit {
            let _ = child.kill();
            // One that is stuck in a driver may never end.
            std::thread::spawn(move || child.wait());
            return Err(io::Error::new(io::ErrorKind::TimedOut, format!("it has not ended within {limit:?}")));
        }
    }
    let has_succeeded = child.wait().is_ok_and(|status| status.success());
    errors.rewind().and_then(|()| errors.read_to_end(&mut complaint))?;
    let [output, complaint] = [output, complaint].map(|bytes| String::from_utf8_lossy(&bytes).into());
    Ok(Printed { output, complaint, has_succeeded })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_given_up_on() {
        let hung = run(Command::new("sleep").arg("600"), Duration::from_millis(50));
        assert_eq!(hung.err().map(|error| error.kind()), Some(io::ErrorKind::TimedOut));
        let failed = run(Command::new("sh").args(["-c", "echo a; echo b >&2; false"]), HELPER).unwrap();
        assert_eq!((&*failed.output, &*failed.complaint, failed.has_succeeded), ("a\n", "b\n", false));
    }
}

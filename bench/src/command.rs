//! Running a command to its end, against the clock.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{Doing, Result};

/// A command that has ended.
pub struct Finished {
    pub status: ExitStatus,
    /// From before its start to after its exit.
    pub seconds: f64,
    pub stdout: String,
    /// The end of its stderr.
    pub stderr: String,
}

impl Finished {
    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.stdout).doing("reading the command's JSON")
    }
}

/// Runs `command`, killing it after `limit`. A failure quotes the end of its stderr.
pub fn run(command: &mut Command, limit: Duration) -> Result<Finished> {
    match attempt(command, limit)? {
        finished if finished.status.success() => Ok(finished),
        Finished { status, stdout, stderr, .. } => {
            // With `--json`, gpunap puts its failure on stdout.
            let said = if stderr.trim().is_empty() { stdout } else { stderr };
            Err(format!("{} failed ({status}): {:.1000}", name(command), said.trim()))
        }
    }
}

fn name(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args().take(1));
    let name = words.map(|word| word.to_string_lossy().rsplit('/').next().unwrap_or("").to_owned());
    format!("`{}`", name.collect::<Vec<_>>().join(" "))
}

/// As [`run`], but any exit status will do.
pub fn attempt(command: &mut Command, limit: Duration) -> Result<Finished> {
    let name = name(command);
    // Files, because a daemon that the command leaves behind could hold a pipe open.
    let capture = || tempfile::tempfile().and_then(|file| Ok((file.try_clone()?, file))).doing("making a file");
    let ((stdout, out), (stderr, err)) = (capture()?, capture()?);
    let start = Instant::now();
    let mut child = command.stdin(Stdio::null()).stdout(out).stderr(err).spawn().doing(format!("starting {name}"))?;
    let pid = child.id();
    let (sender, ended) = mpsc::channel();
    std::thread::spawn(move || sender.send((child.wait(), start.elapsed())));
    let Ok((status, took)) = ended.recv_timeout(limit) else {
        kill(pid);
        return Err(format!("{name} did not end in {} s", limit.as_secs()));
    };
    let status = status.doing(format!("waiting for {name}"))?;
    Ok(Finished {
        status,
        seconds: took.as_secs_f64(),
        stdout: end_of(&stdout, u64::MAX),
        stderr: end_of(&stderr, 1000),
    })
}

/// Kills a process that this one started, or one below that.
pub fn kill(pid: u32) {
    let _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::KILL));
}

/// Up to `limit` bytes from the end of a file.
pub fn end_of(mut file: &File, limit: u64) -> String {
    let mut bytes = Vec::new();
    let len = file.metadata().map_or(0, |metadata| metadata.len());
    let _ = file.seek(SeekFrom::Start(len.saturating_sub(limit))).and_then(|_| file.read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limit: Duration) -> Result<Finished> {
        run(Command::new("sh").args(["-c", script]), limit)
    }

    #[test]
    fn output_failure_and_time_out_are_told_apart() {
        let long = Duration::from_secs(60);
        assert_eq!(shell("echo '{\"a\": 1}'", long).unwrap().json().unwrap()["a"], 1);
        assert_eq!(shell("echo why >&2; exit 3", long).err().unwrap(), "`sh -c` failed (exit status: 3): why");
        assert!(shell("exec sleep 60", Duration::from_millis(20)).err().unwrap().contains("did not end"));
    }
}

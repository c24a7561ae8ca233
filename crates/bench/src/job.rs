//! A workload's process, steered by lines on its stdin.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{Doing, Result, command, procfs};

const POLL: Duration = Duration::from_millis(10);

/// An answer, and when it arrived.
pub struct Answer {
    pub fields: Value,
    pub at: Instant,
}

pub struct Job {
    child: Child,
    answers: Receiver<Answer>,
    log: PathBuf,
    limit: Duration,
    /// Killing a GPU process that CRIU has restored can hang the host, so such a job only ever ends by itself.
    restored: bool,
    pub started: Instant,
}

impl Job {
    /// Starts `command` with its stderr in `log`. No answer may take longer than `limit`.
    pub fn start(command: &mut Command, log: &Path, limit: Duration) -> Result<Self> {
        let stderr = File::create(log).doing(log.display())?;
        let started = Instant::now();
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr).spawn();
        let mut child = spawned.doing(format!("starting {}", command.get_program().display()))?;
        let stdout = BufReader::new(child.stdout.take().ok_or("the workload has no stdout")?);
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let lines = stdout.split(b'\n').map_while(|line| line.ok());
            let answers = lines.filter(|line| line.starts_with(b"{\"answer\""));
            answers
                .filter_map(|line| serde_json::from_slice(&line).ok())
                .try_for_each(|fields| sender.send(Answer { fields, at: Instant::now() }))
        });
        Ok(Self { child, answers, log: log.into(), limit, restored: false, started })
    }

    /// Starts a command that brings a job back and stands in for it.
    pub fn restore(command: &mut Command, log: &Path, limit: Duration) -> Result<Self> {
        let mut job = Self::start(command, log, limit)?;
        job.restored = true;
        Ok(job)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().ok_or("the workload was stopped")?;
        stdin.write_all(format!("{line}\n").as_bytes()).map_err(|_| "the workload has ended".into())
    }

    /// Waits for the answer called `name`. A `busy` before it is passed over.
    pub fn expect(&mut self, name: &str) -> Result<Answer> {
        self.expect_until(name, Instant::now() + self.limit)
    }

    /// [`Self::expect`] with a deadline of its own.
    pub fn expect_until(&mut self, name: &str, deadline: Instant) -> Result<Answer> {
        let mut ended = None;
        loop {
            match self.answers.recv_timeout(POLL) {
                Ok(answer) if answer.fields["answer"] == name => return Ok(answer),
                Ok(answer) if answer.fields["answer"] == "busy" => continue,
                Ok(answer) => return Err(format!("the workload answered {} in place of '{name}'", answer.fields)),
                Err(mpsc::RecvTimeoutError::Disconnected) => std::thread::sleep(POLL),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if let Some(status) = ended {
                return Err(format!("the workload ended ({status}) before it answered '{name}'"));
            }
            // One more turn after the exit collects a last answer.
            ended = self.child.try_wait().doing("waiting for the workload")?;
            if Instant::now() > deadline {
                return Err(format!("the workload did not answer '{name}' in time (see --timeout)"));
            }
        }
    }

    /// Sends a command and returns its answer.
    pub fn ask(&mut self, line: &str) -> Result<Value> {
        self.send(line)?;
        Ok(self.expect(line.split(' ').next().unwrap_or(line))?.fields)
    }

    /// The end of its stderr.
    pub fn stderr(&self) -> String {
        File::open(&self.log).map(|log| command::end_of(&log, 4000)).unwrap_or_default()
    }

    /// Asks it to end, and waits until it has, successfully.
    pub fn quit(&mut self) -> Result<()> {
        self.send("quit")?;
        match self.wait(self.limit) {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(format!("the workload ended with {status}")),
            None => Err(format!("the workload did not quit in {} s", self.limit.as_secs())),
        }
    }

    /// Ends it and all below it, as a crash does. A restored job is only told that its input has ended.
    pub fn kill(&mut self) {
        if !self.restored && matches!(self.child.try_wait(), Ok(None)) {
            procfs::tree(self.pid()).into_iter().for_each(command::kill);
        }
        if self.child.stdin.take().is_some() {
            self.wait(self.limit.min(Duration::from_secs(20)));
        }
    }

    fn wait(&mut self, limit: Duration) -> Option<std::process::ExitStatus> {
        let deadline = Instant::now() + limit;
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(POLL),
                outcome => return outcome.ok().flatten(),
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A number in an answer.
pub fn number(answer: &Value, key: &str) -> Result<f64> {
    answer[key].as_f64().ok_or_else(|| format!("no '{key}' in {answer}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_job(script: &str, limit: Duration, test: impl FnOnce(&mut Job)) {
        let folder = tempfile::tempdir().unwrap();
        test(&mut Job::start(Command::new("sh").args(["-c", script]), &folder.path().join("log"), limit).unwrap());
    }

    #[test]
    fn answers_are_found_among_noise() {
        let script = r#"read a; echo noise; echo '{"answer":"busy"}'; echo '{"answer":"work","n":2}'; read b"#;
        with_job(script, Duration::from_secs(60), |job| {
            assert_eq!(job.ask("work now").unwrap()["n"], 2);
            job.quit().unwrap();
        });
    }

    #[test]
    fn a_death_is_named_and_its_last_words_kept() {
        with_job("echo broken >&2; exit 4", Duration::from_secs(60), |job| {
            assert!(job.expect("ready").err().unwrap().contains("exit status: 4"));
            assert_eq!(job.stderr(), "broken\n");
        });
    }

    #[test]
    fn silence_times_out() {
        with_job("read a", Duration::from_millis(30), |job| {
            assert!(job.expect("ready").err().unwrap().contains("did not answer"));
        });
    }
}

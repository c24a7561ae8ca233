//! A workload's process, steered by lines on its stdin.

use std::fs::File;
use std::io::{BufRead, BufReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use gpunap_criu::Restored;
use gpunap_os::process;
use parking_lot::Mutex;
use serde_json::Value;

use crate::{Doing, Result, command, interrupt};

const POLL: Duration = Duration::from_millis(10);

/// The workloads that may be killed, and have not been seen to end.
static MORTAL: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// Kills every workload that [`Job::kill`] would.
pub fn kill_all() {
    MORTAL.lock().iter().flat_map(|&pid| process::tree(pid)).for_each(command::kill);
}

/// An answer, and when it arrived.
pub struct Answer {
    pub fields: Value,
    pub at: Instant,
}

enum Process {
    Child(Child),
    /// A command that has brought a job back, and stands in for it.
    Restorer(Child),
    Restored(Restored),
}

pub struct Job {
    process: Process,
    stdin: Option<PipeWriter>,
    answers: Receiver<Answer>,
    log: PathBuf,
    limit: Duration,
    pub started: Instant,
}

impl Job {
    /// Starts `command` with its stderr in `log`. No answer may take longer than `limit`.
    pub fn start(command: Command, log: &Path, limit: Duration) -> Result<Self> {
        Self::connect(log, limit, |streams| spawn(command, streams).map(Process::Child))
            .inspect(|job| MORTAL.lock().push(job.pid()))
    }

    /// Starts a command that brings a job back, now or after a crash, and stands in for it.
    pub fn restore(command: Command, log: &Path, limit: Duration) -> Result<Self> {
        Self::connect(log, limit, |streams| spawn(command, streams).map(Process::Restorer))
    }

    /// Takes on the job that `restore` brings back with the given standard streams.
    pub fn adopt(
        log: &Path,
        limit: Duration,
        restore: impl FnOnce([BorrowedFd; 3]) -> Result<Restored>,
    ) -> Result<Self> {
        Self::connect(log, limit, |streams| restore(streams.each_ref().map(AsFd::as_fd)).map(Process::Restored))
    }

    fn connect(log: &Path, limit: Duration, start: impl FnOnce([OwnedFd; 3]) -> Result<Process>) -> Result<Self> {
        interrupt::check()?;
        let stderr = File::create(log).doing(log.display())?;
        let pipe = || std::io::pipe().doing("making a pipe");
        let ((its_stdin, stdin), (stdout, its_stdout)) = (pipe()?, pipe()?);
        let started = Instant::now();
        let process = start([its_stdin.into(), its_stdout.into(), stderr.into()])?;
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let lines = BufReader::new(stdout).split(b'\n').map_while(|line| line.ok());
            let answers = lines.filter(|line| line.starts_with(b"{\"answer\""));
            answers
                .filter_map(|line| serde_json::from_slice(&line).ok())
                .try_for_each(|fields| sender.send(Answer { fields, at: Instant::now() }))
        });
        Ok(Self { process, stdin: Some(stdin), answers, log: log.into(), limit, started })
    }

    pub fn pid(&self) -> u32 {
        match &self.process {
            Process::Child(child) | Process::Restorer(child) => child.id(),
            Process::Restored(job) => job.root() as u32,
        }
    }

    /// Its exit status, once it has one.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        match &mut self.process {
            Process::Child(child) => {
                let mut mortal = MORTAL.lock();
                child.try_wait().ok()?.inspect(|_| mortal.retain(|&pid| pid != child.id()))
            }
            Process::Restorer(child) => child.try_wait().ok()?,
            Process::Restored(job) => job.try_wait().ok()?,
        }
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        let stdin = self.stdin.as_mut().ok_or("the workload was stopped")?;
        stdin.write_all(format!("{line}\n").as_bytes()).map_err(|_| "the workload has ended".into())
    }

    /// Waits for the answer called `name`. A `busy` before it is passed over.
    pub fn expect(&mut self, name: &str) -> Result<Answer> {
        self.expect_until(&[name], Instant::now() + self.limit)
    }

    /// [`Self::expect`] for any of several answers, with a deadline of its own.
    pub fn expect_until(&mut self, names: &[&str], deadline: Instant) -> Result<Answer> {
        let name = names.join("' or '");
        let mut ended = None;
        loop {
            interrupt::check()?;
            match self.answers.recv_timeout(POLL) {
                Ok(answer) if names.iter().any(|&name| answer.fields["answer"] == name) => return Ok(answer),
                Ok(answer) if answer.fields["answer"] == "busy" => continue,
                Ok(answer) => return Err(format!("the workload answered {} in place of '{name}'", answer.fields)),
                Err(mpsc::RecvTimeoutError::Disconnected) => std::thread::sleep(POLL),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if let Some(status) = ended {
                return Err(format!("the workload ended ({status}) before it answered '{name}'"));
            }
            // One more turn after the exit collects a last answer.
            ended = self.ended();
            if ended.is_none() && Instant::now() > deadline {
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
        File::open(&self.log).map(|log| command::end_of(&log, 8000)).unwrap_or_default()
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

    /// Ends it and all below it, as a crash does. Killing a GPU process that CRIU has restored can hang the host, so
    /// such a job is only told that its input has ended.
    pub fn kill(&mut self) {
        if matches!(self.process, Process::Child(_)) && self.ended().is_none() {
            process::tree(self.pid()).into_iter().for_each(command::kill);
        }
        if self.stdin.take().is_some() {
            self.wait(self.limit.min(Duration::from_secs(20)));
        }
    }

    /// Waits for its end, but no longer than `limit`.
    pub fn wait(&mut self, limit: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + limit;
        loop {
            match self.ended() {
                None if Instant::now() < deadline => std::thread::sleep(POLL),
                outcome => return outcome,
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(mut command: Command, [stdin, stdout, stderr]: [OwnedFd; 3]) -> Result<Child> {
    command
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr)
        .spawn()
        .doing(format!("starting {}", command.get_program().display()))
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
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        test(&mut Job::start(command, &folder.path().join("log"), limit).unwrap());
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

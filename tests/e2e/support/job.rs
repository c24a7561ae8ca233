//! A program that answers lines, and the commands that act on it.

use std::fmt::Display;
use std::io::{BufRead, BufReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use serde_json::Value;

use super::process::{Group, threads};
use super::{Outcome, PATIENCE, World, eventually, number, poll, programs, signal};

/// See the module. Dropping it closes its input, and kills it if that does not end it.
pub struct Job {
    pub pid: u32,
    world: World,
    input: Option<PipeWriter>,
    lines: Receiver<String>,
    /// `None` for a process that a launcher has started.
    group: Option<Group>,
}

impl World {
    /// Starts a program with pipes for its streams. What it writes to standard error goes to the diary.
    pub fn start(&self, command: &mut Command) -> Job {
        let (reader, input) = std::io::pipe().unwrap();
        let mut group = Group::spawn(command.stdin(reader).stdout(Stdio::piped()).stderr(Stdio::piped()), self.diary());
        command.stdin(Stdio::null());
        let (pid, diary) = (group.0.id(), self.diary().clone());
        follow(group.0.stderr.take().unwrap(), move |line| diary.note(format_args!("[{pid}] ! {line}")));
        let output = group.0.stdout.take().unwrap();
        Job::new(self, pid, input, output, Some(group))
    }

    /// `tests/programs/puppet.c` under gpunap, after it has obeyed `script`.
    #[track_caller]
    pub fn puppet(&self, script: &str) -> Job {
        self.start(&mut self.under(programs::puppet())).ready(script)
    }

    /// A shell under gpunap, and the puppets that it has started.
    pub fn launcher<const N: usize>(&self) -> (Job, [Job; N]) {
        self.launcher_of(programs::puppet())
    }

    /// The same with another program that greets as a puppet does.
    pub fn launcher_of<const N: usize>(&self, program: std::path::PathBuf) -> (Job, [Job; N]) {
        let pipes = [(); N].map(|()| (std::io::pipe().unwrap(), std::io::pipe().unwrap()));
        let mut script = String::new();
        for ((reader, _), (_, writer)) in &pipes {
            let (own, from, to) = (std::process::id(), reader.as_raw_fd(), writer.as_raw_fd());
            script += &format!("\"$0\" </proc/{own}/fd/{from} >/proc/{own}/fd/{to} & ");
        }
        let shell = self.start(self.under("sh").args(["-c", &(script + "wait")]).arg(program));
        let ranks = pipes.map(|((_reader, input), (output, _writer))| Job::new(self, 0, input, output, None).ready(""));
        (shell, ranks)
    }
}

fn follow(stream: impl Read + Send + 'static, hear: impl FnMut(String) + Send + 'static) {
    std::thread::spawn(move || BufReader::new(stream).lines().map_while(Result::ok).for_each(hear));
}

impl Job {
    fn new(
        world: &World,
        pid: u32,
        input: PipeWriter,
        output: impl Read + Send + 'static,
        group: Option<Group>,
    ) -> Self {
        let (sender, lines) = mpsc::channel();
        follow(output, move |line| _ = sender.send(line));
        Self { pid, world: world.clone(), input: Some(input), lines, group }
    }

    /// Its next line.
    #[track_caller]
    pub fn line(&self) -> String {
        self.line_within(PATIENCE)
    }

    #[track_caller]
    fn line_within(&self, limit: Duration) -> String {
        let line = self.lines.recv_timeout(limit).unwrap_or_else(|error| {
            // Lets its last words reach the diary.
            std::thread::sleep(Duration::from_millis(100));
            panic!("process {} does not answer: {error} ({})", self.pid, threads(self.pid))
        });
        if line != "ok" {
            self.world.diary().note(format_args!("[{}] > {line}", self.pid));
        }
        line
    }

    /// Its lines up to the line `ready`. A framework may take long to start.
    pub fn lines_until_ready(&self) -> Vec<String> {
        std::iter::repeat_with(|| self.line_within(2 * PATIENCE)).take_while(|line| line != "ready").collect()
    }

    #[track_caller]
    pub fn send(&self, line: impl Display) {
        self.world.diary().note(format_args!("[{}] < {line}", self.pid));
        // If it has ended, `line` says so.
        let _ = self.input.as_ref().unwrap().write_all(format!("{line}\n").as_bytes());
    }

    #[track_caller]
    pub fn ask(&self, line: impl Display) -> String {
        self.send(line);
        self.line()
    }

    /// Waits for a puppet to start, and has it obey `script`.
    #[track_caller]
    pub fn ready(mut self, script: &str) -> Self {
        self.pid = self.line().strip_prefix("ready ").and_then(|pid| pid.parse().ok()).expect("a greeting");
        self.obey(script);
        self
    }

    /// Has a puppet carry out commands, which semicolons separate. Returns the last one's value.
    #[track_caller]
    pub fn obey(&self, script: impl AsRef<str>) -> String {
        let mut value = String::new();
        for command in script.as_ref().split(';').map(str::trim).filter(|command| !command.is_empty()) {
            let in_bytes = |word: &str| match word.strip_suffix('M').map(str::parse::<u64>) {
                Some(Ok(mib)) => (mib << 20).to_string(),
                _ => word.to_owned(),
            };
            let answer = self.ask(command.split(' ').map(in_bytes).collect::<Vec<_>>().join(" "));
            let Some(rest) = answer.strip_prefix("ok") else { panic!("{command}: {answer}") };
            value = rest.trim().to_owned();
        }
        value
    }

    /// Has a puppet compare every byte.
    #[track_caller]
    pub fn verify(&self) {
        self.obey("verify");
    }

    /// How many rounds every thread of a puppet has made.
    pub fn rounds(&self) -> u64 {
        self.obey("rounds").parse().unwrap()
    }

    /// Waits for every thread of a puppet to make a whole round.
    pub fn make_progress(&self) {
        let before = self.rounds();
        eventually("its threads go on", || self.rounds() > before + 1);
    }

    /// Kills the command that holds this puppet, and checks that its threads make no further round for a while.
    pub fn stays_idle_without(&self, command: u32) {
        let before = self.rounds();
        kill_in_vain(command, || self.rounds() > before + 1);
    }

    /// The same for one that the command has paused.
    pub fn stays_paused_without(&self, command: u32) {
        kill_in_vain(command, || self.state() != "paused");
    }

    /// Runs `gpunap WORDS PID`.
    pub fn gpunap(&self, words: &str) -> Outcome {
        self.world.gpunap(&format!("{words} {}", self.pid))
    }

    /// Suspends it, and returns the report.
    #[track_caller]
    pub fn suspend(&self, options: &str) -> Value {
        self.gpunap(&format!("suspend {options} --json")).json()
    }

    /// Resumes it, and returns the report.
    #[track_caller]
    pub fn resume(&self, options: &str) -> Value {
        self.gpunap(&format!("resume {options} --json")).json()
    }

    /// Suspends and resumes it, and returns the report of the suspend.
    #[track_caller]
    pub fn cycle(&self) -> Value {
        let report = self.suspend("");
        self.resume("");
        report
    }

    /// The first process in its status.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.gpunap("status --json").json()["processes"][0].take()
    }

    #[track_caller]
    pub fn state(&self) -> String {
        self.status()["state"].as_str().unwrap().to_owned()
    }

    /// Its keeper's pid, once that has prepared what it wants to.
    pub fn keeper(&self) -> u32 {
        let mut keeper = Value::Null;
        eventually("the keeper is ready", || {
            keeper = self.gpunap("status --json").json()["keeper"].take();
            keeper["preparing"] == false && keeper["host_bytes"].as_array().is_some_and(|held| !held.is_empty())
        });
        number(&keeper, "pid") as u32
    }

    /// Whether `nvidia-smi` lists it or, since that knows other pids in a container, it has a GPU's device file open.
    pub fn is_on_gpu(&self) -> bool {
        let open = std::fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().flatten();
        let mut targets = open.flat_map(|entry| std::fs::read_link(entry.path()));
        targets.any(|target| target.to_string_lossy().starts_with("/dev/nvidia"))
            || self.world.gpu_users().contains(&self.pid)
    }

    /// Closes its input and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> ExitStatus {
        self.input = None;
        let status = self.group.as_mut().expect("a process of our own").wait(PATIENCE);
        status.unwrap_or_else(|| panic!("process {} does not end ({})", self.pid, threads(self.pid)))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.input = None;
        if let Some(group) = self.group.as_mut().filter(|_| self.world.is_gpu) {
            group.wait(Duration::from_secs(3));
        }
    }
}

fn kill_in_vain(command: u32, is_released: impl Fn() -> bool) {
    signal(command, libc::SIGKILL);
    assert!(poll(Duration::from_millis(500), || is_released().then_some(())).is_none(), "the kill has released it");
}

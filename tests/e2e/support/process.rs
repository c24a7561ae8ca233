//! Child processes that cannot outstay a case.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use serde_json::Value;

use super::world::Diary;
use super::{PATIENCE, poll};

/// Sends a signal to a process that the case has started.
pub fn signal(pid: u32, number: i32) {
    // SAFETY: kill takes plain numbers.
    assert_eq!(unsafe { libc::kill(pid as i32, number) }, 0, "there is no process {pid}");
}

/// A child that leads a process group. Dropping it kills the group.
pub struct Group(pub Child);

impl Group {
    pub fn spawn(command: &mut Command, diary: &Diary) -> Self {
        let child = command.process_group(0).spawn().unwrap_or_else(|error| panic!("{}: {error}", describe(command)));
        diary.note(format_args!("[{}] $ {}", child.id(), describe(command)));
        Self(child)
    }

    pub fn wait(&mut self, limit: Duration) -> Option<ExitStatus> {
        poll(limit, || self.0.try_wait().unwrap())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // SAFETY: kill takes plain numbers. The child is not reaped, so its number still names its group.
            unsafe { libc::kill(-(self.0.id() as i32), libc::SIGKILL) };
            self.wait(Duration::from_secs(5));
        }
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let short = words.map(|word| Path::new(word).file_name().unwrap_or(word).to_string_lossy());
    short.collect::<Vec<_>>().join(" ")
}

/// What each thread of a process is waiting in, for the report of a hang.
pub fn threads(pid: u32) -> String {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let read = |task: &Path, name| std::fs::read_to_string(task.join(name)).unwrap_or_default().trim().to_owned();
    let each = tasks.take(24).map(|task| format!("{} in {}", read(&task.path(), "comm"), read(&task.path(), "wchan")));
    each.collect::<Vec<_>>().join(", ")
}

/// A program that is on its way to an [`Outcome`].
pub struct Pending {
    group: Group,
    outputs: [File; 2],
    what: String,
    diary: Diary,
}

impl Pending {
    pub(super) fn start(command: &mut Command, diary: &Diary) -> Self {
        let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdin(Stdio::null()).stdout(outputs[0].try_clone().unwrap()).stderr(outputs[1].try_clone().unwrap());
        Self { group: Group::spawn(command, diary), outputs, what: describe(command), diary: diary.clone() }
    }

    pub fn pid(&self) -> u32 {
        self.group.0.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.group.wait(Duration::ZERO).is_some()
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let (pid, status) = (self.pid(), self.group.wait(PATIENCE));
        let [stdout, stderr] = self.outputs.map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let Some(status) = status else { panic!("`{}` hangs ({})\n{stdout}{stderr}", self.what, threads(pid)) };
        self.diary.note(format_args!("[{pid}] {status}: {stderr}{stdout}"));
        Outcome { what: self.what, status, stdout, stderr }
    }
}

/// How a program ended.
#[must_use]
pub struct Outcome {
    what: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}` ended with {}\n{}{}", self.what, self.status, self.stdout, self.stderr)
    }
}

impl Outcome {
    /// The output of a success.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self}");
        self.stdout
    }

    /// The output of a success, as JSON.
    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.ok();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text}"))
    }

    /// Demands this exit status and one line of explanation, which has `words` in it.
    #[track_caller]
    pub fn refused(self, status: i32, words: &str) {
        let explained = self.stderr.lines().count() == 1 && self.stderr.contains(words);
        assert!(self.status.code() == Some(status) && explained, "expected status {status} and '{words}', but {self}");
    }
}

//! What the snapshot cases share: a store, and a job that runs by itself.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Job, Outcome, PATIENCE, World, eventually, number, programs, signal};

/// A case's store, and the orders of its `tests/programs/trainer.c`.
pub struct Site {
    pub world: World,
    pub store: PathBuf,
    pub spins: Cell<u32>,
}

impl Site {
    pub fn new(world: World) -> Self {
        let site = Self { store: world.path("store"), world, spins: Cell::new(0) };
        site.order("run 0");
        site
    }

    /// The command with these words, in which `STORE` stands for the store.
    pub fn command(&self, words: &str) -> Command {
        self.world.command(&self.fill_in(words))
    }

    pub fn gpunap(&self, words: &str) -> Outcome {
        self.world.run(&mut self.command(words))
    }

    fn fill_in(&self, words: &str) -> String {
        words.replace("STORE", self.store.to_str().unwrap())
    }

    /// The trainer with these arguments, under `gpunap run` with these options.
    pub fn trainer(&self, options: &str, arguments: &str) -> Command {
        let mut command = self.world.under_with(&self.fill_in(options), programs::linked(source!("trainer.c"), &[]));
        command.arg(self.world.path("order")).args(arguments.split_whitespace());
        command
    }

    /// Starts a command whose standard error is among its lines.
    pub fn start(&self, command: Command) -> Job {
        self.world.start(&mut self.in_shell("exec \"$@\" 2>&1", command))
    }

    /// A shell script that has a command as its arguments.
    pub fn in_shell(&self, script: &str, command: Command) -> Command {
        let mut shell = self.world.bare("sh");
        shell.args(["-c", &self.fill_in(script), "sh"]).arg(command.get_program()).args(command.get_args());
        shell
    }

    pub fn order(&self, order: &str) {
        let draft = self.world.path("order.new");
        symlink(order, &draft).and_then(|()| fs::rename(&draft, self.world.path("order"))).unwrap();
    }

    /// Has the trainer go on to a step, and returns what it says until then.
    #[track_caller]
    pub fn run_to(&self, job: &Job, step: u32) -> Vec<String> {
        self.order(&format!("run {step}"));
        until(job, &format!("step {step} "))
    }

    /// Has the trainer run without end. Returns the number of a step that it has made, and so checked, since this call.
    #[track_caller]
    pub fn spin(&self, job: &Job) -> u64 {
        self.spins.set(self.spins.get() + 1);
        self.order(&format!("spin {}", self.spins.get()));
        last_number(&hear(job, &format!("spin {} ", self.spins.get())))
    }

    /// Takes a snapshot, and returns the report.
    #[track_caller]
    pub fn snapshot(&self, job: &Job, options: &str) -> Value {
        self.gpunap(&format!("snapshot {} --to STORE --json {options}", job.pid)).json()
    }

    /// Restores a snapshot, and returns the command and that snapshot's id.
    #[track_caller]
    pub fn restore(&self, options: &str) -> (Job, u64) {
        let job = self.start(self.command(&format!("restore STORE {options}")));
        let id = restored(&job);
        (job, id)
    }

    /// The snapshots that `gpunap inspect` lists.
    #[track_caller]
    pub fn ids(&self) -> Vec<u64> {
        let contents = self.gpunap("inspect STORE --json").json();
        contents["snapshots"].as_array().unwrap().iter().map(|row| number(row, "id")).collect()
    }

    /// Changes a snapshot's metadata, under valid checksums.
    pub fn edit_metadata(&self, id: u64, edit: impl FnOnce(&mut Value)) {
        let manifest = self.store.join(format!("snapshots/{id}/manifest"));
        reseal(&manifest, fs::read(&manifest).unwrap()[8].into(), |payload| {
            let end = 20 + u32::from_le_bytes(payload[16..20].try_into().unwrap()) as usize;
            let mut metadata = serde_json::from_slice(&payload[20..end]).unwrap();
            edit(&mut metadata);
            let text = metadata.to_string();
            payload.splice(16..end, (text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()));
        });
    }
}

/// A job's lines up to the first that has `words` in it.
#[track_caller]
pub fn until(job: &Job, words: &str) -> Vec<String> {
    let (started, mut lines) = (Instant::now(), vec![job.line()]);
    while !lines[lines.len() - 1].contains(words) {
        assert!(started.elapsed() < PATIENCE, "process {} keeps talking, but never says '{words}'", job.pid);
        lines.push(job.line());
    }
    lines
}

/// A job's next line that has `words` in it.
#[track_caller]
pub fn hear(job: &Job, words: &str) -> String {
    until(job, words).pop().unwrap()
}

/// Waits for a restore, and returns the snapshot's id.
#[track_caller]
pub fn restored(job: &Job) -> u64 {
    hear(job, "gpunap: restored snapshot ").split(' ').nth(3).unwrap().parse().unwrap()
}

fn last_number(line: &str) -> u64 {
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// The trainers and puppets at and below a job's pid, the root first.
pub fn processes(job: &Job) -> Vec<u32> {
    let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    let tree = gpunap_os::process::tree(job.pid).into_iter();
    tree.filter(|&pid| ["trainer\n", "puppet\n"].contains(&&*name(pid)) && is_alive(pid)).collect()
}

pub fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let has_ended = status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n");
    !status.is_empty() && !has_ended
}

/// Kills a job of one process, and waits for the end of the command that stands for it.
#[track_caller]
pub fn crash(job: Job) {
    let root = processes(&job)[0];
    signal(root, libc::SIGKILL);
    eventually("the job has ended", || !is_alive(root));
    assert!(!job.finish().success());
}

pub fn flip(file: &Path, offset: u64, bit: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(file).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1 << bit], offset).unwrap();
}

/// Gives a file with a header another version and payload, as `docs/format.md` describes them.
pub fn reseal(file: &Path, version: u32, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    let mut payload = bytes.split_off(40);
    edit(&mut payload);
    bytes[8..12].copy_from_slice(&version.to_le_bytes());
    bytes.truncate(16);
    bytes.extend([payload.len() as u64, xxh3_64(&payload)].map(u64::to_le_bytes).concat());
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    fs::write(file, [bytes, payload].concat()).unwrap();
}

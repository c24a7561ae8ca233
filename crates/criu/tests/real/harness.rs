//! Starts, questions, kills and restores a job.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpunap_criu::{Criu, Pid, Restored, Result, Tree, process_tree};
use tempfile::TempDir;

pub fn criu() -> Criu {
    Criu::find().unwrap()
}

/// Polls until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn signal(pid: Pid, signal: i32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(pid, signal) };
}

/// The letter for a process's state, if it exists.
pub fn state(pid: Pid) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

pub struct Snapshot {
    pub images: PathBuf,
    pub tree: Tree,
}

pub struct Job {
    /// The job's working directory, in a place whose files are not saved with the images.
    home: TempDir,
    store: TempDir,
    pub original: Option<Child>,
    pub restored: Option<Restored>,
}

impl Job {
    /// A job that has not started yet.
    pub fn new() -> Self {
        // Descriptors that the test runner has left open must not reach the job: CRIU refuses some kinds.
        // SAFETY: the call takes plain numbers, and closes nothing in this process.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        let (home, store) = (TempDir::new_in("/var/tmp").unwrap(), TempDir::new().unwrap());
        Self { home, store, original: None, restored: None }
    }

    pub fn start(code: &str) -> Self {
        let mut job = Self::new();
        job.launch(code, |command| command);
        job
    }

    pub fn launch(&mut self, code: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) {
        let mut command = Command::new("python3");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/job.py")).arg(code);
        command.current_dir(self.home.path()).env("JOB_HOME", self.home.path());
        let errors = File::create(self.store.path().join("stderr")).unwrap();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
        self.original = Some(adjust(&mut command).spawn().unwrap());
        drop(command);
        assert_eq!(self.ask("1 + 1"), "2");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn work(&self) -> PathBuf {
        self.store.path().join("work")
    }

    pub fn pid(&self) -> Pid {
        self.restored.as_ref().map_or_else(|| self.original.as_ref().unwrap().id() as Pid, Restored::root)
    }

    /// Has the job evaluate a Python expression, without waiting for it.
    pub fn tell(&self, expression: &str) {
        fs::write(self.path("question"), expression).unwrap();
        fs::rename(self.path("question"), self.path("ask")).unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        let answer = eventually("an answer", || {
            let errors = fs::read_to_string(self.store.path().join("stderr")).unwrap_or_default();
            assert!(!errors.contains("Traceback"), "{errors}");
            fs::read_to_string(self.path("answer")).ok()
        });
        fs::remove_file(self.path("answer")).unwrap();
        assert!(!answer.starts_with("Traceback"), "{answer}");
        answer
    }

    /// The value of a Python expression in the job.
    #[track_caller]
    pub fn ask(&self, expression: &str) -> String {
        self.tell(expression);
        self.answer()
    }

    pub fn new_images(&self) -> PathBuf {
        TempDir::new_in(self.store.path()).unwrap().keep()
    }

    #[track_caller]
    pub fn dump(&self) -> Snapshot {
        let images = self.new_images();
        let tree = criu().dump(self.pid(), &images, &self.work()).unwrap();
        Snapshot { images, tree: serde_json::from_str(&serde_json::to_string(&tree).unwrap()).unwrap() }
    }

    /// Kills the original, and leaves its root a zombie.
    pub fn kill_original(&self) {
        let tree = self.original.iter().flat_map(|child| process_tree(child.id() as Pid)).collect::<Vec<_>>();
        tree.iter().for_each(|&pid| signal(pid, libc::SIGKILL));
        eventually("the job's end", || tree.iter().all(|&pid| matches!(state(pid), None | Some('Z'))).then_some(()));
    }

    pub fn kill(&mut self) {
        self.kill_original();
        if let Some(mut child) = self.original.take() {
            child.wait().unwrap();
        }
        if let Some(mut restored) = self.restored.take() {
            restored.kill().unwrap();
        }
    }

    pub fn try_restore(&self, criu: &Criu, snapshot: &Snapshot) -> Result<Restored> {
        let null = File::options().read(true).write(true).open("/dev/null").unwrap();
        criu.restore_with(&snapshot.images, &self.work(), &snapshot.tree, [null.as_fd(); 3])
    }

    #[track_caller]
    pub fn restore(&mut self, snapshot: &Snapshot) -> &mut Restored {
        self.restored.insert(self.try_restore(&criu(), snapshot).unwrap())
    }

    #[track_caller]
    pub fn restore_with(&mut self, snapshot: &Snapshot, streams: [BorrowedFd; 3]) -> &mut Restored {
        self.restored.insert(criu().restore_with(&snapshot.images, &self.work(), &snapshot.tree, streams).unwrap())
    }

    /// Dumps, kills and restores the job.
    #[track_caller]
    pub fn cycle(&mut self) {
        let snapshot = self.dump();
        self.kill();
        self.restore(&snapshot);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill();
    }
}

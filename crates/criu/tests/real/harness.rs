//! Starts, questions, kills and restores a job.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpunap_criu::{Criu, DumpOptions, Pid, RestoreOptions, Restored, Result, Tree};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn criu() -> Criu {
    Criu::find().unwrap()
}

/// The processes below one, parents first.
pub fn descendants(pid: Pid) -> Vec<Pid> {
    gpunap_os::process::tree(pid as u32).into_iter().skip(1).map(|pid| pid as Pid).collect()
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

/// A file's inode and contents.
pub type Regular = (u64, Vec<u8>);

pub struct Snapshot {
    pub images: PathBuf,
    pub tree: Tree,
}

impl Snapshot {
    /// The same as version 1 of the store describes it, for a dump that has saved no contents.
    pub fn in_version_1(self) -> Self {
        let mut tree = serde_json::to_value(self.tree).unwrap();
        let keep = |object: &mut Value, keys: &str| {
            object.as_object_mut().unwrap().retain(|key, _| keys.split(' ').any(|kept| kept == key));
        };
        keep(&mut tree, "processes outside directories files locks");
        tree["files"].as_array_mut().unwrap().retain(|file| file["role"] != "Input" && file["ids"] != json!([]));
        for (list, keys) in
            [("processes", "pid own_pid name"), ("directories", "path mode uid gid"), ("files", "node ids role size")]
        {
            tree[list].as_array_mut().unwrap().iter_mut().for_each(|entry| keep(entry, keys));
        }
        Self { images: self.images, tree: serde_json::from_value(tree).unwrap() }
    }
}

pub struct Job {
    /// The job's working directory.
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
        self.dump_as(DumpOptions::default())
    }

    /// A dump that saves no contents of files.
    #[track_caller]
    pub fn dump_uncovered(&self) -> Snapshot {
        self.dump_as(DumpOptions { budget: 0, ..DumpOptions::default() })
    }

    /// Why a dump fails.
    #[track_caller]
    pub fn refusal(&self) -> String {
        criu().dump(self.pid(), &self.new_images(), &self.work()).unwrap_err().to_string()
    }

    #[track_caller]
    pub fn dump_as(&self, options: DumpOptions) -> Snapshot {
        let images = self.new_images();
        let tree = criu().prepare_dump_as(self.pid(), &images, &self.work(), options).unwrap().run().unwrap();
        Snapshot { images, tree: serde_json::from_str(&serde_json::to_string(&tree).unwrap()).unwrap() }
    }

    /// Kills the original, and leaves its root a zombie.
    pub fn kill_original(&self) {
        let tree = self
            .original
            .iter()
            .flat_map(|child| gpunap_os::process::tree(child.id()))
            .map(|pid| pid as Pid)
            .collect::<Vec<_>>();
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
        self.try_restore_leaving(criu, snapshot, &[])
    }

    pub fn try_restore_leaving(&self, criu: &Criu, snapshot: &Snapshot, leave: &[PathBuf]) -> Result<Restored> {
        let (null, replaced) = (File::options().read(true).write(true).open("/dev/null").unwrap(), self.replaced());
        let streams = Some([null.as_fd(); 3]);
        let options = RestoreOptions { streams, leave, replaced: Some(&replaced), ..RestoreOptions::default() };
        criu.restore_as(&snapshot.images, &self.work(), &snapshot.tree, options)
    }

    /// Why a restore fails. A check must say the same, and neither may change the job's folder.
    #[track_caller]
    pub fn refusal_of(&self, snapshot: &Snapshot) -> String {
        let before = self.contents();
        let refusal = self.try_restore(&criu().with_patience(Duration::ZERO), snapshot).unwrap_err().to_string();
        let check = criu().check_restore(&snapshot.images, &snapshot.tree, RestoreOptions::default());
        assert_eq!((check.unwrap_err().to_string(), self.contents()), (refusal.clone(), before));
        refusal
    }

    /// Where replaced shared memory goes.
    pub fn replaced(&self) -> PathBuf {
        self.store.path().join("replaced")
    }

    /// The name of everything in the job's folder, with the inode and the contents of each regular file.
    pub fn contents(&self) -> Vec<(String, Option<Regular>)> {
        let read =
            |path: PathBuf| path.is_file().then(|| (fs::metadata(&path).unwrap().ino(), fs::read(&path).unwrap()));
        names_in(self.home.path()).into_iter().map(|name| (name.clone(), read(self.path(&name)))).collect()
    }

    /// What the last restore had to say.
    pub fn notes(&self) -> String {
        self.restored.as_ref().unwrap().notes().join("\n")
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

//! One case's surroundings: its driver, its folder and its own keeper.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use super::machine::{Machine, TOOLS, USER};
use super::process::{Outcome, Pending};
use super::{poll, programs};

/// Written by a case that needs the GPU to itself, and read by every other GPU case.
static GPU: RwLock<()> = RwLock::new(());

/// The last things that a case did and heard. They are printed if it fails.
#[derive(Clone)]
pub struct Diary(Arc<Mutex<VecDeque<String>>>, Instant);

impl Diary {
    pub fn note(&self, text: impl std::fmt::Display) {
        let mut lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        lines.push_back(format!("{:6.2} {:.400}", self.1.elapsed().as_secs_f64(), text.to_string().trim_end()));
        if lines.len() > 40 {
            lines.pop_front();
        }
    }
}

struct Shared {
    folder: tempfile::TempDir,
    diary: Diary,
    _turn: Box<dyn std::any::Any>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let lines = self.diary.0.lock().unwrap_or_else(PoisonError::into_inner);
            lines.iter().for_each(|line| println!("{line}"));
        }
    }
}

/// See the module. Clones share all three.
#[derive(Clone)]
pub struct World {
    /// A machine of the case's own, and whether its ordinary user acts there.
    machine: Option<(Rc<Machine>, bool)>,
    shared: Rc<Shared>,
    environment: Vec<(String, OsString)>,
    pub is_gpu: bool,
    pub has_keeper: bool,
}

impl World {
    pub fn sim() -> Self {
        Self::new(false, Box::new(()))
    }

    pub fn gpu() -> Self {
        Self::new(true, Box::new(GPU.read().unwrap_or_else(PoisonError::into_inner)))
    }

    pub fn whole_gpu() -> Self {
        let world = Self::new(true, Box::new(GPU.write().unwrap_or_else(PoisonError::into_inner)));
        // Earlier cases' keepers linger.
        poll(Duration::from_secs(4), || world.gpu_users().is_empty().then_some(()));
        world
    }

    fn new(is_gpu: bool, turn: Box<dyn std::any::Any>) -> Self {
        let allowed = !is_gpu || std::env::var_os("GPUNAP_TEST_GPU").is_some_and(|value| value == "1");
        assert!(allowed, "this case uses the real GPU; allow that with GPUNAP_TEST_GPU=1");
        // Descriptors that the test runner has left open must not reach the jobs: CRIU refuses some kinds.
        // SAFETY: the call takes plain numbers, and closes nothing in this process.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        let folder = tempfile::Builder::new().prefix("gpunap-e2e-").tempdir().unwrap();
        let shared = Rc::new(Shared { folder, diary: Diary(Arc::default(), Instant::now()), _turn: turn });
        let world = Self { shared, environment: Vec::new(), machine: None, is_gpu, has_keeper: true };
        let devices = world.devices();
        std::fs::create_dir(&devices).unwrap();
        // Jobs share a keeper only if they agree on GPUNAP_SIM_DIR, so on a GPU too the case gets its own.
        world.with("GPUNAP_SIM_DIR", devices).with("GPUNAP_HOME", home()).with("GPUNAP_KEEPER_BUDGET", "256M")
    }

    pub fn without_keeper(self) -> Self {
        Self { has_keeper: false, ..self }
    }

    /// Starts everything on a [`Machine`], in the case's folder, as root or as its ordinary user. This needs root.
    pub fn on_machine(self, as_user: bool) -> Self {
        for folder in [self.path(""), self.devices()].iter().filter(|_| as_user) {
            std::os::unix::fs::chown(folder, Some(USER), Some(USER)).unwrap();
        }
        let (folder, home) = (self.path(""), self.path("home"));
        let world = Self { machine: Some((Rc::new(Machine::new(&folder)), as_user)), ..self };
        let world = world.with("HOME", folder).with("GPUNAP_HOME", home).with("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        world.with("GPUNAP_CRIU", format!("{}/criu", TOOLS[1]))
    }

    /// That machine.
    pub fn machine(&self) -> &Machine {
        &self.machine.as_ref().unwrap().0
    }

    /// The same machine, as its root.
    pub fn as_root(&self) -> Self {
        Self { machine: self.machine.clone().map(|(machine, _)| (machine, false)), ..self.clone() }
    }

    /// Sets a variable for everything that is started.
    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().into()));
        self
    }

    /// A path in the case's folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.shared.folder.path().join(name)
    }

    /// The simulated devices' folder.
    pub fn devices(&self) -> PathBuf {
        self.path("devices")
    }

    pub fn diary(&self) -> &Diary {
        &self.shared.diary
    }

    /// A program that is given neither a preload nor a driver.
    pub fn bare(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_remove("LD_PRELOAD").envs(self.environment.iter().cloned());
        if let Some((machine, as_user)) = &self.machine {
            machine.host(command.current_dir(self.path("")), *as_user);
        }
        command
    }

    /// A program on the case's driver, without gpunap.
    pub fn plain(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.bare(program);
        command.envs((!self.is_gpu).then(|| ("LD_LIBRARY_PATH", Self::simulator().parent().unwrap())));
        command
    }

    /// A program under `gpunap run`.
    pub fn under(&self, program: impl AsRef<OsStr>) -> Command {
        self.under_with("", program)
    }

    /// A program under `gpunap run` with more options.
    pub fn under_with(&self, options: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(&format!("run {options}"));
        command.args((!self.is_gpu).then_some("--sim")).args((!self.has_keeper).then_some("--no-keeper"));
        command.arg("--").arg(program);
        command
    }

    /// The command, with these words as arguments.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.bare(if self.machine.is_some() { TOOLS[0].into() } else { Self::binary() });
        command.args(words.split_whitespace());
        command
    }

    /// Runs the command with these words to its end.
    pub fn gpunap(&self, words: &str) -> Outcome {
        self.run(&mut self.command(words))
    }

    /// Runs a program to its end, with no input.
    pub fn run(&self, command: &mut Command) -> Outcome {
        self.begin(command).finish()
    }

    /// Starts a program with no input.
    pub fn begin(&self, command: &mut Command) -> Pending {
        Pending::start(command, self.diary())
    }

    /// The pids that `nvidia-smi` lists, or would.
    pub fn gpu_users(&self) -> Vec<u32> {
        if self.is_gpu {
            let listed = self.run(self.bare("nvidia-smi").args(["--query-compute-apps=pid", "--format=csv,noheader"]));
            return listed.ok().lines().filter_map(|line| line.trim().parse().ok()).collect();
        }
        gpunap_simctl::users(&self.devices()).unwrap().iter().map(|user| user.pid).collect()
    }

    /// The `gpunap` under test.
    pub fn binary() -> PathBuf {
        let named = std::env::var_os("GPUNAP_TEST_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_gpunap").into());
        std::fs::canonicalize(&named).unwrap_or_else(|error| panic!("{named:?}: {error}; set GPUNAP_TEST_BIN"))
    }

    /// `libgpunap.so`.
    pub fn preload() -> &'static Path {
        static PATH: LazyLock<PathBuf> = LazyLock::new(|| library(&[]));
        &PATH
    }

    /// The simulated `libcuda.so.1`.
    pub fn simulator() -> &'static Path {
        static PATH: LazyLock<PathBuf> = LazyLock::new(|| library(&["--sim"]));
        &PATH
    }
}

fn home() -> PathBuf {
    programs::cache().join("home")
}

fn library(options: &[&str]) -> PathBuf {
    let output = Command::new(World::binary()).arg("lib-path").args(options).env("GPUNAP_HOME", home()).output();
    let output = output.unwrap();
    assert!(output.status.success(), "gpunap lib-path: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

//! What every measurement needs: the `gpunap` command, the GPU's description and a scratch folder.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

use crate::command::{self, Finished};
use crate::workload::Gpu;
use crate::{Doing, Result};

const HUGE_PAGES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/huge_pages.so"));
const SCRIPTS: [(&str, &str); 10] = [
    ("front.py", include_str!("../workloads/front.py")),
    ("finetune.py", include_str!("../workloads/finetune.py")),
    ("ranks.py", include_str!("../workloads/ranks.py")),
    ("charts.py", include_str!("../workloads/charts.py")),
    ("steer.py", include_str!("../workloads/steer.py")),
    ("train.py", include_str!("../workloads/train.py")),
    ("serve.py", include_str!("../workloads/serve.py")),
    ("infer.py", include_str!("../workloads/infer.py")),
    ("stencil.py", include_str!("../workloads/stencil.py")),
    ("stencil.ptx", include_str!("../workloads/stencil.ptx")),
];

#[derive(Clone)]
pub struct Rig {
    pub gpu: Gpu,
    /// The longest wait for one command or answer.
    pub limit: Duration,
    /// NVIDIA's binary, if it is on PATH.
    pub cuda_checkpoint: Option<PathBuf>,
    gpunap: PathBuf,
    /// The simulated driver's folder, if that is in use.
    simulator: Option<PathBuf>,
    /// Variables for every command.
    environment: Vec<(&'static str, OsString)>,
    /// The same rig around another gpunap binary.
    baseline: Option<Box<Rig>>,
    scratch: Rc<TempDir>,
}

impl Rig {
    /// Finds the GPU, or the simulated one, and measures its link.
    pub fn new(simulated: bool, limit: Duration) -> Result<Self> {
        let gpunap = env::current_exe().doing("finding the gpunap command")?;
        let scratch = tempfile::Builder::new().prefix("gpunap-bench-").tempdir().doing("making a scratch folder")?;
        let files = SCRIPTS.map(|(name, text)| (name, text.as_bytes()));
        for (name, bytes) in files.into_iter().chain([("huge_pages.so", HUGE_PAGES)]) {
            fs::write(scratch.path().join(name), bytes).doing("filling the scratch folder")?;
        }
        let cuda_checkpoint = if simulated { None } else { on_path("cuda-checkpoint").filter(|path| *path != gpunap) };
        let (gpu, simulator, environment, baseline) = Default::default();
        let mut rig =
            Self { gpu, limit, cuda_checkpoint, gpunap, simulator, environment, baseline, scratch: scratch.into() };
        if simulated {
            let library = rig.run(rig.gpunap().args(["lib-path", "--sim"]))?.stdout;
            rig.simulator = Path::new(library.trim_end()).parent().map(Path::to_owned);
        }
        let probe = rig.run(rig.bare(&rig.gpunap).args(["workload", "--probe"]))?;
        rig.gpu = serde_json::from_value(probe.json()?).doing("reading the GPU's description")?;
        if rig.gpu.cuda_version < gpunap_driver::MIN_DRIVER {
            return Err("the NVIDIA driver is older than 570, and cannot checkpoint".into());
        }
        Ok(rig)
    }

    /// Adds the gpunap `binary` that this one is compared with.
    pub fn add_baseline(&mut self, binary: &Path) -> Result<()> {
        // Two builds of the simulated driver cannot share devices.
        let mut other = self.with_own_simulator("baseline", &[]);
        other.gpunap = binary.canonicalize().doing(format!("--baseline {}", binary.display()))?;
        other.run(other.gpunap().arg("lib-path")).doing("--baseline must be a gpunap binary")?;
        self.baseline = Some(other.into());
        Ok(())
    }

    /// The rig of the baseline binary, if there is one.
    pub fn baseline(&self) -> Option<&Self> {
        self.baseline.as_deref()
    }

    /// A copy whose simulated devices are its own, and have these settings.
    pub fn with_own_simulator(&self, name: &str, settings: &[(&'static str, &str)]) -> Self {
        let settings = settings.iter().map(|&(name, value)| (name, value.into()));
        let environment = settings.chain([("GPUNAP_SIM_DIR", self.path(name).into())]).collect();
        Self { environment, ..self.clone() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn executable(&self) -> &Path {
        &self.gpunap
    }

    pub fn gpunap(&self) -> Command {
        self.command(&self.gpunap)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.environment.iter().cloned());
        command
    }

    /// `program` under `gpunap run` with these options.
    pub fn preloaded(&self, options: &[String], program: impl AsRef<OsStr>) -> Command {
        let mut command = self.gpunap();
        command.arg("run").args(self.simulator.as_ref().map(|_| "--sim")).args(options).arg("--").arg(program);
        command
    }

    /// `program` on the same driver, without gpunap.
    pub fn bare(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        if let Some(folder) = &self.simulator {
            command.env("LD_LIBRARY_PATH", prepended("LD_LIBRARY_PATH", folder));
        }
        command
    }

    /// Lets [`Self::huge_pages`] act on a command's process.
    pub fn make_tunable(&self, command: &mut Command) {
        command.env("LD_PRELOAD", prepended("LD_PRELOAD", &self.path("huge_pages.so")));
        command.env("GPUNAP_BENCH_HUGE_PAGES", self.path("huge-pages"));
    }

    /// Sets whether the driver's staging memory gets huge pages.
    pub fn huge_pages(&self, on: bool) -> Result<()> {
        let flag = self.path("huge-pages");
        match (on, flag.exists()) {
            (true, false) => fs::write(&flag, ""),
            (false, true) => fs::remove_file(&flag),
            _ => Ok(()),
        }
        .doing(flag.display())
    }

    pub fn run(&self, command: &mut Command) -> Result<Finished> {
        command::run(command, self.limit)
    }

    /// Runs `gpunap VERB PID OPTIONS --json`, and returns its time and its output.
    pub fn control(&self, verb: &str, pid: u32, options: &[&OsStr]) -> Result<(f64, Value)> {
        let finished = self.run(&mut self.control_command(verb, pid, options))?;
        Ok((finished.seconds, finished.json()?))
    }

    /// As [`Self::control`], for a command that may fail.
    pub fn attempt(&self, verb: &str, pid: u32, options: &[&OsStr]) -> Result<Finished> {
        command::attempt(&mut self.control_command(verb, pid, options), self.limit)
    }

    fn control_command(&self, verb: &str, pid: u32, options: &[&OsStr]) -> Command {
        let mut command = self.gpunap();
        command.arg(verb).arg(pid.to_string()).args(options).arg("--json");
        command
    }

    /// Has the driver alone take a process off the GPU, or bring it back, and returns the time. Every workload has one
    /// CUDA process.
    pub fn driver_alone(&self, pid: u32, back: bool) -> Result<f64> {
        let (program, args) = match &self.cuda_checkpoint {
            Some(binary) => (binary, ["--toggle", "--pid"]),
            None => (&self.gpunap, ["workload", if back { "--restore" } else { "--checkpoint" }]),
        };
        Ok(self.run(self.bare(program).args(args).arg(pid.to_string()))?.seconds)
    }
}

fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).find_map(|folder| folder.join(name).canonicalize().ok())
}

fn prepended(variable: &str, first: &Path) -> OsString {
    let mut value = OsString::from(first);
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        value.push(":");
        value.push(rest);
    }
    value
}

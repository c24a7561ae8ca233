//! What every measurement needs: the `gpunap` command, the GPU's description and a scratch folder.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

use crate::command::{self, Finished};
use crate::workload::Gpu;
use crate::{Doing, Result};

const HUGE_PAGES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/huge_pages.so"));
const SCRIPTS: [(&str, &str); 7] = [
    ("charts.py", include_str!("../workloads/charts.py")),
    ("steer.py", include_str!("../workloads/steer.py")),
    ("train.py", include_str!("../workloads/train.py")),
    ("serve.py", include_str!("../workloads/serve.py")),
    ("infer.py", include_str!("../workloads/infer.py")),
    ("stencil.py", include_str!("../workloads/stencil.py")),
    ("stencil.ptx", include_str!("../workloads/stencil.ptx")),
];

pub struct Rig {
    pub gpu: Gpu,
    /// The longest wait for one command or answer.
    pub limit: Duration,
    /// NVIDIA's binary, if it is on PATH.
    pub cuda_checkpoint: Option<PathBuf>,
    gpunap: PathBuf,
    /// The simulated driver's folder, if that is in use.
    simulator: Option<PathBuf>,
    scratch: TempDir,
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
        let mut rig = Self { gpu: Gpu::default(), limit, cuda_checkpoint, gpunap, simulator: None, scratch };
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

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn executable(&self) -> &Path {
        &self.gpunap
    }

    pub fn gpunap(&self) -> Command {
        Command::new(&self.gpunap)
    }

    /// `program` under `gpunap run` with these options.
    pub fn preloaded(&self, options: &[String], program: impl AsRef<OsStr>) -> Command {
        let mut command = self.gpunap();
        command.arg("run").args(self.simulator.as_ref().map(|_| "--sim")).args(options).arg("--").arg(program);
        command
    }

    /// `program` on the same driver, without gpunap.
    pub fn bare(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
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
        let finished = self.run(self.gpunap().arg(verb).arg(pid.to_string()).args(options).arg("--json"))?;
        Ok((finished.seconds, finished.json()?))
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

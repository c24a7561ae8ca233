//! The benchmark's command line.

use std::path::PathBuf;

use clap::value_parser;
use gpunap_protocol::dirty::Mode;
use gpunap_protocol::units;

/// Options of `gpunap bench`.
#[derive(clap::Args, Debug)]
pub struct BenchArgs {
    /// The cases to run, in this order, or `all` [default: those that --list marks]
    #[arg(long, value_delimiter = ',', value_name = "CASE,...")]
    pub(crate) only: Vec<String>,
    /// List the cases
    #[arg(long)]
    pub(crate) list: bool,
    /// What to measure [default: what suits each case]
    #[arg(long, value_delimiter = ',', value_name = "PEER,...")]
    pub(crate) peers: Vec<Peer>,
    /// Another gpunap binary, such as the last release, to measure beside this one in random, frameworks and snapshot
    #[arg(long, value_name = "PATH")]
    pub(crate) baseline: Option<PathBuf>,
    /// Cycles for gpunap and calls of PyTorch's async checkpoint (at least 2), the first included
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) cycles: u32,
    /// Cycles for the slow peers and for stores on a disk
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) peer_cycles: u32,
    /// Processes of each kind where the preload's cost is measured: as --dirty says, scan, and two without it
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = value_parser!(u32).range(2..=1000))]
    pub(crate) copies: u32,
    /// Timed turns of each of those processes
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub(crate) rounds: u32,
    /// Pairs of turns that one of them then takes, with its tracking on and muted
    #[arg(long, default_value_t = 48, value_name = "N", value_parser = value_parser!(u32).range(8..=100_000))]
    pub(crate) pairs: u32,
    /// Size of the random data [default: 32G, or 32M with --sim]
    #[arg(long, value_parser = some_size)]
    pub(crate) size: Option<u64>,
    /// The share of the GPU for vLLM, such as 0.5 [default: 34 GiB, and 0.9 in vllm-90 and switch-vllm]
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    pub(crate) vllm_share: Option<f64>,
    /// How gpunap finds changed data; passed to `gpunap run`
    #[arg(long, value_name = "MODE")]
    pub(crate) dirty: Option<Mode>,
    /// Folders to put snapshots in. Cases that need one use the first, and keep a job's own files in the last
    #[arg(long, value_delimiter = ',', default_value = "/dev/shm,/var/tmp", value_name = "DIR,...")]
    pub(crate) stores: Vec<PathBuf>,
    /// Start later cases' processes with the current one's, as far as memory allows. They idle until their turn
    #[arg(long)]
    pub(crate) early: bool,
    /// The interpreter that has the frameworks
    #[arg(long, default_value = "python3", value_name = "PATH")]
    pub(crate) python: PathBuf,
    /// The longest wait for one command or answer. A step may take twice as long, a workload's start three times
    #[arg(long, default_value_t = 100, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    pub(crate) timeout: u32,
    /// Write all results to this file, anew at every step
    #[arg(long, value_name = "FILE")]
    pub(crate) json: Option<PathBuf>,
    /// Also draw the charts into this folder; needs matplotlib in --python
    #[arg(long, value_name = "DIR", requires = "json", conflicts_with = "sim")]
    pub(crate) charts: Option<PathBuf>,
    /// Use the simulated driver: check everything, and show no speed. Frameworks run only if named, on the CPU
    #[arg(long)]
    pub(crate) sim: bool,
}

/// A way to take a job's state off the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Peer {
    /// gpunap with its keeper
    Gpunap,
    /// gpunap with `suspend --keep-context`, on an idle vLLM
    KeepContext,
    /// The binary that --baseline names, with its keeper
    #[value(skip)]
    Baseline,
    /// gpunap without a keeper
    InProcess,
    /// The driver alone; for snapshots, with CRIU
    CudaCheckpoint,
    /// The driver alone, staging in huge pages; for snapshots, PyTorch's async checkpoint with pinned memory that it keeps
    Tuned,
    /// The framework's own means: vLLM's sleep mode, torch.save and PyTorch's async checkpoint
    Framework,
}

impl Peer {
    pub fn label(self) -> &'static str {
        match self {
            Self::Gpunap => "gpunap",
            Self::KeepContext => "gpunap --keep-context",
            Self::Baseline => "baseline",
            Self::InProcess => "gpunap in-process",
            Self::CudaCheckpoint => "cuda-checkpoint",
            Self::Tuned => "cuda-checkpoint tuned",
            Self::Framework => "vLLM sleep mode",
        }
    }
}

/// A size that gpunap moves itself.
pub fn some_size(text: &str) -> Result<u64, String> {
    Some(units::size(text)?)
        .filter(|&size| size > 1 << 20)
        .ok_or_else(|| "the size must be more than 1 MiB, since less is left to the driver".into())
}

fn parse_share(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share < 1.0)
        .ok_or_else(|| "expected a share between 0 and 1".into())
}

//! `gpunap run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gpunap_control::launch::{Launch, Prepared};
use gpunap_control::snapshot::supervise::{self, Ending};
use gpunap_control::snapshot::take;
use gpunap_protocol::job::SPILL_VARIABLE;
use gpunap_protocol::{Kind, Result, dirty, units};
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2, SIGXCPU};

use super::snapshot::FileArgs;
use crate::host::host;
use crate::output;

/// The exit status for a job that was stopped before its end: `EX_TEMPFAIL`, to be run again.
const STOPPED: i32 = 75;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap run --name chat -- vllm serve MODEL
  gpunap run --every 5m --to ckpt --restart 3 -- python train.py
  gpunap run --sim -- ./driver_api_program")]
pub struct Args {
    /// A name for the job, which other commands take in place of its pid
    #[arg(long, value_parser = super::name)]
    name: Option<String>,
    /// Use the simulated driver instead of a GPU
    #[arg(long)]
    sim: bool,
    /// Copy inside the job's own processes, with no helper process and no memory prepared ahead
    #[arg(long)]
    no_keeper: bool,
    /// The most host memory that a new keeper prepares ahead of need [default: 2 GiB for each process's first suspend,
    /// and half of what is available in all]
    #[arg(long, value_name = "SIZE", env = "GPUNAP_KEEPER_BUDGET", value_parser = units::size)]
    keeper_budget: Option<u64>,
    /// When host memory runs short, move the suspended job's data to this folder. Those suspended longest go first
    #[arg(long, value_name = "DIR", env = SPILL_VARIABLE, value_parser = super::folder::parser())]
    spill: Option<PathBuf>,
    /// Make the job fit for `gpunap snapshot`: check for CRIU now, and keep the job away from io_uring, multicast,
    /// RDMA and this machine's network addresses. Without root, give it namespaces of its own
    #[arg(long)]
    snapshots: bool,
    /// How to find changed memory: auto (verified, but without launch tracking where that cannot spare a scan),
    /// verified (fingerprints, skipped where memory is proved clean), shadow
    /// (predictions alone while all are proved) or scan (fingerprints alone, no launch tracking)
    #[arg(long, value_name = "MODE", env = dirty::VARIABLE, default_value_t)]
    dirty: dirty::Mode,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    // Last, since its heading holds for all that follows.
    #[command(flatten)]
    plan: Plan,
}

/// The options of `gpunap run` that make it supervise.
#[derive(clap::Args)]
#[command(next_help_heading = "Snapshots")]
struct Plan {
    /// Keep snapshots in this folder or s3://BUCKET/PREFIX, and continue from the newest if there is one
    #[arg(long, value_name = "DIR", value_parser = super::folder::store())]
    to: Option<PathBuf>,
    /// Take a snapshot this long after the start or the last one, such as 5m
    #[arg(long, value_name = "DURATION", requires = "to", value_parser = interval)]
    every: Option<Duration>,
    /// How many snapshots to keep, beside those that a restart may need
    #[arg(long, value_name = "N", requires = "to", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    keep: u32,
    /// Restore the job after a crash, up to this many times
    #[arg(long, value_name = "N", requires = "to", default_value_t = 0)]
    restart: u32,
    /// On any of these signals, such as USR1,TERM, take a snapshot, stop the job and exit with status 75
    #[arg(long, value_name = "SIG,...", requires = "to", value_delimiter = ',', value_parser = signal)]
    on_signal: Vec<i32>,
    /// How long a snapshot waits for the job's GPU work to end
    #[arg(long, requires = "to", default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
    #[command(flatten)]
    files: FileArgs,
}

fn interval(text: &str) -> std::result::Result<Duration, String> {
    Some(units::duration(text)?)
        .filter(|every| !every.is_zero())
        .ok_or_else(|| "the job would never run; give a time above zero".into())
}

fn signal(text: &str) -> std::result::Result<i32, String> {
    const NAMES: [(&str, i32); 9] = [
        ("HUP", SIGHUP),
        ("INT", SIGINT),
        ("QUIT", SIGQUIT),
        ("USR1", SIGUSR1),
        ("USR2", SIGUSR2),
        ("ALRM", SIGALRM),
        ("TERM", SIGTERM),
        ("URG", SIGURG),
        ("XCPU", SIGXCPU),
    ];
    let upper = text.trim().to_uppercase();
    let found =
        NAMES.iter().find(|(name, number)| *name == upper.trim_start_matches("SIG") || upper.parse() == Ok(*number));
    found.map(|&(_, number)| number).ok_or_else(|| format!("use one of {}", NAMES.map(|(name, _)| name).join(", ")))
}

/// Whether SIGPIPE was ignored when this process started. Rust's runtime changes that before `main`.
static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

// SAFETY: the loader calls the functions in this section once, before `main`, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: ignoring a signal is always sound, and the runtime is about to do the same.
        IGNORED_SIGPIPE
            .store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) } == libc::SIG_IGN, Ordering::Relaxed);
    }
    note
};

/// Becomes the program, so that its pid, signals, streams and exit status are its own; or with `--to`, supervises it.
pub fn run(args: Args) -> Result<()> {
    if let Some(name) = &args.name {
        crate::host::names()?.give(name, std::process::id())?;
    }
    let (host, Plan { to, every, keep, restart, on_signal, timeout, files }) = (host(), args.plan);
    let launch = Launch {
        command: args.command,
        simulated: args.sim,
        keeper: !args.no_keeper,
        keeper_budget: args.keeper_budget,
        spill: args.spill,
        dirty: args.dirty,
        saveable: args.snapshots,
        ignore_sigpipe: IGNORED_SIGPIPE.load(Ordering::Relaxed),
    };
    let ending = if let Some(folder) = to {
        crate::host::survive_file_size_limit()?;
        let take::Options { file_budget, leave, .. } = files.options();
        let plan = supervise::Plan { folder, every, keep, restart, on_signal, timeout, file_budget, leave };
        // SAFETY: this is the only thread.
        unsafe { supervise::supervise(&host, &launch, &plan) }?
    } else {
        if launch.saveable {
            supervise::check_unsupervised(&*host)?;
        }
        let Prepared { mut command, note } = launch.prepare(&*host)?;
        note.into_iter().for_each(output::note);
        Ending::CannotRun(command.exec())
    };
    std::process::exit(match ending {
        Ending::Exited(code) => code,
        Ending::Stopped => STOPPED,
        // As a shell does.
        Ending::CannotRun(error) => {
            let failure = Kind::Failed.because(format_args!("cannot run {}: {error}", launch.command[0].display()));
            crate::start_report::failed(&failure);
            output::note(failure);
            if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
        }
    })
}

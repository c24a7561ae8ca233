//! `gpunap run`.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gpunap_control::snapshot::{self, supervise};
use gpunap_criu::Criu;
use gpunap_protocol::job::Driver;
use gpunap_protocol::{Result, dirty, keeper, units};

use crate::host::host;
use crate::libraries::{PRELOAD, simulated_driver};
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap run -- vllm serve MODEL
  gpunap run --every 5m --to ckpt --restart 3 -- python train.py
  gpunap run --sim -- ./driver_api_program")]
pub struct Args {
    /// Use the simulated driver instead of a GPU
    #[arg(long)]
    sim: bool,
    /// Copy inside the job's own processes, with no helper process and no memory prepared ahead
    #[arg(long)]
    no_keeper: bool,
    /// The most host memory that a new keeper prepares ahead of need [default: half of what is available]
    #[arg(long, value_name = "SIZE", env = "GPUNAP_KEEPER_BUDGET", value_parser = units::size)]
    keeper_budget: Option<u64>,
    /// Make the job fit for `gpunap snapshot`: check for CRIU now, and hide io_uring, which CRIU cannot save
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
    /// Keep snapshots in this folder, and continue from the newest if there is one
    #[arg(long, value_name = "DIR", value_parser = super::folder::parser())]
    to: Option<PathBuf>,
    /// Take a snapshot this long after the start or the last one, such as 5m
    #[arg(long, value_name = "DURATION", requires = "to", value_parser = interval)]
    every: Option<Duration>,
    /// How many snapshots to keep
    #[arg(long, value_name = "N", requires = "to", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    keep: u32,
    /// Restore the job after a crash, up to this many times
    #[arg(long, value_name = "N", requires = "to", default_value_t = 0)]
    restart: u32,
    /// On this signal, such as USR1, take a snapshot, stop the job and exit with status 75
    #[arg(long, value_name = "SIG", requires = "to", value_parser = signal)]
    on_signal: Option<i32>,
    /// How long a snapshot waits for the job's GPU work to end
    #[arg(long, requires = "to", default_value = "60s", value_parser = units::duration)]
    timeout: Duration,
}

fn interval(text: &str) -> std::result::Result<Duration, String> {
    Some(units::duration(text)?)
        .filter(|every| !every.is_zero())
        .ok_or_else(|| "the job would never run; give a time above zero".into())
}

fn signal(text: &str) -> std::result::Result<i32, String> {
    const NAMES: [(&str, i32); 9] = [
        ("HUP", libc::SIGHUP),
        ("INT", libc::SIGINT),
        ("QUIT", libc::SIGQUIT),
        ("USR1", libc::SIGUSR1),
        ("USR2", libc::SIGUSR2),
        ("ALRM", libc::SIGALRM),
        ("TERM", libc::SIGTERM),
        ("URG", libc::SIGURG),
        ("XCPU", libc::SIGXCPU),
    ];
    let upper = text.trim().to_uppercase();
    let found =
        NAMES.iter().find(|(name, number)| *name == upper.trim_start_matches("SIG") || upper.parse() == Ok(*number));
    found.map(|&(_, number)| number).ok_or_else(|| format!("use one of {}", NAMES.map(|(name, _)| name).join(", ")))
}

/// What SIGPIPE did when this process started. Rust's runtime changes it before `main`.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

// SAFETY: the loader calls the functions in this section once, before `main`, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: ignoring a signal is always sound, and the runtime is about to do the same.
        INHERITED_SIGPIPE.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Ordering::Relaxed);
    }
    note
};

/// Becomes the program, so that its pid, signals, streams and exit status are its own; or with `--to`, supervises it.
pub fn run(args: Args) -> Result<()> {
    let criu = (args.snapshots || args.plan.to.is_some()).then(|| snapshot::find_criu(&*host())).transpose()?;
    if args.snapshots && args.plan.to.is_none() {
        // In a new session, the job would miss the terminal's signals, and no supervisor would pass them on.
        Criu::check_session().map_err(snapshot::criu_failure)?;
    }
    if let (Some(criu), Some(folder)) = (criu, &args.plan.to) {
        let start = |ignored| Ok(args.program(ignored)?.spawn().unwrap_or_else(|error| cannot_run(&args, &error)).id());
        let Plan { every, keep, restart, on_signal, timeout, .. } = args.plan;
        let plan = supervise::Plan { every, keep, restart, on_signal, timeout };
        crate::host::survive_file_size_limit()?;
        std::process::exit(supervise::supervise(
            &host(),
            &criu,
            folder,
            &plan,
            &args.command,
            args.keeper_budget,
            start,
        )?);
    }
    cannot_run(&args, &args.program(None)?.exec())
}

/// Exits as a shell does.
fn cannot_run(args: &Args, error: &std::io::Error) -> ! {
    output::note(format_args!("cannot run {}: {error}", args.command[0].display()));
    std::process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

impl Args {
    /// The program, ready to start. A keeper is running for it, and stays as long as this process.
    fn program(&self, ignored_signal: Option<i32>) -> Result<Command> {
        let mut program = Command::new(&self.command[0]);
        program.args(&self.command[1..]);
        // Last, so that the calls of other preloads pass through ours on their way to the driver.
        program.env("LD_PRELOAD", joined([std::env::var_os("LD_PRELOAD"), Some(PRELOAD.path()?.into())]));
        if self.sim {
            let folder = simulated_driver()?.parent().map(OsString::from);
            program.env("LD_LIBRARY_PATH", joined([folder, std::env::var_os("LD_LIBRARY_PATH")]));
        }
        program.env(dirty::VARIABLE, self.dirty.to_string());
        program.env_remove(keeper::VARIABLE);
        if !self.no_keeper {
            let driver = Driver { simulated: self.sim, environment: Driver::own_environment(), ..Driver::default() };
            match gpunap_control::keeper::attach(&*host(), &driver, self.keeper_budget) {
                Ok(name) => _ = program.env(keeper::VARIABLE, name),
                Err(failure) => output::note(failure.and("the job will copy for itself")),
            }
        }
        let for_criu = self.snapshots || self.plan.to.is_some();
        let needs_session = self.plan.to.is_some() && Criu::check_session().is_err();
        // SAFETY: these calls are async-signal-safe, and an inherited disposition is either the default or ignoring.
        unsafe {
            program.pre_exec(move || {
                libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Ordering::Relaxed));
                ignored_signal.into_iter().for_each(|signal| _ = libc::signal(signal, libc::SIG_IGN));
                if needs_session && libc::setsid() < 0 {
                    return Err(std::io::Error::last_os_error());
                }
                if for_criu { gpunap_criu::forbid_io_uring() } else { Ok(()) }
            })
        };
        Ok(program)
    }
}

fn joined(parts: [Option<OsString>; 2]) -> OsString {
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(OsStr::new(":"))
}

//! `gpunap explain`.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use gpunap_os::process;
use gpunap_protocol::dirty::{Counts, Explanation, Mode};
use gpunap_protocol::job::Request;
use gpunap_protocol::{Bytes, Kind, Method, Result};
use gpunap_shadow::{Tier, limits};
use serde::Serialize;

use crate::host::Target;
use crate::output::Format;

/// How many writers or ranges the text lists. The JSON has all.
const SHOWN: usize = 30;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gpunap explain 4242
  gpunap explain saxpy.ptx --kernel saxpy --grid 4 --block 256 --args 1000,0x40000000,0x7f0000000000,0x7f0000200000")]
pub struct Args {
    /// A job; or with --kernel, a PTX, fatbin or cubin file
    #[arg(value_name = "PID|NAME|FILE")]
    target: PathBuf,
    /// The kernel's name, as the PTX has it
    #[arg(long, value_name = "NAME", requires_all = ["grid", "block"])]
    kernel: Option<String>,
    /// The blocks of the launch
    #[arg(long, value_name = "X[,Y,Z]", requires = "kernel", value_parser = dimensions)]
    grid: Option<[u32; 3]>,
    /// The threads of a block
    #[arg(long, value_name = "X[,Y,Z]", requires = "kernel", value_parser = dimensions)]
    block: Option<[u32; 3]>,
    /// The kernel's arguments, as decimal or 0x numbers: a float as its bits, a struct as its 8-byte words
    #[arg(long, value_name = "A,B,...", requires = "kernel", allow_hyphen_values = true, value_parser = arguments)]
    args: Option<Arguments>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Default)]
struct Arguments(Vec<i128>);

fn arguments(text: &str) -> std::result::Result<Arguments, String> {
    let each = text.split(',').filter(|_| !text.trim().is_empty()).map(gpunap_shadow::parse_argument);
    each.collect::<std::result::Result<_, _>>().map(Arguments).map_err(|error| error.to_string())
}

fn dimensions(text: &str) -> std::result::Result<[u32; 3], String> {
    let extent = |part| u32::try_from(gpunap_shadow::parse_argument(part).ok()?).ok().filter(|&extent| extent > 0);
    match text.split(',').map(extent).collect::<Option<Vec<_>>>().as_deref() {
        Some(&[x]) => Ok([x, 1, 1]),
        Some(&[x, y]) => Ok([x, y, 1]),
        Some(&[x, y, z]) => Ok([x, y, z]),
        _ => Err("give one to three positive 32-bit numbers, separated by commas".into()),
    }
}

pub fn run(args: Args) -> Result<()> {
    match (args.kernel, args.grid, args.block) {
        (Some(kernel), Some(grid), Some(block)) => {
            args.format.show(launch(&args.target, kernel, grid, block, &args.args.unwrap_or_default().0))
        }
        _ => args.format.show(target(&args.target).pid().and_then(job)),
    }
}

/// Anything but a job is a mistake in the command line, and ends the command as clap does.
fn target(target: &Path) -> Target {
    let is_meant = |job: &Target| job.pid().is_ok() || !target.is_file() && target.extension().is_none();
    super::target(&target.to_string_lossy()).ok().filter(is_meant).unwrap_or_else(|| {
        let target = target.display();
        let advice =
            format!("{target} is not a process id or a job's name; for a file, give --kernel, --grid and --block\n");
        clap::Error::raw(clap::error::ErrorKind::ValueValidation, advice).exit()
    })
}

#[derive(Serialize)]
struct Span {
    start: u64,
    len: u64,
}

#[derive(Serialize)]
struct Launch {
    kernel: String,
    tier: &'static str,
    reason: String,
    writes: Vec<Span>,
}

fn launch(path: &Path, kernel: String, grid: [u32; 3], block: [u32; 3], arguments: &[i128]) -> Result<Launch> {
    let failed = |cause: &dyn fmt::Display| Kind::Failed.because(format_args!("{}: {cause}", path.display()));
    let file = read(path).map_err(|error| failed(&error))?;
    let found = gpunap_shadow::explain(&file, &kernel, grid, block, arguments).map_err(|error| failed(&error))?;
    let writes = found.writes.iter().map(|span| Span { start: span.start, len: span.len }).collect();
    Ok(Launch { kernel, tier: found.tier.as_str(), reason: found.reason, writes })
}

/// Reads no more than shows a file to be over the limit, and undoes what editors do to text.
fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
    file.by_ref().take(4).read_to_end(&mut bytes)?;
    let is_text = gpunap_shadow::image_len(&bytes) == gpunap_shadow::ImageLen::Text;
    file.take(if is_text { limits::PTX_BYTES } else { limits::IMAGE_BYTES } as u64).read_to_end(&mut bytes)?;
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>()).into_bytes()
    };
    Ok(match &bytes[..] {
        _ if bytes.len() > limits::PTX_BYTES => bytes,
        [0xef, 0xbb, 0xbf, rest @ ..] => rest.to_vec(),
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => bytes,
    })
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}: {}", self.kernel, self.tier, self.reason)?;
        if self.tier == Tier::Guessed.as_str() {
            return f.write_str("\nIt is taken to write the buffers that its arguments point into.");
        } else if self.tier == Tier::Unknown.as_str() {
            return f.write_str("\nIt may write anything.");
        }
        let bytes = self.writes.iter().map(|span| span.len).sum();
        write!(f, "\nIt writes at most {} in {} range(s).", Bytes(bytes), self.writes.len())?;
        for Span { start, len } in self.writes.iter().take(SHOWN) {
            write!(f, "\n  {start:#x}..{:#x}  {len} bytes", start + len)?;
        }
        more(f, self.writes.len())
    }
}

fn more(f: &mut fmt::Formatter<'_>, count: usize) -> fmt::Result {
    if count > SHOWN { write!(f, "\n  and {} more, which --json lists", count - SHOWN) } else { Ok(()) }
}

/// The share of kernel launches in each tier, from 0 to 1.
#[derive(Serialize)]
struct Shares {
    proved: f64,
    guessed: f64,
    unknown: f64,
}

impl Shares {
    fn of(counts: Counts) -> Self {
        let share = |part: u64| part as f64 / counts.launches.max(1) as f64;
        Self { proved: share(counts.proved), guessed: share(counts.guessed), unknown: share(counts.unknown) }
    }
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    name: String,
    launch_shares: Shares,
    #[serde(flatten)]
    explanation: Explanation,
}

#[derive(Serialize)]
struct Overview {
    processes: Vec<Process>,
}

fn job(pid: u32) -> Result<Overview> {
    let describe = |(pid, explanation): (u32, Explanation)| Process {
        pid,
        name: process::name(pid),
        launch_shares: Shares::of(explanation.kernels),
        explanation,
    };
    let answers = crate::host::job(&Target::Pid(pid))?.ask(&Request::Explain, gpunap_control::DEFAULT_TIMEOUT)?;
    Ok(Overview { processes: answers.into_iter().map(describe).collect() })
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.processes.iter().map(Process::to_string).collect::<Vec<_>>().join("\n\n"))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Explanation { dirty, always_scans, sampled_seconds, kernels, last_checkpoint, writers } = &self.explanation;
        write!(f, "Process {} ({}) {dirty}", self.pid, self.name)?;
        match sampled_seconds {
            Some(seconds) => write!(
                f,
                ".\nIt was tracked for {seconds} s just now. The counts are of that and of earlier tracking; \
                 --dirty=verified counts every launch"
            )?,
            None if dirty.mode == Mode::Scan => return f.write_str("."),
            None => {}
        }
        if let Some((bytes, tier)) = dirty.predicted_bytes.zip(dirty.tier.as_ref()) {
            write!(f, ": {} predicted dirty ({tier})", Bytes(bytes))?;
        }
        let Shares { proved, guessed, unknown } = self.launch_shares;
        let [proved, guessed, unknown] = [proved, guessed, unknown].map(|share| share * 100.0);
        let launches = kernels.launches;
        write!(
            f,
            ".\nKernel launches: {launches}; {proved:.1}% proved, {guessed:.1}% guessed, {unknown:.1}% unknown."
        )?;
        if let Some(last) = last_checkpoint {
            write!(f, "\nLast suspend ({}): {} predicted", last.tier, Bytes(last.predicted_bytes))?;
            if !matches!(last.method, Method::CopyPredicted | Method::CopyAll) {
                write!(f, ", {} changed, {} missed", Bytes(last.changed_bytes), Bytes(last.missed_bytes))?;
            }
            write!(f, "; {} of {} scanned.", Bytes(last.scanned_bytes), Bytes(last.tracked_bytes))?;
        }
        if let Some(reason) = always_scans.as_ref().filter(|_| dirty.stood_down.is_none()) {
            write!(f, "\nEvery checkpoint scans all memory: {reason}.")?;
        }
        if !writers.is_empty() {
            write!(f, "\n\n{:>10}  {:7}  {:>10}  {:>10}  NAME", "LAUNCHES", "TIER", "DIRTIES", "PER LAUNCH")?;
        }
        for writer in writers.iter().take(SHOWN) {
            let Counts { launches, predicted_bytes, unknown, .. } = writer.total;
            let size = |bytes| if unknown == launches { "anything".into() } else { Bytes(bytes).to_string() };
            let (all, each) = (size(predicted_bytes), size(predicted_bytes / launches.max(1)));
            write!(f, "\n{launches:>10}  {:7}  {all:>10}  {each:>10}  {:.72}", writer.tier, writer.name)?;
            if writer.tier != Tier::Proved.as_str() {
                write!(f, "\n{:45}{}", "", writer.reason)?;
            }
        }
        more(f, writers.len())
    }
}

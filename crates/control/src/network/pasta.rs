//! Finding and running pasta.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpunap_criu::Criu;
use gpunap_os::namespace::is_rootless;
use gpunap_os::process::ProcessId;
use gpunap_protocol::{Kind, Result};
use serde::{Deserialize, Serialize};

use super::{Forward, Port, resolver};

const DEVICE: &str = "/dev/net/tun";
const HOW_TO_GET: &str = "scripts/get-criu in gpunap's repository puts one beside CRIU";
const WITHOUT: &str = "GPUNAP_NETWORK=none does without, and leaves the job only its own loopback";
/// Without it, a newer pasta does not lead the machine's loopback to the job's.
const LOOPBACK: &str = "--host-lo-to-ns-lo";

/// A pasta that this user can run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pasta {
    /// Where it is.
    pub path: PathBuf,
    has_loopback_option: bool,
    /// Whether `auto` takes ranges of ports. It then leaves the ephemeral ones out unless they are named.
    has_ranges: bool,
}

impl Pasta {
    /// The one beside CRIU, or else on `PATH`. `None` if the user wants no network.
    pub fn find() -> Result<Option<Self>> {
        match std::env::var_os("GPUNAP_NETWORK").unwrap_or_default().to_str() {
            Some("none") => return Ok(None),
            Some("" | "pasta") => {}
            _ => return Err(Kind::Failed.because("GPUNAP_NETWORK must be pasta or none")),
        }
        let refuse =
            |problem: String| Kind::Unsupported.because(format_args!("the job's network needs {problem}; {WITHOUT}"));
        if let Err(error) = File::options().read(true).write(true).open(DEVICE) {
            return Err(refuse(match fs::metadata(DEVICE).map(|device| device.mode() & 0o777) {
                Ok(mode) if mode != 0o666 => {
                    format!("{DEVICE}, whose mode is {mode:04o}; an administrator can give it the usual 0666")
                }
                _ => format!("{DEVICE}: {error}; load the module tun, or give the container that device"),
            }));
        }
        let beside = Criu::locate().and_then(|criu| Some(criu.canonicalize().ok()?.parent()?.to_owned()));
        let search = std::env::var_os("PATH").unwrap_or_default();
        let mut paths = beside.into_iter().chain(std::env::split_paths(&search)).map(|folder| folder.join("pasta"));
        let path = paths.find(|path| path.is_file());
        let path =
            path.ok_or_else(|| refuse(format!("pasta, of the package passt, which is not on PATH: {HOW_TO_GET}")))?;
        let help = said(Command::new(&path).arg("--help"))
            .map_err(|error| refuse(format!("{}, which cannot be run: {error}", path.display())))?;
        let (has_loopback_option, has_ranges) = (help.contains(LOOPBACK), help.contains("'auto' keyword"));
        Ok(Some(Self { path: std::path::absolute(path)?, has_loopback_option, has_ranges }))
    }

    /// A line for the user if it is known to lose connections.
    pub fn warning(&self) -> Option<String> {
        let path = self.path.display();
        (!self.has_loopback_option)
            .then(|| format!("{path} is from before 2025, and may lose connections: {HOW_TO_GET}"))
    }

    /// Connects the namespace of `holder`, and returns once that is done.
    pub(super) fn start(&self, holder: u32, forward: &Forward) -> Result<ProcessId> {
        // pasta's AppArmor profile lets it write there.
        let folder = tempfile::Builder::new().prefix("gpunap-pasta-").tempdir_in("/tmp")?;
        let pid_file = folder.path().join("pid");
        let mut command = Command::new(&self.path);
        command.args(self.arguments(forward)).arg("--pid").arg(&pid_file);
        match is_rootless() {
            true => command.arg(holder.to_string()),
            false => command.args(["--runas", "0:0", "--netns", &format!("/proc/{holder}/ns/net")]),
        };
        let complaint = said(&mut command)?;
        started(&pid_file).ok_or_else(|| {
            let lines: Vec<_> = complaint.lines().filter(|it| !it.contains("AVX2") && !it.contains("syslog")).collect();
            Kind::Unsupported.because(format_args!("pasta says: {}; {WITHOUT}", lines.join("; ")))
        })
    }

    fn arguments(&self, forward: &Forward) -> Vec<String> {
        let fixed =
            ["--quiet", "--config-net", "--no-map-gw"].into_iter().chain(self.has_loopback_option.then_some(LOOPBACK));
        let auto = |first: u16, except: &[u16]| match self.has_ranges {
            true => format!("{first}-65535,{}auto", except.iter().map(|port| format!("~{port},")).collect::<String>()),
            false => if except.len() > 1 { "none" } else { "auto" }.into(),
        };
        let (inward, own, udp) = match forward {
            // The job cannot bind a lower port, nor can pasta.
            Forward::All => (vec![auto(1024, &[])], &[][..], "auto"),
            Forward::Only { ports, own } if ports.is_empty() => (vec!["none".into()], &**own, "none"),
            Forward::Only { ports, own } => (ports.iter().map(specification).collect(), &**own, "none"),
        };
        let outward = auto(1, &[&[resolver::PORT], own].concat());
        let inward = inward.into_iter().flat_map(|ports| ["-t".into(), ports]);
        fixed.chain(["-T", &outward, "-u", udp, "-U", udp]).map(String::from).chain(inward).collect()
    }
}

fn specification(Port { address, outer, inner }: &Port) -> String {
    format!("{address}/{outer}:{inner}")
}

fn started(pid_file: &Path) -> Option<ProcessId> {
    ProcessId::of(fs::read_to_string(pid_file).ok()?.trim().parse().ok()?)
}

/// Runs pasta until it exits or goes into the background, and returns what it has said on either stream.
fn said(command: &mut Command) -> std::io::Result<String> {
    // Not a pipe, which the part in the background may keep open.
    let mut file = File::from(rustix::fs::memfd_create("pasta", rustix::fs::MemfdFlags::CLOEXEC)?);
    command.env_remove("LD_PRELOAD").stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?);
    let _ = command.spawn()?.wait();
    let mut text = String::new();
    std::io::Seek::rewind(&mut file).and_then(|()| file.read_to_string(&mut text)).map(|_| text)
}

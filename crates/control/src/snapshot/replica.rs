//! One more copy of a job, with a network and files of its own.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpunap_protocol::{Failure, Kind, Result};
use serde::Serialize;

use super::mailbox::random_name;
use super::stores::criu_failure;
use crate::host::Host;
use crate::network::{Forward, Network, Port};

/// ext4, XFS, btrfs, tmpfs, ZFS and F2FS, which overlayfs takes as an upper layer.
const LOCAL: [u32; 6] = [0xEF53, 0x5846_5342, 0x9123_683E, 0x0102_1994, 0x2FC1_2FC1, 0xF2F5_2010];

/// How to start a replica.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The ports to forward.
    pub ports: Vec<Wanted>,
    /// Give it a log in place of this process's streams.
    pub detach: bool,
}

/// A port to forward.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// The machine's address. By default, the one at which the job listens.
    pub address: Option<IpAddr>,
    /// The machine's port, or 0 for any that is free.
    pub outer: u16,
    /// The job's.
    pub inner: u16,
}

/// A replica that runs.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Its root process.
    pub pid: u32,
    /// The snapshot that it runs from.
    pub snapshot: u64,
    /// Its id.
    pub replica: String,
    /// The ports that lead to it.
    pub ports: Vec<Port>,
    /// The folder with what it writes.
    pub files: PathBuf,
    /// Its standard output and error, if it is detached.
    pub log: Option<PathBuf>,
}

/// What a replica needs before it starts. Dropping this removes its folder, unless it has started.
pub(super) struct Site {
    pub id: String,
    pub folder: PathBuf,
    pub network: Network,
    /// Its input and its output.
    pub streams: Option<[File; 2]>,
    ports: Vec<Port>,
    has_started: bool,
}

impl Site {
    pub fn prepare(host: &dyn Host, options: &Options, images: &Path) -> Result<Self> {
        let bound = gpunap_criu::bound_ports(images).map_err(criu_failure)?;
        let wanted: Vec<Port> = options.ports.iter().map(|wanted| wanted.among(&bound)).collect::<Result<_>>()?;
        let ports = Port::settle(&wanted)?;
        for Port { inner, .. } in ports.iter().filter(|port| bound.iter().all(|at| at.port() != port.inner)) {
            let others = bound.iter().map(|at| at.port().to_string()).collect::<BTreeSet<_>>();
            let others = if others.is_empty() { "none".into() } else { Vec::from_iter(others).join(", ") };
            host.note(&format_args!("the job does not listen on port {inner} yet; its ports are: {others}"));
        }
        let mut own: Vec<u16> = bound.iter().map(SocketAddr::port).chain(ports.iter().map(|it| it.inner)).collect();
        own.sort_unstable();
        own.dedup();
        let network = Network::start(host, Forward::Only { ports: ports.clone(), own })?;

        let id = random_name()?;
        let folder = create_folder(&format!("gpunap-replica-{id}"))?;
        let mut site = Self { id, folder, network, streams: None, ports, has_started: false };
        if options.detach {
            let log = File::options().append(true).create_new(true).mode(0o600).open(site.folder.join("log"))?;
            site.streams = Some([File::open("/dev/null")?, log]);
        }
        Ok(site)
    }

    /// Where CRIU's log goes if it fails. The store is only read.
    pub fn log_folder(&self) -> PathBuf {
        self.folder.with_extension("logs")
    }

    pub fn started(mut self, snapshot: u64, pid: u32) -> Report {
        self.has_started = true;
        let log = self.streams.is_some().then(|| self.folder.join("log"));
        Report { pid, snapshot, replica: self.id.clone(), ports: self.ports.clone(), files: self.folder.clone(), log }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !self.has_started {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

impl Wanted {
    fn among(&self, bound: &[SocketAddr]) -> Result<Port> {
        let mut own: Vec<IpAddr> = bound.iter().filter(|at| at.port() == self.inner).map(SocketAddr::ip).collect();
        own.sort_by_key(|ip| (!ip.is_unspecified(), ip.is_loopback(), ip.is_ipv6()));
        let Self { outer, inner, .. } = *self;
        let address = match (self.address, own.first()) {
            (Some(address), _) => address,
            (None, None) => Ipv4Addr::LOCALHOST.into(),
            (None, Some(ip)) if ip.is_unspecified() => Ipv4Addr::UNSPECIFIED.into(),
            (None, Some(&ip)) if UdpSocket::bind((ip, 0)).is_ok() => ip,
            (None, Some(ip)) => {
                return Err(Kind::Unsupported.because(format_args!(
                    "the job's port {inner} is open only at {ip}, which this machine does not have; \
                     name an address, as in --port 0.0.0.0:{outer}:{inner}"
                )));
            }
        };
        Ok(Port { address, outer, inner })
    }
}

fn create_folder(name: &str) -> Result<PathBuf> {
    let is_local = |path: &PathBuf| rustix::fs::statfs(path).is_ok_and(|it| LOCAL.contains(&(it.f_type as u32)));
    let places = [std::env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()].into_iter();
    let mut folders =
        places.filter_map(|place| place.canonicalize().ok()).filter(is_local).map(|place| place.join(name));
    let none = || -> Failure {
        Kind::Unsupported.because("a replica's files need a local file system that can be written; name one in TMPDIR")
    };
    folders.find(|folder| DirBuilder::new().mode(0o700).create(folder).is_ok()).ok_or_else(none)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "replica {} is ready as process {}", self.replica, self.pid)?;
        self.ports.iter().try_for_each(|port| write!(f, "\n  {port}"))?;
        write!(f, "\n  what it writes is in {}", self.files.display())
    }
}

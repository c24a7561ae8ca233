//! The settings.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpunap_control::Kind;
use gpunap_protocol::units;

/// The variable that gives the API key.
pub const KEY_VARIABLE: &str = "GPUNAP_API_KEY";
/// What stands for the port in a command.
pub const PORT: &str = "${PORT}";
/// Longer than any process lives, and short enough to add to an instant.
pub(crate) const NEVER: Duration = Duration::from_secs(100 * 365 * 86400);

/// All that `serve` is told.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// What a later `serve` of the same models has too, and by which it finds their jobs.
    pub identity: String,
    /// Where it listens.
    pub listen: SocketAddr,
    /// What every request has to show.
    pub api_key: Option<String>,
    /// Whether the models run on the simulated driver.
    pub simulated: bool,
    /// The folder in which their commands run.
    pub folder: PathBuf,
    /// The folder for their output.
    pub logs: Option<PathBuf>,
    /// The folder for the GPU data of those that have sunk to disk.
    pub disk: Option<PathBuf>,
    /// The largest body of a request.
    pub max_body: u64,
    /// How many requests may wait for one model.
    pub max_waiting: usize,
    /// How long a request may wait for its model.
    pub max_wait: Duration,
    /// How long a busy model goes on taking requests, from its wake, if another needs its room.
    pub turn: Duration,
    /// How long requests get to finish at the end.
    pub drain: Duration,
    /// Whether the only model gets every request, whatever that names.
    pub takes_all: bool,
    /// The models.
    pub models: Vec<Model>,
}

/// One server.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// What requests call it, and its job's name.
    pub name: String,
    /// Its program and arguments, or nothing.
    pub command: Vec<String>,
    /// A store to restore it from.
    pub snapshot: Option<PathBuf>,
    /// Its port, unless `serve` picks one.
    pub port: Option<u16>,
    /// Its GPUs, by number or UUID. None means all.
    pub gpus: Vec<String>,
    /// Variables for its command.
    pub env: BTreeMap<String, String>,
    /// The path that answers once it is ready.
    pub health: Option<String>,
    /// The paths below this one are its own.
    pub prefix: Option<String>,
    /// Whether it is never parked.
    pub pinned: bool,
    /// How long it stays awake without a request.
    pub idle: Duration,
    /// How long it then keeps its context on the GPU.
    pub off_gpu_after: Duration,
    /// How long it then stays in host memory.
    pub disk_after: Duration,
    /// How long it may take to get ready.
    pub start_timeout: Duration,
}

impl Config {
    /// The defaults, for these models.
    pub fn new(identity: String, models: Vec<Model>) -> Self {
        Self {
            identity,
            listen: (Ipv4Addr::LOCALHOST, 8000).into(),
            api_key: None,
            simulated: false,
            folder: ".".into(),
            logs: None,
            disk: None,
            max_body: 32 << 20,
            max_waiting: 256,
            max_wait: Duration::from_secs(300),
            turn: Duration::from_secs(5),
            drain: Duration::from_secs(30),
            takes_all: false,
            models,
        }
    }

    pub(crate) fn check_exposure(&self) -> gpunap_control::Result<()> {
        if self.api_key.is_some() || self.listen.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        Err(Kind::Failed.because(format_args!(
            "other machines could reach {}, so it needs an API key; set {KEY_VARIABLE}, or listen on 127.0.0.1",
            self.listen
        )))
    }
}

impl Model {
    /// The defaults, for this command.
    pub fn new(name: String, command: Vec<String>) -> Self {
        Self {
            name,
            command,
            snapshot: None,
            port: None,
            gpus: Vec::new(),
            env: BTreeMap::new(),
            health: None,
            prefix: None,
            pinned: false,
            idle: Duration::from_secs(60),
            off_gpu_after: Duration::from_secs(600),
            disk_after: Duration::from_secs(3600),
            start_timeout: Duration::from_secs(900),
        }
    }

    /// Whether `serve` can tell where it listens.
    pub fn has_port(&self) -> bool {
        self.port.is_some() || self.command.iter().chain(self.env.values()).any(|word| word.contains(PORT))
    }

    pub(crate) fn health_path(&self) -> &str {
        self.health.as_deref().unwrap_or("/health")
    }

    /// Whether the two could be on one GPU. A number and a UUID may mean the same.
    pub(crate) fn may_meet(&self, other: &Self) -> bool {
        let is_number = |gpu: &String| gpu.parse::<u32>().is_ok();
        let may_be = |a: &String, b: &String| match (is_number(a), is_number(b)) {
            (true, true) => a == b,
            (false, false) => a.starts_with(b) || b.starts_with(a),
            _ => true,
        };
        self.gpus.is_empty()
            || other.gpus.is_empty()
            || self.gpus.iter().any(|a| other.gpus.iter().any(|b| may_be(a, b)))
    }
}

/// Reads `127.0.0.1:8000`, `localhost:8000`, or a port alone, which is on loopback.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let found = match text.parse::<u16>() {
        Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6)),
    };
    found.ok_or_else(|| format!("'{text}' is not an address; write it like 127.0.0.1:8000"))
}

/// Reads a duration, or `never`.
pub fn time(text: &str) -> Result<Duration, String> {
    if text.trim().eq_ignore_ascii_case("never") { Ok(NEVER) } else { units::duration(text) }
}

/// Whether a store is worth a try. Only its restore finds out about one in a bucket.
pub(crate) fn may_exist(store: &Path) -> bool {
    gpunap_s3::Location::is_meant(store) || store.is_dir()
}

/// Reads the path of a URL.
pub fn url_path(text: &str) -> Result<String, String> {
    let is_path = text.starts_with('/') && text.parse::<hyper::http::uri::PathAndQuery>().is_ok_and(|it| it == text);
    if is_path && text.is_ascii() { Ok(text.into()) } else { Err(format!("'{text}' is not a path like /name")) }
}

/// Reads an API key.
pub fn key(text: &str) -> Result<String, String> {
    let key = Some(text.trim()).filter(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()));
    key.map(String::from).ok_or_else(|| "an API key is one word of ASCII letters, digits and signs".into())
}

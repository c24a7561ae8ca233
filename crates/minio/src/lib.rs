//! A real S3 server on loopback, for the tests and the benchmark. It needs `minio` and `rclone` on `PATH`.

mod relay;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use relay::Relay;
use rustix::process::{Signal, set_parent_process_death_signal};
use tempfile::TempDir;

/// The bucket that a server starts with.
pub const BUCKET: &str = "jobs";
const PATIENCE: Duration = Duration::from_secs(90);

/// The server and its data. Both end with it, and the server also with the thread that started it.
pub struct Server {
    folder: TempDir,
    child: Child,
    /// Where it listens. That changes at a restart.
    pub address: SocketAddr,
    /// Its secret access key.
    pub secret: String,
}

impl Server {
    /// Starts a server whose data is in a new folder in `parent`.
    pub fn start(parent: &Path) -> io::Result<Self> {
        let (folder, mut random) = (tempfile::Builder::new().prefix("gpunap-minio-").tempdir_in(parent)?, [0; 16]);
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let secret = format!("{:032x}", u128::from_le_bytes(random));
        let (child, address) = launch(folder.path(), &secret)?;
        let server = Self { folder, child, address, secret };
        server.run(&["mkdir", &format!("s3:{BUCKET}")]).map(|_| server)
    }

    /// Kills the server.
    pub fn kill(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    /// Kills the server, and starts it with the same data.
    pub fn restart(&mut self) -> io::Result<()> {
        self.kill();
        (self.child, self.address) = launch(self.folder.path(), &self.secret)?;
        Ok(())
    }

    /// What gpunap needs to use this server, which it reaches at `address`.
    pub fn variables(&self, address: SocketAddr) -> Vec<(String, String)> {
        let endpoint = format!("http://{address}");
        let all = [
            ("AWS_ENDPOINT_URL_S3", &*endpoint),
            ("AWS_METADATA_ENDPOINT", &endpoint),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ACCESS_KEY_ID", "gpunap-user"),
            ("AWS_SECRET_ACCESS_KEY", &self.secret),
            ("AWS_SESSION_TOKEN", ""),
            ("NO_PROXY", "127.0.0.1"),
            ("GPUNAP_S3_KEY", &self.secret.chars().rev().collect::<String>()),
        ];
        all.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// `rclone`, to which this server is `s3:`.
    pub fn rclone(&self) -> Command {
        let mut command = bare("rclone", self.folder.path());
        let endpoint = format!("http://{}", self.address);
        let settings =
            [("TYPE", "s3"), ("PROVIDER", "Minio"), ("ENDPOINT", &endpoint), ("ACCESS_KEY_ID", "gpunap-user")];
        let settings = settings.into_iter().chain([("SECRET_ACCESS_KEY", &*self.secret)]);
        command.envs(settings.map(|(name, value)| (format!("RCLONE_CONFIG_S3_{name}"), value)));
        command.args(["--config", "/dev/null", "--quiet"]);
        command
    }

    /// Runs that with these arguments, and gives its output.
    pub fn run(&self, arguments: &[&str]) -> io::Result<Vec<u8>> {
        let output = self.rclone().args(arguments).output().map_err(|cause| missing("rclone", cause))?;
        let failure = || io::Error::other(format!("rclone failed: {}", String::from_utf8_lossy(&output.stderr)));
        if output.status.success() { Ok(output.stdout) } else { Err(failure()) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A program that gets no credentials, proxy or settings of the user's.
fn bare(program: &str, home: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .env("HOME", home)
        .stdin(Stdio::null());
    command
}

fn missing(program: &str, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot run {program}: {cause}"))
}

fn launch(folder: &Path, secret: &str) -> io::Result<(Child, SocketAddr)> {
    let (log, started) = (folder.join("log"), Instant::now());
    // Somebody else may take the port before the server does, which then ends.
    for _ in 0..5 {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let (mut command, output) = (bare("minio", folder), File::create(&log)?);
        command.args(["server", "--address", &address.to_string()]).arg(folder.join("data"));
        command.envs([("MINIO_ROOT_USER", "gpunap-user"), ("MINIO_ROOT_PASSWORD", secret)]);
        // It then talks to nobody, and takes a folder on the root file system.
        command.envs(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"].map(|name| (name, "off")));
        command.env("MINIO_CI_CD", "on").stdout(output.try_clone()?).stderr(output);
        // SAFETY: it is one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command.spawn().map_err(|cause| missing("minio", cause))?;
        while child.try_wait()?.is_none() && started.elapsed() < PATIENCE {
            // It names its address once it has it, so that nobody else is asked.
            if fs::read_to_string(&log)?.contains(&format!("API: http://{address}"))
                && is_ready(address).unwrap_or(false)
            {
                return Ok((child, address));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = child.kill().and_then(|()| child.wait());
    }
    Err(io::Error::other(format!("minio does not start: {}", fs::read_to_string(&log)?)))
}

fn is_ready(address: SocketAddr) -> io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\n\r\n")?;
    Ok(io::read_to_string(stream)?.split(' ').nth(1) == Some("200"))
}

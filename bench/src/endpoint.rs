//! An HTTP server on loopback that a case has started, and a client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use gpunap_os::process::ProcessId;
use rustix::process::Signal;
use serde_json::Value;

use crate::job::Job;
use crate::rig::Rig;
use crate::{Doing, Result, interrupt};

/// One connection, which is kept for many requests as real clients do.
pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(port: u16, limit: Duration) -> Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).doing("connecting")?;
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(limit))).doing("connecting")?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Posts `body`, or gets the path if that is null. Returns the seconds that it took, and the answer.
    pub fn ask(&mut self, path: &str, body: &Value) -> Result<(f64, Value)> {
        interrupt::check()?;
        let (method, body) = if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
        let request =
            format!("{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let start = Instant::now();
        self.0.get_mut().write_all(request.as_bytes()).doing(path)?;
        let head: Vec<String> =
            self.0.by_ref().lines().map_while(|it| it.ok()).take_while(|it| !it.is_empty()).collect();
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut answer = vec![0; length.ok_or_else(|| format!("{path} gave no answer"))?];
        self.0.read_exact(&mut answer).doing(path)?;
        let seconds = start.elapsed().as_secs_f64();
        let answer: Value = serde_json::from_slice(&answer).doing(path)?;
        if head[0].contains(" 200") { Ok((seconds, answer)) } else { Err(format!("{path} gave {answer}")) }
    }
}

/// See the module. Dropping it ends the server.
pub struct Endpoint {
    pub job: Job,
    pub port: u16,
    limit: Duration,
}

impl Endpoint {
    /// Starts the command that `make` gives for a free port, and waits until it listens.
    pub fn start(rig: &Rig, make: impl FnOnce(u16) -> Command) -> Result<Self> {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|probe| probe.local_addr());
        let (port, limit) = (free.doing("finding a free port")?.port(), 3 * rig.limit);
        let job = Job::start(make(port), &rig.path(&format!("port-{port}.log")), rig.limit)?;
        let mut endpoint = Self { job, port, limit };
        endpoint.wait("it listens", |it| Ok(it.client().is_ok()))?;
        Ok(endpoint)
    }

    pub fn client(&self) -> Result<Client> {
        Client::connect(self.port, self.limit)
    }

    pub fn wait(&mut self, what: &str, holds: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !holds(self)? {
            interrupt::check()?;
            if self.job.ended().is_some() || start.elapsed() > self.limit {
                return Err(format!("waited in vain until {what}\n{}", self.job.stderr()));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.job.ended().is_none() && ProcessId::of(self.job.pid()).is_some_and(|it| it.signal(Signal::TERM)) {
            self.job.wait(Duration::from_secs(30));
        }
    }
}

//! Snapshots that a job asks for itself. The job's side is `python/gpunap/_mailbox.py`.
//!
//! CRIU has to run outside the job, and the job must hold nothing that leads outside while it does. So a process that
//! wants a snapshot makes an empty memfd, sends a datagram to the supervisor's request socket, and watches the memfd:
//!
//! | It holds | Meaning |
//! |---|---|
//! | nothing | The request waits |
//! | [`TAKEN_UP`] | The snapshot is being taken. This is what the snapshot saves |
//! | that, and a line of JSON | The outcome, as `gpunap snapshot --json` prints it; or in a restored copy, `{"restored":true}` |
//!
//! Anybody can send one, but only the job's own processes are searched for mailboxes.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use gpunap_os::namespace::Namespaces;
use gpunap_os::process;
use gpunap_protocol::{Result, socket};
use rustix::net::SocketType;
use serde::Serialize;
use serde_json::{Value, json};

const LINK: &str = "/memfd:gpunap-mailbox (deleted)";
const TAKEN_UP: &[u8] = b" ";

/// The supervisor's socket. Its name has the pid namespace of the job's root, and the root's pid there.
pub struct RequestSocket {
    socket: UnixDatagram,
    root: u32,
}

impl RequestSocket {
    pub fn of(root: u32) -> Result<Self> {
        let (namespace, own_pid) =
            (process::namespace(root, "pid").unwrap_or(0), process::own_pid(root).unwrap_or(root));
        let name = format!("gpunap/supervisor/{namespace}/{own_pid}/{}", random_name()?);
        // A root that has ended by now has none.
        let network = Namespaces::of(root, &["net"]).unwrap_or_default();
        let socket = UnixDatagram::from(socket::bind_in(&network, &name, SocketType::DGRAM)?);
        socket.set_nonblocking(true)?;
        Ok(Self { socket, root })
    }

    /// Takes up the requests that wait, if a datagram has come.
    pub fn requests(&self) -> Requests {
        if self.socket.recv(&mut [0]).is_err() {
            return Requests::default();
        }
        let mut waiting = mailboxes(self.root, 0);
        waiting.retain(|mailbox| mailbox.write_all_at(TAKEN_UP, 0).is_ok());
        Requests(waiting)
    }
}

/// A part of a socket's name that nobody can guess.
pub fn random_name() -> Result<String> {
    let mut bytes = [0; 8];
    socket::random(&mut bytes)?;
    Ok(format!("{:016x}", u64::from_ne_bytes(bytes)))
}

/// Requests that have been taken up. One snapshot serves them all.
#[derive(Default)]
pub struct Requests(Vec<File>);

impl Requests {
    pub fn any(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn answer(self, outcome: &Result<impl Serialize>) {
        self.write(&outcome.as_ref().map_or_else(|failure| json!({ "error": failure }), |taken| json!(taken)));
    }

    fn write(self, answer: &Value) {
        let line = format!("{answer}\n");
        self.0.iter().for_each(|mailbox| _ = mailbox.write_all_at(line.as_bytes(), TAKEN_UP.len() as u64));
    }
}

/// Tells the processes that asked for a snapshot that they have been restored from it.
pub fn tell_restored(root: u32) {
    Requests(mailboxes(root, TAKEN_UP.len())).write(&json!({ "restored": true }));
}

/// The job's mailboxes that hold `len` bytes.
fn mailboxes(root: u32, len: usize) -> Vec<File> {
    let is_mailbox = |link: &Path| fs::read_link(link).is_ok_and(|target| target == Path::new(LINK));
    let links = process::tree(root).into_iter().flat_map(process::descriptors);
    // The descriptor may have been reused since it was looked at, so what has been opened is checked again.
    links
        .filter(|(_, target)| target == Path::new(LINK))
        .flat_map(|(link, _)| File::options().read(true).write(true).open(link))
        .filter(|file| is_mailbox(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()))
        .filter(|file| file.metadata().is_ok_and(|metadata| metadata.len() == len as u64))
        .collect()
}

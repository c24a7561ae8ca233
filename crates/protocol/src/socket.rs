//! Finding and trusting the other side.
//!
//! Sockets are in the abstract namespace, so they need no folder and leave nothing behind. That namespace has no
//! permissions: both ends check the peer's credentials, and a job's name ends in a random part so that nobody can
//! take it first.

use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Channel, Kind, Result};

const JOB_PREFIX: &str = "gpunap/job/";

/// The name of a process's control thread while the process has no socket because CRIU is at work on it.
pub const DETACHED_THREAD: &str = "gpunap-parked";

/// The name of a thread that a process has from `cuda-checkpoint`'s lock until its buffers are back.
pub const LOCKED_THREAD: &str = "gpunap-locked";

/// Fills `bytes` from the kernel's random source.
pub fn random(mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let got = rustix::io::retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))?;
        bytes = &mut bytes[got..];
    }
    Ok(())
}

/// Listens on `name`.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Listens as this process's control socket.
pub fn listen_as_job() -> io::Result<UnixListener> {
    let mut salt = [0; 8];
    random(&mut salt)?;
    listen(&format!("{JOB_PREFIX}{}/{:016x}", std::process::id(), u64::from_ne_bytes(salt)))
}

/// The pid and user of the other end. Outside our pid namespace its pid is 0, which rustix could not return.
pub fn peer(stream: &UnixStream) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: `peer` is writable for `len` bytes.
    let failed = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if failed == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

/// This process's effective user.
pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Whether the other end is this user or root.
pub fn is_trusted(stream: &UnixStream) -> bool {
    peer(stream).is_ok_and(|peer| peer.uid == 0 || peer.uid == user())
}

/// Connects to `name`, whoever listens there. A listener that has stopped accepting gives an error, and no wait.
pub fn connect(name: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let stream = UnixStream::from(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
    rustix::net::connect(&stream, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    stream.set_nonblocking(false).map(|()| stream)
}

/// The control sockets in this network namespace, each with the pid that its process knows itself by.
pub fn job_names() -> Vec<(u32, String)> {
    const LISTENING: &str = "00010000";
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let parse = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let name = fields.get(7).filter(|_| fields[3] == LISTENING)?.strip_prefix('@')?;
        Some((name.strip_prefix(JOB_PREFIX)?.split_once('/')?.0.parse().ok()?, name.to_owned()))
    };
    String::from_utf8_lossy(&table).lines().filter_map(parse).collect()
}

/// Connects to the control socket of process `pid`, among `names`.
pub fn connect_among(pid: u32, names: &[(u32, String)]) -> Option<Channel> {
    // The kernel cuts a process's name at 15 bytes, also within a character.
    let status = String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
    let inner = status.lines().find_map(|line| line.strip_prefix("NSpid:")?.split_whitespace().last()?.parse().ok());
    let mut streams = names.iter().filter(|(own, _)| *own == inner.unwrap_or(pid)).flat_map(|(_, name)| connect(name));
    streams.find(|stream| peer(stream).is_ok_and(|peer| peer.pid as u32 == pid)).map(Channel::from)
}

/// Connects to the control socket of process `pid`.
pub fn connect_to_job(pid: u32) -> Result<Channel> {
    connect_among(pid, &job_names())
        .ok_or_else(|| Kind::NoJob.because(format_args!("process {pid} has no gpunap control socket")))
}

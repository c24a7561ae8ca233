//! Finding and trusting the other side.
//!
//! Sockets are in the abstract namespace, so they need no folder and leave nothing behind. That namespace has no
//! permissions: both ends check the peer's credentials, and a job's name ends in a random part so that nobody can
//! take it first.
//!
//! Each network namespace has its own such names. One that gpunap has made for a job is announced in the namespace in
//! which it was made, and `NAME@PID` stands for a name in the namespace of that process.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};

use gpunap_os::namespace::{Namespaces, is_rootless};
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
    peer(stream).is_ok_and(|peer| peer.uid == 0 || peer.uid == user() || is_root_outside(peer.uid))
}

/// Whether `uid` is how root shows in this user namespace. Others show so too, but cannot enter its own network.
fn is_root_outside(uid: u32) -> bool {
    let text = |path| std::fs::read_to_string(path).unwrap_or_default();
    let knows_one_user = || text("/proc/self/uid_map").split_whitespace().skip(2).eq(["1"]);
    let owns_network = || {
        // SAFETY: the request takes no argument, and returns a new descriptor.
        std::fs::File::open("/proc/self/ns/net").is_ok_and(|network| unsafe {
            let owner = libc::ioctl(network.as_raw_fd(), libc::NS_GET_USERNS);
            owner >= 0 && libc::close(owner) == 0
        })
    };
    text("/proc/sys/kernel/overflowuid").trim().parse() == Ok(uid) && knows_one_user() && owns_network()
}

/// A socket with this name in a network namespace. It does not listen yet.
pub fn bind_in(network: &Namespaces, name: &str, kind: SocketType) -> io::Result<OwnedFd> {
    let socket = new_socket(network, kind, SocketFlags::empty())?;
    rustix::net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    Ok(socket)
}

fn new_socket(network: &Namespaces, kind: SocketType, flags: SocketFlags) -> io::Result<OwnedFd> {
    network.within(|| Ok(rustix::net::socket_with(AddressFamily::UNIX, kind, flags | SocketFlags::CLOEXEC, None)?))
}

/// The start of the announcements whose pids mean something here.
fn network_prefix() -> String {
    format!("gpunap/network/{}/", rustix::fs::stat("/proc/self/ns/pid").map_or(0, |pids| pids.st_ino))
}

/// Has commands look for jobs in the network namespace of `holder` too, until the result is dropped.
pub fn announce_network(holder: u32) -> io::Result<UnixDatagram> {
    bind_in(&Namespaces::default(), &format!("{}{holder}", network_prefix()), SocketType::DGRAM).map(Into::into)
}

/// Connects to `name`, whoever listens there. A listener that has stopped accepting gives an error, and no wait.
pub fn connect(name: &str) -> io::Result<UnixStream> {
    let (name, network) = match name.split_once('@').and_then(|(name, pid)| Some((name, pid.parse().ok()?))) {
        Some((name, pid)) => (name, Namespaces::of(pid, &["net"])?),
        None => (name, Namespaces::default()),
    };
    let stream = UnixStream::from(new_socket(&network, SocketType::STREAM, SocketFlags::NONBLOCK)?);
    rustix::net::connect(&stream, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    stream.set_nonblocking(false).map(|()| stream)
}

/// The names in the network namespace of a process, each with whether its socket listens.
fn names(process: impl std::fmt::Display) -> Vec<(String, bool)> {
    const LISTENING: &str = "00010000";
    let table = std::fs::read(format!("/proc/{process}/net/unix")).unwrap_or_default();
    let parse = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        Some((fields.get(7)?.strip_prefix('@')?.to_owned(), fields[3] == LISTENING))
    };
    String::from_utf8_lossy(&table).lines().filter_map(parse).collect()
}

/// The control sockets among `names`, which are those of the process `beside` if that is given.
fn of_jobs(names: &[(String, bool)], beside: Option<u32>) -> Vec<(u32, String)> {
    let place = beside.map(|pid| format!("@{pid}")).unwrap_or_default();
    let parse = |(name, listens): &(String, bool)| {
        let own_pid = name.strip_prefix(JOB_PREFIX).filter(|_| *listens)?.split_once('/')?.0.parse().ok()?;
        Some((own_pid, format!("{name}{place}")))
    };
    names.iter().filter_map(parse).collect()
}

/// The control sockets in this network namespace and in those that are announced in it, each with the pid that its
/// process knows itself by.
pub fn job_names() -> Vec<(u32, String)> {
    let own = names("self");
    let holders = holders(&own).into_iter();
    of_jobs(&own, None).into_iter().chain(holders.flat_map(|pid| of_jobs(&names(pid), Some(pid)))).collect()
}

/// A process in each network namespace that is announced in this one.
pub fn announced_networks() -> Vec<u32> {
    holders(&names("self"))
}

fn holders(names: &[(String, bool)]) -> Vec<u32> {
    let prefix = network_prefix();
    let named = names.iter().filter_map(|(name, _)| name.strip_prefix(&prefix)?.parse().ok());
    named.filter(|&pid| is_elsewhere(pid)).collect()
}

/// Whether a process is in another network namespace, and may be looked at.
fn is_elsewhere(pid: u32) -> bool {
    Namespaces::of(pid, &["net"]).is_ok_and(|network| network.is_apart())
}

/// Connects to the control socket of process `pid`, among those that are `known`.
pub fn connect_among(pid: u32, known: &[(u32, String)]) -> Option<Channel> {
    // The kernel cuts a process's name at 15 bytes, also within a character.
    let status = String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
    let inner = status.lines().find_map(|line| line.strip_prefix("NSpid:")?.split_whitespace().last()?.parse().ok());
    // A user's own job can be reached even if its namespace has lost the process that announces it.
    let beside = (is_rootless() && is_elsewhere(pid)).then(|| of_jobs(&names(pid), Some(pid)));
    let candidates = beside.as_deref().unwrap_or(known).iter().filter(|(own, _)| *own == inner.unwrap_or(pid));
    let mut streams = candidates.flat_map(|(_, name)| connect(name));
    streams.find(|stream| peer(stream).is_ok_and(|peer| peer.pid as u32 == pid)).map(Channel::from)
}

/// Connects to the control socket of process `pid`.
pub fn connect_to_job(pid: u32) -> Result<Channel> {
    let known = if is_elsewhere(pid) { job_names() } else { of_jobs(&names("self"), None) };
    connect_among(pid, &known)
        .ok_or_else(|| Kind::NoJob.because(format_args!("process {pid} has no gpunap control socket")))
}

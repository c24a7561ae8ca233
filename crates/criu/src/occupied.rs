//! Finds what holds the job's addresses and file locks, and clears what its dead connections have left.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::error::{Error, Result, checked};
use crate::present::{self, Present};
use crate::sockets::{Bound, Tcp};
use crate::tree::Lock;
use crate::{Pid, proc};

/// What a restore has to wait for.
pub(crate) enum Obstacle {
    /// A process holds it.
    Held(String),
    /// Closed connections, which run out by themselves unless they can be cleared.
    Closed(Vec<Present>),
}

/// The first obstacle, or an error for one that no waiting removes.
pub(crate) fn obstacle(sockets: &[Tcp], others: &[Bound], locks: &[Lock]) -> Result<Option<Obstacle>> {
    let refused = |kind| sockets.iter().find(|socket| bind_failure(socket) == Some(kind)).map(|socket| socket.local);
    if let Some(ip) = refused(ErrorKind::AddrNotAvailable).map(|address| address.ip()) {
        return Err(Error::Unsupported(format!(
            "the job has sockets at {ip}, which is not an address of this machine; add it (`ip address add {ip} dev lo`), \
             or start such jobs with NCCL_SOCKET_IFNAME=lo and GLOO_SOCKET_IFNAME=lo"
        )));
    }
    for bound in others {
        if let Some(problem) = taken(bound)? {
            return Ok(Some(Obstacle::Held(problem)));
        }
    }
    let mut present = if sockets.is_empty() { Vec::new() } else { present::list(std::process::id() as Pid) };
    present.retain(|present| sockets.iter().any(|socket| obstructs(present, socket)));
    let in_use = |address| Obstacle::Held(format!("the job's TCP address {address} is in use"));
    Ok(if let Some(lock) = locks.iter().find(|lock| is_held(lock)) {
        Some(Obstacle::Held(format!("the job's lock on {} is taken{}", lock.path.display(), by_whom(&lock.path))))
    } else if let Some(live) = present.iter().find(|present| !present.dead) {
        Some(in_use(live.local))
    } else if !present.is_empty() {
        Some(Obstacle::Closed(present))
    } else {
        refused(ErrorKind::AddrInUse).map(in_use)
    })
}

fn by_whom(path: &Path) -> String {
    let inode = rustix::fs::stat(path).map(|file| file.st_ino).ok();
    let locks = procfs::locks().unwrap_or_default();
    let holder = locks.iter().filter(|lock| Some(lock.inode) == inode).find_map(|lock| lock.pid);
    holder.map(|pid| format!(" by {}", proc::describe(pid))).unwrap_or_default()
}

fn socket(family: AddressFamily, kind: SocketType) -> io::Result<OwnedFd> {
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// Says so if another socket has this address. CRIU would take a path away from it.
fn taken(bound: &Bound) -> Result<Option<String>> {
    let in_use = |outcome: io::Result<()>| outcome.is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    Ok(match bound {
        Bound::Path(path) => match fs::symlink_metadata(path) {
            Ok(found) if !found.file_type().is_socket() => {
                let path = path.display();
                return Err(Error::Files(format!(
                    "{path} was a socket of the job, and is something else now; move it away"
                )));
            }
            found => {
                (found.is_ok() && has_owner(path)).then(|| format!("the job's socket {} is in use", path.display()))
            }
        },
        Bound::Abstract(name, kind) => {
            let bind = || {
                Ok(net::bind(
                    socket(AddressFamily::UNIX, SocketType::from_raw(*kind))?,
                    &SocketAddrUnix::new_abstract_name(name)?,
                )?)
            };
            in_use(bind()).then(|| format!("the job's socket @{} is in use", name.escape_ascii()))
        }
        Bound::Udp(address) => {
            let bind = || Ok(net::bind(shared(*address, SocketType::DGRAM)?, address)?);
            in_use(bind()).then(|| format!("the job's UDP address {address} is in use"))
        }
    })
}

/// Whether a socket is bound at a path. Connecting a datagram socket tells, and a listener notices nothing of it.
fn has_owner(path: &Path) -> bool {
    let connect = || -> io::Result<_> {
        // The path itself may be too long for an address.
        let file = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
        let address = SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        Ok(net::connect(socket(AddressFamily::UNIX, SocketType::DGRAM)?, &address))
    };
    matches!(connect(), Ok(Ok(()) | Err(Errno::PROTOTYPE | Errno::PERM)))
}

fn obstructs(present: &Present, socket: &Tcp) -> bool {
    if socket.local.port() == 0 || present.local.port() != socket.local.port() {
        return false;
    }
    if socket.remote.port() != 0 {
        return (present.local, present.remote) == (socket.local, socket.remote);
    }
    let (ours, theirs) = (socket.local.ip(), present.local.ip());
    let covers =
        |any: std::net::IpAddr, other: std::net::IpAddr| any.is_unspecified() && (any.is_ipv6() || other.is_ipv4());
    // A closed connection of a server with SO_REUSEADDR is in nobody's way.
    (ours == theirs || covers(ours, theirs) || covers(theirs, ours))
        && (present.listens && !socket.shares_port
            || present.dead && bind_failure(socket) == Some(ErrorKind::AddrInUse))
}

/// Why CRIU could not give this socket its address, if it could not.
///
/// Only the kernel knows whether a port's holder shares it, so this binds as CRIU will. It does not listen, and so
/// takes no caller from that holder.
fn bind_failure(socket: &Tcp) -> Option<ErrorKind> {
    let connected = socket.remote.port() != 0;
    // A connection is bound by force, and needs only the host's address.
    let address = SocketAddr::new(socket.local.ip(), if connected { 0 } else { socket.local.port() });
    let bind = || -> io::Result<()> {
        let probe = shared(address, SocketType::STREAM)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&probe, socket.ipv6_only)?;
            sockopt::set_ip_freebind(&probe, !connected)?;
        }
        Ok(net::bind(probe, &address)?)
    };
    (socket.local.port() != 0).then(|| bind().err()).flatten().map(|error| error.kind())
}

/// A socket that shares its address where it can, as CRIU's do while they are restored.
fn shared(address: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
    let socket = socket(family(address), kind)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    Ok(socket)
}

/// Ends a TIME_WAIT: a socket in repair mode takes over the pair of addresses and closes, all without a packet.
/// The kernel allows that only if the peer has sent timestamps, which pasta does not.
pub(crate) fn clear(dead: &Present) -> io::Result<()> {
    let (socket, on) = (socket(family(dead.local), SocketType::STREAM)?, 1i32);
    // SAFETY: the descriptor is open, and the value comes with its length. rustix lacks this option.
    checked(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_REPAIR, (&raw const on).cast(), 4)
    })?;
    net::bind(&socket, &dead.local)?;
    Ok(net::connect(&socket, &dead.remote)?)
}

/// Whether another process holds a conflicting lock, for which CRIU would wait without end.
fn is_held(lock: &Lock) -> bool {
    let Some(file) =
        Some(&lock.path).filter(|path| path.is_file() || path.is_dir()).and_then(|path| File::open(path).ok())
    else {
        return false;
    };
    let Some((start, length)) = lock.range else {
        let attempt = if lock.exclusive { file.try_lock() } else { file.try_lock_shared() };
        let _ = file.unlock();
        return matches!(attempt, Err(std::fs::TryLockError::WouldBlock));
    };
    let typ = if lock.exclusive { FlockType::WriteLock } else { FlockType::ReadLock };
    fcntl_getlk(&file, &Flock { start: start as u64, length: length as u64, ..typ.into() })
        .is_ok_and(|held| held.is_some())
}

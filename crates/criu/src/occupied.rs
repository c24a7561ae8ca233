//! Waits for the job's ports and file locks to be free, and clears what its dead connections have left.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{mem, thread};

use crate::error::{Error, Result, checked};
use crate::present::{self, Present};
use crate::sockets::Tcp;
use crate::tree::Lock;

/// The kernel forgets a closed connection after a minute.
const LINGERING: Duration = Duration::from_secs(65);

pub(crate) fn wait_until_free(sockets: &[Tcp], locks: &[Lock], patience: Duration) -> Result<()> {
    let refused = |kind| sockets.iter().find(|socket| bind_failure(socket) == Some(kind)).map(|socket| socket.local);
    if let Some(ip) = refused(ErrorKind::AddrNotAvailable).map(|address| address.ip()) {
        return Err(Error::Unsupported(format!(
            "the job has sockets at {ip}, which is not an address of this machine; add it (`ip address add {ip} dev lo`), \
             or start such jobs with NCCL_SOCKET_IFNAME=lo and GLOO_SOCKET_IFNAME=lo"
        )));
    }
    let start = Instant::now();
    let mut cleared = false;
    loop {
        let mut obstacles = if sockets.is_empty() { Vec::new() } else { present::list("thread-self") };
        obstacles.retain(|present| sockets.iter().any(|socket| obstructs(present, socket)));
        let (problem, limit) = if let Some(lock) = locks.iter().find(|lock| is_held(lock)) {
            (format!("the job's lock on {} is taken", lock.path.display()), patience)
        } else if let Some(live) = obstacles.iter().find(|present| !present.dead) {
            (format!("the job's TCP address {} is in use", live.local), patience)
        } else if let Some(dead) = obstacles.first() {
            // What cannot be cleared runs out by itself.
            obstacles.iter().for_each(|dead| drop(clear(dead)));
            if !mem::replace(&mut cleared, true) {
                continue;
            }
            (format!("a closed connection still occupies the job's TCP address {}", dead.local), LINGERING)
        } else if let Some(address) = refused(ErrorKind::AddrInUse) {
            (format!("the job's TCP address {address} is in use"), patience)
        } else {
            return Ok(());
        };
        if start.elapsed() >= limit {
            return Err(Error::Occupied(problem));
        }
        thread::sleep(Duration::from_millis(50));
    }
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
    (present.listens && !socket.shares_port || present.dead)
        && (ours == theirs || covers(ours, theirs) || covers(theirs, ours))
}

/// Why CRIU could not give this socket its address, if it could not.
///
/// Only the kernel knows whether a port's holder shares it, so this binds as CRIU will. It does not listen, and so
/// takes no caller from that holder.
fn bind_failure(socket: &Tcp) -> Option<ErrorKind> {
    let connected = socket.remote.port() != 0;
    // A connection is bound by force, and needs only the host's address.
    let address = SocketAddr::new(socket.local.ip(), if connected { 0 } else { socket.local.port() });
    let mut options = vec![(libc::SOL_SOCKET, libc::SO_REUSEADDR), (libc::SOL_SOCKET, libc::SO_REUSEPORT)];
    if address.is_ipv6() {
        options.extend(socket.ipv6_only.then_some((libc::SOL_IPV6, libc::IPV6_V6ONLY)));
        options.extend((!connected).then_some((libc::SOL_IP, libc::IP_FREEBIND)));
    }
    (socket.local.port() != 0).then(|| bound(address, &options).err()).flatten().map(|error| error.kind())
}

/// Ends a TIME_WAIT: a socket in repair mode takes over the pair of addresses and closes, all without a packet.
fn clear(dead: &Present) -> io::Result<()> {
    let (socket, remote) = (bound(dead.local, &[(libc::SOL_TCP, libc::TCP_REPAIR)])?, raw_address(dead.remote));
    // SAFETY: the descriptor is open, and the address comes with its length.
    checked(unsafe { libc::connect(socket.as_raw_fd(), remote.as_ptr().cast(), remote.len() as u32) }).map(drop)
}

/// A TCP socket at `address`, with `options` switched on before it is bound.
fn bound(address: SocketAddr, options: &[(c_int, c_int)]) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (address, on): (_, c_int) = (raw_address(address), 1);
    // SAFETY: the new descriptor has no other owner, and each pointer comes with the length of what it points to.
    unsafe {
        let socket = OwnedFd::from_raw_fd(checked(libc::socket(family, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0))?);
        for &(level, option) in options {
            checked(libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), 4))?;
        }
        checked(libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32))?;
        Ok(socket)
    }
}

/// The bytes of a `sockaddr_in` or `sockaddr_in6`.
fn raw_address(address: SocketAddr) -> Vec<u8> {
    let head = |family: c_int| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address {
        SocketAddr::V4(v4) => [&head(libc::AF_INET)[..], &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => [&head(libc::AF_INET6)[..], &[0; 4], &v6.ip().octets(), &[0; 4]].concat(),
    }
}

/// Whether another process holds a conflicting lock, for which CRIU would wait without end.
fn is_held(lock: &Lock) -> bool {
    let Some(file) =
        Some(&lock.path).filter(|path| path.is_file() || path.is_dir()).and_then(|path| File::open(path).ok())
    else {
        return false;
    };
    let Some((l_start, l_len)) = lock.range else {
        let attempt = if lock.exclusive { file.try_lock() } else { file.try_lock_shared() };
        let _ = file.unlock();
        return matches!(attempt, Err(std::fs::TryLockError::WouldBlock));
    };
    let l_type = if lock.exclusive { libc::F_WRLCK } else { libc::F_RDLCK } as i16;
    let mut query = libc::flock { l_type, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
    // SAFETY: `query` is a valid lock description, which the call overwrites.
    let asked = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &mut query) };
    asked == 0 && query.l_type != libc::F_UNLCK as i16
}

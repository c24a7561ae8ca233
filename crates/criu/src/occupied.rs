//! Waits for the job's ports and file locks to be free, and clears what its dead connections have left.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use crate::error::{Error, Result, checked};
use crate::procfs;
use crate::sockets::{self, LISTENING, Tcp};
use crate::tree::Lock;

/// The kernel forgets a closed connection after a minute.
const LINGERING: Duration = Duration::from_secs(65);

/// A line of `/proc/net/tcp`.
struct Present {
    local: SocketAddr,
    remote: SocketAddr,
    listens: bool,
    /// No process holds it: it is in TIME_WAIT or on its way there.
    dead: bool,
}

pub(crate) fn wait_until_free(sockets: &[Tcp], locks: &[Lock], patience: Duration) -> Result<()> {
    let start = Instant::now();
    let mut cleared = false;
    loop {
        let mut obstacles = if sockets.is_empty() { Vec::new() } else { present_sockets() };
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

fn present_sockets() -> Vec<Present> {
    let end = |text: &str| {
        let (ip, port) = text.split_once(':')?;
        let words = (0..ip.len()).step_by(8).filter_map(|at| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok());
        Some(sockets::address(words, u16::from_str_radix(port, 16).ok()?))
    };
    let parse = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [_, local, remote, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
        let state = u64::from_str_radix(state, 16).ok()?;
        // FIN_WAIT1, FIN_WAIT2, TIME_WAIT, LAST_ACK, CLOSING.
        let dead = inode == "0" && matches!(state, 4 | 5 | 6 | 9 | 11);
        Some(Present { local: end(local)?, remote: end(remote)?, listens: state == LISTENING, dead })
    };
    (procfs::text("/proc/net/tcp") + &procfs::text("/proc/net/tcp6")).lines().filter_map(parse).collect()
}

/// Ends a TIME_WAIT: a socket in repair mode takes over the pair of addresses and closes, all without a packet.
fn clear(dead: &Present) -> io::Result<()> {
    let family = if dead.local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (local, remote) = (raw_address(dead.local), raw_address(dead.remote));
    let on: libc::c_int = 1;
    // SAFETY: the new descriptor has no other owner, and each pointer comes with the length of what it points to.
    unsafe {
        let socket = OwnedFd::from_raw_fd(checked(libc::socket(family, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0))?);
        checked(libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_REPAIR, (&raw const on).cast(), 4))?;
        checked(libc::bind(socket.as_raw_fd(), local.as_ptr().cast(), local.len() as u32))?;
        checked(libc::connect(socket.as_raw_fd(), remote.as_ptr().cast(), remote.len() as u32)).map(drop)
    }
}

/// The bytes of a `sockaddr_in` or `sockaddr_in6`.
fn raw_address(address: SocketAddr) -> Vec<u8> {
    let head = |family: libc::c_int| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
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

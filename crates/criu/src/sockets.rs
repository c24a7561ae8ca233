//! The sockets in an image: which lead out of the tree, and whether those within it fit together.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use procfs::FromRead;

use crate::error::{Error, Result};
use crate::images::{self, Files, Image, Kind};
use crate::proto::Message;
use crate::{Pid, present};

const ESTABLISHED: u64 = 1;
const CLOSED: u64 = 7;
const LISTENING: u64 = 10;
const BOTH_DIRECTIONS: u64 = 3;

mod inet {
    pub const INODE: u32 = 2;
    pub const PROTOCOL: u32 = 5;
    pub const STATE: u32 = 6;
    pub const LOCAL_PORT: u32 = 7;
    pub const REMOTE_PORT: u32 = 8;
    pub const LOCAL_ADDRESS: u32 = 11;
    pub const REMOTE_ADDRESS: u32 = 12;
    pub const OPTIONS: u32 = 14;
    pub const IPV6_ONLY: u32 = 15;
    pub const INTERFACE: u32 = 17;
    pub const SHUTDOWN: u32 = 19;
    /// In `OPTIONS`.
    pub const REUSE_PORT: u32 = 17;
}

mod stream {
    pub const UNREAD: u32 = 1;
    pub const RECEIVED_UP_TO: u32 = 2;
    pub const UNACKNOWLEDGED: u32 = 3;
    pub const WRITTEN_UP_TO: u32 = 4;
    pub const UNSENT: u32 = 12;
}

mod unix {
    pub const INODE: u32 = 2;
    pub const TYPE: u32 = 3;
    pub const STATE: u32 = 4;
    pub const CRIU_FLAGS: u32 = 6;
    pub const PEER: u32 = 8;
    pub const NAME: u32 = 11;
    pub const SHUTDOWN: u32 = 12;
    pub const PERMISSIONS: u32 = 13;
    pub const DIRECTORY: u32 = 14;
    pub const DELETED: u32 = 15;
    /// In `CRIU_FLAGS`: this entry stands for a socket outside the tree.
    pub const EXTERNAL: u64 = 1;
}

/// A TCP socket in an image.
pub(crate) struct Tcp {
    id: u64,
    inode: u64,
    pub state: u64,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// Whether it was made to share its port, as every NCCL process on a machine does with one.
    pub shares_port: bool,
    pub ipv6_only: bool,
}

impl Tcp {
    fn queues(&self, images: &Path) -> Result<Image> {
        Image::read_single(images, &format!("tcp-stream-{:x}.img", self.inode))
    }

    fn stream(&self, images: &Path) -> Result<Message> {
        Ok(self.queues(images)?.entries.swap_remove(0))
    }

    /// Whether this listens for a connection from `caller`, on this machine, to `callee`.
    fn accepts(&self, caller: SocketAddr, callee: SocketAddr) -> bool {
        let ip = self.local.ip();
        (self.state, self.local.port()) == (LISTENING, callee.port())
            && (ip == callee.ip() || ip.is_unspecified() && is_internal(caller, callee))
    }

    fn peer<'a>(&self, all: &'a [Self]) -> Option<&'a Self> {
        all.iter().find(|other| (other.local, other.remote) == (self.remote, self.local))
    }
}

/// Whether a connection from this machine stays within it.
fn is_internal(local: SocketAddr, remote: SocketAddr) -> bool {
    remote.ip().is_loopback() || remote.ip() == local.ip()
}

/// An address from the 32-bit words in which the kernel keeps it. IPv4 mapped into IPv6 comes out as IPv4.
fn address(words: impl Iterator<Item = u32>, port: u16) -> SocketAddr {
    let bytes: Vec<u8> = words.flat_map(u32::to_ne_bytes).collect();
    let ip =
        <[u8; 16]>::try_from(&*bytes).map(IpAddr::from).or_else(|_| <[u8; 4]>::try_from(&*bytes).map(IpAddr::from));
    SocketAddr::new(ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()).to_canonical(), port)
}

/// A socket's local and remote address.
fn ends(socket: &Message) -> (SocketAddr, SocketAddr) {
    let end = |ip, port| address(socket.numbers(ip).map(|word| word as u32), socket.number(port) as u16);
    (end(inet::LOCAL_ADDRESS, inet::LOCAL_PORT), end(inet::REMOTE_ADDRESS, inet::REMOTE_PORT))
}

pub(crate) fn tcp(files: &Files) -> Vec<Tcp> {
    let sockets = files.of(Kind::Inet).filter(|(_, socket)| socket.number(inet::PROTOCOL) == libc::IPPROTO_TCP as u64);
    sockets
        .map(|(id, socket)| {
            let (local, remote) = ends(&socket);
            Tcp {
                id,
                inode: socket.number(inet::INODE),
                state: socket.number(inet::STATE),
                local,
                remote,
                shares_port: socket.nested(inet::OPTIONS).number(inet::REUSE_PORT) != 0,
                ipv6_only: socket.number(inet::IPV6_ONLY) != 0,
            }
        })
        .collect()
}

/// Checks that both ends of each TCP connection within the tree were saved, and in states that agree.
///
/// The kernel goes on sending for frozen processes, so data can move between the dumps of the two ends.
pub(crate) fn check_consistency(root: Pid, images: &Path, files: &Files) -> Result<()> {
    let all = tcp(files);
    check_listeners(root, &all)?;
    for socket in all.iter().filter(|socket| socket.state == ESTABLISHED) {
        let (local, remote) = (socket.local, socket.remote);
        let problem = match socket.peer(&all) {
            Some(peer) if peer.state == ESTABLISHED && !agree(&socket.stream(images)?, &peer.stream(images)?) => {
                "had data on its way"
            }
            None if all.iter().any(|listener| listener.accepts(local, remote)) => "was not accepted yet",
            _ => continue,
        };
        return Err(Error::Transient(format!("the job's connection from {local} to {remote} {problem}")));
    }
    Ok(())
}

/// Checks that no listener's queue holds a message from this machine, whose sender has hung up and is in no image.
///
/// CRIU does not save that queue. NCCL's ranks send in this way, and the restored receiver would wait for ever.
fn check_listeners(root: Pid, all: &[Tcp]) -> Result<()> {
    let listens = all.iter().any(|socket| socket.state == LISTENING);
    let present = if listens { present::list(root) } else { Vec::new() };
    for present::Present { local, remote, .. } in present.into_iter().filter(|socket| socket.holds_message) {
        if is_internal(local, remote) && all.iter().any(|listener| listener.accepts(remote, local)) {
            return Err(Error::Transient(format!("the job has yet to accept a message from {remote} at {local}")));
        }
    }
    Ok(())
}

/// Whether the receiver has all that the sender counts as acknowledged, and nothing that it has not written.
fn agree(sender: &Message, receiver: &Message) -> bool {
    let missing = sender.number(stream::WRITTEN_UP_TO).wrapping_sub(receiver.number(stream::RECEIVED_UP_TO)) as u32;
    u64::from(missing) <= sender.number(stream::UNACKNOWLEDGED)
}

/// The images of the connections that have unsent data, edited to count it as sent and lost.
///
/// CRIU would send it at once, and the kernel resets the connection if the other end is not restored yet. This way
/// it goes out as a retransmission, a moment later.
pub(crate) fn hold_unsent(images: &Path, sockets: &[Tcp]) -> Result<Vec<Image>> {
    let mut edited = Vec::new();
    for socket in sockets.iter().filter(|socket| socket.remote.port() != 0 && socket.state != CLOSED) {
        let mut queues = socket.queues(images)?;
        if queues.entries[0].number(stream::UNSENT) != 0 {
            queues.entries[0].set(stream::UNSENT, 0);
            edited.push(queues);
        }
    }
    Ok(edited)
}

/// The ids of the TCP connections whose other end is not in the tree.
pub(crate) fn outside_tcp(files: &Files) -> Vec<u64> {
    let all = tcp(files);
    all.iter()
        .filter(|socket| socket.remote.port() != 0 && socket.peer(&all).is_none())
        .map(|socket| socket.id)
        .collect()
}

/// The id and inode of the entries that stand for Unix sockets outside the tree.
fn stand_ins(files: &Files) -> (Vec<u64>, Vec<u64>) {
    let entries = files.of(Kind::Unix).filter(|(_, socket)| socket.number(unix::CRIU_FLAGS) & unix::EXTERNAL != 0);
    entries.map(|(id, socket)| (id, socket.number(unix::INODE))).unzip()
}

/// The ids of the Unix sockets whose peer is not in the tree.
pub(crate) fn outside_unix(files: &Files) -> Vec<u64> {
    let (_, peers) = stand_ins(files);
    files.of(Kind::Unix).filter(|(_, socket)| peers.contains(&socket.number(unix::PEER))).map(|(id, _)| id).collect()
}

/// The paths to which the tree's Unix sockets are bound.
pub(crate) fn unix_paths(files: &Files) -> impl Iterator<Item = PathBuf> {
    let own = files.of(Kind::Unix).filter(|(_, socket)| socket.number(unix::CRIU_FLAGS) & unix::EXTERNAL == 0);
    own.map(|(_, socket)| images::path_in(&socket, unix::DIRECTORY).join(images::path_in(&socket, unix::NAME)))
}

/// An address at which the tree has a socket other than for TCP, and which must be free.
pub(crate) enum Bound {
    Path(PathBuf),
    /// A name and the socket's type.
    Abstract(Vec<u8>, u32),
    Udp(SocketAddr),
}

pub(crate) fn bound(files: &Files) -> Vec<Bound> {
    let unix = files.of(Kind::Unix).filter_map(|(_, socket)| {
        let is_own = socket.number(unix::CRIU_FLAGS) & unix::EXTERNAL == 0 && socket.number(unix::DELETED) == 0;
        // An accepted connection has its listener's name.
        let is_connection =
            socket.number(unix::TYPE) != libc::SOCK_DGRAM as u64 && socket.number(unix::STATE) == ESTABLISHED;
        match socket.bytes(unix::NAME) {
            [] => None,
            _ if !is_own => None,
            [0, ..] if is_connection => None,
            [0, name @ ..] => Some(Bound::Abstract(name.to_vec(), socket.number(unix::TYPE) as u32)),
            _ => {
                Some(Bound::Path(images::path_in(&socket, unix::DIRECTORY).join(images::path_in(&socket, unix::NAME))))
            }
        }
    });
    let udp = files.of(Kind::Inet).filter(|(_, socket)| is_udp(socket)).map(|(_, socket)| ends(&socket).0);
    unix.chain(udp.filter(|local| local.port() != 0).map(Bound::Udp)).collect()
}

fn is_udp(socket: &Message) -> bool {
    socket.number(inet::PROTOCOL) == libc::IPPROTO_UDP as u64
}

/// Takes from each UDP socket the addresses that this machine does not have or cannot reach. Nothing is sent.
pub(crate) fn adapt_udp(files: &mut Files, notes: &mut Vec<String>) {
    files.edit_all(Kind::Inet, |_, socket| {
        if !is_udp(socket) {
            return;
        }
        let (local, remote) = ends(socket);
        let any = SocketAddr::new(
            if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() },
            0,
        );
        let fails = |address: SocketAddr, kind| UdpSocket::bind(address).is_err_and(|error| error.kind() == kind);
        let is_gone = local.port() != 0 && fails(SocketAddr::new(local.ip(), 0), ErrorKind::AddrNotAvailable);
        if is_gone {
            notes.push(format!(
                "this machine does not have the address {}; the job's UDP socket there is not bound to it",
                local.ip()
            ));
        }
        // A connected socket's port is the kernel's choice as a rule, and another will do.
        if is_gone || remote.port() != 0 && fails(local, ErrorKind::AddrInUse) {
            socket.set(inet::LOCAL_PORT, 0).remove(inet::INTERFACE);
        }
        let from = if is_gone || local.is_ipv4() != remote.is_ipv4() { any } else { SocketAddr::new(local.ip(), 0) };
        let reaches =
            || UdpSocket::bind(from).and_then(|probe| probe.set_broadcast(true).and_then(|()| probe.connect(remote)));
        if remote.port() != 0 && reaches().is_err() {
            socket.set(inet::REMOTE_PORT, 0).set(inet::STATE, CLOSED);
            notes.extend(
                (!is_gone)
                    .then(|| format!("there is no route to {remote}; the job's UDP socket is not connected to it")),
            );
        }
    });
}

/// The addresses to which the job in `images` has bound TCP sockets that are not connected.
pub fn bound_ports(images: &Path) -> Result<Vec<SocketAddr>> {
    let all = tcp(&Files::read(images)?);
    Ok(all.iter().filter(|socket| socket.remote.port() == 0 && socket.local.port() != 0).map(|it| it.local).collect())
}

/// Moves the TCP sockets at addresses that this machine lacks to its own. Connections that lead out must be closed by now.
pub(crate) fn move_tcp(files: &mut Files, notes: &mut Vec<String>) {
    let is_gone = |ip: &IpAddr| UdpSocket::bind((*ip, 0)).is_err_and(|it| it.kind() == ErrorKind::AddrNotAvailable);
    let used = tcp(files).into_iter().filter(|socket| socket.local.port() != 0).map(|socket| socket.local.ip());
    let gone = used.collect::<BTreeSet<_>>().into_iter().filter(|ip| !ip.is_loopback() && is_gone(ip));
    for old in gone {
        let new = successor(old, own_address());
        notes.push(format!("this machine does not have the address {old}; the job's TCP sockets there move to {new}"));
        files.edit_all(Kind::Inet, |_, socket| {
            for field in
                [inet::LOCAL_ADDRESS, inet::REMOTE_ADDRESS].into_iter().filter(|_| !is_udp(socket)).collect::<Vec<_>>()
            {
                let mut words: Vec<u64> = socket.numbers(field).collect();
                if address(words.iter().map(|word| *word as u32), 0).ip() == old {
                    let bytes = match new {
                        IpAddr::V4(ip) => ip.octets().to_vec(),
                        IpAddr::V6(ip) => ip.octets().to_vec(),
                    };
                    // IPv4 may be mapped into IPv6, as its last word.
                    words.truncate(words.len() - bytes.len() / 4);
                    words.extend(bytes.as_chunks().0.iter().map(|word| u64::from(u32::from_ne_bytes(*word))));
                    socket.set_numbers(field, &words);
                }
            }
        });
    }
}

/// Where sockets at `old` go on a machine whose address is `own`. What was on a private network does not become public.
fn successor(old: IpAddr, own: IpAddr) -> IpAddr {
    let is_private = |ip| match ip {
        // The last are the carriers' addresses, which clusters and VPNs use too.
        IpAddr::V4(ip) => ip.is_private() || ip.is_link_local() || matches!(ip.octets(), [100, 64..128, ..]),
        IpAddr::V6(_) => false,
    };
    match old {
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        _ if is_private(old) && !is_private(own) => Ipv4Addr::LOCALHOST.into(),
        _ => own,
    }
}

/// The address from which this machine reaches its default gateway, or else loopback's. Nothing is sent.
fn own_address() -> IpAddr {
    let routes = procfs::net::RouteEntries::from_file("/proc/thread-self/net/route").map(|it| it.0).unwrap_or_default();
    let source = |route: &procfs::net::RouteEntry| {
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        probe.connect((route.gateway, 9)).and_then(|()| probe.local_addr()).ok().map(|address| address.ip())
    };
    routes.iter().filter(|route| route.mask.is_unspecified()).find_map(source).unwrap_or(Ipv4Addr::LOCALHOST.into())
}

/// Gives the paths of Unix sockets this group.
pub(crate) fn set_group(files: &mut Files, group: u64) {
    const GROUP: u32 = 3;
    files.edit_all(Kind::Unix, |_, socket| socket.edit_nested(unix::PERMISSIONS, |it| _ = it.set(GROUP, group)));
}

/// Turns the connections that lead out of the tree into ones that the other side has closed.
pub(crate) fn close_outside(images: &Path, files: &mut Files) -> Result<()> {
    let mut ids = outside_tcp(files);
    for socket in tcp(files) {
        // A peer that has said all it had to say is not needed for the job to read it.
        let finished =
            ids.contains(&socket.id) && socket.state != ESTABLISHED && is_internal(socket.local, socket.remote);
        if finished && socket.stream(images)?.number(stream::UNREAD) != 0 {
            ids.retain(|id| *id != socket.id);
        }
    }
    files.edit(Kind::Inet, &ids, |socket| {
        socket.set(inet::STATE, CLOSED).set(inet::SHUTDOWN, BOTH_DIRECTIONS);
        socket.set(inet::LOCAL_PORT, 0).set(inet::REMOTE_PORT, 0);
    });
    files.edit(Kind::Unix, &outside_unix(files), |socket| {
        socket.set(unix::PEER, 0).set(unix::CRIU_FLAGS, 0);
        if socket.number(unix::TYPE) == libc::SOCK_DGRAM as u64 {
            socket.set(unix::STATE, CLOSED);
        } else {
            socket.set(unix::SHUTDOWN, BOTH_DIRECTIONS).set_bytes(unix::NAME, []);
            [unix::PERMISSIONS, unix::DIRECTORY, unix::DELETED].into_iter().for_each(|field| socket.remove(field));
        }
    });
    files.remove(&stand_ins(files).0);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_address_does_not_move_to_a_public_one() {
        for case in [
            ["10.0.0.1", "192.168.0.2", "192.168.0.2"],
            ["10.0.0.1", "198.51.100.2", "127.0.0.1"],
            ["100.64.0.1", "198.51.100.2", "127.0.0.1"],
            ["198.51.100.1", "198.51.100.2", "198.51.100.2"],
            ["fd00::1", "10.0.0.2", "::1"],
        ] {
            let [old, own, new] = case.map(|ip| ip.parse().unwrap());
            assert_eq!(successor(old, own), new, "{case:?}");
        }
    }

    #[test]
    fn the_receiver_must_lie_between_acknowledged_and_written() {
        // 100 bytes are unacknowledged, across the wrap of the sequence numbers.
        let mut sender = Message::default();
        sender.set(stream::WRITTEN_UP_TO, 50).set(stream::UNACKNOWLEDGED, 100);
        for (received, expected) in [(-51i32, false), (-50, true), (0, true), (50, true), (51, false)] {
            let mut receiver = Message::default();
            receiver.set(stream::RECEIVED_UP_TO, u64::from(received as u32));
            assert_eq!(agree(&sender, &receiver), expected, "{received}");
        }
    }
}

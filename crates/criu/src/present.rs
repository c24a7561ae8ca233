//! The TCP sockets that the kernel has now, also those that no process holds.

use std::net::SocketAddr;

use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::Process;

use crate::Pid;

/// A line of `/proc/net/tcp`.
pub(crate) struct Present {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub listens: bool,
    /// No process holds it: it is in TIME_WAIT or on its way there.
    pub dead: bool,
    /// It waits to be accepted, with data from a caller that has hung up.
    pub holds_message: bool,
}

/// The sockets in the network namespace of a process.
pub(crate) fn list(pid: Pid) -> Vec<Present> {
    let tables = Process::new(pid).into_iter().flat_map(|process| [process.tcp(), process.tcp6()]);
    tables.flatten().flatten().map(describe).collect()
}

fn describe(entry: TcpNetEntry) -> Present {
    use TcpState::{CloseWait, Closing, FinWait1, FinWait2, LastAck, Listen, TimeWait};
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    Present {
        local: plain(entry.local_address),
        remote: plain(entry.remote_address),
        listens: entry.state == Listen,
        dead: entry.inode == 0 && matches!(entry.state, FinWait1 | FinWait2 | TimeWait | LastAck | Closing),
        // The hang-up counts as a byte.
        holds_message: entry.inode == 0 && entry.state == CloseWait && entry.rx_queue > 1,
    }
}

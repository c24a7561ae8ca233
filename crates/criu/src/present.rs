//! The TCP sockets that the kernel has now, also those that no process holds.

use std::fmt::Display;
use std::net::SocketAddr;

use crate::procfs;
use crate::sockets::{self, LISTENING};

const CLOSE_WAIT: u64 = 8;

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
pub(crate) fn list(process: impl Display) -> Vec<Present> {
    let tables = ["tcp", "tcp6"].map(|table| procfs::text(format!("/proc/{process}/net/{table}")));
    tables.iter().flat_map(|table| table.lines()).filter_map(parse).collect()
}

fn parse(line: &str) -> Option<Present> {
    let end = |text: &str| {
        let (ip, port) = text.split_once(':')?;
        let words = (0..ip.len()).step_by(8).filter_map(|at| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok());
        Some(sockets::address(words, u16::from_str_radix(port, 16).ok()?))
    };
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, remote, state, queues, _, _, _, _, inode, ..] = fields[..] else { return None };
    let state = u64::from_str_radix(state, 16).ok()?;
    let unread = u64::from_str_radix(queues.split_once(':')?.1, 16).ok()?;
    Some(Present {
        local: end(local)?,
        remote: end(remote)?,
        listens: state == LISTENING,
        // FIN_WAIT1, FIN_WAIT2, TIME_WAIT, LAST_ACK, CLOSING.
        dead: inode == "0" && matches!(state, 4 | 5 | 6 | 9 | 11),
        // The hang-up counts as a byte.
        holds_message: inode == "0" && state == CLOSE_WAIT && unread > 1,
    })
}

//! Waits for what a job has sent to leave its namespace.
//!
//! The kernel goes on sending for a process that has ended, but here only as long as pasta lives.

use std::time::{Duration, Instant};

use gpunap_os::process;
use procfs::net::{TcpNetEntry, TcpState};

const TICK: Duration = Duration::from_millis(50);
/// For a peer that takes nothing.
const STALL: Duration = Duration::from_secs(60);
const LIMIT: Duration = Duration::from_secs(600);

/// Returns once all is in the machine's own sockets, or at a limit. `outer` are ports that lead to other numbers.
pub(super) fn wait(holder: u32, outer: &[u16]) {
    let (started, mut moved, mut before) = (Instant::now(), Instant::now(), None);
    while moved.elapsed() < STALL && started.elapsed() < LIMIT {
        let inside = connections(holder);
        if inside.is_empty() {
            return;
        }
        let now = Some(backlog(&inside, outer));
        if now != before {
            (moved, before) = (Instant::now(), now);
        } else if now == Some(0) && !is_pasta_at_work(holder) && backlog(&connections(holder), outer) == 0 {
            return;
        }
        std::thread::sleep(TICK);
    }
}

fn connections(pid: u32) -> Vec<TcpNetEntry> {
    process::tcp_sockets(pid).into_iter().filter(|socket| socket.state != TcpState::Listen).collect()
}

/// The bytes that are known to wait.
fn backlog(inside: &[TcpNetEntry], outer: &[u16]) -> u64 {
    let ports = |socket: &TcpNetEntry| [socket.local_address.port(), socket.remote_address.port()];
    let known: std::collections::BTreeSet<u16> = inside.iter().flat_map(ports).chain(outer.iter().copied()).collect();
    // From loopback to loopback, pasta holds data in pipes. They show only in that its socket on the machine is full.
    let spliced = connections(std::process::id()).into_iter().filter(|socket| {
        matches!(socket.state, TcpState::Established | TcpState::CloseWait)
            && socket.remote_address.ip().to_canonical().is_loopback()
            && ports(socket).iter().any(|port| known.contains(port))
    });
    // A hang-up that has arrived counts as a byte.
    let queued = inside.iter().map(|socket| socket.tx_queue + socket.rx_queue.saturating_sub(1));
    queued.chain(spliced.map(|socket| socket.tx_queue)).map(u64::from).sum()
}

/// It is the holder's sibling.
fn is_pasta_at_work(holder: u32) -> bool {
    let siblings = process::parent(holder).map(process::children).unwrap_or_default();
    siblings.into_iter().flat_map(process::threads).any(|thread| matches!(thread.state, 'R' | 'D'))
}

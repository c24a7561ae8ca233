//! A network namespace for a job, which pasta connects to the machine's.
//!
//! A rootless CRIU can restore connections only in a namespace that its user owns, and a replica needs one for its ports.
//! Three processes outside the job keep it, and end once the job's last process is gone and its data is sent:
//!
//! | Process | Does |
//! |---|---|
//! | `gpunap-network` | Starts and ends the others, replaces a pasta that dies, tells commands of the namespace, and relays name look-ups |
//! | The holder, a shell that waits | Is in the namespace, so that its pid stands for it |
//! | pasta | Carries the traffic, and forwards ports in both directions |

mod delivery;
mod helper;
mod pasta;
mod resolver;

use std::fmt;
use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::Arc;

use gpunap_os::namespace::{Namespaces, is_rootless};
use gpunap_os::process::ProcessId;
use gpunap_os::threads::without_signals;
use gpunap_protocol::{Failure, Kind, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::helper::keeps_network;
pub use self::helper::serve;
pub use self::pasta::Pasta;
use crate::host::Host;

/// A port of the machine that leads to one of a job's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// The machine's address at which it is open.
    pub address: IpAddr,
    /// The machine's port.
    pub outer: u16,
    /// The job's.
    pub inner: u16,
}

impl Port {
    /// Checks that the machine's ports are free and differ, and chooses one in place of each 0.
    pub(crate) fn settle(ports: &[Self]) -> Result<Vec<Self>> {
        let mut probes = Vec::new();
        let settle = |port: &Self| {
            let wanted = SocketAddr::new(port.address, port.outer);
            if port.outer != 0
                && ports.iter().filter(|it| (it.address, it.outer) == (port.address, port.outer)).count() > 1
            {
                return Err(Kind::Failed.because(format_args!("port {} of the machine is given twice", port.outer)));
            }
            let probe = TcpListener::bind(wanted).map_err(|error| {
                let kind = if error.kind() == std::io::ErrorKind::AddrInUse { Kind::Busy } else { Kind::Unsupported };
                kind.because(format_args!("cannot listen at {wanted}: {error}"))
            })?;
            let outer = probe.local_addr()?.port();
            probes.push(probe);
            Ok(Self { outer, ..*port })
        };
        ports.iter().map(settle).collect()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} leads to its port {}", SocketAddr::new(self.address, self.outer), self.inner)
    }
}

/// Which of a job's ports the machine shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Forward {
    /// Each that it listens on, under the same number.
    All,
    /// Only `ports`. The machine's services do not appear at the job's `own` numbers.
    Only { ports: Vec<Port>, own: Vec<u16> },
}

/// What the helper is to do.
#[derive(Serialize, Deserialize)]
struct Plan {
    /// `None` leaves the job with loopback alone.
    pasta: Option<Pasta>,
    forward: Forward,
}

/// A namespace that lasts while this does or any process is in it.
#[derive(Debug)]
pub struct Network {
    holder: ProcessId,
    _helper: ChildStdin,
}

impl Network {
    /// The namespace that a job needs in order to be saved and restored, unless this user is root.
    pub fn for_snapshots(host: &dyn Host) -> Result<Option<Arc<Self>>> {
        is_rootless().then(|| Self::start(host, Forward::All).map(Arc::new)).transpose()
    }

    pub(crate) fn start(host: &dyn Host, forward: Forward) -> Result<Self> {
        let pasta = Pasta::find()?;
        if pasta.is_none() && matches!(&forward, Forward::Only { ports, .. } if !ports.is_empty()) {
            return Err(Kind::Unsupported.because("no port can be forwarded with GPUNAP_NETWORK=none"));
        }
        pasta.iter().filter_map(Pasta::warning).for_each(|warning| host.note(&warning));
        let mut command = Command::new(host.command()?);
        command.arg0("gpunap").arg("hold-network").env_remove("LD_PRELOAD");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // A scheduler sends its warnings to every process, and the job needs its network beyond them.
        let mut child = without_signals(|| command.spawn())?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are pipes");
        // It goes on in a child. Waiting fails where SIGCHLD is ignored, but only once it is gone.
        let _ = child.wait();
        writeln!(input, "{}", serde_json::to_string(&Plan { pasta, forward }).map_err(std::io::Error::from)?)?;
        let answer = BufReader::new(output).lines().next().transpose()?.unwrap_or_default();
        let holder: Result<u32> =
            serde_json::from_str(&answer).unwrap_or_else(|_| Err(Kind::Failed.because("its helper has ended")));
        let holder =
            holder.and_then(|pid| ProcessId::of(pid).ok_or_else(|| Kind::Failed.because("its holder has ended")));
        let holder = holder.map_err(|failure: Failure| failure.during("cannot give the job a network of its own"))?;
        tracing::debug!(holder.pid, "made a network namespace");
        Ok(Self { holder, _helper: input })
    }

    /// A process that is in it for as long as it lasts.
    pub fn holder(&self) -> u32 {
        self.holder.pid
    }

    /// Whether the processes that keep it have been killed. It then has no way in or out.
    pub(crate) fn is_lost(&self) -> bool {
        self.holder.has_ended()
    }

    /// Waits, within limits, until what the job has sent has left it.
    pub(crate) fn await_delivery(&self) {
        delivery::wait(self.holder.pid, &[]);
    }

    /// The way into it.
    pub fn namespaces(&self) -> Result<Namespaces> {
        Ok(Namespaces::of(self.holder.pid, &["net"])?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_given_twice_is_a_mistake_and_not_busy() {
        let any = Port { address: std::net::Ipv4Addr::LOCALHOST.into(), outer: 0, inner: 80 };
        let chosen = Port::settle(&[any, any]).unwrap();
        assert_ne!(chosen[0].outer, chosen[1].outer);
        let failure = Port::settle(&[chosen[0], chosen[0]]).unwrap_err();
        assert!(failure.kind == Kind::Failed && failure.message.contains("given twice"), "{failure}");
    }
}

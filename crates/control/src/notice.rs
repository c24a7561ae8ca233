//! What commands tell each other. A notice is the name of an abstract socket, so it goes when its process does.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use gpunap_os::process;
use gpunap_protocol::job::Driver;
use gpunap_protocol::{Result, socket};

/// The topic for something about one GPU of the machine that a driver sees.
pub fn about_gpu(subject: &str, driver: &Driver, gpu: &str) -> String {
    let identity = format!("{} {} {gpu}", driver.simulated, driver.machine());
    format!("{subject}/{:016x}", xxhash_rust::xxh3::xxh3_64(identity.as_bytes()))
}

/// A posted notice. Dropping it takes it down.
pub struct Notice {
    _socket: UnixDatagram,
    name: String,
}

impl Notice {
    /// Posts a number under a topic, beside any others.
    pub fn post(topic: &str, value: u64) -> Result<Self> {
        let mut salt = [0; 8];
        socket::random(&mut salt)?;
        Ok(Self::bind(format!("gpunap/{topic}/{value}/{}/{:x}", std::process::id(), u64::from_ne_bytes(salt)))?)
    }

    /// Takes a topic for this notice alone. `None` if another has it.
    pub fn exclusive(topic: &str) -> Result<Option<Self>> {
        match Self::bind(format!("gpunap/{topic}")) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            bound => Ok(Some(bound?)),
        }
    }

    fn bind(name: String) -> io::Result<Self> {
        Ok(Self { _socket: UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?, name })
    }
}

/// The notices of this network namespace at one moment.
pub struct Board(Vec<String>);

impl Board {
    /// Reads all but `own`.
    pub fn read(own: &[Notice]) -> Self {
        let names = process::abstract_sockets(std::process::id()).into_iter().map(|(_, name)| name);
        Self(names.filter(|name| name.starts_with("gpunap/") && own.iter().all(|own| own.name != *name)).collect())
    }

    /// The numbers under a topic, each with the pid that has posted it.
    pub fn under(&self, topic: &str) -> Vec<(u64, u32)> {
        let prefix = format!("gpunap/{topic}/");
        let parse = |name: &String| {
            let mut parts = name.strip_prefix(&prefix)?.split('/');
            Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
        };
        self.0.iter().filter_map(parse).collect()
    }
}

/// Says that this process has the GPU memory of a detached one, or of one that it is about to restore.
pub fn hold_memory_of(pid: Option<u32>) -> Result<Notice> {
    Notice::post("holder", pid.and_then(process::own_pid).unwrap_or(0).into())
}

/// Whether anybody may have the GPU memory of a detached process.
pub fn has_holder(pid: u32) -> bool {
    let own_pid = u64::from(process::own_pid(pid).unwrap_or(pid));
    Board::read(&[]).under("holder").iter().any(|&(held, _)| held == 0 || held == own_pid)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Another test's child holds copies of all sockets between its fork and its exec.
    fn soon(holds: impl Fn() -> bool) -> bool {
        (0..500).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            holds()
        })
    }

    #[test]
    fn others_see_a_notice_until_it_is_dropped() {
        let topic = format!("test/{}", std::process::id());
        let (own, other) = ([Notice::post(&topic, 1).unwrap()], Notice::post(&topic, 2).unwrap());
        assert_eq!(Board::read(&own).under(&topic), [(2, std::process::id())]);
        drop(other);
        assert!(soon(|| Board::read(&own).under(&topic).is_empty()));
    }

    #[test]
    fn an_exclusive_topic_has_one_holder() {
        let topic = format!("test/exclusive-{}", std::process::id());
        let first = Notice::exclusive(&topic).unwrap();
        assert!(first.is_some() && Notice::exclusive(&topic).unwrap().is_none());
        drop(first);
        assert!(soon(|| Notice::exclusive(&topic).unwrap().is_some()));
    }
}

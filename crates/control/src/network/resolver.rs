//! Leads a job's name look-ups to a resolver on the machine's loopback, such as systemd's or Docker's.
//!
//! pasta does that only for a job that is told another address, and this job sees the machine's own `resolv.conf`.

use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::thread::{self, Builder};
use std::time::Duration;

use gpunap_os::namespace::Namespaces;

pub(super) const PORT: u16 = 53;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(15));

/// Listens inside at the address of each such resolver, for as long as this process lives.
pub(super) fn relay(inside: &Namespaces) -> io::Result<()> {
    for resolver in on_loopback(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default()) {
        // One that is listed twice, or in a family that the kernel lacks, is no reason to fail.
        let Ok((udp, tcp)) = inside.within(|| Ok((UdpSocket::bind(resolver)?, TcpListener::bind(resolver)?))) else {
            continue;
        };
        Builder::new().spawn(move || datagrams(&Arc::new(udp), resolver))?;
        Builder::new().spawn(move || {
            tcp.incoming().flatten().for_each(|asker| _ = Builder::new().spawn(move || stream(&asker, resolver)));
        })?;
    }
    Ok(())
}

fn on_loopback(settings: &str) -> Vec<SocketAddr> {
    let named = settings.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());
    let addresses = named.filter_map(|address| address.parse::<IpAddr>().ok()).filter(IpAddr::is_loopback);
    addresses.map(|address| SocketAddr::new(address, PORT)).collect()
}

fn datagrams(inner: &Arc<UdpSocket>, resolver: SocketAddr) {
    loop {
        let (mut message, inner) = (vec![0; 1 << 16], inner.clone());
        let Ok((length, asker)) = inner.recv_from(&mut message) else { continue };
        let _ = Builder::new().spawn(move || {
            let outer = UdpSocket::bind((resolver.ip(), 0))?;
            outer.connect(resolver).and_then(|()| outer.set_read_timeout(PATIENCE))?;
            let length = outer.send(&message[..length]).and_then(|_| outer.recv(&mut message))?;
            inner.send_to(&message[..length], asker)
        });
    }
}

fn stream(asker: &TcpStream, resolver: SocketAddr) -> io::Result<()> {
    let outer = TcpStream::connect(resolver)?;
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = from.set_read_timeout(PATIENCE).and_then(|()| io::copy(&mut from, &mut to));
        to.shutdown(Shutdown::Write)
    };
    thread::scope(|scope| {
        Builder::new().spawn_scoped(scope, || pass(asker, &outer))?;
        pass(&outer, asker)
    })
}

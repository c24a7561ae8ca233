//! The network between one client and the server, in a test's hands.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::PATIENCE;

/// Passes TCP connections on to a server, and can hold them up. Its address stays when the server's changes.
pub struct Relay {
    /// Where it listens.
    pub address: SocketAddr,
    listener: TcpListener,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    server: Option<SocketAddr>,
    passed: u64,
    /// Nothing passes from here on.
    limit: Option<u64>,
    is_holding: bool,
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut State)) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut state);
        self.changed.notify_all();
        state
    }

    fn pass(&self, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        let mut buffer = vec![0; 256 << 10];
        loop {
            let length = from.read(&mut buffer)?;
            if length == 0 {
                return Ok(());
            }
            let is_held = |state: &mut State| state.limit.is_some_and(|limit| state.passed >= limit);
            let state = self.change(|state| state.is_holding |= is_held(state));
            self.changed.wait_while(state, is_held).unwrap_or_else(PoisonError::into_inner).passed += length as u64;
            to.write_all(&buffer[..length])?;
        }
    }

    fn serve(&self, client: &TcpStream) -> io::Result<()> {
        let address = self.change(|_| ()).server.ok_or(io::ErrorKind::ConnectionRefused)?;
        let server = &TcpStream::connect(address)?;
        let pass = |from: &TcpStream, to: &TcpStream| {
            let _ = to.set_nodelay(true).and_then(|()| self.pass(from, to));
            let _ = to.shutdown(Shutdown::Both);
        };
        thread::scope(|scope| {
            scope.spawn(|| pass(server, client));
            pass(client, server);
        });
        Ok(())
    }
}

impl Relay {
    /// Starts a relay to this server.
    pub fn start(server: SocketAddr) -> io::Result<Self> {
        Self::start_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, server)
    }

    /// The same with this listener, which may be in another network namespace.
    pub fn start_on(listener: TcpListener, server: SocketAddr) -> io::Result<Self> {
        let relay = Self { address: listener.local_addr()?, listener: listener.try_clone()?, shared: Arc::default() };
        let shared = relay.shared.clone();
        relay.lead_to(Some(server));
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(&client));
            }
        });
        Ok(relay)
    }

    /// Lets everything pass again. New connections go to this server, or are closed.
    pub fn lead_to(&self, server: Option<SocketAddr>) {
        drop(self.shared.change(|state| (state.server, state.limit, state.is_holding) = (server, None, false)));
    }

    /// Holds everything up once about this many more bytes have passed.
    pub fn hold_after(&self, bytes: u64) {
        drop(self.shared.change(|state| state.limit = Some(state.passed + bytes)));
    }

    /// Waits until it holds something up, and says whether that has happened.
    pub fn wait_until_holding(&self) -> bool {
        let waited = self.shared.changed.wait_timeout_while(self.shared.change(|_| ()), PATIENCE, |it| !it.is_holding);
        waited.is_ok_and(|(state, _)| state.is_holding)
    }

    /// The bytes that have passed, either way.
    pub fn passed(&self) -> u64 {
        self.shared.change(|_| ()).passed
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.lead_to(None);
        // That ends the thread which accepts.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

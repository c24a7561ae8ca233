//! Looking up the server's address. The C library reads the environment for that, so nobody may change it meanwhile.

use std::net::ToSocketAddrs;

use object_store::client::{DnsFuture, DnsResolver};
use parking_lot::RwLock;

static LOOKUPS: RwLock<()> = RwLock::new(());

/// Keeps this crate's threads from the environment until the result is dropped.
pub fn without_lookups() -> impl Sized {
    LOOKUPS.write()
}

#[derive(Debug)]
pub struct Resolver;

impl DnsResolver for Resolver {
    fn resolve(&self, host: &str) -> DnsFuture {
        let host = host.to_owned();
        let look_up = move || {
            let _reading = LOOKUPS.read();
            (host, 0).to_socket_addrs().map(|found| found.map(|address| address.ip()).collect::<Vec<_>>())
        };
        Box::pin(async move {
            let mut addresses = tokio::task::spawn_blocking(look_up).await??;
            // S3 has many addresses, and is fastest when the connections are spread over them.
            let first = usize::from(crate::seal::random()?[0]) % addresses.len().max(1);
            addresses.rotate_left(first);
            Ok(addresses)
        })
    }
}

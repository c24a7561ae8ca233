//! The keeper's state, and what it does with it between requests.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use gpunap_control::{Host, spill};
use gpunap_os::memory;
use gpunap_protocol::Hello;
use gpunap_protocol::keeper::Status;
use parking_lot::Mutex;

use crate::gpu::Gpus;
use crate::processes::Processes;
use crate::sizing;

/// How long it stays without a job.
const LINGER: Duration = Duration::from_secs(1);
/// The least time between two looks for jobs to spill.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

pub struct Keeper {
    pub host: Arc<dyn Host>,
    pub log: Option<PathBuf>,
    pub gpus: Gpus,
    /// The most host memory that it prepares ahead of need.
    pub budget: u64,
    /// The most of that for one process's first save.
    pub first_save: u64,
    /// Of the fingerprints of its jobs.
    pub seed: [u32; 8],
    pub processes: Processes,
    /// How many [`Copying`]s there are.
    pub copies: AtomicUsize,
    /// Whether a thread watches the host's memory, for jobs that may spill.
    pub watching: Once,
    /// How many connections are open, and when the last one was. The keeper exits only with this locked.
    pub connections: Mutex<(usize, Instant)>,
}

/// A copy on a GPU, which pinning and unpinning would hold up. Maintenance that can wait does so until this is dropped.
pub struct Copying<'a>(&'a Keeper);

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        self.0.copies.fetch_sub(1, SeqCst);
        self.0.processes.wake();
    }
}

impl Keeper {
    pub fn copying(&self) -> Copying<'_> {
        self.copies.fetch_add(1, SeqCst);
        Copying(self)
    }

    pub fn status(&self) -> Status {
        let clients = self.processes.clients();
        Status {
            hello: Hello::own(),
            log: self.log.clone(),
            pid: std::process::id(),
            gpu_bytes: self.gpus.bytes(),
            budget_bytes: self.budget,
            preparing: clients.iter().any(|(_, client)| client.is_unsettled()),
            host_bytes: clients.iter().map(|(pid, client)| (*pid, client.host_bytes())).collect(),
            shared_bytes: clients.iter().map(|(pid, client)| (*pid, client.shared_bytes())).collect(),
        }
    }

    /// Prepares and trims pools, forgets processes that have ended, and exits when none is left. With nothing to do, it
    /// sleeps until a connection or a process ends.
    pub fn maintain(&self) -> ! {
        let mut needed_at = Instant::now();
        loop {
            let was_needed = !self.processes.is_empty();
            let patience = self.resize_pools();
            self.processes.wait(if was_needed { patience } else { Some(LINGER / 4) });
            let connections = self.connections.lock();
            if was_needed || connections.0 > 0 || !self.processes.is_empty() {
                needed_at = Instant::now();
            } else if needed_at.max(connections.1).elapsed() > LINGER {
                tracing::info!("the keeper exits, since no job is left");
                std::process::exit(0);
            }
        }
    }

    /// Has its suspended jobs spill whenever the host's memory is short.
    pub fn watch(&self) -> ! {
        loop {
            let available = memory::available();
            if available < sizing::SHORT {
                spill::make_room(&*self.host, std::process::id(), sizing::SHORT);
            }
            std::thread::sleep(sizing::time_to_scarcity(available).max(LOOK_AGAIN));
        }
    }

    /// Takes one step for each pool that may need it, and returns when to look again.
    fn resize_pools(&self) -> Option<Duration> {
        let mut clients = self.processes.clients();
        let mut held: u64 = clients.iter().map(|(_, client)| client.host_bytes()).sum();
        clients.retain(|(_, client)| client.is_unsettled() || client.follows_host_memory());
        let (mut available, mut worked) = (None, false);
        for (_, client) in &clients {
            let (before, free) = (client.host_bytes(), *available.get_or_insert_with(memory::available));
            let can_wait = self.copies.load(SeqCst) > 0 && free >= sizing::SCARCE && !client.is_preparing();
            if !can_wait && client.maintain(&self.gpus, self.budget.saturating_sub(held), free) {
                held = (held + client.host_bytes()).saturating_sub(before);
                (available, worked) = (None, true);
            }
        }
        if worked {
            return Some(Duration::ZERO);
        }
        available
            .filter(|_| clients.iter().any(|(_, client)| client.follows_host_memory()))
            .map(sizing::time_to_scarcity)
    }
}

//! The processes that the keeper stays for, and waiting for their ends.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::DashMap;
use gpunap_engine::{Error, Heap};
use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Failure, Kind, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::client::Client;

/// How often a process is looked for whose end the kernel cannot announce.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

struct Process {
    /// Becomes readable at its end. Linux before 5.3 has none.
    pidfd: Option<Arc<OwnedFd>>,
    /// By GPU.
    clients: BTreeMap<String, Arc<Client>>,
}

pub struct Processes {
    table: DashMap<ProcessId, Process>,
    /// By user, and by whether their jobs read compressed chunks.
    heaps: DashMap<(u32, bool), Weak<Heap>>,
    /// Readable after [`Self::wake`].
    news: OwnedFd,
}

impl Processes {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            table: DashMap::new(),
            heaps: DashMap::new(),
            news: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Has the keeper stay until this process ends.
    pub fn add(&self, id: ProcessId) {
        self.with(id, |_| ());
    }

    /// What is held for a process on a GPU, from now until the process ends. It lies in the heap of that process's user.
    pub fn client(&self, id: ProcessId, gpu: &str, packed: bool) -> Result<Arc<Client>> {
        let user =
            process::user(id.pid).ok_or_else(|| Kind::NoJob.because(format_args!("process {} has ended", id.pid)))?;
        let mut known = self.heaps.entry((user, packed)).or_default();
        let heap = known.upgrade().map_or_else(|| Heap::shared(packed), Ok).map_err(Error::cast::<Failure>)?;
        *known = Arc::downgrade(&heap);
        drop(known);
        let new = || Arc::new(Client::new(gpu, heap));
        Ok(self.with(id, |process| process.clients.entry(gpu.to_owned()).or_insert_with(new).clone()))
    }

    /// The other clients in a client's heap.
    pub fn neighbours(&self, of: &Client) -> impl Iterator<Item = Arc<Client>> {
        let all = self.clients().into_iter().map(|(_, client)| client);
        all.filter(move |client| Arc::ptr_eq(&client.heap, &of.heap) && !std::ptr::eq(&**client, of))
    }

    /// Has maintenance look at every pool, since another's change can empty or leave them slabs.
    pub fn unsettle(&self) {
        self.clients()
            .iter()
            .filter(|(_, it)| it.host_bytes() + it.shared_bytes() > 0)
            .for_each(|(_, it)| it.unsettle());
    }

    pub fn clients_of(&self, id: ProcessId) -> Vec<Arc<Client>> {
        self.table.get(&id).map_or_else(Vec::new, |process| process.clients.values().cloned().collect())
    }

    /// Every client with its pid, in the order of those.
    pub fn clients(&self) -> Vec<(u32, Arc<Client>)> {
        let mut all = Vec::new();
        self.table
            .iter()
            .for_each(|entry| all.extend(entry.clients.values().map(|client| (entry.key().pid, client.clone()))));
        all.sort_by_key(|(pid, _)| *pid);
        all
    }

    /// Ends the present or the next [`Self::wait`].
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.news, &1u64.to_ne_bytes());
    }

    /// Sleeps until a process ends, [`Self::wake`] is called or `patience` is over, and forgets those that have ended.
    pub fn wait(&self, patience: Option<Duration>) {
        let all: Vec<_> = self.table.iter().map(|entry| (*entry.key(), entry.pidfd.clone())).collect();
        let patience = all.iter().filter(|(_, pidfd)| pidfd.is_none()).map(|_| LOOK_AGAIN).chain(patience).min();
        let descriptors = all.iter().filter_map(|(_, pidfd)| pidfd.as_deref()).chain([&self.news]);
        let mut watched: Vec<_> = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::IN)).collect();
        let _ = poll(&mut watched, patience.and_then(|patience| Timespec::try_from(patience).ok()).as_ref());
        let _ = rustix::io::read(&self.news, &mut [0; 8]);
        let mut announced = watched.iter().map(|watched| !watched.revents().is_empty());
        let mut has_lost = false;
        for (id, pidfd) in &all {
            if pidfd.as_ref().and_then(|_| announced.next()).unwrap_or_else(|| id.has_ended()) {
                tracing::debug!(pid = id.pid, "a process has ended");
                has_lost |= self.table.remove(id).is_some_and(|(_, process)| !process.clients.is_empty());
            }
        }
        if has_lost {
            self.unsettle();
        }
    }

    fn with<T>(&self, id: ProcessId, work: impl FnOnce(&mut Process) -> T) -> T {
        let watch = || {
            let pidfd = Pid::from_raw(id.pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            // Otherwise it could be that of a later process with the same pid.
            Process { pidfd: pidfd.filter(|_| id.is_alive()).map(Arc::new), clients: BTreeMap::new() }
        };
        work(&mut self.table.entry(id).or_insert_with(watch))
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_is_forgotten_with_its_clients_when_it_ends() {
        let (processes, own) = (Processes::new().unwrap(), ProcessId::of(std::process::id()).unwrap());
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let id = ProcessId::of(child.id()).unwrap();
        let client = Arc::downgrade(&processes.client(id, "GPU-1", true).unwrap());
        processes.client(own, "GPU-1", true).unwrap();
        assert!(client.ptr_eq(&Arc::downgrade(&processes.client(id, "GPU-1", true).unwrap())));

        processes.wake();
        processes.wait(None);
        assert_eq!(processes.clients().len(), 2);
        child.wait().unwrap();
        processes.wait(None);
        assert!(client.upgrade().is_none() && processes.clients_of(id).is_empty());
        assert_eq!(processes.clients_of(own).len(), 1);
    }

    #[test]
    #[ignore = "needs root"]
    fn only_one_user_s_processes_with_the_same_kind_of_library_share_a_heap() {
        use std::os::unix::process::CommandExt;
        let processes = Processes::new().unwrap();
        let mut children =
            [0, 0, 65534, 0].map(|user| Command::new("cat").uid(user).stdin(Stdio::piped()).spawn().unwrap());
        let client =
            |number: usize| processes.client(ProcessId::of(children[number].id()).unwrap(), "GPU-1", number < 3);
        let clients = [0, 1, 2, 3].map(|number| client(number).unwrap());
        assert_eq!(clients.each_ref().map(|client| processes.neighbours(client).count()), [1, 1, 0, 0]);
        children.iter_mut().for_each(|child| _ = child.wait().unwrap());
    }

    #[test]
    fn a_process_that_had_ended_before_it_was_added_is_forgotten() {
        let (processes, mut child) =
            (Processes::new().unwrap(), Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
        let id = ProcessId::of(child.id()).unwrap();
        child.wait().unwrap();
        processes.add(id);
        processes.wait(None);
        assert!(processes.is_empty());
    }
}

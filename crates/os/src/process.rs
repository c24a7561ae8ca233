//! What `/proc` says about processes. A process that has ended, or may not be looked at, gives nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use procfs::net::TcpNetEntry;
use procfs::process::{Limits, Process, Stat, Status};
use procfs::{Current, FromBufRead, FromRead, ProcResult};
use rustix::process::{Pid, Signal};

use crate::threads::{Panic, in_parallel};

/// A process, told apart from a later one with the same pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct ProcessId {
    /// Its pid.
    pub pid: u32,
    /// Clock ticks from the boot to its start.
    started: u64,
}

impl ProcessId {
    /// The process that has `pid` now, unless it has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = stat(pid)?;
        // A process whose main thread has exited shows as a zombie while its other threads run.
        (!has_exited(&stat) || stat.num_threads > 1).then_some(Self { pid, started: stat.starttime })
    }

    /// Whether it still runs.
    pub fn is_alive(self) -> bool {
        Self::of(self.pid) == Some(self)
    }

    /// Whether it is known to have ended. Unlike [`Self::is_alive`], it takes no failure to look for an end.
    pub fn has_ended(self) -> bool {
        match Stat::from_file(format!("/proc/{}/stat", self.pid)) {
            Ok(stat) => stat.starttime != self.started || has_exited(&stat) && stat.num_threads <= 1,
            Err(error) => matches!(error, procfs::ProcError::NotFound(_)),
        }
    }

    /// Whether it started before `other`.
    pub fn is_older_than(self, other: Self) -> bool {
        self.started < other.started
    }

    /// How long ago it started.
    pub fn age(self) -> Option<Duration> {
        let started = Duration::from_secs_f64(self.started as f64 / procfs::ticks_per_second() as f64);
        Some(procfs::Uptime::current().ok()?.uptime_duration().saturating_sub(started))
    }

    /// Sends it a signal. Returns whether it was there to get it.
    pub fn signal(self, signal: Signal) -> bool {
        let pid = Pid::from_raw(self.pid as i32).filter(|_| self.is_alive());
        pid.is_some_and(|pid| rustix::process::kill_process(pid, signal).is_ok())
    }
}

fn has_exited(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X')
}

/// Names in these files can be in any encoding, or cut within a character.
fn text(path: PathBuf) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

fn status(pid: u32) -> Option<Status> {
    Status::from_buf_read(text(format!("/proc/{pid}/status").into())?.as_bytes()).ok()
}

/// A file in its folder. Most of those are empty once the main thread has exited, and another thread's are used then.
pub fn file(pid: u32, name: &str) -> PathBuf {
    let other = || threads(pid).into_iter().find(|thread| !has_exited(thread)).map(|thread| thread.pid as u32);
    format!("/proc/{}/{name}", stat(pid).filter(has_exited).and_then(|_| other()).unwrap_or(pid)).into()
}

fn numbered(folder: PathBuf) -> impl Iterator<Item = u32> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Every pid.
pub fn all() -> Vec<u32> {
    numbered("/proc".into()).collect()
}

/// Its parent, unless that is outside this pid namespace.
pub fn parent(pid: u32) -> Option<u32> {
    stat(pid).map(|stat| stat.ppid as u32).filter(|&parent| parent != 0)
}

/// The processes above it, its parent first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(parent(pid), |&pid| parent(pid))
}

/// Its children, zombies included.
pub fn children(pid: u32) -> BTreeSet<u32> {
    // Not every kernel has the lists.
    if fs::metadata("/proc/thread-self/children").is_err() {
        return all().into_iter().filter(|&child| parent(child) == Some(pid)).collect();
    }
    let tasks = Process::new(pid as i32).and_then(|process| process.tasks());
    tasks.into_iter().flatten().flatten().flat_map(|task| task.children()).flatten().collect()
}

/// `root` and every process below it, parents first.
pub fn tree(root: u32) -> Vec<u32> {
    let (mut tree, mut next) = (vec![root], 0);
    while let Some(&parent) = tree.get(next) {
        // The kernel's list can skip a child whose sibling ends while it is read.
        let first = children(parent);
        let second = if first.is_empty() { BTreeSet::new() } else { children(parent) };
        tree.extend(first.union(&second));
        next += 1;
    }
    tree
}

/// Kills a process and all below it except those that are `spared`, and waits for their end.
pub fn kill_tree(root: u32, spared: impl Fn(u32) -> bool) {
    // Stopped first, so that none reacts to another's end or leaves a new child behind.
    let mut victims = BTreeSet::new();
    loop {
        let found = tree(root).into_iter().filter(|&pid| !spared(pid)).filter_map(ProcessId::of);
        let new: Vec<ProcessId> = found.filter(|process| victims.insert(*process)).collect();
        if new.is_empty() {
            break;
        }
        new.iter().for_each(|process| _ = process.signal(Signal::STOP));
    }
    victims.retain(|process| process.signal(Signal::KILL));
    let deadline = Instant::now() + Duration::from_secs(60);
    while victims.iter().any(|process| process.is_alive()) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Its effective user.
pub fn user(pid: u32) -> Option<u32> {
    status(pid).map(|status| status.euid)
}

/// Its short name.
pub fn name(pid: u32) -> String {
    stat(pid).map(|stat| stat.comm).unwrap_or_default()
}

/// The process that has this thread, which may be its main one.
pub fn of_thread(id: u32) -> Option<u32> {
    status(id).map(|status| status.tgid as u32)
}

/// What `getpid` returns in it.
pub fn own_pid(pid: u32) -> Option<u32> {
    Some(status(pid)?.nspid.and_then(|pids| pids.last().copied()).map_or(pid, |own| own as u32))
}

/// Each of its threads.
pub fn threads(pid: u32) -> Vec<Stat> {
    let tasks = Process::new(pid as i32).and_then(|process| process.tasks());
    tasks.into_iter().flatten().flatten().flat_map(|task| task.stat()).collect()
}

/// The identity of one of its namespaces, such as `net`.
pub fn namespace(pid: u32, kind: &str) -> Option<u64> {
    rustix::fs::stat(file(pid, &format!("ns/{kind}"))).ok().map(|status| status.st_ino)
}

/// The text of its memory map.
pub fn maps(pid: u32) -> Option<String> {
    text(file(pid, "maps"))
}

/// Its command line.
pub fn command(pid: u32) -> Vec<String> {
    text(file(pid, "cmdline")).unwrap_or_default().split_terminator('\0').map(String::from).collect()
}

/// A variable of the environment that it was started with.
pub fn variable(pid: u32, name: &str) -> Option<String> {
    let all = text(file(pid, "environ"))?;
    all.split('\0').find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

/// Its resource limits.
pub fn limits(pid: u32) -> Option<Limits> {
    Limits::from_file(format!("/proc/{pid}/limits")).ok()
}

/// The link of each of its descriptors, and where that leads.
pub fn descriptors(pid: u32) -> Vec<(PathBuf, PathBuf)> {
    let links = fs::read_dir(file(pid, "fd")).into_iter().flatten().flatten().map(|entry| entry.path());
    links.filter_map(|link| fs::read_link(&link).ok().map(|target| (link, target))).collect()
}

/// The inodes of its sockets.
pub fn sockets(pid: u32) -> BTreeSet<u64> {
    let inode = |target: PathBuf| target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
    descriptors(pid).into_iter().filter_map(|(_, target)| inode(target)).collect()
}

/// The inode and the name of each abstract Unix socket in its network namespace.
pub fn abstract_sockets(pid: u32) -> Vec<(u64, String)> {
    let parse = |line: &str| {
        let mut fields = line.split_whitespace().skip(6);
        Some((fields.next()?.parse().ok()?, fields.next()?.strip_prefix('@')?.to_owned()))
    };
    text(file(pid, "net/unix")).unwrap_or_default().lines().filter_map(parse).collect()
}

/// The TCP sockets of its network namespace. A table takes the kernel several milliseconds however few they are, so the
/// two are read at once.
pub fn tcp_sockets(pid: u32) -> Vec<TcpNetEntry> {
    let Ok(process) = Process::new(pid as i32) else { return Vec::new() };
    let read =
        |table: fn(&Process) -> ProcResult<Vec<TcpNetEntry>>| Ok::<_, Panic>(table(&process).unwrap_or_default());
    in_parallel(vec![Process::tcp, Process::tcp6], 2, read).into_iter().flatten().flatten().collect()
}

/// The local and the remote address of a TCP connection.
pub type Connection = (SocketAddr, SocketAddr);

/// Finds processes' TCP connections, and reads each network namespace's [`tcp_sockets`] once.
#[derive(Default)]
pub struct Connections(BTreeMap<u64, BTreeMap<u64, Connection>>);

impl Connections {
    /// Those of one process.
    pub fn of(&mut self, pid: u32) -> BTreeSet<Connection> {
        let Some(network) = namespace(pid, "net") else { return BTreeSet::new() };
        let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        if !self.0.contains_key(&network) {
            let connected = tcp_sockets(pid).into_iter().filter(|entry| entry.remote_address.port() != 0);
            let table = connected.map(|it| (it.inode, (plain(it.local_address), plain(it.remote_address)))).collect();
            // One that has ended meanwhile has shown too little for the others.
            self.0.extend((namespace(pid, "net") == Some(network)).then_some((network, table)));
        }
        sockets(pid).iter().filter_map(|inode| self.0.get(&network)?.get(inode).copied()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::ffi::OsStrExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_child_with_any_name_is_found_and_killed() {
        let link = std::env::temp_dir().join(format!("gpunap-os-{}", std::process::id()));
        fs::create_dir_all(&link).unwrap();
        let program = link.join(std::ffi::OsStr::from_bytes(b"a) \xff\xe8"));
        std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
        let mut command = Command::new(&program);
        let mut child = command.args(["-c", "sleep 60; :"]).env("MARK", "a=b").spawn().unwrap();
        let (pid, process) = (child.id(), ProcessId::of(child.id()).unwrap());
        while tree(pid).len() < 2 {
            std::thread::yield_now();
        }
        assert!(name(pid).starts_with("a) ") && tree(std::process::id()).contains(&pid));
        assert_eq!((parent(pid), own_pid(pid)), (Some(std::process::id()), Some(pid)));
        assert_eq!((user(pid), variable(pid, "MARK")), (user(std::process::id()), Some("a=b".into())));
        kill_tree(pid, |_| false);
        assert!(!process.is_alive(), "a zombie counts as ended");
        child.wait().and_then(|_| fs::remove_dir_all(link)).unwrap();
    }

    #[test]
    fn both_ends_of_a_connection_are_listed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (_server, near) = listener.accept().unwrap();
        let (far, all) = (client.peer_addr().unwrap(), Connections::default().of(std::process::id()));
        assert!(all.contains(&(near, far)) && all.contains(&(far, near)), "{all:?}");
    }
}

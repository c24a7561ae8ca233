//! Finding NCCL ranks that share a GPU, and ranks whose peers are on other nodes.
//!
//! After a driver restore, a context's kernels cannot be preempted. NCCL's kernels wait for the other ranks', so on a
//! shared GPU the first to start never ends, and the driver faults its context.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;

use gpunap_os::process::{self, Connections};
use gpunap_protocol::{Failure, Kind, socket};

use crate::group::Group;
use crate::member::Member;
use crate::saveable::{self, ONE_NODE, Variables};

/// Where Open MPI's ranks listen: the first free ports that need no privilege.
const MPI_PORTS: Range<u16> = 1024..1080;
/// Where PyTorch's ranks meet, unless `MASTER_PORT` says otherwise.
const MEETING_PORT: u16 = 29500;

/// What a process has to do with NCCL.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// It has communicators, and this is its highest rank in any.
    Rank(u32),
    /// It is a rank that may make its first communicator at any time.
    Starting,
}

impl Role {
    /// Two that are first in all their communicators have none in common.
    fn may_wait_for(self, other: Self) -> bool {
        (self, other) != (Self::Rank(0), Self::Rank(0))
    }
}

/// The rank in the name of the socket that NCCL binds for each communicator, from version 2.19 on.
fn rank_in(name: &str) -> Option<u32> {
    name.split_once("nccl-socket-")?.1.split('-').next()?.parse().ok()
}

/// The rank for the inode of each such socket, in the members' network namespaces.
fn ranks_by_socket(group: &Group) -> BTreeMap<u64, u32> {
    let networks: BTreeMap<_, _> = group.members.iter().map(|it| (process::namespace(it.pid, "net"), it.pid)).collect();
    let sockets = networks.into_values().flat_map(process::abstract_sockets);
    sockets.filter_map(|(inode, name)| Some((inode, rank_in(&name)?))).collect()
}

fn role(pid: u32, ranks: &BTreeMap<u64, u32>) -> Option<Role> {
    let sockets = if ranks.is_empty() { Default::default() } else { process::sockets(pid) };
    if let Some(&rank) = sockets.iter().filter_map(|inode| ranks.get(inode)).max() {
        return Some(Role::Rank(rank));
    }
    // PyTorch names its process groups' threads. It makes a communicator only for the first collective.
    let threads = process::threads(pid);
    let has_thread = |part| threads.iter().any(|thread| thread.comm.contains(part));
    let size = |name| process::variable(pid, name)?.parse::<u32>().ok();
    let has_peers =
        ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().find_map(size).is_some_and(|it| it > 1);
    let has_nccl = || process::maps(pid).is_some_and(|maps| maps.contains("/libnccl") || maps.contains("/shm/nccl-"));
    (has_thread("pt_nccl") || has_peers && !has_thread("gloo") && has_nccl()).then_some(Role::Starting)
}

/// Whether two processes that were not named together belong together.
fn are_related((one, its_role): (u32, Role), (other, other_role): (u32, Role), connections: &mut Connections) -> bool {
    let are_both_ranks = its_role != Role::Starting && other_role != Role::Starting && its_role != other_role;
    let theirs = connections.of(other);
    are_both_ranks && process::parent(one) == process::parent(other)
        || connections.of(one).into_iter().any(|(near, far)| theirs.contains(&(far, near)))
}

/// The refusal of a driver restore for a group with a rank that shares its GPU with another, in the group or outside.
pub fn hazard(group: &Group) -> Option<Failure> {
    let (names, inside) = (socket::job_names(), group.pids());
    if names.len() < 2 {
        return None;
    }
    let ranks = ranks_by_socket(group);
    let own: Vec<(&Member, Role)> = group.members.iter().filter_map(|it| Some((it, role(it.pid, &ranks)?))).collect();
    let clash = |(one, its_role): (&Member, Role), (other, other_role): (&Member, Role)| {
        let is_near = one.status.driver.machine() == other.status.driver.machine();
        let gpu = one.status.gpus.iter().find(|gpu| is_near && other.status.gpus.contains(gpu))?;
        (one.pid != other.pid && its_role.may_wait_for(other_role)).then(|| {
            Kind::Unsupported.because(format_args!(
                "processes {} and {} are NCCL ranks that share {gpu}, and after a driver restore their kernels would \
                 wait for each other for ever",
                one.pid, other.pid
            ))
        })
    };
    let within = own.iter().find_map(|&one| own.iter().find_map(|&other| clash(one, other)));
    let beyond = || {
        let pids = names.iter().filter(|_| !own.is_empty()).filter_map(|(_, name)| socket::connect(name).ok());
        let pids = pids.filter_map(|stream| Some(socket::peer(&stream).ok()?.pid as u32));
        let mut others = pids.filter(|pid| !inside.contains(pid)).filter_map(|pid| Some((pid, role(pid, &ranks)?)));
        let mut connections = Connections::default();
        others.find_map(|other| {
            let mut related = own.iter().filter(|(it, role)| {
                role.may_wait_for(other.1) && are_related((it.pid, *role), other, &mut connections)
            });
            related.find_map(|&one| clash(one, (&Member::find(other.0, &names)?.ok()?, other.1)))
        })
    };
    within.or_else(beyond)
}

/// The refusal of a snapshot for a job with ranks on other nodes, without which it could not come back.
///
/// A launcher's count of ranks proves it. Other signs also fit independent programs in one allocation, so they count
/// only for a process that has a connection as between ranks to another machine.
pub fn on_other_nodes(group: &Group) -> Option<Failure> {
    if saveable::is_declared_alone(&saveable::environment()) {
        return None;
    }
    let mut known = Connections::default();
    group.members.iter().find_map(|&Member { pid, .. }| {
        let set = Some(variables(pid)).filter(|set| !saveable::is_declared_alone(set))?;
        let sign = counted_elsewhere(&set).or_else(|| {
            let tasks = set.get("SLURM_STEP_NUM_NODES").filter(|count| count.parse().is_ok_and(|it: u32| it > 1));
            let sign = tasks.map(|count| format!("SLURM_STEP_NUM_NODES={count}")).or_else(|| {
                let launchers = process::ancestors(pid).chain([pid]);
                let words: Vec<String> = launchers.flat_map(process::command).collect();
                saveable::other_nodes(&words.join(" "), &set).filter(|_| role(pid, &ranks_by_socket(group)).is_some())
            })?;
            let meeting = set.get("MASTER_PORT").and_then(|port| port.parse().ok()).unwrap_or(MEETING_PORT);
            let (ephemeral, connections) = (first_ephemeral_port(), known.of(pid));
            let (_, far) = connections.into_iter().find(|&(near, far)| may_be_a_rank(near, far, ephemeral, meeting))?;
            Some(format!("{sign}, and a connection to {far}"))
        })?;
        Some(Kind::Unsupported.because(format_args!(
            "process {pid} belongs to a job with ranks on other nodes ({sign}), and a snapshot of one node could not \
             come back; such a job can be suspended, or save itself, and if it has no such ranks, set {ONE_NODE}=1"
        )))
    })
}

fn variables(pid: u32) -> Variables {
    let all = procfs::process::Process::new(pid as i32).and_then(|process| process.environ()).unwrap_or_default();
    all.into_iter().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into())).collect()
}

/// The variable in which a launcher counts more ranks than it has on this node.
fn counted_elsewhere(set: &Variables) -> Option<String> {
    let counts = set
        .iter()
        .filter(|(name, _)| name.ends_with("_SIZE") && *name != "LWS_GROUP_SIZE" || *name == "MPI_LOCALNRANKS");
    saveable::other_nodes("", &counts.map(|(name, value)| (name.clone(), value.clone())).collect())
}

/// The lowest of the ports that the kernel hands out.
fn first_ephemeral_port() -> u16 {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    range.split_whitespace().next().and_then(|port| port.parse().ok()).unwrap_or(32768)
}

/// Whether a connection leads to another machine, and has no service at either end. A service has a port that somebody
/// chose, while ranks take any and tell each other.
fn may_be_a_rank(near: SocketAddr, far: SocketAddr, ephemeral: u16, meeting: u16) -> bool {
    let suits = |port: u16| port >= ephemeral || port == meeting || MPI_PORTS.contains(&port);
    near.ip() != far.ip() && !far.ip().is_loopback() && suits(near.port()) && suits(far.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_is_read_from_the_socket_s_name() {
        assert_eq!(rank_in("tmp/nccl-socket-12-c55ba3c74c421d8b@@@@"), Some(12));
        assert_eq!(rank_in("gpunap/job/12/c55ba3c74c421d8b"), None);
    }

    #[test]
    fn only_a_count_of_ranks_proves_other_nodes() {
        let sign = |set: &[(&str, &str)]| counted_elsewhere(&set.iter().map(|&(a, b)| (a.into(), b.into())).collect());
        assert_eq!(sign(&[("WORLD_SIZE", "16"), ("LOCAL_WORLD_SIZE", "8")]).unwrap(), "WORLD_SIZE=16");
        assert_eq!(sign(&[("PMI_SIZE", "4"), ("MPI_LOCALNRANKS", "2")]).unwrap(), "PMI_SIZE=4");
        assert_eq!(sign(&[("WORLD_SIZE", "8"), ("LOCAL_WORLD_SIZE", "8"), ("SLURM_NNODES", "4")]), None);
        assert_eq!(sign(&[("WORLD_SIZE", "2"), ("MASTER_ADDR", "node7")]), None);
    }

    #[test]
    fn neither_this_machine_nor_a_service_nor_a_client_is_another_node_s_rank() {
        let between = |port: u16, far: &str| {
            may_be_a_rank(([10, 0, 0, 1], port).into(), far.parse().unwrap(), 32768, MEETING_PORT)
        };
        for (port, far) in [(40000, "10.0.0.2:41000"), (40000, "10.0.0.2:29500"), (1025, "10.0.0.2:41000")] {
            assert!(between(port, far), "{port} {far}");
        }
        for far in ["10.0.0.1:29500", "127.0.0.2:29500", "10.0.0.2:443", "10.0.0.2:3128", "10.0.0.2:9000"] {
            assert!(!between(40000, far), "{far}");
        }
        assert!(!between(8000, "10.0.0.2:41000"));
    }

    #[test]
    fn only_two_first_ranks_are_strangers() {
        assert!(!Role::Rank(0).may_wait_for(Role::Rank(0)));
        assert!([Role::Rank(1), Role::Starting].iter().all(|other| other.may_wait_for(Role::Rank(0))));
    }
}

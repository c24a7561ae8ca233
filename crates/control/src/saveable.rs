//! The variables that keep a job of one node away from what a snapshot cannot hold.
//!
//! The names are those of NCCL 2.19 to 2.30, PyTorch 2 and vLLM 0.26. vLLM's custom all-reduce needs none: it shares
//! large buffers by CUDA IPC, which a snapshot follows.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

/// Variables by name.
pub type Variables = BTreeMap<String, String>;

/// What the preload has the devices deny.
const HIDE: &str = "GPUNAP_HIDE";
/// With which the user says that a job has no ranks elsewhere, whatever the signs.
pub(crate) const ONE_NODE: &str = "GPUNAP_ONE_NODE";
/// Each such ability, and the variable with which a user can insist on it.
const ABILITIES: [(&str, &str); 2] = [("multicast", "NCCL_NVLS_ENABLE"), ("fabric", "NCCL_MNNVL_ENABLE")];
/// RDMA devices, which CRIU cannot save. A plugin opens them whatever the first says.
const NO_RDMA: [(&str, &str); 2] = [("NCCL_IB_DISABLE", "1"), ("NCCL_NET_PLUGIN", "none")];
const SETTINGS: [(&str, &str); 9] = [
    // Host memory shared by handle, multicast, and fabric handles.
    ("NCCL_CUMEM_HOST_ENABLE", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_MNNVL_ENABLE", "0"),
    ("VLLM_ALLREDUCE_USE_SYMM_MEM", "0"),
    // A fixed port, which another user's job may have at the restore.
    ("NCCL_RAS_ENABLE", "0"),
    // Sockets at the machine's own address, which the next machine lacks. The last is torchrun's `--local-addr`.
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("GLOO_SOCKET_IFNAME", "lo"),
    ("VLLM_HOST_IP", "127.0.0.1"),
    ("PET_LOCAL_ADDR", "127.0.0.1"),
];

/// What a job is given.
#[derive(Debug, PartialEq)]
pub enum Changes {
    /// These variables, none of which the user has set.
    Set(Vec<(&'static str, String)>),
    /// Nothing, which would cut it off from its other nodes. This is what shows that it has some.
    SpansNodes(String),
}

impl Changes {
    /// For a command that this process is about to start.
    pub fn for_command(command: &[OsString]) -> Self {
        let environment = environment();
        let own = environment.get("NCCL_CONF_FILE").map(PathBuf::from);
        let own = own.or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
        // NCCL's files yield to the environment. Of the machine's, only a choice of network cannot be overruled safely.
        let mut set = nccl_file("/etc/nccl.conf".into());
        set.retain(|name, _| name == "NCCL_NET");
        set.extend(own.map(nccl_file).into_iter().flatten().chain(environment));
        Self::choose(&command.join(" ".as_ref()).to_string_lossy(), &set)
    }

    fn choose(line: &str, set: &Variables) -> Self {
        if let Some(sign) = other_nodes(line, set) {
            return Self::SpansNodes(sign);
        }
        let hidden = ABILITIES.iter().filter(|(_, insists)| set.get(*insists).is_none_or(|value| value != "1"));
        let hidden = hidden.map(|(ability, _)| *ability).collect::<Vec<_>>().join(",");
        // NCCL fails if the network that it was told to use is switched off.
        let chose_network = set.get("NCCL_NET").is_some_and(|it| !it.is_empty() && !it.eq_ignore_ascii_case("socket"));
        let wanted = [(HIDE, &*hidden)].into_iter().chain(NO_RDMA.into_iter().filter(|_| !chose_network));
        let missing = wanted.chain(SETTINGS).filter(|(name, value)| !value.is_empty() && !set.contains_key(*name));
        Self::Set(missing.map(|(name, value)| (name, value.into())).collect())
    }

    /// The variables to set.
    pub fn variables(&self) -> &[(&'static str, String)] {
        if let Self::Set(variables) = self { variables } else { &[] }
    }

    /// Whether there is anything to tell the user.
    pub fn is_news(&self) -> bool {
        *self != Self::Set(Vec::new())
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Set(variables) => {
                f.write_str("so that the job can be saved, it runs with")?;
                variables.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
            }
            Self::SpansNodes(sign) => write!(
                f,
                "the job seems to span nodes ({sign}), so its network settings are left alone; a snapshot holds one node"
            ),
        }
    }
}

/// This process's variables.
pub fn environment() -> Variables {
    std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into())).collect()
}

fn nccl_file(path: PathBuf) -> Variables {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into())).collect()
}

pub(crate) fn is_declared_alone(set: &Variables) -> bool {
    set.get(ONE_NODE).is_some_and(|value| value == "1")
}

/// What shows that a job spans nodes. A launcher's own count goes before the size of the allocation that it runs in.
pub(crate) fn other_nodes(line: &str, set: &Variables) -> Option<String> {
    if is_declared_alone(set) {
        return None;
    }
    // The launcher may stand inside `sh -c`.
    let words: Vec<&str> = line.split([' ', '\t', '\n', '=', '"', '\'', ';']).filter(|it| !it.is_empty()).collect();
    let mut is_alone = false;
    for (place, word) in words.iter().enumerate().filter(|(_, word)| word.starts_with('-')) {
        let value = words.get(place + 1).copied().unwrap_or_default();
        let spans = match &*word.trim_start_matches('-').replace('_', "-") {
            // torchrun takes a range too.
            "nnodes" | "num-nodes" | "num-machines" if value.split(':').all(|count| count == "1") => {
                is_alone = true;
                false
            }
            "standalone" => {
                is_alone = true;
                false
            }
            "nnodes" | "num-nodes" | "num-machines" | "hostfile" | "machinefile" | "data-parallel-size-local" => true,
            "node-rank" | "machine-rank" => value != "0",
            "data-parallel-address" => !is_loopback(value),
            _ => false,
        };
        if spans {
            return Some(format!("{word} {value}"));
        }
    }
    let number = |name: &str| set.get(name)?.rsplit(':').next()?.trim().parse::<u32>().ok();
    let is_remote = |name: &str| set.get(name).is_some_and(|address| !is_loopback(address));
    let exceeds = |name: &str, here: Option<u32>| number(name).zip(here).is_some_and(|(all, here)| all > here);
    let counts = ["SLURM_NNODES", "SLURM_JOB_NUM_NODES", "PBS_NUM_NODES", "PET_NNODES", "NNODES", "LWS_GROUP_SIZE"];
    let signs = counts.map(|name| (name, exceeds(name, Some(1)))).into_iter().chain([
        ("NODE_RANK", exceeds("NODE_RANK", Some(0))),
        ("WORLD_SIZE", exceeds("WORLD_SIZE", number("LOCAL_WORLD_SIZE").or(is_remote("MASTER_ADDR").then_some(1)))),
        ("OMPI_COMM_WORLD_SIZE", exceeds("OMPI_COMM_WORLD_SIZE", number("OMPI_COMM_WORLD_LOCAL_SIZE"))),
        ("PMI_SIZE", exceeds("PMI_SIZE", number("MPI_LOCALNRANKS"))),
        ("RAY_ADDRESS", is_remote("RAY_ADDRESS")),
    ]);
    signs.filter(|&(_, holds)| holds && !is_alone).map(|(name, _)| format!("{name}={}", set[name])).next()
}

/// Whether an address, which may have a port, is plainly this machine's.
fn is_loopback(address: &str) -> bool {
    let is_here = |host: &str| {
        ["", "local", "localhost"].contains(&host) || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    is_here(address) || address.rsplit_once(':').is_some_and(|(host, _)| is_here(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(line: &str, set: &str) -> Changes {
        let pairs = set.split_whitespace().filter_map(|pair| pair.split_once('='));
        Changes::choose(line, &pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    fn value(set: &str, name: &str) -> Option<String> {
        choose("python train.py", set).variables().iter().find(|it| it.0 == name).map(|it| it.1.clone())
    }

    #[test]
    fn a_default_job_gets_everything_and_hears_of_it() {
        let changes = choose("torchrun --nproc-per-node 8 train.py", "");
        assert_eq!(changes.variables().len(), 1 + NO_RDMA.len() + SETTINGS.len());
        assert!(changes.to_string().contains(" GPUNAP_HIDE=multicast,fabric NCCL_IB_DISABLE=1 "), "{changes}");
    }

    #[test]
    fn what_the_user_has_set_wins_even_if_empty() {
        assert_eq!(value("NCCL_SOCKET_IFNAME=eth0", "NCCL_SOCKET_IFNAME"), None);
        assert_eq!(value("GPUNAP_HIDE=", HIDE), None);
        assert_eq!(value("GPUNAP_HIDE=", "GLOO_SOCKET_IFNAME").as_deref(), Some("lo"));
        let all = choose("a", "").variables().iter().map(|(name, _)| format!("{name}=x ")).collect::<String>();
        assert!(!choose("a", &all).is_news());
    }

    #[test]
    fn nothing_is_set_that_would_defeat_the_user_s_choice() {
        assert_eq!(value("NCCL_NVLS_ENABLE=1", HIDE).as_deref(), Some("fabric"));
        assert_eq!(value("NCCL_NVLS_ENABLE=1 NCCL_MNNVL_ENABLE=1", HIDE), None);
        assert_eq!(value("NCCL_NET=IB", "NCCL_IB_DISABLE"), None);
        assert_eq!(value("NCCL_NET=Socket", "NCCL_IB_DISABLE").as_deref(), Some("1"));
    }

    #[test]
    fn a_job_on_several_nodes_is_left_alone() {
        for (line, set, sign) in [
            ("torchrun --nnodes 2 a.py", "", "--nnodes 2"),
            ("torchrun --nnodes=1:4 a.py", "", "--nnodes 1:4"),
            ("sh -c 'torchrun --nnodes=\"$N\" a.py'", "", "--nnodes $N"),
            ("deepspeed --hostfile hosts a.py", "", "--hostfile hosts"),
            ("accelerate launch --num_machines 2 a.py", "", "--num_machines 2"),
            ("vllm serve m --data-parallel-address 10.0.0.1", "", "--data-parallel-address 10.0.0.1"),
            ("torchrun --node_rank 1 a.py", "", "--node_rank 1"),
            ("a", "SLURM_NNODES=2", "SLURM_NNODES=2"),
            ("a", "PET_NNODES=1:2", "PET_NNODES=1:2"),
            ("a", "WORLD_SIZE=16 LOCAL_WORLD_SIZE=8", "WORLD_SIZE=16"),
            ("a", "WORLD_SIZE=2 MASTER_ADDR=worker-0", "WORLD_SIZE=2"),
            ("a", "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2", "OMPI_COMM_WORLD_SIZE=4"),
            ("a", "RAY_ADDRESS=head:6379", "RAY_ADDRESS=head:6379"),
        ] {
            assert_eq!(choose(line, set), Changes::SpansNodes(sign.into()));
        }
    }

    #[test]
    fn several_ranks_on_one_node_are_not() {
        for (line, set) in [
            ("torchrun --nnodes=1 --node-rank 0 a.py", "SLURM_NNODES=4"),
            ("deepspeed --hostfile hosts a.py", "SLURM_NNODES=4 GPUNAP_ONE_NODE=1"),
            ("torchrun --standalone a.py", "SLURM_NNODES=4"),
            ("a", "SLURM_NNODES=1 NODE_RANK=0 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8 MASTER_ADDR=node7"),
            ("a", "WORLD_SIZE=2 MASTER_ADDR=::1 RAY_ADDRESS=127.0.0.1:6379"),
        ] {
            assert!(!choose(line, set).variables().is_empty(), "{line} {set}");
        }
    }
}

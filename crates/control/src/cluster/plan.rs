//! What is to be done, and to which processes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::guard::Contexts;
use crate::job::DEFAULT_TIMEOUT;

const SHORTEST_LEASE: Duration = Duration::from_millis(100);

/// An operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    /// Of [`Roots::out`].
    Suspend,
    /// Of [`Roots::incoming`].
    Resume,
    /// Both at once.
    Switch,
    /// A look at both, which changes nothing.
    Status,
}

/// The processes on one node, each with all below it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Roots {
    /// Those that leave the GPU.
    pub out: Vec<u32>,
    /// Those that come back.
    #[serde(rename = "in")]
    pub incoming: Vec<u32>,
}

/// The options of all operations. Times are seconds in JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// See [`crate::Suspend::contexts`].
    pub contexts: Contexts,
    /// See [`crate::Suspend::full`].
    pub full: bool,
    /// See [`crate::Suspend::check`] and [`crate::Resume::check`].
    pub check: bool,
    /// See [`crate::Suspend::to`]. Each node uses its own folder of that name.
    pub to: Option<PathBuf>,
    /// See [`crate::Resume::drop_cache`].
    pub drop_cache: bool,
    /// See [`crate::Resume::force`].
    pub force: bool,
    /// How long a resume waits for all nodes to have room at once.
    #[serde(with = "seconds")]
    pub wait: Duration,
    /// How long to wait for GPU work to end, for a process that makes no progress, and for an agent to start.
    #[serde(with = "seconds")]
    pub timeout: Duration,
    /// How long the coordinator and a node wait for a word from each other.
    #[serde(with = "seconds")]
    pub lease: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            contexts: Contexts::default(),
            full: false,
            check: false,
            to: None,
            drop_cache: false,
            force: false,
            wait: Duration::ZERO,
            timeout: DEFAULT_TIMEOUT,
            lease: Duration::from_secs(10),
        }
    }
}

/// Says why a time cannot be a lease.
pub fn check_lease(lease: Duration) -> Result<Duration, String> {
    if lease >= SHORTEST_LEASE { Ok(lease) } else { Err(format!("a lease lasts at least {SHORTEST_LEASE:?}")) }
}

/// Reads a job's id, which may be that of an array's task.
pub fn job_id(text: &str) -> Result<String, String> {
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()) && part.parse::<u32>().is_ok();
    match text.trim().splitn(2, '_').all(is_number) {
        true => Ok(text.trim().into()),
        false => Err("that is not a Slurm job's id, such as 1234 or 1234_5; `squeue --me` lists yours".into()),
    }
}

/// The first line that a coordinator reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    #[serde(rename = "do")]
    pub verb: Verb,
    pub nodes: BTreeMap<String, Roots>,
    /// A Slurm job, whose processes each node looks up in place of its roots.
    #[serde(default)]
    pub slurm: Option<String>,
    #[serde(default)]
    pub options: Options,
}

impl Plan {
    /// Says what is wrong with it.
    pub fn check(&self) -> Result<(), String> {
        check_lease(self.options.lease)?;
        self.slurm.as_deref().map(job_id).transpose().map_err(|reason| format!("\"slurm\": {reason}"))?;
        if self.slurm.is_some() && self.verb == Verb::Switch {
            return Err("a switch takes no \"slurm\"".into());
        }
        let misplaced = |roots: &Roots| match self.verb {
            Verb::Suspend if !roots.incoming.is_empty() => Some("a suspend takes no \"in\""),
            Verb::Resume if !roots.out.is_empty() => Some("a resume takes no \"out\""),
            Verb::Switch if roots.out.iter().any(|pid| roots.incoming.contains(pid)) => {
                Some("a process cannot both leave and come")
            }
            _ => None,
        };
        match self.nodes.iter().find_map(|(node, roots)| Some((node, misplaced(roots)?))) {
            Some((node, reason)) => Err(format!("node {node}: {reason}")),
            None if self.nodes.is_empty() => Err("it names no node".into()),
            None => Ok(()),
        }
    }
}

/// A time as a number of seconds.
pub mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de};

    /// As good as for ever, and no deadline overflows.
    const LONGEST: f64 = 1e9;

    pub fn serialize<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(time.as_secs_f64())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(deserializer)?.min(LONGEST)).map_err(de::Error::custom)
    }
}

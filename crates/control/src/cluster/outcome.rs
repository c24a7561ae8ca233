//! What an operation on several nodes gives back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use gpunap_protocol::Failure;
use gpunap_protocol::job::Phase;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::report::Report;
use crate::status::Overview;

/// A [`Report`] that has come from another node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    /// As it serialises.
    pub json: Value,
    /// As it displays.
    pub text: String,
}

impl From<Report> for Account {
    fn from(report: Report) -> Self {
        Self { json: json!(report), text: report.to_string() }
    }
}

/// What one node has moved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Moved {
    /// Off the GPU.
    pub out: Option<Account>,
    /// Onto it.
    pub incoming: Option<Account>,
}

/// A success. It displays as the command prints it, and serialises as its JSON.
#[derive(Clone, Debug)]
pub struct Done {
    /// "suspended", "resumed" or "switched".
    pub done: &'static str,
    /// The whole operation, with the start of the agents.
    pub seconds: f64,
    /// Each phase lasts until the last node is through it.
    pub phases: Vec<Phase>,
    /// By the nodes' names.
    pub nodes: BTreeMap<String, Moved>,
}

impl Serialize for Done {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let report = |account: &Option<Account>| account.as_ref().map(|account| account.json.clone());
        let both =
            |(node, moved): (_, &Moved)| (node, json!({ "out": report(&moved.out), "in": report(&moved.incoming) }));
        let nodes: BTreeMap<&String, Value> = self.nodes.iter().map(both).collect();
        json!({ "done": self.done, "seconds": self.seconds, "phases": self.phases, "nodes": nodes })
            .serialize(serializer)
    }
}

impl fmt::Display for Done {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (node, moved) in &self.nodes {
            moved.out.iter().chain(&moved.incoming).try_for_each(|account| writeln!(f, "{node}: {}", account.text))?;
        }
        write!(f, "{} on every node", self.done)
    }
}

/// A failure, which says where the job is now.
#[derive(Clone, Debug, Serialize)]
pub struct Refusal {
    /// Its kind is that of the first node to fail.
    #[serde(flatten)]
    pub failure: Failure,
    /// The nodes that have failed.
    pub nodes: BTreeSet<String>,
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { failure, nodes: BTreeSet::new() }
    }
}

/// A job's processes on all its nodes.
#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    /// The state that all are in, or else "mixed", or "unknown" if a node is silent.
    pub state: String,
    /// Those that have answered.
    pub nodes: BTreeMap<String, Overview>,
    /// The others, each with the reason.
    pub silent: BTreeMap<String, String>,
}

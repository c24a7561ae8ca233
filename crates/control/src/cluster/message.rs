//! The lines between the coordinator and the agents.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::Duration;

use gpunap_protocol::Failure;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plan::{Plan, seconds};

/// Which order a line is, or answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Id {
    /// Random, since an agent may outlive many coordinators.
    pub operation: u32,
    /// Counts from 1. A renewal has 0.
    pub number: u64,
}

/// A line for all agents.
#[derive(Serialize)]
pub struct Order<'a> {
    #[serde(flatten)]
    pub step: &'a Step,
    #[serde(flatten)]
    pub id: Id,
}

/// Most are the methods of [`super::Part`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    Begin {
        plan: Plan,
    },
    Pause {
        round: u64,
        #[serde(with = "seconds")]
        patience: Duration,
    },
    Slice,
    Unpause,
    Check {
        round: u64,
        #[serde(with = "seconds")]
        patience: Duration,
    },
    Move,
    Commit,
    Finish,
    Undo,
    /// Renews the lease, and is answered at once, also during another step.
    Renew,
    Status {
        plan: Plan,
    },
}

/// A line from an agent, or about one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub node: String,
    #[serde(flatten)]
    pub id: Id,
    #[serde(flatten)]
    pub reply: Reply,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done(Value),
    /// Its processes, or their neighbours, have not come to a standstill, and run on.
    NotYet(Failure),
    Failed(Failure),
    /// From whoever carries the lines: why the agent will not answer any more.
    Lost(String),
    /// From the same, if it likes: the agent is about to start.
    Reached(()),
}

/// Writes a line in one piece.
pub fn write(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line).and_then(|()| to.flush())
}

/// The lines of a stream, up to its end or its first error.
pub fn lines(from: impl Read) -> impl Iterator<Item = Vec<u8>> {
    BufReader::new(from).split(b'\n').map_while(Result::ok)
}

//! Suspending, resuming and switching a job on several nodes: on all of them, or on none.
//!
//! A coordinator takes an agent on each node through the phases of that node's [`Part`]:
//!
//! ```text
//! begin → pause → check → move → commit → finish
//! └── a node left alone undoes ──┘ └ it finishes ┘
//! ```
//!
//! They speak lines of JSON, which Slurm or Ray carry. Every line of the coordinator is for all agents, so its death
//! cannot fall between two nodes' commits. A commit changes nothing but what a node does if it is left alone, so it can
//! still be undone if another node does not confirm it.

mod agent;
mod coordinator;
mod message;
mod nodes;
mod outcome;
mod part;
mod plan;
pub mod slurm;

pub use crate::pause::Attempt;
pub use agent::serve;
pub use coordinator::coordinate;
pub use outcome::{Account, Done, Moved, Refusal, Survey};
pub use part::{Found, Part, Side};
pub use plan::{Options, Roots, Verb, check_lease};

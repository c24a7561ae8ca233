//! The job's files: what a dump saves of them, and how a restore puts them back. `docs/files.md` has the rules.
//!
//! ```text
//! dump:     find (CRIU's entries, by file) → save (contents, identities, folders)
//! restore:  plan (reads only, and refuses) → apply (keeps what it replaces, and notes each step) → undo (on a failure)
//! ```

mod apply;
mod change;
mod compare;
mod contents;
mod database;
mod find;
mod folders;
mod holders;
mod layers;
mod library;
mod links;
mod names;
mod places;
mod plan;
mod plan_replica;
mod planner;
mod replica;
mod save;
mod situation;
pub(crate) mod sqlite;
mod undo;
mod unrecorded;

pub(crate) use apply::{Applied, apply};
pub(crate) use contents::{Contents, InFolder};
pub use contents::{FileSink, FileSource};
pub(crate) use holders::running_copy;
pub(crate) use layers::Layers;
pub(crate) use places::Exempt;
pub use places::REPLICA_MARK;
pub use replica::Replica;
pub(crate) use save::Saver;
pub(crate) use situation::{Plan, Situation};

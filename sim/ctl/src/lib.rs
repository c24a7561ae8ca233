//! Looks into and disturbs processes that run on the simulated CUDA driver. Exports no `cu*` symbol.
//!
//! Tests use [`users`], [`used_bytes`], [`state`], [`restores`] and [`Fault`]. The [`ledger`] and [`page`] modules are the formats
//! that those share with the simulated driver. [`Machine`] reads its settings.

mod fault;
mod futex;
pub mod ledger;
pub mod page;
mod rules;
mod settings;

pub use fault::{Armed, Fault};
pub use ledger::{User, default_dir, used_bytes, users};
pub use page::{State, restores, state};
pub use settings::Machine;

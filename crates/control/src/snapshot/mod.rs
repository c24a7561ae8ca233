//! Snapshots: a whole job, CPU and GPU, in a store.

pub mod check;
mod history;
mod host_copy;
mod load;
mod machine;
mod mailbox;
mod metadata;
pub mod record;
pub mod restore;
mod saved_files;
mod stall;
mod stores;
pub mod supervise;
pub mod take;
pub mod watchdog;
mod work_folder;

pub use metadata::Metadata;
pub use record::Record;
pub use stores::{criu_failure, exit_code, find_criu, open_private, store_failure};

//! Snapshots: a whole job, CPU and GPU, in a store.

mod bucket;
pub mod check;
mod history;
mod host_copy;
mod load;
mod machine;
mod mailbox;
mod metadata;
mod open;
pub mod record;
pub mod replica;
pub mod restore;
mod saved_files;
mod stall;
mod stall_member;
mod stores;
pub mod supervise;
pub mod take;
pub mod watchdog;
mod work_folder;

pub use bucket::upload;
pub use metadata::Metadata;
pub use open::{fetch, open_private, open_to_examine};
pub use record::Record;
pub use stores::{criu_failure, exit_code, find_criu, store_failure};

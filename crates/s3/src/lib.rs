//! A store in an S3 bucket. `docs/s3.md` gives the objects and the rules.
//!
//! Snapshots are taken into, and restored from, an ordinary store on the local disk: the *copy*. This crate carries
//! that store's files to the bucket and back without knowing their formats, so no job waits for the server.

mod bucket;
mod cache;
mod copy;
mod download;
mod errors;
mod head;
mod import;
mod index;
mod lease;
mod location;
mod lookup;
mod ranges;
mod reader;
mod seal;
mod sender;
mod settings;
mod sweep;
#[cfg(test)]
mod tests;
mod upload;
mod writer;

pub use location::Location;
pub use lookup::without_lookups;
pub use reader::{Purpose, open};
pub use sender::Sender;
pub use settings::Settings;
pub use upload::Moved;
pub use writer::Writer;

/// What the user should hear of.
#[derive(Debug)]
pub enum News {
    /// This snapshot is now in the bucket.
    Uploaded(u64, Moved),
    /// This snapshot is now on the local disk.
    Downloaded(u64, Moved),
    /// Anything else, as one line.
    Note(String),
}

/// Is told the [`News`], on any thread.
pub type Listener = std::sync::Arc<dyn Fn(News) + Send + Sync>;

//! `gpunap upload`.

use std::fmt;
use std::path::PathBuf;

use gpunap_control::snapshot::upload;
use gpunap_protocol::Result;
use serde::Serialize;

use crate::host::host;
use crate::output::Format;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  gpunap upload s3://bucket/ckpt")]
pub struct Args {
    /// The store
    #[arg(value_parser = super::folder::url())]
    url: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Uploaded {
    /// Those that the bucket has now.
    snapshots: Vec<u64>,
    uploaded_bytes: u64,
    upload_seconds: f64,
}

pub fn run(args: Args) -> Result<()> {
    args.format.show(upload(&host(), &args.url).map(|(snapshots, moved)| Uploaded {
        snapshots,
        uploaded_bytes: moved.bytes,
        upload_seconds: moved.seconds,
    }))
}

impl fmt::Display for Uploaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.snapshots.last() {
            Some(id) => write!(f, "the bucket is up to date, and its newest snapshot is {id}"),
            None => f.write_str("the bucket is up to date, and has no snapshot"),
        }
    }
}

//! A store as the place of the job's files.

use std::fs::File;
use std::io;

use gpunap_criu::{FileSink, FileSource};
use gpunap_store::{Pending, Snapshot};

use super::stores::store_failure;

/// The failure travels inside, so that its kind is not lost.
fn as_io(error: gpunap_store::Error) -> io::Error {
    io::Error::other(store_failure(error))
}

/// A snapshot that takes files.
pub struct Sink(pub Pending);

impl FileSink for Sink {
    fn save(&self, name: &str, file: &File) -> io::Result<()> {
        self.0.add_file(name, file).map(drop).map_err(as_io)
    }

    fn reflink(&self, name: &str, file: &File) -> io::Result<bool> {
        self.0.reflink_file(name, file).map(|saved| saved.is_some()).map_err(as_io)
    }

    fn reuse(&self, name: &str) -> io::Result<bool> {
        self.0.carry_file(name).map(|saved| saved.is_some()).map_err(as_io)
    }

    fn forget(&self, name: &str) {
        self.0.remove_file(name);
    }
}

/// A snapshot that gives them back.
pub struct Source<'a>(pub &'a Snapshot);

impl FileSource for Source<'_> {
    fn extract(&self, name: &str, to: &File) -> io::Result<()> {
        self.0.extract_file(name, to).map_err(as_io)
    }

    fn matches(&self, name: &str, file: &File) -> io::Result<bool> {
        self.0.file_matches(name, file).map_err(as_io)
    }

    fn check(&self, name: &str) -> io::Result<()> {
        self.0.check_file(name).map_err(as_io)
    }
}

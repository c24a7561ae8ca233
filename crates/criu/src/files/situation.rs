//! What a restore's plan is made from, and what it holds.

use std::path::Path;

use super::change::Changes;
use super::contents::Contents;
use super::holders::Holders;
use super::places::Exempt;
use crate::Pid;
use crate::streams::Redirection;
use crate::tree::{JobFile, Role, Tree};

/// What a plan is made from.
pub(crate) struct Situation<'a, 'b> {
    pub tree: &'a Tree,
    pub contents: &'b Contents<'b>,
    pub exempt: &'b Exempt,
    pub redirection: &'b Redirection,
    /// Where replaced shared memory is kept.
    pub replaced: Option<&'b Path>,
    /// Where gpunap's libraries go if they cannot go where they were.
    pub libraries: Option<&'b Path>,
    pub is_replica: bool,
}

/// The changes to the files, and what the user should hear of them.
#[derive(Default)]
pub(crate) struct Plan<'a> {
    pub changes: Changes<'a>,
    pub notes: Vec<String>,
}

impl<'a> Situation<'a, '_> {
    /// The files that the restored job will have.
    pub(super) fn files(&self) -> impl Iterator<Item = &'a JobFile> {
        let is_abandoned = |id| self.redirection.abandoned.contains(id);
        self.tree.files.iter().filter(move |file| file.ids.is_empty() || !file.ids.iter().all(is_abandoned))
    }

    /// The files that the restored job must not share with a copy of itself.
    pub fn exclusive(&self) -> Vec<&'a Path> {
        let written = self.files().filter(|file| file.role.is_written() || file.role == Role::Fifo);
        written
            .filter(|file| !file.left && !self.is_replica)
            .map(JobFile::path)
            .filter(|path| !self.exempt.holds(path))
            .collect()
    }

    /// The processes that write any of those.
    pub fn writers(&self) -> Vec<Pid> {
        let paths = self.exclusive();
        let holders = Holders::find(paths.iter().copied(), &[]);
        paths.iter().flat_map(|path| holders.writers(path)).collect()
    }
}

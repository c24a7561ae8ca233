//! The steps of which a restore's plan for the files is made.

use std::path::{Path, PathBuf};

use crate::tree::{JobFile, Node, Time};

/// What a file is to be made of.
pub(crate) enum Source<'a> {
    Saved(&'a JobFile),
    /// The first bytes of another file.
    Prefix(PathBuf, u64),
    Zeros(u64),
    /// It is to be another name of this file.
    HardLink(PathBuf),
    SymbolicLink(PathBuf),
    Fifo,
}

pub(crate) enum Action<'a> {
    /// The path is free.
    Create(Source<'a>),
    /// Keeps a copy, and changes the file itself, so that it remains the file that others know.
    Rewrite(Source<'a>),
    /// Keeps what follows this many bytes, and cuts it off.
    Cut(u64),
    /// Keeps the file under another name, and creates a new one.
    Replace(Source<'a>),
    /// Keeps the file under another name.
    Remove,
    /// Keeps a copy, because the companions that are kept need it.
    Copy,
}

pub(crate) struct Change<'a> {
    pub node: Node,
    pub modified: Option<Time>,
    /// What its name adds to that of its group's first file.
    pub ending: &'static str,
    pub action: Action<'a>,
}

/// A file, or a database with its companions. What is kept of them gets names that fit together as theirs did.
pub(crate) struct Group<'a> {
    pub path: PathBuf,
    /// The path from which the names of the kept files are made.
    pub keep_as: PathBuf,
    pub changes: Vec<Change<'a>>,
}

impl<'a> Group<'a> {
    pub fn of_one(node: Node, modified: Option<Time>, action: Action<'a>) -> Self {
        let path = node.path.clone();
        Self { keep_as: path.clone(), path, changes: vec![Change { node, modified, ending: "", action }] }
    }
}

/// All that a restore changes on disk.
#[derive(Default)]
pub(crate) struct Changes<'a> {
    /// The folders to create, parents first.
    pub folders: Vec<Node>,
    pub groups: Vec<Group<'a>>,
    /// Files of which the job gets a copy to itself, whose name lasts only until CRIU has opened it.
    pub private: Vec<&'a JobFile>,
}

impl<'a> Changes<'a> {
    pub fn each(&self) -> impl Iterator<Item = &Change<'a>> {
        self.groups.iter().flat_map(|group| &group.changes)
    }

    /// Every path that is created, changed or copied from.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let changes = self.each().flat_map(|change| {
            let source = match &change.action {
                Action::Create(source) | Action::Rewrite(source) | Action::Replace(source) => Some(source),
                _ => None,
            };
            let copied = if let Some(Source::Prefix(path, _)) = source { Some(&**path) } else { None };
            [&*change.node.path].into_iter().chain(copied)
        });
        self.folders.iter().map(|node| &*node.path).chain(changes)
    }

    /// A line for each file that would be replaced or put back.
    pub fn describe(&self) -> Vec<String> {
        let describe = |group: &Group| {
            let is_missing = group.changes.iter().all(|change| matches!(change.action, Action::Create(_)));
            let what =
                if is_missing { "would be put back" } else { "would be rolled back, and its present state kept" };
            format!("{} {what}", group.path.display())
        };
        self.groups.iter().filter(|group| !group.changes.is_empty()).map(describe).collect()
    }
}

impl Source<'_> {
    /// The bytes that it takes on disk.
    pub fn allocated(&self) -> u64 {
        match self {
            Self::Saved(file) => file.identity.map_or(file.size, |identity| identity.allocated),
            Self::Prefix(_, size) => *size,
            _ => 0,
        }
    }
}

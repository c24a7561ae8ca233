//! Carries a plan out, so that no byte is lost wherever this fails or is killed.
//!
//! First each new file is written without a name, and all that will be replaced is made durable under a name of its
//! own. Only then does any of the job's paths change. Each step notes how it is rolled back.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, CWD, FileType, Mode, OFlags};

use super::change::{Action, Change, Changes, Group, Source};
use super::contents::{Contents, copy_range};
use super::database::with_ending;
use super::links::{self, pin};
use super::names::{Draft, adopt, free_name, keep_copy, move_name, parent, passing_name, remove_name, sync_name};
use super::undo::{Stamp, Step, undo};
use crate::error::{Context, Error, Result};
use crate::tree::{Identity, JobFile, Node};

/// The changes that have been made. They stay unless they are rolled back.
#[derive(Debug, Default)]
pub(crate) struct Applied {
    steps: Vec<Step>,
    /// A line for each file that is kept.
    pub notes: Vec<String>,
    /// The ids of the files of which the job gets a private copy, and that copy's passing name.
    pub private: Vec<(Vec<u64>, PathBuf)>,
}

/// Makes the changes, or none. `spare` is a folder for private copies that cannot lie beside their files.
pub(crate) fn apply(changes: &Changes, contents: &Contents, spare: &Path) -> Result<Applied> {
    let mut applied = Applied::default();
    match applied.run(changes, contents, spare) {
        Ok(()) => Ok(applied),
        Err(error) => Err(applied.roll_back_after(error)),
    }
}

/// What is ready for one change.
struct Prepared {
    draft: Option<Draft>,
    kept: Option<PathBuf>,
    /// The file as it was when it was copied.
    copied: Option<Stamp>,
}

impl Applied {
    fn run(&mut self, changes: &Changes, contents: &Contents, spare: &Path) -> Result<()> {
        for node in &changes.folders {
            self.create_folder(node).cannot(|| format!("create the folder {}", node.path.display()))?;
        }
        for file in &changes.private {
            let copy =
                private_copy(file, parent(file.path()), contents).or_else(|_| private_copy(file, spare, contents));
            self.private.push((file.ids.clone(), copy.cannot(|| format!("make a copy of {}", file.path().display()))?));
        }
        let mut prepared = Vec::new();
        for group in &changes.groups {
            let keep_as = free_name(&group.keep_as);
            for change in &group.changes {
                let kept = with_ending(&keep_as, change.ending);
                let ready = self.prepare(change, kept, contents);
                prepared.push((change, ready.cannot(|| format!("put back {}", change.node.path.display()))?));
            }
            self.note(group, &keep_as, &prepared[prepared.len() - group.changes.len()..]);
        }
        for (change, ready) in prepared {
            tracing::debug!(path = %change.node.path.display(), kept = ?ready.kept, "putting a file back");
            self.change(change, ready, contents).cannot(|| format!("put back {}", change.node.path.display()))?;
        }
        Ok(())
    }

    fn note(&mut self, group: &Group, keep_as: &Path, prepared: &[(&Change, Prepared)]) {
        let (path, kept_as) = (group.path.display(), keep_as.display());
        let kept: Vec<&Change> =
            prepared.iter().filter(|(_, ready)| ready.kept.is_some()).map(|(change, _)| *change).collect();
        let endings: Vec<&str> = kept.iter().map(|change| change.ending).filter(|ending| !ending.is_empty()).collect();
        self.notes.extend(kept.first().map(|first| match first.action {
            Action::Cut(_) => format!("what {path} received after the snapshot is kept in {kept_as}"),
            _ if endings.is_empty() => format!("{path} had changed since the snapshot and is kept as {kept_as}"),
            _ => format!(
                "{path} had changed since the snapshot and is kept as {kept_as}, with its {}",
                endings.join(" and ")
            ),
        }));
    }

    fn create_folder(&mut self, node: &Node) -> io::Result<()> {
        // With its own mode at once, in case this is killed before the rest.
        DirBuilder::new().mode(node.mode).create(&*pin(&node.path)?)?;
        self.steps.push(Step::Folder(node.path.clone()));
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        adopt(&File::options().read(true).custom_flags(flags).open(&*pin(&node.path)?)?, node, None)
    }

    /// Does the part of a change that leaves its path alone.
    fn prepare(&mut self, change: &Change, kept: PathBuf, contents: &Contents) -> io::Result<Prepared> {
        let path = &change.node.path;
        let draft = match &change.action {
            Action::Create(source) | Action::Replace(source) if is_regular(source) => {
                let draft = Draft::new(path)?;
                fill(&draft.file, source, contents).and_then(|()| adopt(&draft.file, &change.node, change.modified))?;
                // Unlike a file that is rewritten, this one could be taken for a whole input after a power cut.
                draft.file.sync_data()?;
                Some(draft)
            }
            _ => None,
        };
        let (kept, copied) = match change.action {
            Action::Create(_) => (None, None),
            Action::Rewrite(_) | Action::Copy => self.keep_copy(path, 0, kept)?,
            Action::Cut(size) => self.keep_copy(path, size, kept)?,
            Action::Replace(_) | Action::Remove => {
                // Where there are no hard links, `change` renames it.
                if fs::hard_link(&*pin(path)?, &*pin(&kept)?).is_ok() {
                    self.named(Step::Kept, &kept).and_then(|()| sync_name(&kept))?;
                }
                (Some(kept), None)
            }
        };
        Ok(Prepared { draft, kept, copied })
    }

    /// Keeps what a file has from an offset on, if that is anything.
    fn keep_copy(&mut self, path: &Path, from: u64, kept: PathBuf) -> io::Result<(Option<PathBuf>, Option<Stamp>)> {
        let source = links::open(path, OFlags::RDONLY)?;
        let metadata = source.metadata()?;
        let copied = Some(Stamp::of(&metadata));
        if metadata.size() <= from {
            return Ok((None, copied));
        }
        if !parent(&kept).exists() {
            DirBuilder::new().mode(0o700).create(parent(&kept))?;
            self.steps.push(Step::Folder(parent(&kept).into()));
        }
        keep_copy(&source, path, from, &kept).and_then(|()| self.named(Step::Kept, &kept))?;
        Ok((Some(kept), copied))
    }

    fn named(&mut self, step: fn(PathBuf, Stamp) -> Step, path: &Path) -> io::Result<()> {
        self.steps.push(step(path.to_owned(), Stamp::of(&fs::symlink_metadata(path)?)));
        Ok(())
    }

    fn change(&mut self, change: &Change, ready: Prepared, contents: &Contents) -> io::Result<()> {
        let (node, path) = (&change.node, &change.node.path);
        let source = match &change.action {
            Action::Copy => return Ok(()),
            Action::Cut(size) => return self.rewrite(path, *size, ready, |file| file.set_len(*size)),
            Action::Rewrite(source) => {
                let put = |file: &File| fill(file, source, contents).and_then(|()| adopt(file, node, change.modified));
                return self.rewrite(path, 0, ready, put);
            }
            Action::Remove => None,
            Action::Create(source) | Action::Replace(source) => Some(source),
        };
        if let Some(kept) = ready.kept {
            move_name(path, &kept)?;
            self.steps.push(Step::Unnamed { path: path.clone(), kept });
        }
        match (source, ready.draft) {
            (_, Some(draft)) => {
                let stamp = Stamp::of(&draft.file.metadata()?);
                return draft.name(path).map(|()| self.steps.push(Step::Named(path.clone(), stamp)));
            }
            (Some(Source::HardLink(target)), _) => fs::hard_link(&*pin(target)?, &*pin(path)?)?,
            (Some(Source::SymbolicLink(target)), _) => symlink(target, &*pin(path)?)?,
            (Some(_), _) => {
                let (pinned, flags) = (pin(path)?, libc::O_NONBLOCK | libc::O_NOFOLLOW);
                rustix::fs::mknodat(CWD, &*pinned, FileType::Fifo, Mode::from_raw_mode(node.mode), 0)?;
                adopt(&File::options().read(true).custom_flags(flags).open(&*pinned)?, node, None)?;
            }
            (None, _) => return Ok(()),
        }
        self.named(Step::Named, path)
    }

    /// Changes a file of which all from an offset on is kept, unless it has been written since it was.
    fn rewrite(
        &mut self,
        path: &Path,
        from: u64,
        ready: Prepared,
        change: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let file = links::open(path, OFlags::WRONLY)?;
        let metadata = file.metadata()?;
        if Some(Stamp::of(&metadata)) != ready.copied {
            return Err(io::Error::other(
                "another process is writing to it; stop that, or exempt the file with --leave",
            ));
        }
        let (node, identity) = (Node::new(path.to_owned(), &metadata), Identity::of(&metadata));
        let outcome = change(&file);
        let after = file.metadata().ok().as_ref().map(Stamp::of);
        self.steps.push(Step::Rewritten { node, identity, from, kept: ready.kept, after });
        outcome
    }

    /// Removes the names of the private copies, which CRIU has opened or never will.
    pub fn unname_private(&mut self) {
        self.private.drain(..).for_each(|(_, path)| remove_name(&path));
    }

    /// Puts the files back as they were found. The error says which it could not, and what it had to keep beside them.
    pub fn roll_back(&mut self) -> Result<()> {
        self.unname_private();
        let lines = undo(std::mem::take(&mut self.steps), &self.notes);
        if lines.is_empty() { Ok(()) } else { Err(Error::Files(lines.join("; "))) }
    }

    /// Rolls back, and returns the error to report.
    pub fn roll_back_after(&mut self, error: Error) -> Error {
        match self.roll_back() {
            Ok(()) => error,
            Err(second) => Error::Files(format!("{error}; {second}")),
        }
    }
}

impl Changes<'_> {
    /// Checks that the places of the changes can be written and have the space, without counting on reflinks.
    pub fn check_space(&self) -> Result<()> {
        let mut needs: HashMap<u64, (&Path, u64)> = HashMap::new();
        let changes = self.groups.iter().flat_map(|group| group.changes.iter().map(move |change| (group, change)));
        let sized = changes.flat_map(|(group, change)| {
            let present = fs::metadata(&change.node.path).map_or(0, |file| file.blocks() * 512);
            let (kept, added) = match &change.action {
                Action::Create(source) | Action::Replace(source) => (0, source.allocated()),
                Action::Rewrite(source) => (present, source.allocated().saturating_sub(present)),
                Action::Cut(size) => (present.saturating_sub(*size), 0),
                Action::Copy => (present, 0),
                Action::Remove => (0, 0),
            };
            [(&group.keep_as, kept), (&change.node.path, added)]
        });
        for (path, bytes) in sized.chain(self.folders.iter().map(|node| (&node.path, 0))) {
            let existing = path.ancestors().skip(1).find_map(|above| Some((above, fs::metadata(above).ok()?)));
            let Some((folder, metadata)) = existing else { continue };
            let writable = rustix::fs::access(folder, Access::WRITE_OK).map_err(io::Error::from);
            writable.cannot(|| format!("put back {}", path.display()))?;
            needs.entry(metadata.dev()).or_insert((folder, 0)).1 += bytes;
        }
        for (folder, bytes) in needs.into_values() {
            let free = rustix::fs::statvfs(folder).map_or(u64::MAX, |system| system.f_bfree * system.f_frsize);
            if bytes > free {
                let folder = folder.display();
                return Err(Error::Files(format!(
                    "the job's files need {bytes} bytes in {folder}, where {free} are free"
                )));
            }
        }
        Ok(())
    }
}

fn is_regular(source: &Source) -> bool {
    matches!(source, Source::Saved(_) | Source::Prefix(..) | Source::Zeros(_))
}

pub(super) fn fill(file: &File, source: &Source, contents: &Contents) -> io::Result<()> {
    match source {
        Source::Saved(saved) => contents.of(saved).and_then(|(source, name)| source.extract(&name, file)),
        Source::Prefix(path, size) => copy_range(&links::open(path, OFlags::RDONLY)?, 0..*size, file, 0),
        Source::Zeros(size) => file.set_len(0).and_then(|()| file.set_len(*size)),
        _ => Err(io::Error::other("it is not to be a regular file")),
    }
}

fn private_copy(file: &JobFile, folder: &Path, contents: &Contents) -> io::Result<PathBuf> {
    let key = [file.path().as_os_str().as_bytes(), &file.holder.to_le_bytes()].concat();
    let path = passing_name(folder, "copy", &key);
    let draft = Draft::new(&path)?;
    fill(&draft.file, &Source::Saved(file), contents).and_then(|()| adopt(&draft.file, &file.node, None))?;
    draft.name(&path).map(|()| path)
}

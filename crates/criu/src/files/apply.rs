//! Carries a plan out, so that no byte is lost wherever this fails or is killed.
//!
//! First each new file is written without a name, and all that will be replaced is made durable under a name of its
//! own. Only then does any of the job's paths change. Each step notes how it is rolled back.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{Access, CWD, FileType, Mode};

use super::change::{Action, Change, Changes, Group, Source};
use super::contents::{self, Contents, copy_range};
use super::database::with_ending;
use super::names::{Draft, free_name, move_name, parent, passing_name};
use crate::error::{Context, Error, Result};
use crate::tree::{Identity, JobFile, Node, Time};

/// A step that has been taken.
#[derive(Debug)]
enum Step {
    Folder(PathBuf),
    /// A file with this inode has been given this name.
    Named(PathBuf, u64),
    /// A file that is kept has lost its name.
    Unnamed {
        path: PathBuf,
        kept: PathBuf,
    },
    /// A file has been changed from this offset on. There was nothing if nothing is kept.
    Rewritten {
        node: Node,
        identity: Identity,
        from: u64,
        kept: Option<PathBuf>,
    },
}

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
        DirBuilder::new().mode(node.mode).create(&node.path)?;
        self.steps.push(Step::Folder(node.path.clone()));
        adopt(&File::open(&node.path)?, node, None)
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
        let kept = match change.action {
            Action::Create(_) => None,
            Action::Rewrite(_) | Action::Copy => self.keep_copy(path, 0, kept)?,
            Action::Cut(size) => self.keep_copy(path, size, kept)?,
            Action::Replace(_) | Action::Remove => {
                // Where there are no hard links, `change` renames it.
                if fs::hard_link(path, &kept).is_ok() {
                    self.named(&kept)?;
                    File::open(parent(&kept))?.sync_all()?;
                }
                Some(kept)
            }
        };
        Ok(Prepared { draft, kept })
    }

    /// Keeps what a file has from an offset on, if that is anything.
    fn keep_copy(&mut self, path: &Path, from: u64, kept: PathBuf) -> io::Result<Option<PathBuf>> {
        let source = contents::open(path)?;
        let metadata = source.metadata()?;
        if metadata.size() <= from {
            return Ok(None);
        }
        let is_beside = kept.parent() == path.parent();
        if !is_beside && !parent(&kept).exists() {
            DirBuilder::new().mode(0o700).create(parent(&kept))?;
            self.steps.push(Step::Folder(parent(&kept).into()));
        }
        let draft = Draft::new(&kept)?;
        copy_range(&source, from..metadata.size(), &draft.file, 0)?;
        if is_beside {
            adopt(&draft.file, &Node::new(kept.clone(), &metadata), Some(Identity::of(&metadata).modified))?;
        }
        draft.file.sync_all()?;
        draft.name(&kept).and_then(|()| self.named(&kept))?;
        File::open(parent(&kept))?.sync_all()?;
        Ok(Some(kept))
    }

    fn named(&mut self, path: &Path) -> io::Result<()> {
        self.steps.push(Step::Named(path.to_owned(), fs::symlink_metadata(path)?.ino()));
        Ok(())
    }

    fn change(&mut self, change: &Change, ready: Prepared, contents: &Contents) -> io::Result<()> {
        let (node, path) = (&change.node, &change.node.path);
        let source = match &change.action {
            Action::Copy => return Ok(()),
            Action::Cut(size) => return self.open_to_rewrite(path, *size, ready.kept)?.set_len(*size),
            Action::Rewrite(source) => {
                let file = self.open_to_rewrite(path, 0, ready.kept)?;
                return fill(&file, source, contents).and_then(|()| adopt(&file, node, change.modified));
            }
            Action::Remove => None,
            Action::Create(source) | Action::Replace(source) => Some(source),
        };
        if let Some(kept) = ready.kept {
            move_name(path, &kept)?;
            self.steps.push(Step::Unnamed { path: path.clone(), kept });
        }
        match (source, ready.draft) {
            (_, Some(draft)) => draft.name(path)?,
            (Some(Source::HardLink(target)), _) => fs::hard_link(target, path)?,
            (Some(Source::SymbolicLink(target)), _) => symlink(target, path)?,
            (Some(_), _) => {
                rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(node.mode), 0)?;
                lchown(path, Some(node.uid), Some(node.gid))?;
                fs::set_permissions(path, Permissions::from_mode(node.mode))?;
            }
            (None, _) => return Ok(()),
        }
        self.named(path)
    }

    /// Opens a file of which all from an offset on is kept, unless it has been written since it was.
    fn open_to_rewrite(&mut self, path: &Path, from: u64, kept: Option<PathBuf>) -> io::Result<File> {
        let file = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let (metadata, copy) = (file.metadata()?, kept.as_ref().map(fs::metadata).transpose()?);
        if metadata.size() != from + copy.map_or(0, |copy| copy.size()) {
            return Err(io::Error::other(
                "another process is writing to it; stop that, or exempt the file with --leave",
            ));
        }
        let (node, identity) = (Node::new(path.to_owned(), &metadata), Identity::of(&metadata));
        self.steps.push(Step::Rewritten { node, identity, from, kept });
        Ok(file)
    }

    /// Removes the names of the private copies, which CRIU has opened or never will.
    pub fn unname_private(&mut self) {
        self.private.drain(..).for_each(|(_, path)| drop(fs::remove_file(path)));
    }

    /// Puts the files back as they were found. If that fails, all that is kept stays.
    pub fn roll_back(&mut self) -> Result<()> {
        self.unname_private();
        while let Some(step) = self.steps.pop() {
            tracing::debug!(?step, "rolling back");
            step.roll_back()
                .inspect_err(|_| self.steps.clear())
                .cannot(|| format!("put the files back as they were ({})", self.notes.join("; ")))?;
        }
        Ok(())
    }

    /// Rolls back, and returns the error to report.
    pub fn roll_back_after(&mut self, error: Error) -> Error {
        match self.roll_back() {
            Ok(()) => error,
            Err(second) => Error::Files(format!("{error}; {second}")),
        }
    }
}

impl Step {
    fn roll_back(&self) -> io::Result<()> {
        match self {
            // What others have put there stays.
            Self::Folder(path) => drop(fs::remove_dir(path)),
            Self::Named(path, inode) => {
                if fs::symlink_metadata(path).is_ok_and(|file| file.ino() == *inode) {
                    fs::remove_file(path)?;
                }
            }
            Self::Unnamed { path, kept } => move_name(kept, path)?,
            Self::Rewritten { node, identity, from, kept } => {
                let file = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&node.path)?;
                if !Identity::of(&file.metadata()?).is_same_file(identity) {
                    return Err(io::Error::other(format!("{} is another file now", node.path.display())));
                }
                match kept.as_deref().map(contents::open).transpose()? {
                    Some(kept) => copy_range(&kept, 0..kept.metadata()?.size(), &file, *from)?,
                    None => file.set_len(*from)?,
                }
                adopt(&file, node, Some(identity.modified)).and_then(|()| file.sync_all())?;
            }
        }
        Ok(())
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

fn fill(file: &File, source: &Source, contents: &Contents) -> io::Result<()> {
    match source {
        Source::Saved(saved) => contents.of(saved).and_then(|(source, name)| source.extract(&name, file)),
        Source::Prefix(path, size) => copy_range(&contents::open(path)?, 0..*size, file, 0),
        Source::Zeros(size) => file.set_len(0).and_then(|()| file.set_len(*size)),
        _ => Err(io::Error::other("it is not to be a regular file")),
    }
}

/// Gives a file a node's owner and mode, and a time of its last write.
fn adopt(file: &File, node: &Node, modified: Option<Time>) -> io::Result<()> {
    let present = file.metadata()?;
    if (present.uid(), present.gid()) != (node.uid, node.gid) {
        fchown(file, Some(node.uid), Some(node.gid))?;
    }
    if present.mode() & 0o7777 != node.mode {
        file.set_permissions(Permissions::from_mode(node.mode))?;
    }
    modified.map_or(Ok(()), |time| file.set_modified(UNIX_EPOCH + Duration::from_nanos(time.max(0) as u64)))
}

fn private_copy(file: &JobFile, folder: &Path, contents: &Contents) -> io::Result<PathBuf> {
    let key = [file.path().as_os_str().as_bytes(), &file.holder.to_le_bytes()].concat();
    let path = passing_name(folder, "copy", &key);
    let draft = Draft::new(&path)?;
    fill(&draft.file, &Source::Saved(file), contents).and_then(|()| adopt(&draft.file, &file.node, None))?;
    draft.name(&path).map(|()| path)
}

//! Saves the job's files, and as little as possible while it stands still.
//!
//! ```text
//! before the stall:  every file is saved as it is then, or taken over from the base snapshot
//! beside CRIU:       those that may have changed since are saved again; the sink writes only what differs
//! after the stall:   large inputs and logs that are new, and the search for outside writers
//! ```

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gpunap_os::process::{self, ProcessId};

use super::contents::{self, FileSink};
use super::find::{self, Found};
use super::holders::Holders;
use super::places::{self, Exempt, Temporary};
use super::{database, folders, library};
use crate::error::{Context, Result};
use crate::images::Files;
use crate::proc::View;
use crate::survey::{OpenFile, Survey, Use};
use crate::tree::{self, Folder, Identity, JobFile, Node, Role, Tree};
use crate::{Pid, proc};

/// An input up to this size is saved wherever it lies.
const SMALL: u64 = 16 << 20;
/// The largest input that is saved from a cache. Models lie there too, and can be fetched again.
const LARGEST_CACHED: u64 = 256 << 20;
const WORTH_A_REFLINK: u64 = 1 << 20;
/// A file's times are coarse, and are set when a write begins. One that has kept them this long is not being written.
const SETTLING: Duration = Duration::from_secs(2);
/// ext4, XFS and btrfs, on which the first write to a clean page of a mapping changes the file's times.
const NOTICE_MAPPED_WRITES: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    Before,
    Frozen,
}

/// What is known of a file in one state.
#[derive(Clone, Copy)]
struct Look {
    identity: Identity,
    size: u64,
    usage: Use,
    sample: Option<u64>,
    settled: bool,
    has_header: bool,
    saved: bool,
    /// What it has taken of the budget.
    cost: u64,
    frozen: bool,
}

impl Look {
    fn refund(&mut self, (written, all): &mut (u64, u64)) {
        let cost = std::mem::take(&mut self.cost);
        *written -= if self.usage >= Use::Written { cost } else { 0 };
        *all -= cost;
    }

    fn has_the_times_of(&self, file: &Metadata) -> bool {
        let (old, new) = (&self.identity, Identity::of(file));
        old.is_same_file(&new) && (self.size, old.modified, old.changed) == (file.size(), new.modified, new.changed)
    }
}

/// Saves the files of one dump.
pub(crate) struct Saver {
    sink: Arc<dyn FileSink>,
    view: View,
    temporary: Temporary,
    exempt: Exempt,
    budget: u64,
    /// Written files are saved whatever they cost.
    is_last: bool,
    /// The cost of the written files, which come first, and of all.
    spent: (u64, u64),
    base: HashMap<PathBuf, Look>,
    looks: HashMap<PathBuf, Look>,
    /// Files that are saved once the job runs again.
    postponed: HashMap<PathBuf, File>,
}

fn name(path: &Path) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(path.as_os_str().as_bytes()))
}

impl Saver {
    pub fn new(
        root: Pid,
        sink: Arc<dyn FileSink>,
        budget: u64,
        is_last: bool,
        exempt: Exempt,
        base: Option<&Tree>,
    ) -> Self {
        let known = base.into_iter().flat_map(|base| &base.files).filter(|file| file.settled).filter_map(|file| {
            let (identity, size, sample) = (file.identity?, file.size, file.sample());
            let (has_header, saved) = (file.database, file.saved.is_some());
            let usage = match file.role {
                Role::Memory => Use::MappedForWriting,
                role if role.is_written() => Use::Written,
                _ => Use::Read,
            };
            let look = Look { identity, size, usage, sample, settled: true, has_header, saved, cost: 0, frozen: false };
            Some((file.node.path.clone(), look))
        });
        let (base, temporary) = (known.collect(), Temporary::of(root));
        Self {
            sink,
            view: View::of(root),
            temporary,
            exempt,
            budget,
            is_last,
            spent: (0, 0),
            base,
            looks: HashMap::new(),
            postponed: HashMap::new(),
        }
    }

    /// Saves the files of a job that still runs.
    pub fn save_before(&mut self, files: &[OpenFile]) {
        self.visit(files, Moment::Before);
    }

    /// Saves what has changed in a tree that has just been frozen.
    pub fn save_frozen(&mut self, files: &[OpenFile]) {
        self.looks.values_mut().for_each(|look| look.frozen = false);
        self.postponed.clear();
        // What has been closed meanwhile gives its part of the budget back now, and is dropped after the stall.
        if self.spent.1 > 0 {
            let open: HashSet<&Path> = files.iter().map(|file| &*file.path).collect();
            let databases = self.looks.iter().filter(|(path, look)| look.has_header && open.contains(&***path));
            let companions: HashSet<PathBuf> = databases.flat_map(|(path, _)| database::companions(path)).collect();
            let closed =
                self.looks.iter_mut().filter(|(path, _)| !open.contains(&***path) && !companions.contains(*path));
            closed.for_each(|(_, look)| look.refund(&mut self.spent));
        }
        self.visit(files, Moment::Frozen);
    }

    /// A failure here is met again, and reported, by `describe`.
    fn visit(&mut self, files: &[OpenFile], moment: Moment) {
        let sized = files.iter().filter_map(|file| Some((file, fs::metadata(self.view.at(&file.path)).ok()?)));
        let mut sized: Vec<_> = sized.filter(|(_, metadata)| metadata.is_file()).collect();
        sized.sort_by_key(|(file, metadata)| (file.usage < Use::Written, metadata.size()));
        let open: HashSet<&Path> = files.iter().map(|file| &*file.path).collect();
        for (file, metadata) in sized {
            let Ok(look) = self.look(&file.path, &self.view.at(&file.path), &metadata, file.usage, moment) else {
                continue;
            };
            let companions = database::companions(&file.path).filter(|_| look.has_header && file.usage >= Use::Written);
            for path in companions.filter(|path| !open.contains(&**path)) {
                let source = self.view.at(&path);
                let _ = fs::metadata(&source).map(|closed| self.look(&path, &source, &closed, Use::Written, moment));
            }
        }
    }

    /// Whether a file's contents belong in the snapshot, if the budget allows.
    fn is_wanted(&self, path: &Path, size: u64, usage: Use) -> bool {
        match usage {
            Use::Mapped if library::is_own(path) => true,
            _ if self.exempt.holds(path) => false,
            Use::Written | Use::MappedForWriting => true,
            Use::Appended => size <= SMALL && self.temporary.holds(path),
            Use::Mapped if places::is_installed(path) => false,
            _ if size <= SMALL => true,
            _ if places::is_installed(path) => false,
            _ => self.temporary.holds(path) || size <= LARGEST_CACHED && places::is_cached(path),
        }
    }

    /// Brings what is known of the file at `path`, and what is saved of it, up to date. It is read at `source`.
    fn look(&mut self, path: &Path, source: &Path, metadata: &Metadata, usage: Use, moment: Moment) -> Result<Look> {
        let wanted = self.is_wanted(path, metadata.size(), usage);
        let holds = |look: &Look| {
            let is_final = look.frozen && look.identity.is_same_file(&Identity::of(metadata));
            look.usage >= usage && (is_final || look.settled && look.has_the_times_of(metadata))
        };
        if let Some(&look) = self.looks.get(path).filter(|look| holds(look) && (look.saved || !wanted)) {
            return Ok(look);
        }
        let failed = || format!("save the job's file {}", path.display());
        if let Some(&look) = self.base.get(path).filter(|look| holds(look) && look.saved == wanted)
            && (!wanted || self.sink.reuse(&name(path)).cannot(failed)?)
        {
            self.looks.insert(path.to_owned(), look);
            return Ok(look);
        }
        let mut look = self.forget(path, metadata, usage, moment);
        match contents::open(source) {
            Ok(file) => {
                look.settled = has_settled(&file, &look.identity, usage, moment);
                look.sample = contents::sample(&file, look.size).ok();
                look.has_header = usage != Use::Mapped && database::has_header(&file);
                let can_wait = usage == Use::Appended || usage < Use::Written && look.size > SMALL;
                if wanted && can_wait && moment == Moment::Frozen {
                    self.postponed.insert(path.to_owned(), file);
                } else if wanted {
                    self.save(path, &file, &mut look).cannot(failed)?;
                }
            }
            Err(error) if wanted && usage >= Use::Written => return Err(error).cannot(failed),
            Err(_) => {}
        }
        self.looks.insert(path.to_owned(), look);
        Ok(look)
    }

    /// Drops what was saved for a path, and returns a look at its file that holds nothing but its metadata.
    fn forget(&mut self, path: &Path, metadata: &Metadata, usage: Use, moment: Moment) -> Look {
        if let Some(mut old) = self.looks.remove(path).filter(|old| old.saved) {
            self.sink.forget(&name(path));
            old.refund(&mut self.spent);
        }
        let (identity, size, frozen) = (Identity::of(metadata), metadata.size(), moment == Moment::Frozen);
        Look { identity, size, usage, sample: None, settled: false, has_header: false, saved: false, cost: 0, frozen }
    }

    fn save(&mut self, path: &Path, file: &File, look: &mut Look) -> io::Result<()> {
        let name = name(path);
        let is_written = look.usage >= Use::Written;
        // Shared memory and gpunap's library count as the job's memory, for which there is no budget.
        let is_memory = is_written && places::is_shared_memory(path) || library::is_own(path);
        // Holes are not copied, but they have their entries in the index.
        let cost = if is_memory { 0 } else { look.identity.allocated.clamp(look.size / 256, look.size) };
        let is_affordable = is_written && self.is_last
            || cost <= self.budget.saturating_sub(if is_written { self.spent.0 } else { self.spent.1 });
        look.saved = (look.size >= WORTH_A_REFLINK || !is_affordable) && self.sink.reflink(&name, file)?;
        if !look.saved && is_affordable {
            self.sink.save(&name, file)?;
            (look.saved, look.cost) = (true, cost);
            self.spent = (self.spent.0 + if is_written { cost } else { 0 }, self.spent.1 + cost);
        }
        tracing::debug!(path = %path.display(), bytes = look.size, look.saved, look.frozen, "saving a file");
        Ok(())
    }

    /// The frozen tree's folders and files, once CRIU has written its `images`.
    pub fn describe(&mut self, images: &Path, files: &Files, survey: &Survey) -> Result<(Vec<Folder>, Vec<JobFile>)> {
        let mut found = find::find(images, files, survey)?;
        let used = folders::used(files, &[]).into_iter().chain(found.iter().map(|file| file.path.clone()));
        let folders = folders::record(used.collect(), &self.temporary, &self.view);
        found.retain(|file| file.metadata.is_file() || file.metadata.file_type().is_fifo());
        let databases = self.add_companions(&mut found)?;
        let companions: HashSet<PathBuf> = databases.iter().flat_map(|path| database::companions(path)).collect();
        found.sort_by_key(|file| (file.usage < Use::Written, file.metadata.size()));
        let describe = |mut file: Found| {
            let database = databases.contains(&file.path);
            let in_group = database || companions.contains(&file.path);
            if file.usage == Use::Appended && in_group {
                file.usage = Use::Written;
            }
            Ok(JobFile { database, ..self.describe_one(file, in_group)? })
        };
        Ok((folders, found.into_iter().map(describe).collect::<Result<_>>()?))
    }

    /// Adds the closed companions of the databases that the job writes, and returns the paths of all its databases.
    fn add_companions(&mut self, found: &mut Vec<Found>) -> Result<BTreeSet<PathBuf>> {
        let open: HashMap<PathBuf, Use> = found.iter().map(|file| (file.path.clone(), file.usage)).collect();
        let (mut databases, mut closed) = (BTreeSet::new(), Vec::new());
        let may_be_one = |file: &&Found| file.metadata.is_file() && !matches!(file.usage, Use::Mapped | Use::Appended);
        for file in found.iter().filter(may_be_one).filter(|file| !file.nameless) {
            let is_written = file.usage >= Use::Written;
            let companions: Vec<PathBuf> = database::companions(&file.path).collect();
            // One that is new has no header yet, and one that is encrypted never has.
            let may_be_new = is_written && file.metadata.size() == 0 && file.is_also_read();
            if may_be_new
                || companions.iter().any(|path| open.get(path).is_some_and(|usage| *usage >= Use::Appended))
                || self.look(&file.path, &file.source, &file.metadata, file.usage, Moment::Frozen)?.has_header
            {
                databases.insert(file.path.clone());
                for path in companions.into_iter().filter(|path| is_written && !open.contains_key(path)) {
                    let source = self.view.at(&path);
                    let Some(metadata) = fs::symlink_metadata(&source).ok().filter(Metadata::is_file) else { continue };
                    closed.push(Found {
                        holder: file.holder,
                        usage: Use::Written,
                        ..Found::closed(path, source, metadata)
                    });
                }
            }
        }
        found.extend(closed);
        Ok(databases)
    }

    fn describe_one(&mut self, file: Found, in_database: bool) -> Result<JobFile> {
        let (path, metadata) = (&file.path, &file.metadata);
        let mut look = match metadata.is_file() {
            true if file.nameless => self.look_at_nameless(&file)?,
            true => self.look(path, &file.source, metadata, file.usage, Moment::Frozen)?,
            false => self.forget(path, metadata, file.usage, Moment::Frozen),
        };
        look.identity.links = metadata.nlink().saturating_sub(file.passing_links.len() as u64);
        // An empty file is taken for a database in case it becomes one, and may as well be a log.
        let is_data = in_database && look.size != 0;
        let role = match (file.usage, look.sample) {
            _ if !metadata.is_file() => Role::Fifo,
            _ if file.nameless => Role::Nameless,
            (Use::Mapped | Use::Read, _) => Role::Input,
            (Use::MappedForWriting, _) => Role::Memory,
            (usage, Some(fingerprint)) if !is_data && !file.entries.is_empty() && file.is_sequential() => {
                Role::Log { append: usage == Use::Appended, inode: metadata.ino(), fingerprint }
            }
            _ => Role::Data,
        };
        Ok(JobFile {
            node: Node::new(path.clone(), metadata),
            ids: file.entries.iter().map(|(id, _)| *id).collect(),
            role,
            size: look.size,
            copy: None,
            saved: look.saved.then(|| name(path)),
            identity: Some(look.identity),
            sample: look.sample,
            settled: look.settled,
            holder: file.holder,
            aliases: file.aliases.iter().map(|alias| Node::new(alias.clone(), metadata)).collect(),
            database: false,
            installed: file.usage == Use::Mapped && places::is_installed(path),
            shared_with: None,
            left: !file.nameless && self.exempt.holds(path),
        })
    }

    /// Nothing but the snapshot can bring such a file back, so it is saved whatever it costs.
    fn look_at_nameless(&mut self, file: &Found) -> Result<Look> {
        let look = Look { saved: true, ..self.forget(&file.path, &file.metadata, file.usage, Moment::Frozen) };
        let saved = contents::open(&file.source).and_then(|source| self.sink.save(&name(&file.path), &source));
        saved.cannot(|| format!("save the job's file {}", file.path.display()))?;
        self.looks.insert(file.path.clone(), look);
        Ok(look)
    }

    /// Does what can wait until the job runs again.
    pub fn finish(mut self, tree: &mut Tree) -> Result<()> {
        let in_snapshot: HashSet<&Path> = tree.files.iter().map(JobFile::path).collect();
        let closed = self.looks.iter().filter(|(path, look)| look.saved && !in_snapshot.contains(&***path));
        closed.for_each(|(path, _)| self.sink.forget(&name(path)));
        for file in &mut tree.files {
            let path = &file.node.path;
            let (Some(source), Some(mut look)) = (self.postponed.remove(path), self.looks.get(path).copied()) else {
                continue;
            };
            self.save(path, &source, &mut look).cannot(|| format!("save the job's file {}", path.display()))?;
            // A log that has grown meanwhile is as good. An input that has changed is not the job's any more.
            if look.usage == Use::Appended || source.metadata().is_ok_and(|now| look.has_the_times_of(&now)) {
                file.saved = look.saved.then(|| name(path));
                file.settled &= look.usage != Use::Appended;
            } else {
                self.sink.forget(&name(path));
            }
        }
        note_outside_writers(tree, &self.view);
        Ok(())
    }
}

/// Whether any later write will change the file's times. It may write the file's dirty pages out to make that so.
fn has_settled(file: &File, identity: &Identity, usage: Use, moment: Moment) -> bool {
    if tree::time(SystemTime::now() - SETTLING) < identity.changed {
        return false;
    }
    if usage < Use::Written {
        return true;
    }
    // This takes the inode's lock, and so waits for a write that is still under way.
    let _ = rustix::fs::seek(file, rustix::fs::SeekFrom::Data(0));
    let Ok(kind) = rustix::fs::fstatfs(file).map(|system| system.f_type) else { return false };
    match usage {
        _ if kind == libc::TMPFS_MAGIC => false,
        Use::MappedForWriting => {
            moment == Moment::Before && NOTICE_MAPPED_WRITES.contains(&(kind as u32)) && file.sync_data().is_ok()
        }
        _ => true,
    }
}

fn note_outside_writers(tree: &mut Tree, view: &View) {
    let job: Vec<Pid> = tree.processes.iter().map(|process| process.pid).collect();
    let shareable = tree.files.iter().filter(|file| !file.installed && file.role != Role::Fifo);
    let paths: Vec<PathBuf> = shareable.map(|file| view.at(file.path())).collect();
    let holders = Holders::find(paths.iter().map(PathBuf::as_path), &job);
    // The job runs again, and may have started more processes.
    let is_outside = |&pid: &Pid| {
        let stack = proc::stat(pid).map(|stat| stat.startstack);
        tree.processes.iter().all(|process| process.stack != stack)
            && !process::ancestors(pid as u32).any(|above| job.contains(&(above as Pid)))
            && ProcessId::of(pid as u32).is_some()
    };
    for file in &mut tree.files {
        file.shared_with = holders.writers(&view.at(file.path())).find(is_outside).map(proc::describe);
    }
}

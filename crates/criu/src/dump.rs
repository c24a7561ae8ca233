//! Dumps a tree: CRIU's part, and ours while CRIU keeps the tree frozen.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io, thread};

use gpunap_os::namespace::is_rootless;

use crate::error::{Context, Error, Result};
use crate::files::{Exempt, FileSink, InFolder, Saver};
use crate::images::{self, Files, Image, Kind, pstree, regular};
use crate::map_files::Covers;
use crate::pages::{self, Buffers, Pages};
use crate::survey::{self, Survey};
use crate::tool::{self, Criu};
use crate::tree::{self, Tree};
use crate::worker::Worker;
use crate::{Pid, explain, proc, settings, sockets, streams, system_v, watches};

const ATTEMPTS: u32 = 3;

/// How much of the job's files a dump copies unless it is told otherwise.
pub const DEFAULT_FILE_BUDGET: u64 = 4 << 30;

/// What a dump does about the job's files.
#[derive(Clone)]
pub struct DumpOptions<'a> {
    /// Where they go. By default they are copied among the images.
    pub sink: Option<Arc<dyn FileSink>>,
    /// The tree of the snapshot from which the sink can take unchanged files over.
    pub base: Option<&'a Tree>,
    /// The most bytes to copy. Files beyond that are [not covered](Tree::uncovered).
    pub budget: u64,
    /// Whether the job is going to be ended. No later snapshot could make up for a written file that this one lacks, so
    /// the budget does not limit those.
    pub is_last: bool,
    /// Files and folders that are not saved, and that restores leave as they are.
    pub leave: &'a [PathBuf],
    /// The private memory that processes are going to add before the capture. Room for it is made ready now.
    pub growth: &'a [(Pid, u64)],
}

impl Default for DumpOptions<'_> {
    fn default() -> Self {
        Self { sink: None, base: None, budget: DEFAULT_FILE_BUDGET, is_last: false, leave: &[], growth: &[] }
    }
}

impl Criu {
    /// Dumps `root` and its descendants into `images`, a directory that is empty or does not exist yet.
    ///
    /// The tree runs on afterwards whatever happens, also if the caller dies. Nothing is synced to disk. `images` gets
    /// plain files only, and is empty again after a failure. `work` then receives CRIU's log, and is created for it.
    pub fn dump(&self, root: Pid, images: &Path, work: &Path) -> Result<Tree> {
        self.prepare_dump(root, images, work)?.run()
    }

    /// Does the part of [`dump`](Self::dump) that does not disturb the job: CRIU starts and probes the kernel, the
    /// job's files are saved as they are now, and buffers are made for its memory. Call it before the stall.
    pub fn prepare_dump(&self, root: Pid, images: &Path, work: &Path) -> Result<PreparedDump> {
        self.prepare_dump_as(root, images, work, DumpOptions::default())
    }

    /// Like [`prepare_dump`](Self::prepare_dump), with options.
    pub fn prepare_dump_as(&self, root: Pid, images: &Path, work: &Path, options: DumpOptions) -> Result<PreparedDump> {
        let processes = proc::tree(root);
        explain::check(&processes)?;
        let images = tool::private_directory(images)?;
        if work.canonicalize().is_ok_and(|work| work == images)
            || fs::read_dir(&images).is_ok_and(|mut entries| entries.next().is_some())
        {
            let error = io::Error::other("it must be empty, and not the work directory");
            return Err(error).cannot(|| format!("dump into {}", images.display()));
        }
        let mut worker = Worker::dump(self, root, &images, work)?;
        let directory = Unfinished(Some(images.clone()));
        let sink = options.sink.unwrap_or_else(|| Arc::new(InFolder(images.clone())));
        let mut saver =
            Saver::new(root, sink, options.budget, options.is_last, Exempt::new(options.leave), options.base);
        saver.save_before(&survey::open_files(&processes));
        let buffers = Some(Buffers::reserve(&processes, options.growth));
        worker.reach("pre-dump", &mut || ()).map_err(|error| explain::dump(error, self, root))?;
        Ok(PreparedDump { criu: self.clone(), root, images, work: work.to_owned(), worker, saver, directory, buffers })
    }
}

/// A dump that is ready to freeze the tree. Dropping it cancels the dump.
#[must_use]
pub struct PreparedDump {
    criu: Criu,
    root: Pid,
    images: PathBuf,
    work: PathBuf,
    worker: Worker,
    saver: Saver,
    directory: Unfinished,
    /// `None` once the memory is left to CRIU.
    buffers: Option<Buffers>,
}

/// The state of a tree that runs again, of which a part is not in the images yet. Dropping it discards the dump.
#[must_use]
pub struct Captured {
    tree: Tree,
    pages: Pages,
    saver: Saver,
    images: PathBuf,
    directory: Unfinished,
}

impl Captured {
    /// Completes the images and the saved files.
    pub fn write(mut self) -> Result<Tree> {
        self.saver.finish(&mut self.tree)?;
        self.pages.write().cannot(|| format!("write the job's memory into {}", self.images.display()))?;
        self.directory.0 = None;
        Ok(self.tree)
    }
}

impl PreparedDump {
    /// [`capture`](Self::capture) and [`Captured::write`] in one.
    pub fn run(self) -> Result<Tree> {
        self.capture()?.write()
    }

    /// Freezes the tree, takes its state and lets it run on. A tree caught in a passing state is tried again.
    pub fn capture(mut self) -> Result<Captured> {
        let mut attempt = 1;
        loop {
            match self.attempt().map_err(|error| explain::dump(error, &self.criu, self.root)) {
                Err(Error::Transient(reason)) if attempt < ATTEMPTS => {
                    tracing::info!(attempt, reason, "trying the dump again");
                    attempt += 1;
                }
                Err(error) => return Err(error),
                Ok((tree, pages)) => {
                    let Self { saver, images, directory, .. } = self;
                    return Ok(Captured { tree, pages, saver, images, directory });
                }
            }
            self.worker.cancel();
            empty(&self.images, |name| !name.starts_with(InFolder::PREFIX.as_bytes()));
            thread::sleep(Duration::from_millis(20));
            self.worker = Worker::dump(&self.criu, self.root, &self.images, &self.work)?;
            self.worker.reach("pre-dump", &mut || ())?;
        }
    }

    fn attempt(&mut self) -> Result<(Tree, Pages)> {
        self.worker.reach("query-ext-files", &mut || ())?;
        let frozen = tree::time(SystemTime::now());
        let mut survey = Survey::take(self.root);
        if let Some(refusal) = survey.refusals.pop() {
            return Err(Error::Unsupported(refusal));
        }
        for external in &survey.externals {
            self.worker.declare_external(external);
        }
        let covers = is_rootless().then(|| Covers::mount(&mut survey)).transpose()?;
        let diverted =
            self.buffers.as_mut().map(|buffers| pages::divert(&self.images, &survey, buffers)).unwrap_or_default();

        // This part costs the job nothing while CRIU takes longer.
        self.worker.go_on();
        let (dropped, settings, boot) = thread::scope(|scope| {
            if let Some(buffers) = self.buffers.as_mut().filter(|_| !diverted.is_empty()) {
                scope.spawn(|| buffers.copy_resident());
            }
            let dropped = watches::unread(&survey.watchers);
            system_v::check(&survey.processes.iter().map(|process| process.pid).collect::<Vec<_>>())?;
            let (settings, boot) = (settings::save(&survey.processes)?, proc::boot());
            self.saver.save_frozen(&survey.files);
            tracing::debug!(files = survey.files.len(), "saved the files that have changed");
            self.worker.reach("post-dump", &mut || ()).map(|()| (dropped, settings, boot))
        })?;

        covers.map_or(Ok(()), |covers| covers.correct(&self.images))?;
        let mut files = Files::read(&self.images)?;
        sockets::check_consistency(self.root, &self.images, &files)?;
        if !survey.foreign_files.is_empty() {
            name_foreign_files(&mut files, &survey);
            files.write(&self.images)?;
        }
        let tables = images::descriptor_tables(&self.images, &Image::read(&self.images, pstree::FILE)?)?;
        let outside = streams::find_outside(&files, &tables, &survey);
        // If the copying fails, the next attempt has no buffers and leaves the memory to CRIU.
        let buffers = self.buffers.take().unwrap_or_default();
        let (pages, described) = thread::scope(|scope| {
            let pages = scope.spawn(|| Pages::capture(&self.images, &survey.processes, &diverted, buffers));
            let described = self.saver.describe(&self.images, &files, &survey);
            (pages.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), described)
        });
        let ((directories, files), Survey { processes, locks, .. }) = (described?, survey);
        let pages = pages.map_err(|error| Error::Transient(error.to_string()))?;
        let tree = Tree { processes, outside, directories, files, locks, frozen, boot, settings, dropped };
        tracing::debug!("took the job's memory and described its files");
        self.worker.finish(&mut || ())?;
        Ok((tree, pages))
    }
}

/// Makes ordinary entries of the files that CRIU was not to name.
fn name_foreign_files(files: &mut Files, survey: &Survey) {
    let paths: HashMap<&[u8], &Path> =
        survey.foreign_files.iter().map(|file| (file.external.as_bytes(), &*file.path)).collect();
    files.edit_all(Kind::Regular, |_, file| {
        if let Some(path) = paths.get(file.bytes(regular::NAME)) {
            file.set_bytes(regular::NAME, path.as_os_str().as_bytes()).remove(regular::EXTERNAL);
        }
    });
}

/// An images directory that is emptied again unless the dump succeeds.
struct Unfinished(Option<PathBuf>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(directory) = &self.0 {
            empty(directory, |_| true);
        }
    }
}

fn empty(directory: &Path, goes: impl Fn(&[u8]) -> bool) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if goes(entry.file_name().as_bytes()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

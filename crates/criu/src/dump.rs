//! Dumps a tree: CRIU's part, and ours while CRIU keeps the tree frozen.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crate::error::{Context, Error, Result};
use crate::images::{self, Files, Image, Kind, pstree, regular};
use crate::pages::{self, Pages, Room};
use crate::save::Saver;
use crate::survey::Survey;
use crate::tool::{self, Criu};
use crate::tree::Tree;
use crate::worker::Worker;
use crate::{Pid, procfs, sockets, streams};

const ATTEMPTS: u32 = 3;

/// Words in CRIU's errors that mean the job was caught at a bad moment.
const PASSING: [&str; 5] = ["in-flight", "Dangling connection", "Control messages", "SCM", "Can't link remap"];

impl Criu {
    /// Dumps `root` and its descendants into `images`, a directory that is empty or does not exist yet.
    ///
    /// The tree runs on afterwards whatever happens, also if the caller dies. Nothing is synced to disk. `images` gets
    /// plain files only, and is empty again after a failure. `work` receives CRIU's log.
    pub fn dump(&self, root: Pid, images: &Path, work: &Path) -> Result<Tree> {
        self.prepare_dump(root, images, work)?.run()
    }

    /// Does the part of [`dump`](Self::dump) that does not disturb the job: CRIU starts and probes the kernel,
    /// libraries in temporary directories are copied, and room is made for the job's memory. Call it before the stall.
    pub fn prepare_dump(&self, root: Pid, images: &Path, work: &Path) -> Result<PreparedDump> {
        check_root(root)?;
        let (images, work) = (tool::private_directory(images)?, tool::private_directory(work)?);
        if images == work || fs::read_dir(&images).is_ok_and(|mut entries| entries.next().is_some()) {
            let error = io::Error::other("it must be empty, and not the work directory");
            return Err(error).cannot(|| format!("dump into {}", images.display()));
        }
        let mut worker = Worker::start(self, root, &images, &work)?;
        let directory = Unfinished(Some(images.clone()));
        let mut saver = Saver::new(root, &images);
        saver.copy_libraries(root);
        let room = Some(Room::reserve(&procfs::process_tree(root)));
        worker.reach("pre-dump")?;
        Ok(PreparedDump { criu: self.clone(), root, images, work, worker, saver, directory, room })
    }
}

fn check_root(root: Pid) -> Result<()> {
    let refuse = |why: &str| Err(Error::Unsupported(format!("cannot dump process {root}: {why}")));
    let session = procfs::status(root, "NSsid").unwrap_or_default();
    match procfs::status(root, "State") {
        None => refuse("there is no such process"),
        Some(state) if state.starts_with('Z') => refuse("it has exited"),
        _ if procfs::own_pid(root) == Some(1) => refuse("it is process 1 of its container; start that with --init"),
        _ if session.split_whitespace().last() == Some("0") => refuse(tool::NO_SESSION),
        _ => Ok(()),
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
    room: Option<Room>,
}

/// The state of a tree that runs again, of which a part is not in the images yet. Dropping it discards the dump.
#[must_use]
pub struct Captured {
    tree: Tree,
    pages: Pages,
    images: PathBuf,
    directory: Unfinished,
}

impl Captured {
    /// Completes the images.
    pub fn write(mut self) -> Result<Tree> {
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
            match self.attempt() {
                Err(Error::Transient(_)) if attempt < ATTEMPTS => attempt += 1,
                Err(error) => return Err(error),
                Ok((tree, pages)) => {
                    return Ok(Captured { tree, pages, images: self.images, directory: self.directory });
                }
            }
            self.worker.abandon();
            empty(&self.images);
            thread::sleep(Duration::from_millis(20));
            self.saver = Saver::new(self.root, &self.images);
            self.worker = Worker::start(&self.criu, self.root, &self.images, &self.work)?;
            self.worker.reach("pre-dump")?;
        }
    }

    fn attempt(&mut self) -> Result<(Tree, Pages)> {
        self.worker.reach("query-ext-files")?;
        let survey = Survey::take(self.root);
        for external in &survey.externals {
            self.worker.declare_external(external);
        }
        let diverted = self.room.as_mut().map(|room| pages::divert(&self.images, &survey, room)).unwrap_or_default();
        self.worker.reach("post-dump").map_err(|error| explain(error, &self.criu, &survey))?;
        let tree = self.describe(survey)?;
        // If this fails, the next attempt has no room and leaves the memory to CRIU.
        let pages = Pages::capture(&self.images, &tree.processes, &diverted, self.room.take().unwrap_or_default());
        let pages = pages.map_err(|error| Error::Transient(error.to_string()))?;
        self.worker.finish()?;
        Ok((tree, pages))
    }

    /// Runs while the tree is still frozen and CRIU's images are complete.
    fn describe(&mut self, survey: Survey) -> Result<Tree> {
        let mut files = Files::read(&self.images)?;
        sockets::check_consistency(self.root, &self.images, &files)?;
        if !survey.foreign_files.is_empty() {
            name_foreign_files(&mut files, &survey);
            files.write(&self.images)?;
        }
        let tables = images::descriptor_tables(&self.images, &Image::read(&self.images, pstree::FILE)?)?;
        let outside = streams::find_outside(&files, &tables, &survey);
        let (directories, files) = self.saver.save(&files, &survey.mappings)?;
        Ok(Tree { processes: survey.processes, outside, directories, files, locks: survey.locks })
    }
}

/// Makes ordinary entries of the files that CRIU could not name because their mount is in another namespace.
fn name_foreign_files(files: &mut Files, survey: &Survey) {
    for (external, path) in &survey.foreign_files {
        files.edit(Kind::Regular, &files.named(external.as_bytes()), |file| {
            file.set_bytes(regular::NAME, path.as_os_str().as_bytes()).remove(regular::EXTERNAL);
        });
    }
}

fn explain(mut error: Error, criu: &Criu, survey: &Survey) -> Error {
    if let Error::Failed { cause, .. } = &mut error {
        if PASSING.iter().any(|words| cause.contains(words)) {
            return Error::Transient(error.to_string());
        }
        let outdated = criu.warning().filter(|_| cause.contains("opt: Operation not supported"));
        if let Some(advice) = outdated.as_ref().or(survey.suspects.first()) {
            *cause = format!("{cause}; {advice}");
        }
    }
    error
}

/// An images directory that is emptied again unless the dump succeeds.
struct Unfinished(Option<PathBuf>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(directory) = &self.0 {
            empty(directory);
        }
    }
}

fn empty(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let _ = fs::remove_file(entry.path());
    }
}

//! Dumps a tree through CRIU's request socket, which tells us when the tree is frozen.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crate::error::{Context, Error, Result, checked};
use crate::images::{self, Files, Image, Kind, pstree, regular};
use crate::proto::Message;
use crate::save::Saver;
use crate::spawn::Place;
use crate::survey::Survey;
use crate::tool::{self, Criu, Run};
use crate::tree::Tree;
use crate::{Pid, procfs, sockets, streams};

const ATTEMPTS: u32 = 3;

/// Words in CRIU's errors that mean the job was caught at a bad moment.
const PASSING: [&str; 5] = ["in-flight", "Dangling connection", "Control messages", "SCM", "Can't link remap"];

/// Field numbers and values of CRIU's `rpc.proto`.
mod rpc {
    pub const KIND: u32 = 1;
    pub const DUMP: u64 = 1;
    pub const NOTIFY: u64 = 6;
    pub const OPTIONS: u32 = 2;
    pub const NOTIFY_SUCCESS: u32 = 3;
    pub const NOTIFICATION: u32 = 5;
    pub const STAGE: u32 = 1;

    pub const IMAGES_FD: u32 = 1;
    pub const PID: u32 = 2;
    pub const LEAVE_RUNNING: u32 = 3;
    pub const LOG_LEVEL: u32 = 9;
    pub const NOTIFY_STAGES: u32 = 12;
    pub const EXTERNAL: u32 = 37;
    pub const IMAGES_PATH: u32 = 68;
    pub const LOG_TO_STDERR: u32 = 71;
}

impl Criu {
    /// Dumps `root` and its descendants into `images`, a directory that is empty or does not exist yet.
    ///
    /// The tree runs on afterwards whatever happens, also if the caller dies. Nothing is synced to disk. `images` gets
    /// plain files only, and is empty again after a failure. `work` receives CRIU's log.
    pub fn dump(&self, root: Pid, images: &Path, work: &Path) -> Result<Tree> {
        self.prepare_dump(root, images, work)?.run()
    }

    /// Does the part of [`dump`](Self::dump) that does not disturb the job: CRIU starts and probes the kernel, and
    /// libraries in temporary directories are copied. Call it before the job's stall begins.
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
        worker.reach("pre-dump")?;
        Ok(PreparedDump { criu: self.clone(), root, images, work, worker, saver, directory })
    }
}

fn check_root(root: Pid) -> Result<()> {
    let refuse = |why: &str| Err(Error::Unsupported(format!("cannot dump process {root}: {why}")));
    let session = procfs::status(root, "NSsid").unwrap_or_default();
    match procfs::status(root, "State") {
        None => refuse("there is no such process"),
        Some(state) if state.starts_with('Z') => refuse("it has exited"),
        _ if procfs::own_pid(root) == Some(1) => refuse("it is process 1 of its container; start that with --init"),
        _ if session.split_whitespace().last() == Some("0") => {
            refuse("its session began outside its pid namespace; start the job with setsid")
        }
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
}

impl PreparedDump {
    /// Freezes the tree, dumps it and lets it run on. A tree caught in a passing state is tried again.
    pub fn run(mut self) -> Result<Tree> {
        let mut attempt = 1;
        loop {
            match self.attempt() {
                Err(Error::Transient(_)) if attempt < ATTEMPTS => attempt += 1,
                Err(error) => return Err(error),
                Ok(tree) => {
                    self.directory.0 = None;
                    return Ok(tree);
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

    fn attempt(&mut self) -> Result<Tree> {
        self.worker.reach("query-ext-files")?;
        let survey = Survey::take(self.root);
        for external in &survey.externals {
            self.worker.answer.push_bytes(rpc::EXTERNAL, external.as_str());
        }
        self.worker.reach("post-dump").map_err(|error| explain(error, &self.criu, &survey))?;
        let tree = self.describe(survey)?;
        self.worker.finish()?;
        Ok(tree)
    }

    /// Runs while the tree is still frozen and CRIU's images are complete.
    fn describe(&mut self, survey: Survey) -> Result<Tree> {
        let mut files = Files::read(&self.images)?;
        sockets::check_consistency(&self.images, &files)?;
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

/// A CRIU that waits for our answer at each stage. If the socket closes, it lets the tree run on and exits.
struct Worker {
    /// Declared before `run`, so that it closes before that is waited for.
    socket: UnixStream,
    run: Run,
    waits: bool,
    /// Options to send with the next answer.
    answer: Message,
}

impl Worker {
    fn start(criu: &Criu, root: Pid, images: &Path, work: &Path) -> Result<Self> {
        let (ours, theirs) = packet_socket_pair().cannot(|| "create a socket for CRIU".into())?;
        let directory = File::open(images).cannot(|| format!("open {}", images.display()))?;
        // Seen from inside its namespaces, the tree is an ordinary one.
        let apart = ["pid", "mnt"].iter().any(|kind| procfs::namespace(root, kind) != procfs::namespace("self", kind));
        let place = if apart { Place::Beside(root) } else { Place::OwnSession };
        let arguments = ["--link-remap", "--ghost-limit=1024G", "--skip-in-flight", "swrk", "3"].map(OsString::from);
        let run = criu.start("dump", work, arguments.into(), &[theirs.as_fd(), directory.as_fd()], place)?;
        let mut worker = Self { socket: ours.into(), run, waits: false, answer: Message::default() };

        let (mut request, mut options) = <(Message, Message)>::default();
        options.set(rpc::IMAGES_FD, -1i64 as u64).set_bytes(rpc::IMAGES_PATH, "/proc/self/fd/4");
        options.set(rpc::PID, procfs::own_pid(root).unwrap_or(root) as u64);
        options.set(rpc::LEAVE_RUNNING, 1).set(rpc::NOTIFY_STAGES, 1);
        options.set(rpc::LOG_LEVEL, tool::verbosity()).set(rpc::LOG_TO_STDERR, 1);
        worker.send(request.set(rpc::KIND, rpc::DUMP).set_bytes(rpc::OPTIONS, options.encode()));
        Ok(worker)
    }

    fn send(&mut self, request: &Message) {
        // If this fails, CRIU has exited or is about to, and its log says why.
        if self.socket.write_all(&request.encode()).is_err() {
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Lets CRIU go on, and returns the next stage at which it waits.
    fn step(&mut self) -> Option<Vec<u8>> {
        if std::mem::take(&mut self.waits) {
            let (mut request, mut options) = (Message::default(), std::mem::take(&mut self.answer));
            request.set(rpc::KIND, rpc::NOTIFY).set(rpc::NOTIFY_SUCCESS, 1);
            self.send(request.set_bytes(rpc::OPTIONS, options.set(rpc::IMAGES_FD, -1i64 as u64).encode()));
        }
        let mut packet = [0; 4096];
        let length = loop {
            match self.socket.read(&mut packet) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                other => break other.ok()?,
            }
        };
        let response = Message::decode(&packet[..length])?;
        self.waits = response.number(rpc::KIND) == rpc::NOTIFY;
        self.waits.then(|| response.nested(rpc::NOTIFICATION).bytes(rpc::STAGE).to_vec())
    }

    fn reach(&mut self, stage: &str) -> Result<()> {
        while let Some(reached) = self.step() {
            if reached == stage.as_bytes() {
                return Ok(());
            }
        }
        self.finish()?;
        Err(Error::Unavailable(format!("CRIU ended without reporting the stage {stage}; CRIU 4.2 is known to work")))
    }

    fn finish(&mut self) -> Result<()> {
        while self.waits {
            self.step();
        }
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        self.run.finish()
    }

    fn abandon(&mut self) {
        self.waits = false;
        let _ = self.finish();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.abandon();
    }
}

fn packet_socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let mut pair = [0; 2];
    // SAFETY: `pair` has room for the two descriptors, which nothing else owns.
    unsafe {
        checked(libc::socketpair(libc::AF_UNIX, libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC, 0, pair.as_mut_ptr()))?;
        Ok((OwnedFd::from_raw_fd(pair[0]), OwnedFd::from_raw_fd(pair[1])))
    }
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

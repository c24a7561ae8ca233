//! Restores a tree from edited copies of a few of its images.
//!
//! ```text
//! wait until nothing is in the way → plan the files → change them → CRIU → on a failure, roll the files back
//! ```

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpunap_os::namespace::{Namespaces, is_rootless};

use crate::error::{Context, Error, Result};
use crate::files::{self, Applied, Contents, Exempt, FileSource, InFolder, Layers, Plan, Replica, Situation};
use crate::images::{self, Files, Image, Kind, core, pstree, regular, remap};
use crate::launch::{self, Launch};
use crate::occupied::{self, Obstacle};
use crate::restored::Restored;
use crate::streams::Redirection;
use crate::tool::{self, Criu};
use crate::tree::Tree;
use crate::{Pid, kernel_files, proc, rootless, sockets, streams, terminals, watches};

/// The kernel forgets a closed connection after a minute.
const LINGERING: Duration = Duration::from_secs(65);
/// How long a wait goes unmentioned, and how long a job's root that has been killed may take to end.
const MOMENT: Duration = Duration::from_secs(2);
const CONTROL_GROUPS: &str = "cgroup.img";

/// How to restore.
#[derive(Clone, Copy, Default)]
pub struct RestoreOptions<'a> {
    /// The job's standard input, output and error. By default, this process's.
    pub streams: Option<[BorrowedFd<'a>; 3]>,
    /// Where the job's files were saved, unless that is among the images.
    pub files: Option<&'a dyn FileSource>,
    /// Files and folders that stay as they are.
    pub leave: &'a [PathBuf],
    /// The folder in which shared memory is kept that the restore replaces. By default it stays in `/dev/shm`.
    pub replaced: Option<&'a Path>,
    /// Is told, in a line for the user, what a restore waits for.
    pub notify: Option<&'a dyn Fn(&str)>,
    /// Whether to fail without waiting if another process holds a port or a lock of the job.
    pub at_once: bool,
    /// A process whose network namespace the job is to have. A restore without root, and a replica, need one.
    pub network: Option<Pid>,
    /// Makes the job a copy that writes to files of its own, and changes none of the machine's.
    pub replica: Option<Replica<'a>>,
    /// The folder for gpunap's libraries, if they cannot be put back where they were.
    pub libraries: Option<&'a Path>,
}

impl Criu {
    /// Restores a dumped tree, which runs on at once with this process's standard streams.
    ///
    /// `images` is only read and can be restored again. `work` receives CRIU's log. The root becomes a child of the
    /// calling thread, so a job that asked for a signal on its parent's death gets it when that thread ends. After a
    /// failure the job's files are as they were found.
    pub fn restore(&self, images: &Path, work: &Path, tree: &Tree) -> Result<Restored> {
        self.restore_as(images, work, tree, RestoreOptions::default())
    }

    /// Like [`restore`](Self::restore), with other standard input, output and error.
    pub fn restore_with(&self, images: &Path, work: &Path, tree: &Tree, streams: [BorrowedFd; 3]) -> Result<Restored> {
        self.restore_as(images, work, tree, RestoreOptions { streams: Some(streams), ..RestoreOptions::default() })
    }

    /// Like [`restore`](Self::restore), with options.
    pub fn restore_as(&self, images: &Path, work: &Path, tree: &Tree, options: RestoreOptions) -> Result<Restored> {
        match self.restore_once(images, work, tree, options, false) {
            Err(error) if error.to_string().contains(launch::ENDED_EARLY) => {
                tracing::info!(%error, "a process has ended before CRIU had let go of it; restoring again");
                options.replica.iter().for_each(Replica::clear);
                self.restore_once(images, work, tree, options, true)
            }
            outcome => outcome,
        }
    }

    fn restore_once(
        &self,
        images: &Path,
        work: &Path,
        tree: &Tree,
        options: RestoreOptions,
        holds_back: bool,
    ) -> Result<Restored> {
        let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
        let streams = options.streams.unwrap_or([input.as_fd(), output.as_fd(), errors.as_fd()]);
        let notify = options.notify.unwrap_or(&|_| ());
        if options.network.is_none() && (is_rootless() || options.replica.is_some()) {
            return Err(Error::Unavailable("a replica, and a restore without root, need a network namespace".into()));
        }
        let work = tool::private_directory(work)?;
        let mut edited = Edited::read(images, tree, streams, options.network)?;
        let (plan, turn) =
            edited.plan(tree, options, Some((if options.at_once { Duration::ZERO } else { self.patience }, notify)))?;
        let overlay = Overlay::create(&edited.directory, &work)?;
        let (contents, exempt) = (edited.contents(options), Exempt::new(options.leave));
        let layers = options.replica.map(|_| Layers::plan(tree, &edited.files, &plan.changes, &exempt));
        let mut layers = layers.transpose()?;
        layers.iter_mut().for_each(|layers| layers.share(&work));
        let mut applied =
            if layers.is_some() { Applied::default() } else { files::apply(&plan.changes, &contents, &work)? };
        let outcome = edited.write(&overlay.0, &applied).and_then(|()| {
            let held: Vec<BorrowedFd> = streams.into_iter().chain(turn.as_ref().map(AsFd::as_fd)).collect();
            let replica = options.replica.zip(layers.as_ref());
            let furnish =
                &|init| replica.map_or(Ok(()), |(it, layers)| it.furnish(init, layers, &plan.changes, &contents));
            let Edited { directory: images, processes, files, .. } = &edited;
            let (overlay, network) = (&*overlay.0, options.network);
            Launch {
                criu: self,
                tree,
                images,
                overlay,
                processes,
                files,
                work: &work,
                held: &held,
                notify,
                network,
                furnish,
                holds_back,
            }
            .run()
        });
        applied.unname_private();
        let mut restored = outcome.map_err(|error| applied.roll_back_after(error))?;
        restored.notes =
            [&applied.notes, &plan.notes, &edited.notes, &restored.notes, &tree.dropped].map(Vec::as_slice).concat();
        restored.applied = applied;
        Ok(restored)
    }

    /// Says whether a tree could be restored now, and changes nothing. Returns what the restore would do to its files
    /// and sockets that the user should hear of.
    pub fn check_restore(&self, images: &Path, tree: &Tree, options: RestoreOptions) -> Result<Vec<String>> {
        let null = File::open("/dev/null").cannot(|| "open /dev/null".into())?;
        let mut edited = Edited::read(images, tree, options.streams.unwrap_or([null.as_fd(); 3]), options.network)?;
        let (plan, _) = edited.plan(tree, options, None)?;
        plan.changes.check_space()?;
        Ok([plan.changes.describe(), plan.notes, edited.notes].concat())
    }
}

/// How long to wait for an obstacle to go, and whom to tell.
type Patience<'a> = (Duration, &'a dyn Fn(&str));

/// The images that a restore edits.
struct Edited {
    directory: PathBuf,
    processes: Image,
    files: Files,
    remaps: Image,
    tables: Vec<Image>,
    redirection: Redirection,
    network: Namespaces,
    notes: Vec<String>,
}

impl Edited {
    fn read(images: &Path, tree: &Tree, streams: [BorrowedFd; 3], network: Option<Pid>) -> Result<Self> {
        let directory = images.canonicalize().cannot(|| format!("open {}", images.display()))?;
        let processes = Image::read(&directory, pstree::FILE)?;
        let root = processes.entries.first().map(|root| root.number(pstree::PID) as Pid);
        if root.is_none() || root != tree.processes.first().map(|first| first.own_pid) {
            return Err(Error::Damaged(directory.join(pstree::FILE)));
        }
        let mut files = Files::read(&directory)?;
        let mut remaps = Image::read_optional(&directory, remap::FILE)?;
        let mut tables = images::descriptor_tables(&directory, &processes)?;
        let redirection = streams::redirect(tree, &mut files, &mut tables, streams)?;
        let mut notes = Vec::new();
        sockets::close_outside(&directory, &mut files)?;
        if is_rootless() {
            rootless::check(&directory, &processes)?;
            sockets::set_group(&mut files, rootless::group());
        }
        let network = network.map_or(Ok(Namespaces::default()), |pid| Namespaces::of(pid as u32, &["net"]));
        let network = network.cannot(|| "enter the job's network".into())?;
        within(&network, || {
            sockets::move_tcp(&mut files, &mut notes);
            sockets::adapt_udp(&mut files, &mut notes);
            Ok(())
        })?;
        kernel_files::forget_remaps(&files, &mut remaps);
        rearm_timers(&mut files);
        Ok(Self { directory, processes, files, remaps, tables, redirection, network, notes })
    }

    fn contents<'a>(&self, options: RestoreOptions<'a>) -> Contents<'a> {
        Contents { images: InFolder(self.directory.clone()), store: options.files }
    }

    /// Waits until nothing is in the way, and plans the files. Without `patience` it leaves no trace.
    ///
    /// It also returns a socket that keeps other restores of the job waiting while it is open.
    fn plan<'a>(
        &mut self,
        tree: &'a Tree,
        options: RestoreOptions,
        patience: Option<Patience>,
    ) -> Result<(Plan<'a>, Option<UnixDatagram>)> {
        let (contents, exempt) = (self.contents(options), Exempt::new(options.leave));
        let situation = Situation {
            tree,
            contents: &contents,
            exempt: &exempt,
            redirection: &self.redirection,
            replaced: options.replaced,
            libraries: options.libraries,
            is_replica: options.replica.is_some(),
        };
        let (connections, mut bound, exclusive) =
            (sockets::tcp(&self.files), sockets::bound(&self.files), situation.exclusive());
        // A replica has its paths and its locks to itself.
        bound.retain(|bound| !situation.is_replica || !matches!(bound, sockets::Bound::Path(_)));
        let locks = if situation.is_replica { &[][..] } else { &tree.locks };
        let socket_path =
            bound.iter().find_map(|bound| if let sockets::Bound::Path(path) = bound { Some(&**path) } else { None });
        let exclusive = exclusive.first().copied().or(socket_path);
        let (start, limit) = (Instant::now(), patience.map_or(Duration::ZERO, |(limit, _)| limit));
        let (mut turn, mut has_cleared, mut has_told) = (None, false, false);
        loop {
            let needs_turn = exclusive.is_some() && patience.is_some();
            if needs_turn && turn.is_none() {
                turn = take_turn(tree);
            }
            let (error, limit) = if needs_turn && turn.is_none() {
                (Error::StillRuns("another command is restoring this job".into()), limit)
            } else if let Some((path, pid)) =
                exclusive.and_then(|path| Some((path, files::running_copy(tree, &situation.writers())?)))
            {
                let (process, path) = (proc::describe(pid), path.display());
                let problem = format!(
                    "the job still runs as {process}, and a second copy would share {path} with it; stop it first"
                );
                // Workers often end by themselves some seconds after their root.
                let is_root = proc::own_id(pid) == Some(tree.processes[0].own_pid);
                (Error::StillRuns(problem), if is_root { limit.min(MOMENT) } else { limit })
            } else {
                match within(&self.network, || occupied::obstacle(&connections, &bound, locks))? {
                    Some(Obstacle::Held(problem)) => (Error::Occupied(problem), limit),
                    Some(Obstacle::Closed(dead)) if patience.is_some() => {
                        dead.iter().for_each(|dead| drop(self.network.within(|| occupied::clear(dead))));
                        if !std::mem::replace(&mut has_cleared, true) {
                            continue;
                        }
                        let address = dead[0].local;
                        (
                            Error::Occupied(format!(
                                "a closed connection still occupies the job's TCP address {address}"
                            )),
                            LINGERING,
                        )
                    }
                    _ => break,
                }
            };
            if start.elapsed() >= limit {
                return Err(error);
            }
            if let Some((_, notify)) =
                patience.filter(|_| start.elapsed() > MOMENT && !std::mem::replace(&mut has_told, true))
            {
                let text = error.to_string();
                notify(&format!(
                    "waiting up to {} s: {}",
                    limit.as_secs(),
                    text.split("; ").next().unwrap_or_default()
                ));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        let plan = situation.plan(&mut self.files, &mut self.remaps)?;
        tracing::debug!(
            folders = plan.changes.folders.len(),
            files = plan.changes.groups.len(),
            "planned the job's files"
        );
        Ok((plan, turn))
    }

    /// Makes the edits that depend on the files being in place, and writes all images but the processes' and the files'.
    fn write(&mut self, overlay: &Path, applied: &Applied) -> Result<()> {
        for (ids, path) in &applied.private {
            self.files
                .edit(Kind::Regular, ids, |entry| _ = entry.set_bytes(regular::NAME, path.as_os_str().as_bytes()));
        }
        for (_, stream) in &mut self.redirection.shared {
            stream.seek(SeekFrom::End(0)).cannot(|| "go to the end of the job's log".into())?;
        }
        watches::drop_lost(&mut self.files, &mut self.notes);
        let queues = sockets::hold_unsent(&self.directory, &sockets::tcp(&self.files))?;
        let terminals = terminals::renumber(&self.directory, &mut self.files)?;
        self.tables
            .iter()
            .chain(&queues)
            .chain([&self.remaps, &terminals])
            .try_for_each(|image| image.write(overlay))?;
        if is_rootless() {
            rootless::adapt(&self.processes, overlay, &mut self.notes)?;
        }
        forget_control_groups(&self.processes, overlay)
    }
}

fn within<T>(network: &Namespaces, work: impl FnOnce() -> Result<T>) -> Result<T> {
    network.within(|| Ok(work())).cannot(|| "enter the job's network".into())?
}

/// A name that only one process can have, and that the kernel frees when it ends. `None` if another has it.
fn take_turn(tree: &Tree) -> Option<UnixDatagram> {
    let root = &tree.processes[0];
    let name = format!("restoring-{}-{:x}", root.own_pid, root.stack.unwrap_or_default());
    SocketAddr::from_abstract_name(name).and_then(|address| UnixDatagram::bind_addr(&address)).ok()
}

/// A restored job belongs to the control groups of whoever restores it.
///
/// CRIU records the job's own if they differ from the dump's. Although it is told to ignore them, it would then start
/// a helper for them, and wait for ever for that to end.
fn forget_control_groups(processes: &Image, overlay: &Path) -> Result<()> {
    if fs::remove_file(overlay.join(CONTROL_GROUPS)).is_err() {
        return Ok(());
    }
    for thread in images::ids(processes) {
        let mut image = Image::read_single(overlay, &format!("core-{thread}.img"))?;
        image.entries[0].edit_nested(core::THREAD, |details| details.remove(core::CONTROL_GROUPS));
        image.write(overlay)?;
    }
    Ok(())
}

/// A periodic timerfd with unread ticks reports no time left, which CRIU would restore as a timer that is off.
fn rearm_timers(files: &mut Files) {
    const TICKS: u32 = 5;
    /// The fields for seconds and nanoseconds.
    const LEFT: [u32; 2] = [7, 8];
    const INTERVAL: [u32; 2] = [9, 10];
    let expired = files
        .of(Kind::Timer)
        .filter(|(_, timer)| timer.number(TICKS) != 0 && LEFT.map(|field| timer.number(field)) == [0, 0]);
    let ids: Vec<u64> = expired.map(|(id, _)| id).collect();
    files.edit(Kind::Timer, &ids, |timer| {
        for (left, interval) in LEFT.into_iter().zip(INTERVAL) {
            timer.set(left, timer.number(interval));
        }
    });
}

/// A directory of links to the images, in which edited images take the place of their links.
struct Overlay(PathBuf);

impl Overlay {
    fn create(images: &Path, work: &Path) -> Result<Self> {
        let create = || {
            let entries: Vec<_> = fs::read_dir(images)?.collect::<io::Result<_>>()?;
            let mut number = 0;
            let overlay = loop {
                let path = work.join(format!("images-{number}"));
                match fs::create_dir(&path) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
                    created => break created.map(|()| Self(path))?,
                }
            };
            entries.iter().try_for_each(|entry| symlink(entry.path(), overlay.0.join(entry.file_name())))?;
            Ok(overlay)
        };
        create().cannot(|| format!("link the images in {} into {}", images.display(), work.display()))
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

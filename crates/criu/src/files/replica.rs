//! Gives a replica files of its own, in its mount namespace.
//!
//! ```text
//! FOLDER/files/tmp, FOLDER/files/home/a/run, ...   lie over /tmp, /home/a/run, ... and take all that is written there
//! FOLDER/work                                      is overlayfs's
//! /dev/shm                                         is a new tmpfs
//! ```
//!
//! The files that the snapshot puts back are written into those upper layers, so nothing of the machine's changes.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use gpunap_os::files::private_folder;
use gpunap_os::namespace::{Namespaces, is_rootless};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{MountFlags, mount, mount_bind_recursive};

use super::apply::fill;
use super::change::{Action, Change, Changes, Source};
use super::contents::Contents;
use super::layers::{Layer, Layers};
use super::names::{adopt, parent};
use super::places::{REPLICA_MARK, is_shared_memory};
use crate::Pid;
use crate::error::{Context, Error, Result};
use crate::proc::View;
use crate::tree::Node;

/// One more copy of a job, which runs beside any others.
#[derive(Clone, Copy)]
pub struct Replica<'a> {
    /// What tells it from the others.
    pub id: &'a str,
    /// A private folder for what it writes, on a local file system.
    pub folder: &'a Path,
}

impl Replica<'_> {
    /// Removes the layers of an attempt that has failed.
    pub(crate) fn clear(&self) {
        ["files", "work"].iter().for_each(|name| drop(fs::remove_dir_all(self.folder.join(name))));
    }

    fn upper(&self, path: &Path) -> PathBuf {
        self.folder.join("files").join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Makes the changes in its layers, and mounts those in the namespace of `init`.
    pub(crate) fn furnish(&self, init: Pid, layers: &Layers, changes: &Changes, contents: &Contents) -> Result<()> {
        let own = layers.at.iter().filter(|(_, layer)| matches!(layer, Layer::Overlay | Layer::Own));
        let own = own.map(|(path, _)| if path.is_dir() { path } else { parent(path) });
        let folders: BTreeSet<&Path> =
            layers.folders.iter().map(|it| &**it).chain(own).flat_map(Path::ancestors).collect();
        let failed = |path: &Path| format!("give the replica its own {}", path.display());
        let furnish = |in_memory: bool, place: &dyn Fn(&Path) -> PathBuf| {
            let is_due = |path: &Path| (layers.over(path) == Layer::Memory && !path.is_dir()) == in_memory;
            for path in folders.iter().filter(|path| is_due(path)) {
                make_folder(path, &place(path), changes).cannot(|| failed(path))?;
            }
            changes.each().filter(|change| is_due(&change.node.path)).try_for_each(|change| {
                put(change, layers.over(&change.node.path), place, contents).cannot(|| failed(&change.node.path))
            })
        };
        furnish(false, &|path| self.upper(path))?;
        for path in &layers.copied {
            let upper = self.upper(path);
            let copied =
                fs::read_link(path).map_or_else(|_| fs::copy(path, &upper).map(drop), |to| symlink(to, &upper));
            unless_gone(copied).cannot(|| failed(path))?;
        }
        let mount_all = || {
            let (inside, processes) = (Namespaces::of(init as u32, &["mnt"])?, File::open("/proc")?);
            inside.within(|| Ok(rustix::process::fchdir(&processes).map(|()| self.mount(layers))?))
        };
        mount_all().cannot(|| "enter the replica's namespaces".into())??;
        let view = View::of(init);
        furnish(true, &|path| view.at(path))?;
        let mut mark = File::options();
        mark.write(true).create(true).truncate(true).custom_flags(libc::O_NOFOLLOW);
        let written = mark.open(view.at(REPLICA_MARK.as_ref())).and_then(|mut mark| writeln!(mark, "{}", self.id));
        written.cannot(|| format!("write {REPLICA_MARK}"))
    }

    /// Each mount may hide the next one's source, so all are opened first. The caller works in a `/proc` that shows it.
    fn mount(&self, layers: &Layers) -> Result<()> {
        let open = |path: &Path| File::options().read(true).custom_flags(libc::O_PATH).open(path);
        let sources = |number: usize, path: &Path, layer| match layer {
            Layer::Overlay => {
                let work = self.folder.join(format!("work/{number}"));
                fs::create_dir_all(&work)?;
                [path, &self.upper(path), &work].into_iter().map(open).collect()
            }
            Layer::Own => Ok(vec![open(&self.upper(path))?]),
            Layer::Memory => Ok(Vec::new()),
            Layer::Shared if is_shared_memory(path) => Ok(vec![open_unless_link(path)?]),
            Layer::Shared => Ok(vec![open(path)?]),
        };
        let all =
            layers.at.iter().enumerate().map(|(number, (path, &layer))| (path, layer, sources(number, path, layer)));
        for (path, layer, sources) in all.collect::<Vec<(_, _, io::Result<Vec<File>>)>>() {
            match (layer, unless_gone(sources.and_then(|sources| mount_one(path, layer, &sources)))) {
                // The replica could not use it either.
                (Layer::Shared, Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {}
                (Layer::Overlay, Err(error)) => {
                    return Err(Error::Files(format!(
                        "cannot give the replica its own {0} by overlayfs, which it needs of Linux 5.13 or later: \
                         {error}; --leave {0} shares that folder",
                        path.display()
                    )));
                }
                (_, outcome) => outcome.cannot(|| format!("mount {} for the replica", path.display()))?,
            }
        }
        Ok(())
    }
}

/// Anybody may have put a link in place of an entry of `/dev/shm`. That counts as gone.
fn open_unless_link(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    if file.metadata()?.is_symlink() { Err(io::ErrorKind::NotFound.into()) } else { Ok(file) }
}

/// What is other programs' may be gone by now.
fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn mount_one(path: &Path, layer: Layer, sources: &[File]) -> io::Result<()> {
    let link = |number: usize| format!("self/fd/{}", sources[number].as_raw_fd());
    if layer != Layer::Memory && !path.exists() {
        if sources[0].metadata()?.is_dir() { fs::create_dir_all(path)? } else { drop(File::create(path)?) }
    }
    Ok(match layer {
        Layer::Overlay => {
            let marks = if is_rootless() { ",userxattr" } else { "" };
            let options = format!("lowerdir={},upperdir={},workdir={},index=off{marks}", link(0), link(1), link(2));
            mount("gpunap", path, "overlay", MountFlags::empty(), &*CString::new(options)?)
        }
        Layer::Memory => mount("tmpfs", path, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777"),
        Layer::Own | Layer::Shared => mount_bind_recursive(link(0), path),
    }?)
}

/// Makes a folder `at` like the one that is, or was, at `path`.
fn make_folder(path: &Path, at: &Path, changes: &Changes) -> io::Result<()> {
    private_folder(at)?;
    let present = fs::metadata(path).ok().map(|found| Node::new(path.into(), &found));
    let node = present.or_else(|| changes.folders.iter().find(|node| node.path == path).cloned());
    node.map_or(Ok(()), |node| adopt(&File::open(at)?, &Node { mode: node.mode | 0o700, ..node }, None))
}

/// Makes a change in a layer that is empty. `place` says where that has a path.
fn put(change: &Change, layer: Layer, place: &dyn Fn(&Path) -> PathBuf, contents: &Contents) -> io::Result<()> {
    let (node, path) = (&change.node, place(&change.node.path));
    match &change.action {
        Action::Create(Source::Fifo) => Ok(mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(node.mode), 0)?),
        Action::Create(Source::HardLink(target)) => fs::hard_link(place(target), path),
        Action::Create(source) => {
            let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            fill(&file, source, contents).and_then(|()| adopt(&file, node, change.modified))
        }
        // This is how an overlay says that a file is absent.
        _ if layer == Layer::Overlay => Ok(mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?),
        _ => Ok(()),
    }
}

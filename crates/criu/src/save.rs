//! Records, and where needed copies, the files that may be gone or changed at a restore.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::error::{Context, Result, checked};
use crate::images::{self, Files, Image, Kind, regular, remap};
use crate::proto::Message;
use crate::survey::{self, Mapping};
use crate::tree::{KeptFile, Node, Role, copy_name};
use crate::{Pid, logs, procfs, sockets};

pub(crate) const SHARED_MEMORY: &str = "/dev/shm";
const LARGEST_FILE: u64 = 64 << 20;
/// Files that are being written are copied while the job stands still.
const LARGEST_OUTPUT: u64 = 16 << 20;
const BUDGET: u64 = 256 << 20;

/// Device, inode, size and time of the last change: a copy is good while these stay the same.
type Version = (u64, u64, u64, i64, i64);

fn version(file: &Metadata) -> Version {
    (file.dev(), file.ino(), file.size(), file.ctime(), file.ctime_nsec())
}

/// One file and CRIU's entries for it.
struct Found {
    /// Where it can be read while the tree is frozen.
    source: PathBuf,
    metadata: Metadata,
    entries: Vec<(u64, Message)>,
    /// It was opened by a name that is gone.
    relinked: bool,
    nameless: bool,
}

/// Saves files among the images of one dump.
pub(crate) struct Saver {
    images: PathBuf,
    temporary: Vec<PathBuf>,
    early_copies: HashMap<Version, usize>,
    copies: usize,
    budget: u64,
}

impl Saver {
    pub fn new(root: Pid, images: &Path) -> Self {
        let environment = fs::read(format!("/proc/{root}/environ")).unwrap_or_default();
        let named = environment.split(|byte| *byte == 0).find_map(|variable| variable.strip_prefix(b"TMPDIR="));
        let named = named.map(|path| Path::new(OsStr::from_bytes(path))).filter(|path| path.is_absolute());
        let directories = [SHARED_MEMORY, "/tmp", "/run"].map(Path::new).into_iter().chain(named);
        let temporary = directories.filter_map(|directory| directory.canonicalize().ok()).collect();
        Self { images: images.to_owned(), temporary, early_copies: HashMap::new(), copies: 0, budget: BUDGET }
    }

    /// Whether a reboot may remove this path. Installed packages are of no use without the files that are not open.
    fn is_temporary(&self, path: &Path) -> bool {
        self.temporary.iter().any(|directory| path.starts_with(directory))
            && !path.iter().any(|part| part == "site-packages" || part == "dist-packages")
    }

    /// Copies mapped files that are only read while the job still runs, so that `save` need not.
    pub fn copy_libraries(&mut self, root: Pid) {
        let mappings = survey::mappings(&procfs::process_tree(root));
        let inputs = mappings.iter().filter(|mapping| !mapping.writes_through && self.is_temporary(&mapping.path));
        let mut inputs: Vec<_> =
            inputs.filter_map(|input| Some((fs::metadata(&input.path).ok()?, &input.path))).collect();
        inputs.sort_by_key(|(metadata, _)| metadata.size());
        for (metadata, path) in inputs {
            // A failure here is met again, and reported, by `save`.
            if metadata.is_file()
                && self.afford(metadata.size(), LARGEST_FILE)
                && let Ok(number) = self.copy(path)
            {
                self.early_copies.insert(version(&metadata), number);
            }
        }
    }

    fn afford(&mut self, size: u64, largest: u64) -> bool {
        let affordable = size <= largest.min(self.budget);
        self.budget -= if affordable { size } else { 0 };
        affordable
    }

    fn copy(&mut self, source: &Path) -> Result<usize> {
        self.copies += 1;
        let target = self.images.join(copy_name(self.copies));
        let copied = File::open(source).and_then(|source| {
            let target = File::options().write(true).create_new(true).mode(0o600).open(&target)?;
            copy_sparse(&source, &target, source.metadata()?.size())
        });
        copied.map(|()| self.copies).cannot(|| format!("save {} as {}", source.display(), target.display()))
    }

    /// Returns the temporary directories that the frozen tree uses, parents first, and its files that need care.
    pub fn save(&mut self, files: &Files, mappings: &[Mapping]) -> Result<(Vec<Node>, Vec<KeptFile>)> {
        let mut used: Vec<PathBuf> = sockets::unix_paths(files).collect();
        let mut found: Vec<_> = self.find(files)?.into_iter().collect();
        found.sort_by_key(|(_, file)| file.metadata.size());
        let mut kept = Vec::new();
        for (path, file) in found {
            used.push(path.clone());
            let Some(role) = self.role(&path, &file, mappings)? else { continue };
            let size = file.metadata.size();
            let early = self.early_copies.get(&version(&file.metadata)).copied().filter(|_| role == Role::Input);
            let wanted = match role {
                Role::Nameless => true,
                Role::Memory if path.starts_with(SHARED_MEMORY) => true,
                _ if early.is_some() || !self.is_temporary(&path) => false,
                Role::Input | Role::Memory => self.afford(size, LARGEST_FILE),
                Role::Data | Role::Log { .. } => self.afford(size, LARGEST_OUTPUT),
                Role::Renamed | Role::Fifo => false,
            };
            let copy = if wanted { Some(self.copy(&file.source)?) } else { early };
            let ids = file.entries.iter().map(|(id, _)| *id).collect();
            kept.push(KeptFile { node: Node::new(path, &file.metadata), ids, role, size, copy });
        }
        let mut directories = BTreeMap::new();
        for path in used.iter().filter(|path| self.is_temporary(path)).flat_map(|path| path.ancestors()) {
            if self.is_temporary(path) && !directories.contains_key(path) {
                directories.insert(path, fs::metadata(path).ok().filter(Metadata::is_dir));
            }
        }
        let directories = directories.into_iter().filter_map(|(path, found)| Some(Node::new(path.to_owned(), &found?)));
        Ok((directories.collect(), kept))
    }

    /// Groups CRIU's entries by the path under which the file exists now. CRIU itself saves files that have none.
    fn find(&self, files: &Files) -> Result<BTreeMap<PathBuf, Found>> {
        let remaps = Image::read_optional(&self.images, remap::FILE)?.entries;
        let entries: BTreeMap<u64, Message> = files.of(Kind::Regular).collect();
        let is_link = |remap: &Message| remap.number(remap::KIND) == remap::LINKED;
        let mut found: BTreeMap<PathBuf, Found> = BTreeMap::new();
        let mut nameless = HashMap::new();
        for (&id, entry) in &entries {
            let name = images::path_in(entry, regular::NAME);
            let link = match remaps.iter().find(|remap| remap.number(remap::ID) == id) {
                Some(remap) if is_link(remap) => entries.get(&remap.number(remap::TARGET)),
                Some(_) => continue,
                None if remaps.iter().any(|remap| is_link(remap) && remap.number(remap::TARGET) == id) => continue,
                None if is_written(entry) || self.is_temporary(&name) => None,
                None => continue,
            };
            let source = link.map_or_else(|| name.clone(), |link| images::path_in(link, regular::NAME));
            let Ok(metadata) = fs::symlink_metadata(&source) else { continue };
            let other_name = if link.is_some() { other_name(&source, &metadata) } else { Some(name.clone()) };
            let is_nameless = other_name.is_none();
            let path = other_name.unwrap_or_else(|| {
                nameless.entry((metadata.dev(), metadata.ino())).or_insert_with(|| source.clone()).clone()
            });
            let new = Found { source, metadata, entries: Vec::new(), relinked: false, nameless: is_nameless };
            let file = found.entry(path).or_insert(new);
            file.relinked |= link.is_some();
            file.entries.push((id, entry.clone()));
        }
        Ok(found)
    }

    fn role(&self, path: &Path, file: &Found, mappings: &[Mapping]) -> Result<Option<Role>> {
        let (metadata, temporary) = (&file.metadata, self.is_temporary(path));
        if !metadata.is_file() || path.starts_with("/proc") || path.starts_with("/sys") {
            return Ok((metadata.file_type().is_fifo() && temporary).then_some(Role::Fifo));
        }
        let writers: Vec<&Message> = file.entries.iter().map(|(_, entry)| entry).filter(|e| is_written(e)).collect();
        let flags = |entry: &Message| entry.number(regular::FLAGS) as i32;
        let appends = |entry: &&Message| flags(entry) & libc::O_APPEND != 0;
        let is_sequential = |entry: &&Message| {
            let at_end = entry.number(regular::POSITION) == metadata.size();
            let may_be_memory = path.parent() == Some(Path::new(SHARED_MEMORY)) && metadata.size() == 0;
            appends(entry) || flags(entry) & libc::O_ACCMODE == libc::O_WRONLY || at_end && !may_be_memory
        };
        let is_mapped = mappings.iter().any(|mapping| {
            mapping.writes_through
                && ((mapping.device, mapping.inode) == (metadata.dev(), metadata.ino()) || mapping.path == path)
        });
        Ok(if file.nameless {
            Some(Role::Nameless)
        } else if is_mapped || writers.is_empty() {
            let role = if is_mapped { Role::Memory } else { Role::Input };
            temporary.then_some(role).or(file.relinked.then_some(Role::Renamed))
        } else if writers.iter().all(is_sequential) {
            let fingerprint = File::open(&file.source).and_then(|log| logs::fingerprint(&log, metadata.size()));
            let fingerprint = fingerprint.cannot(|| format!("read {}", path.display()))?;
            Some(Role::Log { append: writers.iter().all(appends), inode: metadata.ino(), fingerprint })
        } else if path.parent() == Some(Path::new(SHARED_MEMORY)) {
            Some(Role::Memory)
        } else {
            Some(Role::Data)
        })
    }
}

fn is_written(entry: &Message) -> bool {
    entry.number(regular::FLAGS) as i32 & libc::O_ACCMODE != libc::O_RDONLY
}

/// The lasting name of a file beside CRIU's temporary link to it. `sem_open` leaves semaphores in this state.
fn other_name(link: &Path, metadata: &Metadata) -> Option<PathBuf> {
    let is_temporary = |name: &[u8]| name.starts_with(b"link_remap.") || name.starts_with(b".nfs");
    let mut entries = fs::read_dir(link.parent()?).ok()?.flatten();
    let entry = entries.find(|entry| entry.ino() == metadata.ino() && !is_temporary(entry.file_name().as_bytes()));
    entry.map(|entry| entry.path())
}

/// Copies the first `size` bytes into an empty file, and keeps holes as holes.
pub(crate) fn copy_sparse(mut source: &File, mut target: &File, size: u64) -> io::Result<()> {
    let descriptor = source.as_raw_fd();
    // SAFETY: the descriptor is open, and the call takes no pointers.
    let seek =
        |offset: u64, whence| checked(unsafe { libc::lseek(descriptor, offset as i64, whence) }).map(|n| n as u64);
    let mut done = 0;
    while done < size {
        let (start, end) = match seek(done, libc::SEEK_DATA) {
            Ok(start) => (start.min(size), seek(start, libc::SEEK_HOLE)?.min(size)),
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => break,
            Err(_) => (done, size),
        };
        source.seek(SeekFrom::Start(start))?;
        target.seek(SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut target)?;
        done = end;
    }
    target.set_len(size)
}

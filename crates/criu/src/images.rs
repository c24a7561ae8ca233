//! CRIU's image files, as far as they are read or edited here. Field numbers follow CRIU's `images/*.proto`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Pid;
use crate::error::{Context, Error, Result};
use crate::proto::Message;

/// `pstree.img`: one entry per process, the root first.
pub(crate) mod pstree {
    pub const FILE: &str = "pstree.img";
    pub const PID: u32 = 1;
    pub const GROUP: u32 = 3;
    pub const SESSION: u32 = 4;
    pub const THREADS: u32 = 5;
}

/// `core-N.img`: the state of a thread, and with a main thread that of its process.
pub(crate) mod core {
    pub const PROCESS: u32 = 3;
    pub const THREAD: u32 = 5;
    /// In `PROCESS`.
    pub const STATE: u32 = 1;
    pub const STOPPED: u64 = 3;
    pub const LIMITS: u32 = 8;
    /// In `THREAD`.
    pub const CREDENTIALS: u32 = 10;
    pub const SECCOMP_MODE: u32 = 11;
    pub const CONTROL_GROUPS: u32 = 16;
}

/// `fdinfo-N.img`: one entry per descriptor of a descriptor table.
pub(crate) mod fdinfo {
    pub const ID: u32 = 1;
    pub const FLAGS: u32 = 2;
    pub const KIND: u32 = 3;
    pub const FD: u32 = 4;
}

/// `remap-fpath.img`: files whose names were gone at the dump.
pub(crate) mod remap {
    pub const FILE: &str = "remap-fpath.img";
    pub const ID: u32 = 1;
    pub const TARGET: u32 = 2;
    pub const KIND: u32 = 3;
    /// The file has another name, and CRIU made a temporary link to it.
    pub const LINKED: u64 = 0;
}

/// A file that is opened by path.
pub(crate) mod regular {
    pub const ID: u32 = 1;
    pub const FLAGS: u32 = 2;
    pub const POSITION: u32 = 3;
    pub const OWNER: u32 = 5;
    pub const NAME: u32 = 6;
    pub const SIZE: u32 = 8;
    pub const EXTERNAL: u32 = 9;
    pub const MODE: u32 = 10;
    pub const BUILD_ID: u32 = 11;
}

/// The kinds of open file that matter here, by their `fd_types` value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Regular = 1,
    Pipe = 2,
    Inet = 4,
    Unix = 5,
    Inotify = 8,
    Terminal = 11,
    Timer = 17,
}

impl Kind {
    /// The field of `file_entry` that holds this kind's details.
    fn field(self) -> u32 {
        match self {
            Self::Regular => 3,
            Self::Inet => 4,
            Self::Timer => 12,
            Self::Inotify => 13,
            Self::Unix => 16,
            Self::Pipe => 18,
            Self::Terminal => 19,
        }
    }
}

/// An image file: two magic numbers, then messages that are each preceded by their length.
#[derive(Clone, Default)]
pub(crate) struct Image {
    name: String,
    magic: Vec<u8>,
    pub entries: Vec<Message>,
    /// Raw data after the entries.
    data: Vec<u8>,
}

impl Image {
    pub fn read(directory: &Path, name: &str) -> Result<Self> {
        Self::read_some(directory, name, usize::MAX)
    }

    /// Reads an image that CRIU leaves out when it has no entries.
    pub fn read_optional(directory: &Path, name: &str) -> Result<Self> {
        match Self::read(directory, name) {
            Err(Error::Io { error, .. }) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            other => other,
        }
    }

    /// Reads an image of exactly one entry, which raw data may follow.
    pub fn read_single(directory: &Path, name: &str) -> Result<Self> {
        let image = Self::read_some(directory, name, 1)?;
        if image.entries.is_empty() { Err(Error::Damaged(directory.join(name))) } else { Ok(image) }
    }

    fn read_some(directory: &Path, name: &str, limit: usize) -> Result<Self> {
        let path = directory.join(name);
        let bytes = fs::read(&path).cannot(|| format!("read {}", path.display()))?;
        Self::parse(name, &bytes, limit).ok_or(Error::Damaged(path))
    }

    /// An image from its bytes, of which all after `limit` entries are raw data.
    pub fn parse(name: &str, bytes: &[u8], limit: usize) -> Option<Self> {
        let (magic, mut rest) = bytes.split_at_checked(8)?;
        let mut entries = Vec::new();
        while !rest.is_empty() && entries.len() < limit {
            let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
            entries.push(Message::decode(rest.split_off(..length as usize)?)?);
        }
        Some(Self { name: name.to_owned(), magic: magic.to_vec(), entries, data: rest.to_vec() })
    }

    /// Writes the image into `directory`. A symbolic link in its place is replaced, not followed.
    pub fn write(&self, directory: &Path) -> Result<()> {
        if self.magic.is_empty() {
            return Ok(());
        }
        let mut bytes = self.magic.clone();
        for entry in self.entries.iter().map(Message::encode) {
            bytes.extend((entry.len() as u32).to_le_bytes());
            bytes.extend(entry);
        }
        bytes.extend(&self.data);
        let path = directory.join(&self.name);
        fs::remove_file(&path).and_then(|()| fs::write(&path, bytes)).cannot(|| format!("write {}", path.display()))
    }
}

/// `files.img`: every open file description and mapped file of the tree, by id.
#[derive(Clone)]
pub(crate) struct Files(Image);

impl Files {
    const KIND: u32 = 1;
    const ID: u32 = 2;

    pub fn read(directory: &Path) -> Result<Self> {
        Image::read(directory, "files.img").map(Self)
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        self.0.write(directory)
    }

    /// The id and details of each file of one kind.
    pub fn of(&self, kind: Kind) -> impl Iterator<Item = (u64, Message)> {
        let entries = self.0.entries.iter().filter(move |entry| entry.number(Self::KIND) == kind as u64);
        entries.map(move |entry| (entry.number(Self::ID), entry.nested(kind.field())))
    }

    /// Lets `change` edit the details of each file of one kind whose id is among `ids`.
    pub fn edit(&mut self, kind: Kind, ids: &[u64], mut change: impl FnMut(&mut Message)) {
        let ids: HashSet<u64> = ids.iter().copied().collect();
        self.edit_all(kind, |id, details| {
            if ids.contains(&id) {
                change(details);
            }
        });
    }

    /// Lets `change` edit the details of each file of one kind, whose id it is given.
    pub fn edit_all(&mut self, kind: Kind, mut change: impl FnMut(u64, &mut Message)) {
        for entry in self.0.entries.iter_mut().filter(|entry| entry.number(Self::KIND) == kind as u64) {
            let mut details = entry.nested(kind.field());
            change(entry.number(Self::ID), &mut details);
            entry.set_bytes(kind.field(), details.encode());
        }
    }

    pub fn remove(&mut self, ids: &[u64]) {
        self.0.entries.retain(|entry| !ids.contains(&entry.number(Self::ID)));
    }

    /// Adds a file that is opened by path for writing, and returns its id.
    pub fn add_regular(&mut self, path: &str) -> u64 {
        let id = self.0.entries.iter().map(|entry| entry.number(Self::ID)).max().unwrap_or(0) + 1;
        let (mut no_owner, mut details, mut entry) = <(Message, Message, Message)>::default();
        for field in 1..=5 {
            no_owner.set(field, 0);
        }
        details.set(regular::ID, id).set(regular::FLAGS, libc::O_WRONLY as u64).set(regular::POSITION, 0);
        details.set_bytes(regular::OWNER, no_owner.encode()).set_bytes(regular::NAME, path);
        entry.set(Self::KIND, Kind::Regular as u64).set(Self::ID, id);
        entry.set_bytes(Kind::Regular.field(), details.encode());
        self.0.entries.push(entry);
        id
    }
}

/// Every pid and thread id in the tree.
pub(crate) fn ids(processes: &Image) -> impl Iterator<Item = Pid> {
    let ids =
        processes.entries.iter().flat_map(|entry| entry.numbers(pstree::PID).chain(entry.numbers(pstree::THREADS)));
    ids.map(|id| id as Pid)
}

/// The name of the image of a process's descriptor table. Zombies have none.
fn table_name(directory: &Path, own_pid: Pid) -> Result<Option<String>> {
    const TABLE: u32 = 2;
    let ids = Image::read_optional(directory, &format!("ids-{own_pid}.img"))?;
    Ok(ids.entries.first().map(|ids| format!("fdinfo-{}.img", ids.number(TABLE))))
}

/// A process's descriptor table.
pub(crate) fn descriptor_table(directory: &Path, own_pid: Pid) -> Result<Image> {
    table_name(directory, own_pid)?.map_or(Ok(Image::default()), |name| Image::read_optional(directory, &name))
}

/// The descriptor tables of the tree, the root's first.
pub(crate) fn descriptor_tables(directory: &Path, processes: &Image) -> Result<Vec<Image>> {
    let mut names = Vec::new();
    for process in &processes.entries {
        names.extend(table_name(directory, process.number(pstree::PID) as Pid)?.filter(|name| !names.contains(name)));
    }
    names.iter().map(|name| Image::read_optional(directory, name)).collect()
}

/// The address and the length of some pages in a row.
pub(crate) type PageRun = (u64, usize);

/// The number of a process's page file, and the runs of pages that are in it.
pub(crate) fn page_runs(directory: &Path, own_pid: Pid) -> Result<Option<(u64, Vec<PageRun>)>> {
    const FILE_NUMBER: u32 = 1;
    const ADDRESS: u32 = 1;
    /// A run's length in pages, before CRIU 4.2 and since.
    const LENGTH: [u32; 2] = [2, 5];
    const FLAGS: u32 = 4;
    const PRESENT: u64 = 4;
    let map = Image::read_optional(directory, &format!("pagemap-{own_pid}.img"))?.entries;
    Ok(map.split_first().map(|(head, runs)| {
        let runs = runs.iter().filter(|run| run.number(FLAGS) & PRESENT != 0).map(|run| {
            let [old, new] = LENGTH.map(|field| run.number(field) as usize);
            (run.number(ADDRESS), old.max(new) * rustix::param::page_size())
        });
        (head.number(FILE_NUMBER), runs.collect())
    }))
}

/// Whether an entry of the kind [`Kind::Regular`] is open for writing.
pub(crate) fn is_written(entry: &Message) -> bool {
    entry.number(regular::FLAGS) as i32 & libc::O_ACCMODE != libc::O_RDONLY
}

/// Whether such an entry is a folder.
pub(crate) fn is_folder(entry: &Message) -> bool {
    entry.number(regular::MODE) as u32 & libc::S_IFMT == libc::S_IFDIR
}

/// The path in a string field, which ends at the first NUL if there is one.
pub(crate) fn path_in(message: &Message, field: u32) -> PathBuf {
    OsStr::from_bytes(message.bytes(field).split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

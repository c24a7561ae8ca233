//! Sorts CRIU's entries for the frozen tree by file, and says what each file is to the job.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::Pid;
use crate::error::{Error, Result};
use crate::images::{self, Files, Image, Kind, regular, remap};
use crate::proto::Message;
use crate::survey::{self, Survey, Use};

/// One file and CRIU's entries for it.
pub(crate) struct Found {
    pub path: PathBuf,
    pub aliases: Vec<PathBuf>,
    /// Where it can be read while the tree is frozen.
    pub source: PathBuf,
    pub metadata: Metadata,
    pub entries: Vec<(u64, Message)>,
    /// The links to it that CRIU has made for the time of the dump.
    pub passing_links: HashSet<PathBuf>,
    pub nameless: bool,
    pub holder: Pid,
    pub usage: Use,
}

impl Found {
    /// A file that no process has open.
    pub fn closed(path: PathBuf, source: PathBuf, metadata: Metadata) -> Self {
        let (aliases, entries, passing_links, usage) = Default::default();
        Self { source, path, aliases, metadata, entries, passing_links, nameless: false, holder: 0, usage }
    }

    /// Whether it is open for both reading and writing.
    pub fn is_also_read(&self) -> bool {
        self.entries.iter().any(|(_, entry)| entry.number(regular::FLAGS) as i32 & libc::O_ACCMODE == libc::O_RDWR)
    }

    /// Whether each descriptor that writes it stands at its end or cannot read.
    pub fn is_sequential(&self) -> bool {
        self.entries.iter().filter(|(_, entry)| images::is_written(entry)).all(|(_, entry)| {
            let flags = entry.number(regular::FLAGS) as i32;
            flags & libc::O_APPEND != 0
                || flags & libc::O_ACCMODE == libc::O_WRONLY
                || entry.number(regular::POSITION) == self.metadata.size()
        })
    }
}

/// The tree's files and folders under the paths that they have now. CRIU itself saves those that are deleted.
pub(crate) fn find(directory: &Path, files: &Files, survey: &Survey) -> Result<Vec<Found>> {
    let remaps = Image::read_optional(directory, remap::FILE)?.entries;
    let link_of = |remap: &Message| (remap.number(remap::KIND) == remap::LINKED).then(|| remap.number(remap::TARGET));
    let remaps: HashMap<u64, Option<u64>> =
        remaps.iter().map(|remap| (remap.number(remap::ID), link_of(remap))).collect();
    let links: HashSet<u64> = remaps.values().flatten().copied().collect();
    let entries: BTreeMap<u64, Message> = files.of(Kind::Regular).collect();
    let by_inode: HashMap<(u64, u64), &survey::OpenFile> = survey.files.iter().map(|file| (file.inode, file)).collect();
    let by_path: HashMap<&Path, &survey::OpenFile> = survey.files.iter().map(|file| (&*file.path, file)).collect();

    let mut found: BTreeMap<(u64, u64), Found> = BTreeMap::new();
    for (&id, entry) in entries.iter().filter(|(id, _)| !links.contains(id)) {
        let name = images::path_in(entry, regular::NAME);
        let link = match remaps.get(&id) {
            _ if survey::is_kernels(&name) => continue,
            Some(Some(link)) => entries.get(link).map(|link| images::path_in(link, regular::NAME)),
            Some(None) => continue,
            None => None,
        };
        let foreign = survey.foreign_files.iter().find(|file| file.path == name && file.is_unreachable);
        let source = foreign.map_or_else(|| survey.view.at(link.as_ref().unwrap_or(&name)), |file| file.link.clone());
        let metadata = match fs::metadata(&source) {
            Ok(metadata) => metadata,
            // A symbolic link that was opened with O_PATH may lead nowhere.
            Err(_) if source.is_symlink() => continue,
            Err(error) => return Err(Error::Transient(format!("the job's file {} is gone: {error}", name.display()))),
        };
        let lasting = match &link {
            Some(link) => other_name(&source, &metadata).map(|other| link.with_file_name(other)),
            None => foreign.is_none().then(|| name.clone()),
        };
        let inode = (metadata.dev(), metadata.ino());
        let file = found.entry(inode).or_insert_with(|| Found {
            nameless: true,
            // A file without a name needs one that no other has.
            ..Found::closed(
                link.clone().unwrap_or_else(|| name.with_added_extension(format!("{}", inode.1))),
                source,
                metadata,
            )
        });
        match lasting {
            Some(path) if file.nameless => (file.path, file.nameless) = (path, false),
            Some(path) if path != file.path && !file.aliases.contains(&path) => file.aliases.push(path),
            _ => {}
        }
        file.passing_links.extend(link);
        file.entries.push((id, entry.clone()));
        if images::is_written(entry) {
            let appends = entry.number(regular::FLAGS) as i32 & libc::O_APPEND != 0;
            file.usage = file.usage.max(if appends { Use::Appended } else { Use::Written });
        }
        if let Some(open) = by_inode.get(&inode).or(by_path.get(&*file.path)) {
            (file.holder, file.usage) = (open.pid, file.usage.max(open.usage));
        }
    }
    Ok(found.into_values().collect())
}

/// The lasting name of a file beside CRIU's temporary link to it. `sem_open` leaves semaphores in this state.
fn other_name(link: &Path, metadata: &Metadata) -> Option<OsString> {
    let is_temporary = |name: &[u8]| name.starts_with(b"link_remap.") || name.starts_with(b".nfs");
    let mut entries = fs::read_dir(link.parent()?).ok()?.flatten();
    let entry = entries.find(|entry| entry.ino() == metadata.ino() && !is_temporary(entry.file_name().as_bytes()));
    entry.map(|entry| entry.file_name())
}

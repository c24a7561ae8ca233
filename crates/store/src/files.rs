//! The files in a snapshot's folder, which are sealed and checked where they lie.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::error::Context;
use crate::manifest::{self, BLOCK, Content, FileEntry, MAX_FILES, SavedFile};
use crate::{Damage, Error, Result, fsutil, layout, parallel, scan};

/// Blocks that one thread reads in a row, so that the kernel reads ahead.
const BLOCKS_PER_TASK: usize = 16;

/// Makes everything in the staging folder private and durable, and gives the entries for the manifest.
pub fn seal(root: &Path) -> Result<Vec<FileEntry>> {
    let (mut entries, mut paths) = collect(root)?;
    let tasks = tasks(entries.iter().enumerate());
    let checksums = parallel::map(&tasks, |scratch, (index, blocks)| {
        let entry = &entries[*index];
        let path = root.join(&entry.name);
        let (file, size) = fsutil::open(&path)?;
        if size != entry.size {
            return Err(Error::Invalid(format!("{} changed during the commit", path.display())));
        }
        fsutil::start_writeback(&file, blocks.start as u64 * BLOCK, blocks.len() as u64 * BLOCK);
        blocks.clone().map(|block| checksum(&file, size, block, scratch).doing("read", &path)).collect()
    })?;
    for ((index, blocks), checksums) in tasks.into_iter().zip::<Vec<Vec<u64>>>(checksums) {
        entries[index].checksums[blocks].copy_from_slice(&checksums);
    }
    paths.extend(entries.iter().map(|entry| root.join(&entry.name)));
    parallel::for_each(&paths, |path| fsutil::sync(path))?;
    Ok(entries)
}

/// Hashes the reflinks in a snapshot's `folder` and makes them durable. Those that no saved file uses any more go.
pub fn seal_reflinks(folder: &Path, files: &mut BTreeMap<String, SavedFile>) -> Result<()> {
    let mut used = HashSet::new();
    for file in files.values_mut() {
        let Content::Reflink { number, is_hashed } = file.content else { continue };
        let path = layout::reflink(folder, number);
        if !is_hashed {
            file.chunks = scan::hashes(&fsutil::open(&path)?.0, file.size, |cause| Error::of_reading(cause, &path))?;
        }
        used.insert(path);
    }
    let names = fsutil::names(folder)?;
    let all: Vec<_> =
        names.iter().filter(|name| name.starts_with(layout::REFLINK)).map(|name| folder.join(name)).collect();
    parallel::for_each(&all, |path| if used.contains(path) { fsutil::sync(path) } else { fsutil::remove(path) })
}

/// Finds the files, sorted by name, and the folders, and sets the modes of both.
fn collect(root: &Path) -> Result<(Vec<FileEntry>, Vec<PathBuf>)> {
    let (mut entries, mut folders, mut unvisited) = (Vec::new(), Vec::new(), vec![root.to_path_buf()]);
    while let Some(path) = unvisited.pop() {
        let refuse = |why: &str| Err(Error::Invalid(format!("cannot put {path:?} in a snapshot: {why}")));
        let status = fs::symlink_metadata(&path).doing("look at", &path)?;
        if status.is_dir() {
            fsutil::set_mode(&path, fsutil::FOLDER_MODE)?;
            for entry in fs::read_dir(&path).doing("list", &path)? {
                unvisited.push(entry.doing("list", &path)?.path());
            }
            folders.push(path);
            continue;
        }
        if !status.is_file() {
            return refuse("it is neither a regular file nor a folder");
        }
        if status.nlink() > 1 {
            return refuse("it has another hard link, through which it could change");
        }
        if entries.len() == MAX_FILES {
            return refuse("there are too many files");
        }
        let Some(name) = path.strip_prefix(root).ok().and_then(Path::to_str).filter(|name| manifest::is_path(name))
        else {
            return refuse("its name is too long, is not UTF-8 or has a control character");
        };
        fsutil::set_mode(&path, fsutil::FILE_MODE)?;
        let checksums = vec![0; status.len().div_ceil(BLOCK) as usize];
        entries.push(FileEntry { name: name.into(), size: status.len(), checksums });
    }
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok((entries, folders))
}

/// Checks, without reading it, that the file is there, has its size, and is reached through no symbolic link.
pub fn check_present(root: &Path, entry: &FileEntry) -> Result<()> {
    let path = root.join(&entry.name);
    let snapshot_folder = root.parent().unwrap_or(root);
    if let Some(link) =
        path.ancestors().skip(1).take_while(|up| up.starts_with(snapshot_folder)).find(|up| up.is_symlink())
    {
        return Err(Damage::new(link, "it is a symbolic link instead of a folder").into());
    }
    fsutil::expect_size(&path, entry.size)
}

/// Reads all files in parallel, through the page cache, where they stay for whoever reads them next.
pub fn verify(root: &Path, entries: &[FileEntry]) -> Result<Vec<Damage>> {
    let (mut damage, mut present) = (Vec::new(), Vec::new());
    for (index, entry) in entries.iter().enumerate() {
        match check_present(root, entry) {
            Ok(()) => present.push((index, entry)),
            Err(error) => damage.push(error.into_damage()?),
        }
    }
    let found = parallel::map(&tasks(present.into_iter()), |scratch, (index, blocks)| {
        let entry = &entries[*index];
        let path = root.join(&entry.name);
        let (file, _) = fsutil::open(&path)?;
        let mut found = Vec::new();
        for block in blocks.clone() {
            let damage = match checksum(&file, entry.size, block, scratch).reading(&path) {
                Ok(actual) if actual == entry.checksums[block] => continue,
                Ok(_) => Damage::new(&path, "the 1 MiB block does not match its checksum"),
                Err(error) => error.into_damage()?,
            };
            found.push(damage.at(block as u64 * BLOCK));
        }
        Ok(found)
    })?;
    damage.extend(found.into_iter().flatten());
    Ok(damage)
}

/// Cuts numbered files into ranges of blocks.
fn tasks<'a>(entries: impl Iterator<Item = (usize, &'a FileEntry)>) -> Vec<(usize, Range<usize>)> {
    let cut = |(index, entry): (usize, &FileEntry)| {
        let blocks = entry.checksums.len();
        (0..blocks).step_by(BLOCKS_PER_TASK).map(move |first| (index, first..blocks.min(first + BLOCKS_PER_TASK)))
    };
    entries.flat_map(cut).collect()
}

fn checksum(file: &fs::File, size: u64, block: usize, scratch: &mut Vec<u8>) -> std::io::Result<u64> {
    let offset = block as u64 * BLOCK;
    scratch.resize((size - offset).min(BLOCK) as usize, 0);
    file.read_exact_at(scratch, offset)?;
    Ok(xxh3_64(scratch))
}

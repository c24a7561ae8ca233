//! Connects the job's standard streams, and their duplicates, to those of the restoring command.

use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;

use crate::error::{Context, Result};
use crate::images::{Files, Image, Kind, fdinfo};
use crate::sockets;
use crate::survey::Survey;
use crate::tree::{Outside, Role, Tree};

/// Fields that `pipe_entry` and `tty_file_entry` have in common: the pipe or terminal, and how it was opened.
const OBJECT: u32 = 2;
const FLAGS: u32 = 3;

/// The name under which CRIU is handed a standard stream.
pub(crate) fn inherited_name(stream: usize) -> String {
    format!("gpunap-stream-{stream}")
}

/// The id of the file behind a standard stream in a descriptor table.
fn id_at(table: &Image, stream: usize) -> Option<u64> {
    table.entries.iter().find(|entry| entry.number(fdinfo::FD) == stream as u64).map(|entry| entry.number(fdinfo::ID))
}

/// Finds the open files that a restore replaces. `tables` begins with the root's.
pub(crate) fn find_outside(files: &Files, tables: &[Image], survey: &Survey) -> Vec<Outside> {
    const TERMINAL_FILE: u32 = 6;
    let mut outside = Vec::new();
    let mut unclaimed_outputs = Vec::new();
    // The first standard stream, in any process, that is one of these files.
    let claimed = |ids: &[u64], streams: &[usize]| {
        let is_among = |table, stream| id_at(table, stream).is_some_and(|id| ids.contains(&id));
        tables.iter().find_map(|table| streams.iter().copied().find(|&stream| is_among(table, stream)))
    };

    for kind in [Kind::Pipe, Kind::Terminal] {
        let mut all: Vec<_> = files.of(kind).collect();
        all.retain(|(_, file)| match kind {
            Kind::Pipe => survey.outside_pipes.contains(&file.number(OBJECT)),
            // CRIU records no path for a terminal that was declared external.
            _ => file.number(TERMINAL_FILE) == 0,
        });
        for (id, file) in &all {
            let same = all.iter().filter(|(_, other)| other.number(OBJECT) == file.number(OBJECT));
            let same: Vec<u64> = same.map(|(id, _)| *id).collect();
            let reads = file.number(FLAGS) as i32 & libc::O_ACCMODE == libc::O_RDONLY;
            let stream = match (kind, claimed(&same, if reads { &[0] } else { &[1, 2] })) {
                (Kind::Terminal, None) => Some(if reads { 0 } else { 2 }),
                // The job reads what the pipe held, and then its end.
                (_, None) if reads => continue,
                (_, stream) => stream,
            };
            if stream.is_none() {
                unclaimed_outputs.push(outside.len());
            }
            outside.push(Outside { id: *id, stream });
        }
    }
    // A job that captures its own output keeps the real one under another number.
    let own_pipes: Vec<u64> = files.of(Kind::Pipe).chain(files.of(Kind::Terminal)).map(|(id, _)| id).collect();
    let output = tables.first().and_then(|root| id_at(root, 1));
    if output.is_some_and(|id| own_pipes.contains(&id) && outside.iter().all(|file| file.id != id)) {
        unclaimed_outputs.into_iter().for_each(|index| outside[index].stream = Some(1));
    }
    for id in sockets::outside_unix(files).into_iter().chain(sockets::outside_tcp(files)) {
        outside.extend(claimed(&[id], &[1, 2, 0]).map(|stream| Outside { id, stream: Some(stream) }));
    }
    outside
}

/// What became of the job's output files.
#[derive(Default)]
pub(crate) struct Redirection {
    /// The ids of files that the job no longer writes to.
    pub abandoned: Vec<u64>,
    /// The ids of files that the job now writes to through one of the restoring command's streams, and that stream.
    pub shared: Vec<(u64, File)>,
    /// The ids of the files that were the standard output or error of some process.
    pub outputs: Vec<u64>,
}

/// Points the descriptors that led out of the tree at `streams`.
pub(crate) fn redirect(
    tree: &Tree,
    files: &mut Files,
    tables: &mut [Image],
    streams: [BorrowedFd; 3],
) -> Result<Redirection> {
    let roots = [0, 1, 2].map(|stream| tables.first().and_then(|root| id_at(root, stream)));
    let mut replaced = tree.outside.clone();
    // Of a file that the job had on both output streams, one stream alone may be replaced.
    let mut kept = [false; 3];
    let outputs = tables.iter().flat_map(|table| [1, 2].map(|stream| id_at(table, stream))).flatten().collect();
    let mut redirection = Redirection { outputs, ..Redirection::default() };
    for stream in [1, 2] {
        let Some(id) = roots[stream] else { continue };
        let log = tree.files.iter().find(|file| file.ids.contains(&id) && matches!(file.role, Role::Log { .. }));
        let Some(log) = log else { continue };
        let ours = streams[stream].try_clone_to_owned().map(File::from).cannot(|| "use a standard stream".into())?;
        let metadata = ours.metadata().cannot(|| "examine a standard stream".into())?;
        if !metadata.is_file() {
            // Two descriptions of one file would overwrite each other's output.
            kept[stream] = redirection.shared.iter().all(|(shared, _)| *shared != id);
            continue;
        }
        replaced.push(Outside { id, stream: Some(stream) });
        if fs::metadata(&log.node.path).is_ok_and(|log| (log.dev(), log.ino()) == (metadata.dev(), metadata.ino())) {
            redirection.shared.push((id, ours));
        }
    }
    if let Some(id) = roots[1].filter(|id| redirection.shared.iter().any(|(shared, _)| shared == id)) {
        kept[1] &= roots[2] != Some(id);
    }

    let new_ids = [0, 1, 2].map(|stream| files.add_regular(&format!("/{}", inherited_name(stream))));
    let null = files.add_regular("/dev/null");
    let mut still_open = Vec::new();
    for entry in tables.iter_mut().flat_map(|table| &mut table.entries) {
        let (id, number) = (entry.number(fdinfo::ID), entry.number(fdinfo::FD) as usize);
        let choices: Vec<_> = replaced.iter().filter(|file| file.id == id).map(|file| file.stream).collect();
        let Some(&first) = choices.first() else { continue };
        // One terminal is usually all three streams, and each gets its own replacement.
        let is_standard = roots.get(number) == Some(&Some(id));
        if is_standard && kept[number] {
            still_open.push(id);
            continue;
        }
        let is_file = tree.outside.iter().all(|file| file.id != id);
        let stream = if is_standard && (!is_file || choices.contains(&Some(number))) { Some(number) } else { first };
        entry.set(fdinfo::ID, stream.map_or(null, |stream| new_ids[stream])).set(fdinfo::KIND, Kind::Regular as u64);
    }
    files.remove(&tree.outside.iter().map(|file| file.id).collect::<Vec<_>>());
    let in_use = |id: &u64| still_open.contains(id) || redirection.shared.iter().any(|(shared, _)| shared == id);
    redirection.abandoned = replaced.iter().map(|file| file.id).filter(|id| !in_use(id)).collect();
    Ok(redirection)
}

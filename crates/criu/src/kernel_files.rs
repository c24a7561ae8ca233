//! Descriptors into `/proc` and `/sys`, whose targets come and go with processes, threads and control groups.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpunap_os::process::ProcessId;

use crate::error::Result;
use crate::images::{self, Files, Image, Kind, fdinfo, regular, remap};
use crate::inject::Stopped;
use crate::survey::is_kernels;
use crate::tree::{self, Tree};
use crate::{Pid, proc};

/// What is opened in place of a file and of a folder that are gone. Nothing can be created in that folder.
const STAND_INS: [&str; 2] = ["/dev/null", "/proc/fs"];

/// A file that does not exist yet when CRIU opens the others, because it makes the threads last.
pub(crate) struct Postponed {
    id: u64,
    path: PathBuf,
    flags: u64,
    position: u64,
}

/// For a file of a process that has ended, CRIU would start another under that pid, which may be taken.
pub(crate) fn forget_remaps(files: &Files, remaps: &mut Image) {
    let kernels = files.of(Kind::Regular).filter(|(_, file)| is_kernels(&images::path_in(file, regular::NAME)));
    let ids: HashSet<u64> = kernels.map(|(id, _)| id).collect();
    remaps.entries.retain(|remap| !ids.contains(&remap.number(remap::ID)));
}

/// Gives a stand-in to each file that CRIU could not open, and returns those that can be opened later.
///
/// `threads` are the ids of the job's threads.
pub(crate) fn adapt(files: &mut Files, tree: &Tree, threads: &HashSet<Pid>, in_namespace: bool) -> Vec<Postponed> {
    let is_process = |id| tree.processes.iter().any(|process| process.own_pid == id);
    // A process that has its pid since before the snapshot is the one that had it then.
    let is_the_same = |pid: Pid| {
        let age = ProcessId::of(pid as u32).and_then(ProcessId::age).filter(|_| tree.boot == proc::boot());
        !in_namespace && age.is_some_and(|age| tree::time(SystemTime::now() - age) <= tree.frozen)
    };
    let mut postponed = Vec::new();
    files.edit_all(Kind::Regular, |id, entry| {
        let path = images::path_in(entry, regular::NAME);
        if !is_kernels(&path) {
            return;
        }
        let parts: Vec<&str> =
            path.strip_prefix("/proc").into_iter().flatten().filter_map(|part| part.to_str()).collect();
        let number = |index: usize| parts.get(index).and_then(|part| part.parse::<Pid>().ok());
        let thread = number(2).filter(|_| parts[1] == "task").or(number(0));
        let (is_there, comes_later) = match number(0).zip(thread) {
            None => (path.exists(), false),
            Some((pid, _)) if !threads.contains(&pid) => (is_the_same(pid) && path.exists(), false),
            Some((_, thread)) if !threads.contains(&thread) => (false, false),
            Some((pid, thread)) => {
                let is_early =
                    is_process(pid) && thread == pid && !parts.iter().rev().skip(1).any(|part| *part == "fdinfo");
                (is_early, !is_early)
            }
        };
        let (flags, position) = (entry.number(regular::FLAGS), entry.number(regular::POSITION));
        if !is_there {
            tracing::debug!(path = %path.display(), comes_later, "opening a stand-in");
            entry.set_bytes(regular::NAME, STAND_INS[usize::from(images::is_folder(entry))]).set(regular::POSITION, 0);
            postponed.extend(comes_later.then_some(Postponed { id, path, flags, position }));
        }
        [regular::SIZE, regular::MODE, regular::BUILD_ID].into_iter().for_each(|field| entry.remove(field));
    });
    postponed
}

/// Has a restored process, which does not run yet, put its postponed files in the place of their stand-ins.
pub(crate) fn open_postponed(
    images: &Path,
    own_pid: Pid,
    pid: Pid,
    postponed: &[Postponed],
    notes: &mut Vec<String>,
) -> Result<()> {
    if postponed.is_empty() {
        return Ok(());
    }
    for descriptor in images::descriptor_table(images, own_pid)?.entries {
        let Some(file) = postponed.iter().find(|file| file.id == descriptor.number(fdinfo::ID)) else { continue };
        // CRIU may be tracing the main thread already.
        let thread = proc::threads(pid).find(|thread| *thread != pid).unwrap_or(pid);
        let on_exec = if descriptor.number(fdinfo::FLAGS) == 0 { 0 } else { libc::O_CLOEXEC as u64 };
        let opened = Stopped::in_futex(thread).and_then(|thread| {
            let path = thread.push(&file.path)?;
            let new = thread.call(libc::SYS_open, [path, file.flags, 0])?;
            // The file may be shorter now.
            let _ = thread.call(libc::SYS_lseek, [new, file.position, libc::SEEK_SET as u64]);
            let moved = thread.call(libc::SYS_dup3, [new, descriptor.number(fdinfo::FD), on_exec]);
            thread.call(libc::SYS_close, [new, 0, 0]).and(moved)
        });
        if let Err(error) = opened {
            notes.push(format!(
                "{} finds {} empty, because it cannot be opened: {error}",
                proc::describe(pid),
                file.path.display()
            ));
        }
    }
    Ok(())
}

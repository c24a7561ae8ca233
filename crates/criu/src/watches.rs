//! The files and folders that the job watches with inotify.

use std::path::PathBuf;

use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::images::{self, Files, Kind};
use crate::proto::Message;
use crate::{Pid, proc};

const WATCHES: u32 = 5;
const HANDLE: u32 = 7;
const PATH: u32 = 4;

/// Empty for a file that was deleted.
fn path(watch: &[u8]) -> PathBuf {
    images::path_in(&Message::decode(watch).unwrap_or_default().nested(HANDLE), PATH)
}

pub(crate) fn paths(files: &Files) -> Vec<PathBuf> {
    files.of(Kind::Inotify).flat_map(|(_, watcher)| watcher.all_bytes(WATCHES).map(path).collect::<Vec<_>>()).collect()
}

/// A line for each of these descriptors that has events waiting, which nothing can put back.
pub(crate) fn unread(watchers: &[(Pid, i32)]) -> Vec<String> {
    let waiting = |pid, number| {
        let process = pidfd_open(rustix::process::Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        rustix::io::ioctl_fionread(pidfd_getfd(process, number, PidfdGetfdFlags::empty()).ok()?).ok()
    };
    let behind = watchers.iter().filter(|(pid, number)| waiting(*pid, *number).is_some_and(|bytes| bytes != 0));
    behind
        .map(|(pid, _)| {
            format!("{} had inotify events that it had not read, and does not get them", proc::describe(*pid))
        })
        .collect()
}

/// Removes the watches of what is gone. Folders have been made again by now.
pub(crate) fn drop_lost(files: &mut Files, notes: &mut Vec<String>) {
    files.edit_all(Kind::Inotify, |_, watcher| {
        let watches: Vec<Vec<u8>> = watcher.all_bytes(WATCHES).map(Vec::from).collect();
        watcher.remove(WATCHES);
        for watch in watches {
            let path = path(&watch);
            if path.exists() {
                watcher.push_bytes(WATCHES, watch);
            } else if path.is_absolute() {
                notes.push(format!("{} is gone, and the job no longer watches it", path.display()));
            }
        }
    });
}

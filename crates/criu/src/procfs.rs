//! Questions about processes that `/proc` answers.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::Pid;

/// The children of `pid`, their children and so on, zombies included. Parents come before their children.
pub fn descendants(pid: Pid) -> Vec<Pid> {
    process_tree(pid).split_off(1)
}

/// `root`, followed by its [`descendants`].
pub fn process_tree(root: Pid) -> Vec<Pid> {
    let mut tree = vec![root];
    let mut next = 0;
    while let Some(&parent) = tree.get(next) {
        tree.extend(children(parent));
        next += 1;
    }
    tree
}

fn children(parent: Pid) -> Vec<Pid> {
    if !Path::new("/proc/thread-self/children").exists() {
        return numbered("/proc").filter(|&pid| parent_of(pid) == Some(parent)).collect();
    }
    let lists = numbered(&format!("/proc/{parent}/task"))
        .filter_map(|thread| fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).ok());
    let mut found: Vec<Pid> = lists.collect::<String>().split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
    found.sort_unstable();
    found.dedup();
    found
}

/// The entries of a directory whose names are numbers.
pub(crate) fn numbered(directory: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(directory).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// The text of a file that may hold names in any encoding; empty if it cannot be read.
pub(crate) fn text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The value after `key:` in a file such as `status` or `fdinfo/N`.
pub(crate) fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

pub(crate) fn status(pid: Pid, key: &str) -> Option<String> {
    value(&text(format!("/proc/{pid}/status")), key).map(str::to_owned)
}

/// A process's parent, which is 0 outside its pid namespace.
pub fn parent_of(pid: Pid) -> Option<Pid> {
    status(pid, "PPid")?.parse().ok()
}

/// What `getpid` returns in the process.
pub(crate) fn own_pid(pid: Pid) -> Option<Pid> {
    status(pid, "NSpid")?.split_whitespace().last()?.parse().ok()
}

/// The identity of one of a process's namespaces.
pub(crate) fn namespace(process: impl std::fmt::Display, kind: &str) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/ns/{kind}")).ok().map(|metadata| metadata.ino())
}

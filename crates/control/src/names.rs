//! Names for jobs.
//!
//! They are kept in a file, since a program may overwrite its environment and close its descriptors. A name belongs to
//! one process and ends with it, so nothing has to clean up after a job.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Kind, Result};

const LONGEST: usize = 80;

/// Says why a text cannot be a name.
pub fn check(name: &str) -> std::result::Result<(), String> {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.:/@+".contains(c);
    match name.chars().find(|&c| !is_allowed(c)) {
        Some(c) => Err(format!("a name cannot have {c:?} in it; use letters, digits and - _ . : / @ +")),
        None if name.len() > LONGEST => Err(format!("a name has at most {LONGEST} bytes")),
        None if !name.starts_with(char::is_alphanumeric) => Err("a name starts with a letter or a digit".into()),
        None if !name.contains(char::is_alphabetic) => Err("a name needs a letter, or it would look like a pid".into()),
        None => Ok(()),
    }
}

/// Tells this boot and pid namespace from others, in which a [`ProcessId`] means nothing.
pub fn scope() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{}-{}", boot.trim(), process::namespace(std::process::id(), "pid").unwrap_or(0))
}

/// The names of one user's jobs.
#[derive(Clone, Debug)]
pub struct Names(PathBuf);

impl Names {
    /// Those that are kept below this folder, which is the user's own.
    pub fn below(home: &Path) -> Self {
        Self(home.join("names").join(scope()))
    }

    /// Every name whose process runs.
    pub fn all(&self) -> BTreeMap<String, ProcessId> {
        let read = fs::read(&self.0).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let mut all: BTreeMap<String, ProcessId> = read.unwrap_or_default();
        all.retain(|_, process| process.is_alive());
        all
    }

    /// The pid of the job with this name.
    pub fn find(&self, name: &str) -> Result<u32> {
        let absent = || Kind::NoJob.because(format_args!("no job is named {name}; `gpunap status` lists the jobs"));
        self.all().get(name).map(|process| process.pid).ok_or_else(absent)
    }

    /// The name of the nearest job that each of these processes is in, where there is one.
    pub fn of(&self, pids: impl IntoIterator<Item = u32>) -> BTreeMap<u32, String> {
        let named: BTreeMap<u32, String> = self.all().into_iter().map(|(name, root)| (root.pid, name)).collect();
        let nearest = |pid| [pid].into_iter().chain(process::ancestors(pid)).find_map(|it| named.get(&it).cloned());
        pids.into_iter().filter_map(|pid| Some((pid, nearest(pid)?))).collect()
    }

    /// Gives a process a name, unless another that runs has it.
    pub fn give(&self, name: &str, pid: u32) -> Result<()> {
        check(name).map_err(|reason| Kind::Failed.because(reason))?;
        let process = ProcessId::of(pid).ok_or_else(|| Kind::NoJob.because(format_args!("process {pid} has ended")))?;
        let failed = |error| Kind::Failed.because(format_args!("cannot write {}: {error}", self.0.display()));
        let folder = self.0.parent().unwrap_or(&self.0);
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock"))).map_err(failed)?;
        lock.lock().map_err(failed)?;
        let mut all = self.all();
        if let Some(other) = all.insert(name.into(), process).filter(|other| *other != process) {
            return Err(taken(name, other.pid));
        }
        let draft = self.0.with_extension("new");
        fs::write(&draft, serde_json::json!(all).to_string()).and_then(|()| fs::rename(draft, &self.0)).map_err(failed)
    }

    /// Fails if a job that runs has this name.
    pub fn check_free(&self, name: &str) -> Result<()> {
        self.all().get(name).map_or(Ok(()), |other| Err(taken(name, other.pid)))
    }
}

fn taken(name: &str, pid: u32) -> gpunap_protocol::Failure {
    Kind::WrongState.because(format_args!("the job of process {pid} is named {name} already; choose another name"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_be_taken_for_a_pid_or_an_option() {
        for name in ["chat", "7b", "Qwen/Qwen3-8B", "llama3.1:8b", "模型"] {
            assert_eq!(check(name), Ok(()));
        }
        for name in ["", "42", "+42", "4.2", "-x", "../x", "a b", "a\n", "a\"", &"a".repeat(81)] {
            assert!(check(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_name_has_one_holder_and_ends_with_it() {
        let home = tempfile::tempdir().unwrap();
        let (names, own) = (Names::below(home.path()), std::process::id());
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        names.give("outer", own).unwrap();
        assert_eq!(names.of([child.id()])[&child.id()], "outer");
        names.give("chat", child.id()).unwrap();
        assert_eq!((names.find("chat"), &*names.of([child.id()])[&child.id()]), (Ok(child.id()), "chat"));
        assert_eq!(names.give("chat", own).unwrap_err().kind, Kind::WrongState);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(names.find("chat").unwrap_err().kind, Kind::NoJob);
        assert_eq!(names.give("chat", own), Ok(()));
    }
}

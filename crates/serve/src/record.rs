//! What `serve` keeps on disk: the records by which the next one finds its jobs, and the models' logs.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gpunap_control::{Kind, Result, names};
use gpunap_os::files::private_folder;
use gpunap_os::process::ProcessId;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::config::Config;

/// A log that has grown past this becomes the older one.
const LARGEST_LOG: u64 = 64 << 20;

/// A model's job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    /// The [`names::scope`] of its processes.
    pub scope: String,
    /// The settings that it was started with.
    pub recipe: u64,
    /// It leads a session.
    pub root: ProcessId,
    /// The processes that were below the root when the server was ready.
    pub below: BTreeSet<ProcessId>,
    pub port: u16,
    pub is_ready: bool,
}

/// The folder of one set of models, which one `serve` has at a time.
pub struct Folder {
    pub path: PathBuf,
    pub logs: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn open(config: &Config, home: &Path) -> Result<Self> {
        // Machines may share a home.
        let identity = [rustix::system::uname().nodename().to_bytes(), config.identity.as_bytes()].join(&0);
        let path = std::path::absolute(home)?.join(format!("serve/{:016x}", xxh3_64(&identity)));
        let logs = config.logs.clone().unwrap_or_else(|| path.clone());
        for folder in [&path, &logs] {
            private_folder(folder)
                .map_err(|error| Kind::Failed.because(format_args!("cannot make {}: {error}", folder.display())))?;
        }
        let lock = File::create(path.join("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, logs, _lock: lock }),
            Err(TryLockError::Error(error)) => Err(error.into()),
            Err(TryLockError::WouldBlock) => {
                Err(Kind::Busy.because(format_args!("another gpunap serve is serving {}", config.identity)))
            }
        }
    }

    /// Those from this boot.
    pub fn records(&self) -> Vec<Record> {
        let paths = fs::read_dir(&self.path).into_iter().flatten().flatten().map(|entry| entry.path());
        let read = |path| serde_json::from_slice::<Record>(&fs::read(path).ok()?).ok();
        let all = paths.filter(|path| path.extension().is_some_and(|it| it == "job")).filter_map(read);
        all.filter(|record| record.scope == names::scope()).collect()
    }

    pub fn write(&self, record: &Record) -> io::Result<()> {
        let draft = self.path.join(file_name(&record.name, "new"));
        fs::write(&draft, serde_json::to_vec(record)?)?;
        fs::rename(draft, self.path.join(file_name(&record.name, "job")))
    }

    pub fn forget(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(file_name(name, "job")));
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.logs.join(file_name(name, "log"))
    }

    /// The job writes to it directly, so that it does not depend on `serve`.
    pub fn open_log(&self, name: &str) -> Result<File> {
        let path = self.log(name);
        let opened = File::options().create(true).append(true).mode(0o600).open(&path);
        opened.map_err(|error| Kind::Failed.because(format_args!("cannot write {}: {error}", path.display())))
    }

    /// By a copy, since the job keeps the file open.
    pub fn rotate_log(&self, name: &str) {
        let path = self.log(name);
        if path.metadata().is_ok_and(|file| file.len() > LARGEST_LOG) {
            let _ = fs::copy(&path, path.with_added_extension("1")).and_then(|_| File::create(&path));
        }
    }
}

/// A name has no comma, so no two get the same file.
fn file_name(name: &str, extension: &str) -> String {
    format!("{}.{extension}", name.replace('/', ","))
}

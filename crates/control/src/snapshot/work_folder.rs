//! The temporary folder in which CRIU restores. A store may be read-only, or unable to hold links.
//!
//! The restore removes it, or its watchdog if the restore is killed, or a later restore if both are.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpunap_protocol::Result;

use super::mailbox::random_name;
use super::watchdog::RestoreWatchdog;

const PREFIX: &str = "gpunap-work-";
/// A folder is not locked when it is new, nor while the watchdog clears up.
const ABANDONED: Duration = Duration::from_secs(60);

/// See the module. Dropping this removes it.
pub struct WorkFolder {
    pub path: PathBuf,
    _lock: File,
}

impl WorkFolder {
    pub fn create(watchdog: &RestoreWatchdog) -> Result<Self> {
        let name = format!("{PREFIX}{}", random_name()?);
        let create_in = |parent: &Path| -> io::Result<Self> {
            remove_abandoned(parent);
            let path = std::path::absolute(parent.join(&name))?;
            watchdog.watch(&path);
            DirBuilder::new().mode(0o700).create(&path)?;
            let lock = File::open(&path).inspect_err(|_| drop(fs::remove_dir(&path)))?;
            // Where there are no locks, nobody can take it for abandoned either.
            let _ = lock.try_lock();
            Ok(Self { path, _lock: lock })
        };
        // `$TMPDIR` may be one of the job's folders that are gone.
        Ok(create_in(&std::env::temp_dir()).or_else(|_| create_in("/tmp".as_ref()))?)
    }
}

impl Drop for WorkFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

fn remove_abandoned(parent: &Path) {
    let is_old = |folder: fs::Metadata| {
        let age = folder.modified().ok().and_then(|time| time.elapsed().ok());
        folder.is_dir() && folder.uid() == rustix::process::geteuid().as_raw() && age > Some(ABANDONED)
    };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(is_old)
            && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_a_work_folder_that_is_old_and_unused_is_removed() {
        let parent = tempfile::tempdir().unwrap();
        let names = ["gpunap-work-left", "gpunap-work-used", "gpunap-work-new", "other"];
        let [left, used, _, other] = names.map(|name| {
            fs::create_dir_all(parent.path().join(name).join("images-0")).unwrap();
            File::open(parent.path().join(name)).unwrap()
        });
        [&left, &used, &other].iter().for_each(|it| it.set_modified(SystemTime::now() - 2 * ABANDONED).unwrap());
        used.lock().unwrap();
        remove_abandoned(parent.path());
        assert_eq!(names.map(|name| parent.path().join(name).exists()), [false, true, true, true]);
    }
}

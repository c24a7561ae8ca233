//! The folder of all local copies, which nobody else may be able to change or to lead elsewhere.

use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use gpunap_store::{Error, Result};

use crate::errors::{at, failed};

const ADVICE: &str = "set GPUNAP_S3_CACHE to a new folder of your own";
const STICKY: u32 = 0o1000;

/// Makes a copy's folder. Nothing is made in a folder before the way to that has been checked.
pub fn create(folder: &Path) -> Result<()> {
    for step in from_the_top(folder) {
        match DirBuilder::new().mode(0o700).create(step) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists && !step.is_dir() => {
                return Err(failed(format_args!("cannot create {}: {cause}; {ADVICE}", step.display())));
            }
            // Others may remove the copy at any time, and it is in a private folder.
            _ if step == folder => {}
            _ => check(step, Some(step) != folder.parent())?,
        }
    }
    Ok(())
}

fn from_the_top(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().collect::<Vec<_>>().into_iter().rev()
}

/// Checks the last step of a path. A folder on the way may be writable if it is sticky, as `/var/tmp` is.
fn check(step: &Path, is_on_the_way: bool) -> Result<()> {
    let status = step.symlink_metadata().map_err(at("look at", step))?;
    let is_own = [0, rustix::process::geteuid().as_raw()].contains(&status.uid());
    let is_closed = status.is_symlink() || status.mode() & 0o022 == 0 || is_on_the_way && status.mode() & STICKY != 0;
    if !is_own || !is_closed {
        return Err(Error::Untrusted(format!("others can write to {}; {ADVICE}", step.display())));
    }
    if !status.is_symlink() {
        return Ok(());
    }
    // The kernel refuses a loop of links.
    let target = step.metadata().and_then(|_| step.read_link()).map_err(at("follow", step))?;
    let target = step.parent().unwrap_or(step).join(target);
    from_the_top(&target).try_for_each(|it| check(it.components().as_path(), is_on_the_way || it != target))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn nothing_is_made_behind_a_folder_that_others_can_write() {
        let disk = tempfile::tempdir().unwrap();
        let path = |name: &str| disk.path().join(name);
        for (name, mode) in [("", 0o700), ("open", 0o777), ("sticky", 0o1777), ("own", 0o700)] {
            fs::create_dir_all(path(name)).unwrap();
            fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
        }
        for (link, target) in [("open/s3", "../own"), ("far", "open/s3/"), ("near", "own"), ("loop", "loop")] {
            symlink(target, path(link)).unwrap();
        }
        for cache in ["open/s3", "open/new", "far", "sticky", "loop"] {
            assert!(create(&path(cache).join("copy")).is_err(), "{cache}");
        }
        assert_eq!(["own", "sticky", "open"].map(|name| fs::read_dir(path(name)).unwrap().count()), [0, 0, 1]);
        for cache in ["sticky/user/s3", "near"] {
            create(&path(cache).join("copy")).unwrap();
            assert!(path(cache).join("copy").is_dir());
        }
    }
}

//! Whether anybody but the user and root could have written a store. Restoring runs the code in it.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::error::Context;
use crate::{Error, Result, Store, fsutil, layout};

/// The kernel's own limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

impl Store {
    /// Refuses a store that others could have written or could replace.
    ///
    /// Everything in the store and on the way to it must belong to this user or to root, and be writable by neither group
    /// nor others. Folders on the way may be writable if they are sticky, as `/tmp` is. Symbolic links are refused inside
    /// the store; on the way to it, they are followed under the same rules.
    pub fn check_private(&self) -> Result<()> {
        let mut reached = PathBuf::new();
        self.follow(&self.named, &mut reached, &mut 0)?;
        if reached != self.path() {
            return Err(self.not_private(&self.named, "no longer leads to the folder that was opened".into()));
        }
        let mut unvisited = vec![reached];
        while let Some(path) = unvisited.pop() {
            // A writer may be at work, so entries come and go.
            let Some(status) = fsutil::unless_missing(fs::symlink_metadata(&path)).doing("look at", &path)? else {
                continue;
            };
            if status.is_symlink() {
                return Err(self.not_private(&path, "is a symbolic link".into()));
            }
            self.check_entry(&path, &status, false)?;
            // Nothing is ever restored from those folders.
            let is_foreign =
                [layout::LOST_AND_FOUND, layout::REPLACED].iter().any(|name| path == self.layout.join(name));
            if status.is_dir() && !self.layout.is_unfinished(&path) && !is_foreign {
                for entry in fsutil::unless_missing(fs::read_dir(&path)).doing("list", &path)?.into_iter().flatten() {
                    unvisited.push(entry.doing("list", &path)?.path());
                }
            }
        }
        Ok(())
    }

    /// Resolves `path` from `reached` as the kernel does, checking every folder and link on the way.
    fn follow(&self, path: &Path, reached: &mut PathBuf, links: &mut usize) -> Result<()> {
        for component in path.components() {
            match component {
                Component::CurDir => continue,
                Component::ParentDir => _ = reached.pop(),
                other => reached.push(other),
            }
            let status = fs::symlink_metadata(&reached).doing("look at", reached)?;
            self.check_entry(reached, &status, true)?;
            if status.is_symlink() {
                *links += 1;
                if *links > MAX_LINKS {
                    return Err(self.not_private(reached, "is in a loop of symbolic links".into()));
                }
                let target = fs::read_link(&reached).doing("follow", reached)?;
                reached.pop();
                self.follow(&target, reached, links)?;
            }
        }
        Ok(())
    }

    fn check_entry(&self, path: &Path, status: &Metadata, on_the_way: bool) -> Result<()> {
        let (owner, user, mode) = (status.uid(), fsutil::own_user(), status.mode() & 0o7777);
        if owner != user && owner != 0 {
            let advice = fsutil::advice_on_owner(owner);
            return Err(self.not_private(path, format!("belongs to user {owner}, not to you (user {user}); {advice}")));
        }
        let harmless = on_the_way && (status.is_symlink() || mode & libc::S_ISVTX != 0);
        if mode & 0o022 != 0 && !harmless {
            let who = if mode & 0o002 != 0 { "everybody" } else { "its group" };
            return Err(self.not_private(path, format!("is writable by {who} (mode {mode:04o}; chmod go-w ends that)")));
        }
        Ok(())
    }

    fn not_private(&self, path: &Path, reason: String) -> Error {
        Error::NotPrivate { store: self.named.clone(), path: path.into(), reason }
    }
}

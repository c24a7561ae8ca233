//! What CRIU will open and the snapshot says no more about: devices, and in version 1 most files.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use super::compare::present;
use super::links;
use crate::error::{Error, Result};
use crate::images::{self, Files, Kind, regular};
use crate::survey;
use crate::tree::Node;

/// Fails if an entry that is not `known` cannot be opened once the folders are `created`.
pub(crate) fn check(files: &mut Files, known: &HashSet<u64>, created: &[Node]) -> Result<()> {
    let mut grown = Vec::new();
    for (id, entry) in files.of(Kind::Regular).filter(|(id, _)| !known.contains(id)) {
        let path = images::path_in(&entry, regular::NAME);
        // Entries without a mode are stand-ins, and CRIU opens terminals in its own way.
        let is_own = entry.number(regular::MODE) == 0 || path.starts_with("/dev/pts") || survey::is_kernels(&path);
        if is_own || created.iter().any(|folder| folder.path == path) {
            continue;
        }
        if images::is_written(&entry) {
            links::check(&path)?;
        }
        let problem = match present(&path)? {
            None => "is gone",
            Some(now) if now.is_file() && now.size() < entry.number(regular::SIZE) => "has changed",
            Some(_) => {
                grown.push(id);
                continue;
            }
        };
        return Err(Error::Files(format!(
            "{}, which the job has open, {problem}, and the snapshot does not hold it; put it back and restore again",
            path.display()
        )));
    }
    files.edit(Kind::Regular, &grown, |entry| entry.remove(regular::SIZE));
    Ok(())
}

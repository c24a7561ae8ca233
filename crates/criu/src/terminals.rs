//! Finds free numbers for the pseudo-terminals that the job opened itself.

use std::collections::BTreeSet;
use std::path::Path;

use gpunap_os::namespace::is_rootless;

use crate::error::Result;
use crate::images::{Files, Image, Kind, regular};
use crate::proc;

const FILE: &str = "tty-info.img";
const PSEUDO: u32 = 12;
const OWNER: [u32; 2] = [14, 15];
const INDEX: u32 = 1;

/// CRIU opens terminals until it gets the number it wants, and gives up after 32.
const REACH: u64 = 24;

/// Moves each terminal whose number is taken or out of CRIU's reach, and returns the image that says so.
pub(crate) fn renumber(images: &Path, files: &mut Files) -> Result<Image> {
    let mut terminals = Image::read_optional(images, FILE)?;
    // The new ones are the caller's anyway, and it could not give them away.
    for entry in terminals.entries.iter_mut().filter(|_| is_rootless()) {
        OWNER.into_iter().for_each(|field| entry.remove(field));
    }
    let own: BTreeSet<u64> =
        terminals.entries.iter().filter_map(|entry| entry.nested(PSEUDO).numbers(INDEX).next()).collect();
    let taken: BTreeSet<u64> = proc::numbered("/dev/pts").map(|index| index as u64).collect();
    let lowest = (0..).find(|index| !taken.contains(index)).unwrap_or(0);
    // From the top, since other programs are given the lowest.
    let mut spare = (lowest..lowest + REACH).rev().filter(|index| !taken.contains(index) && !own.contains(index));
    for &old in own.iter().filter(|&&index| taken.contains(&index) || index >= lowest + REACH) {
        let Some(new) = spare.next() else { break };
        for entry in &mut terminals.entries {
            let mut pseudo = entry.nested(PSEUDO);
            if pseudo.numbers(INDEX).eq([old]) {
                entry.set_bytes(PSEUDO, pseudo.set(INDEX, new).encode());
            }
        }
        files.edit_all(Kind::Regular, |_, slave| {
            if slave.bytes(regular::NAME) == format!("/dev/pts/{old}").as_bytes() {
                slave.set_bytes(regular::NAME, format!("/dev/pts/{new}"));
            }
        });
    }
    Ok(terminals)
}

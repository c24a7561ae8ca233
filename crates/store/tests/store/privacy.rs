//! Stores are private, and one that is not is refused.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use gpunap_store::Store;

use crate::common::*;

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

#[test]
fn everything_is_created_private() {
    let folder = scratch();
    let writer = Store::open_for_writing(folder.path().join("new/store")).unwrap();
    writer.set_job_record(&1.into()).unwrap();
    let pending = writer.begin().unwrap();
    fs::write(pending.files_dir().join("loose"), "x").unwrap();
    chmod(&pending.files_dir().join("loose"), 0o666);
    finish(pending, &job([1])).unwrap();
    for path in tree(folder.path()) {
        assert_eq!(mode(&path), if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    }
    writer.check_private().unwrap();
}

#[test]
fn an_empty_folder_is_made_private_unless_it_is_shared() {
    let folder = scratch();
    chmod(folder.path(), 0o1777);
    assert_error(Store::open_for_writing(folder.path()), "name a new folder inside it");
    assert_eq!(mode(folder.path()), 0o1777);
    chmod(folder.path(), 0o775);
    Store::open_for_writing(folder.path()).unwrap().check_private().unwrap();
    assert_eq!(mode(folder.path()), 0o700);
}

#[test]
fn write_bits_anywhere_are_refused_but_on_a_sticky_parent() {
    let (folder, writer) = new_store();
    save(&writer, &job([1]));
    for path in tree(&folder.path().canonicalize().unwrap()) {
        let original = mode(&path);
        for (bits, who) in [(0o020, "its group"), (0o002, "everybody")] {
            chmod(&path, original | bits);
            assert_error(writer.check_private(), &format!("{} is writable by {who}", path.display()));
        }
        chmod(&path, 0o1777);
        assert_eq!(writer.check_private().is_ok(), !path.starts_with(writer.path()), "{path:?}");
        chmod(&path, original | 0o044);
    }
    writer.check_private().unwrap();
}

#[test]
fn links_are_refused_inside_and_checked_on_the_way() {
    let (folder, writer) = new_store();
    let links = folder.path().join("links");
    fs::create_dir(&links).unwrap();
    chmod(&links, 0o755);
    symlink("../store", links.join("latest")).unwrap();
    let linked = Store::open(links.join("latest")).unwrap();
    linked.check_private().unwrap();
    chmod(&links, 0o777);
    assert_error(linked.check_private(), "links is writable by everybody");
    chmod(&links, 0o755);
    fs::remove_file(links.join("latest")).unwrap();
    symlink(".", links.join("latest")).unwrap();
    assert_error(linked.check_private(), "no longer leads");

    symlink(&links, writer.path().join("packs/1-0.pack")).unwrap();
    assert_error(writer.check_private(), "1-0.pack is a symbolic link");
}

#[test]
#[ignore = "needs root, to give files away"]
fn another_owner_anywhere_is_refused() {
    let (folder, writer) = new_store();
    save(&writer, &job([1]));
    for path in tree(&folder.path().canonicalize().unwrap()) {
        lchown(&path, Some(12345), None).unwrap();
        assert_error(writer.check_private(), &format!("{} belongs to user 12345", path.display()));
        assert_error(writer.check_private(), "use a folder such as /var/tmp/NAME");
        lchown(&path, Some(0), None).unwrap();
    }
    writer.check_private().unwrap();
}

//! The job's files come back exactly, and cost only what has changed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::{FileExt, MetadataExt};

use gpunap_store::{CHUNK, Writer};
use serde_json::json;

use crate::common::*;

/// Takes a snapshot of one file, and gives the bytes that were written for it.
fn save_file(writer: &Writer, name: &str, file: &File) -> u64 {
    let pending = writer.begin().unwrap();
    let saved = pending.add_file(name, file).unwrap();
    pending.commit(json!(null)).unwrap();
    saved.written
}

#[test]
fn random_work_on_files_comes_back_from_every_snapshot_that_is_kept() {
    let ((_folder, writer), mut random) = (new_store(), Random(5));
    let (files, mut history) = (["a", "b", "c"].map(|name| (name, file_of(b""))), BTreeMap::new());
    for id in 1..=30 {
        let pending = writer.begin().unwrap();
        for (name, file) in &files {
            // As before a stall, and then again in it.
            pending.add_file(name, file).unwrap();
            let at = random.below(40 * CHUNK) as u64;
            match random.below(4) {
                0 if pending.carry_file(name).unwrap().is_some() => continue,
                1 => file.set_len(at).unwrap(),
                _ => file.write_all_at(&vec![random.below(3) as u8; random.below(3 * CHUNK)], at).unwrap(),
            }
            pending.add_file(name, file).unwrap();
        }
        finish(pending, &job([id])).unwrap();
        history.insert(u64::from(id), files.each_ref().map(|(_, file)| content_of(file)));
        writer.prune(2).unwrap().removed.iter().for_each(|id| _ = history.remove(id));
        for (id, contents) in &history {
            let snapshot = writer.snapshot(*id).unwrap();
            for ((name, file), content) in files.iter().zip(contents) {
                assert!(extracted(&snapshot, name).unwrap() == *content, "{name} in snapshot {id}");
                assert_eq!(snapshot.file_matches(name, file).unwrap(), content_of(file) == *content);
            }
        }
    }
    assert_eq!(writer.verify(None).unwrap(), []);
}

#[test]
fn only_new_content_is_written_whatever_its_name_or_place() {
    let (_folder, writer) = new_store();
    let file = file_of(&bytes(&(1..=300).collect::<Vec<_>>()));
    assert_eq!(save_file(&writer, "model.pt.tmp", &file), chunks(300));
    file.write_all_at(&bytes(&[7, 1000, 1000, 0]), chunks(100)).unwrap();
    assert_eq!(save_file(&writer, "model.pt", &file), chunks(1));
    writer.prune(1).unwrap();
    let snapshot = writer.snapshot(2).unwrap();
    let sizes = snapshot.summary().sizes;
    assert_eq!(
        (sizes.saved_files, sizes.saved_files_written, allocated_chunks(&writer)),
        (chunks(300), chunks(1), 297)
    );
    assert!(extracted(&snapshot, "model.pt").unwrap() == content_of(&file));
}

#[test]
fn holes_and_small_files_cost_next_to_nothing() {
    let ((_folder, writer), mut sparse) = (new_store(), file_of(b"head"));
    sparse.write_all_at(b"middle", 3 << 40).unwrap();
    sparse.set_len((5 << 40) + 1).unwrap();
    let pending = writer.begin().unwrap();
    assert_eq!(pending.add_file("sparse", &sparse).unwrap().written, chunks(2));
    assert_eq!(sparse.stream_position().unwrap(), 0);
    (0..160)
        .map(|n: u32| n.to_string())
        .for_each(|name| _ = pending.add_file(&name, &file_of(name.as_bytes())).unwrap());
    pending.commit(json!(null)).unwrap();
    assert!(allocated_chunks(&writer) <= 12);

    let (snapshot, copy, mut middle) = (writer.snapshot(1).unwrap(), file_of(b""), [0; 6]);
    snapshot.extract_file("sparse", &copy).unwrap();
    copy.read_exact_at(&mut middle, 3 << 40).unwrap();
    let status = copy.metadata().unwrap();
    assert_eq!((&middle, status.len(), status.blocks() * 512 <= 4 << 20), (b"middle", (5 << 40) + 1, true));
    assert_eq!(extracted(&snapshot, "159").unwrap(), b"159");
}

#[test]
fn damage_names_the_file_and_is_not_carried_over() {
    let ((_folder, writer), file) = (new_store(), file_of(b"rows"));
    save_file(&writer, "metrics.db", &file);
    flip(&writer.path().join("packs/1-16.pack"), 1, 0);
    let expected = "1-16.pack at byte 0: the chunk does not match its checksum (saved file metrics.db)";
    assert!(writer.verify(None).unwrap()[0].to_string().ends_with(expected));
    assert_error(extracted(&writer.snapshot(1).unwrap(), "metrics.db"), expected);
    assert_eq!(writer.begin().unwrap().carry_file("metrics.db").unwrap(), None);
    assert_eq!(save_file(&writer, "metrics.db", &file), 4);
    assert_eq!(extracted(&writer.snapshot(2).unwrap(), "metrics.db").unwrap(), b"rows");
}

#[test]
fn what_cannot_be_saved_is_refused_and_a_file_can_be_left_out_again() {
    let ((folder, writer), file) = (new_store(), file_of(b"x"));
    let pending = writer.begin().unwrap();
    assert_error(pending.add_file("two\nlines", &file), "cannot be the name");
    assert_error(pending.add_file("folder", &File::open(folder.path()).unwrap()), "not a regular file");
    assert_eq!((pending.reflink_file("x", &file).unwrap(), pending.carry_file("x").unwrap()), (None, None));
    pending.add_file("x", &file).unwrap();
    pending.remove_file("x");
    pending.commit(json!(null)).unwrap();
    assert_error(writer.snapshot(1).unwrap().check_file("x"), "has no saved file x");
    writer.prune(1).unwrap();
    assert_eq!(tree(&writer.path().join("packs")).len(), 1);
}

//! Damage is always named, never loaded, and never built on.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use gpunap_store::{Base, CHUNK, Error, Store, StoredChunk};
use serde_json::json;

use crate::common::*;

#[test]
fn every_fault_in_every_file_is_named_and_never_returned() {
    let (_folder, writer) = new_store();
    let jobs = [job([1, 2, 0]), job([1, 3, 4])];
    jobs.iter().for_each(|job| _ = save(&writer, job));
    writer.set_job_record(&json!("record")).unwrap();
    let root = writer.path();
    let expect_named = |path: &Path, fault: &str| {
        let store = Store::open(root).unwrap();
        let found = store.verify(None).unwrap();
        assert!(!found.is_empty() && found.iter().all(|d| Path::new(&d.file) == path), "{path:?} {fault}: {found:?}");
        for (id, job) in (1..).zip(&jobs) {
            match store.snapshot(id).and_then(|snapshot| restore(&snapshot, job)) {
                Ok(()) => {
                    // A pack of the wrong size can still hold all that a snapshot needs: the second uses half of the first's.
                    let spared =
                        fault == "grown" || (fault.starts_with("cut") && id == 2 && path.ends_with("1-0.pack"));
                    assert!(spared || found.iter().all(|damage| damage.snapshot != Some(id)), "{path:?} {fault}");
                }
                Err(Error::Damaged(damage)) => assert_eq!((Path::new(&damage.file), damage.snapshot), (path, Some(id))),
                Err(other) => panic!("{path:?} {fault}: {other}"),
            }
        }
        assert!(store.job_record().map_or(path.ends_with("job"), |record| record == Some(json!("record"))));
    };
    let files: Vec<_> =
        tree(root).into_iter().filter(|path| path.is_file() && !path.ends_with("gpunap-store.lock")).collect();
    assert_eq!(files.len(), 8);
    for path in &files {
        let original = fs::read(path).unwrap();
        let size = original.len();
        // Every byte of the small files, and a sample of the packs.
        let offsets = || (0..size).step_by(if size < CHUNK { 1 } else { 9973 }).chain([size - 1]).map(|n| n as u64);
        for offset in offsets() {
            flip(path, offset, offset as u8 % 8);
            expect_named(path, &format!("flipped at {offset}"));
            flip(path, offset, offset as u8 % 8);
        }
        for offset in offsets().chain([size as u64 / 2]) {
            truncate(path, offset);
            expect_named(path, &format!("cut at {offset}"));
            fs::write(path, &original).unwrap();
        }
        truncate(path, size as u64 + 1);
        expect_named(path, "grown");
        if path.parent() != Some(root) {
            fs::remove_file(path).unwrap();
            expect_named(path, "missing");
            fs::create_dir(path).unwrap();
            expect_named(path, "a folder");
            fs::remove_dir(path).unwrap();
        }
        fs::write(path, &original).unwrap();
    }
    assert_eq!(writer.verify(None).unwrap(), []);
}

#[test]
fn damage_names_its_place() {
    let (_folder, writer) = new_store();
    save(&writer, &job([0, 1, 2]));
    let pack = writer.path().join("packs/1-0.pack");
    flip(&pack, chunks(1) + 5, 3);
    let problem = "the chunk does not match its checksum";
    let expected = json!([{
        "snapshot": 1, "file": pack, "offset": 65536, "buffer": { "process": 0, "id": 1 }, "chunk": 2, "problem": problem,
    }]);
    assert_eq!(json!(writer.verify(None).unwrap()), expected);
    let snapshot = writer.snapshot(1).unwrap();
    assert_error(restore(&snapshot, &job([0, 1, 2])), "1-0.pack at byte 65536 (chunk 2 of buffer 1 of process 0)");
    read(&snapshot, A, &[1]).unwrap();
    assert!(writer.list().unwrap()[0].suspect);
}

#[test]
fn a_flood_of_damage_is_counted() {
    let (_folder, writer) = new_store();
    save(&writer, &job(1..=1600));
    let found = writer.verify(Some(&|_| false)).unwrap();
    let (last, named) = found.split_last().unwrap();
    assert_eq!(last.problem, format!("{} more chunks are damaged", 1600 - named.len()));
}

#[test]
fn a_snapshot_does_not_build_on_a_broken_one() {
    let breakages: [fn(&Path); 3] = [
        |root| flip(&root.join("snapshots/2/manifest"), 60, 1),
        |root| truncate(&root.join("packs/2-0.pack"), 100),
        |root| fs::remove_file(root.join("packs/2-0.pack")).unwrap(),
    ];
    for breakage in breakages {
        let (_folder, writer) = new_store();
        save(&writer, &job([1, 2]));
        save(&writer, &job([1, 3]));
        breakage(writer.path());
        assert!(writer.list().unwrap().iter().map(|info| info.damage.len()).eq([0, 1]));
        assert_error(writer.begin_on(Base::Snapshot(2)), "snapshot 2 is damaged");
        let committed = save(&writer, &job([1, 3]));
        assert_eq!((committed.id, committed.base, committed.sizes.written), (3, Some(1), chunks(1)));
        assert_holds(&writer, 3, &job([1, 3]));
    }
}

#[test]
fn chunks_found_damaged_are_written_again() {
    let finders: [fn(&Store); 3] = [
        |store| {
            flip(&store.path().join("packs/1-0.pack"), 7, 7);
            assert_eq!(store.verify(None).unwrap().len(), 1);
        },
        |store| {
            flip(&store.path().join("packs/1-0.pack"), 7, 7);
            assert_error(restore(&store.snapshot(1).unwrap(), &job([1, 2])), "checksum");
        },
        |store| {
            let fits = |chunk: &StoredChunk| chunk.data[..32] == chunk.fingerprint.to_bytes();
            assert_eq!(store.verify(Some(&fits)).unwrap(), []);
            assert_eq!(store.verify(Some(&|chunk| chunk.chunk != 1)).unwrap()[0].chunk, Some(1));
        },
    ];
    for find in finders {
        let (_folder, writer) = new_store();
        save(&writer, &job([1, 2]));
        // Found while a snapshot is under way, the damage stops its commit.
        let pending = writer.begin().unwrap();
        find(&Store::open(writer.path()).unwrap());
        assert_error(finish(pending, &job([1, 2])), "would have reused this damaged pack");
        assert_eq!(save(&writer, &job([1, 2])).sizes.written, chunks(2));
        assert_holds(&writer, 2, &job([1, 2]));
    }
}

#[test]
fn links_are_not_followed_out_of_the_store() {
    for name in ["packs/1-0.pack", "snapshots/1/manifest", "snapshots/1/files/nested", "snapshots/1"] {
        let (folder, writer) = new_store();
        save(&writer, &job([1]));
        let (inside, outside) = (writer.path().join(name), folder.path().join("outside"));
        fs::rename(&inside, &outside).unwrap();
        symlink(&outside, &inside).unwrap();
        assert_error(writer.snapshot(1).and_then(|snapshot| restore(&snapshot, &job([1]))), name);
    }
}

#[test]
fn a_writer_repairs_the_marker() {
    let (folder, writer) = new_store();
    save(&writer, &job([1]));
    flip(&writer.path().join("gpunap-store"), 8, 1);
    assert_eq!(writer.verify(None).unwrap().len(), 1);
    drop(writer);
    assert_eq!(Store::open_for_writing(folder.path().join("store")).unwrap().verify(None).unwrap(), []);
}

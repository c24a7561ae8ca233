//! The format itself: the sample store, newer versions, and manifests whose checksums are right but whose contents are not.

use std::fs;
use std::path::Path;

use gpunap_store::{Error, Store};
use serde_json::json;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::common::*;
use crate::forge::{self, HEADER, JOB, MANIFEST, seal};

fn sample_jobs() -> [Job; 2] {
    [Job::from([(A, vec![1, 0, 2]), (B, vec![0])]), Job::from([(A, vec![1, 3, 0]), (B, vec![0])])]
}

/// A copy of the sample store of a version.
fn sample(version: u32) -> (TempDir, Store) {
    let folder = scratch();
    let copy = folder.path().join("store");
    forge::copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/store-v{version}")), &copy);
    (folder, Store::open(copy).unwrap())
}

fn marker_version(store: &Store) -> u8 {
    fs::read(store.path().join("gpunap-store")).unwrap()[8]
}

#[test]
fn the_samples_are_read_and_continued() {
    for version in [1, 2] {
        let ((_folder, store), jobs) = (sample(version), sample_jobs());
        assert_eq!(store.verify(None).unwrap(), []);
        assert_eq!(store.job_record().unwrap(), Some(json!({ "command": ["python", "train.py"], "finished": false })));
        (1..).zip(&jobs).for_each(|(id, job)| assert_holds(&store, id, job));
        let writer = Store::open_for_writing(store.path()).unwrap();
        drop(writer.begin().unwrap());
        assert_eq!(marker_version(&store), version as u8);
        assert_eq!(save(&writer, &jobs[1]).sizes.written, 0);
        assert_eq!((marker_version(&store), store.verify(None).unwrap()), (2, vec![]));
        assert_eq!(writer.prune(1).unwrap().removed, [1, 2]);
        assert_holds(&store, 3, &jobs[1]);
    }
}

#[test]
fn the_version_2_sample_has_saved_files_of_both_forms() {
    let (_folder, store) = sample(2);
    let snapshot = store.snapshot(2).unwrap();
    assert!(extracted(&snapshot, "packed").unwrap() == [&bytes(&[0])[..], b"rows"].concat());
    assert_eq!(extracted(&snapshot, "reflinked").unwrap(), b"weights");
    flip(&store.path().join("snapshots/2/reflink-0"), 1, 0);
    assert_error(
        extracted(&snapshot, "reflinked"),
        "reflink-0 at byte 0: the chunk does not match its hash (saved file reflinked)",
    );
    assert_eq!(store.verify(None).unwrap().len(), 1);
}

#[test]
fn an_interrupted_upgrade_loses_nothing() {
    // The new marker is half written, or it is in place and the snapshot is not.
    for (name, content) in [("gpunap-store.new", b"half".to_vec()), ("gpunap-store", seal(2, 1, b""))] {
        let ((_folder, store), jobs) = (sample(1), sample_jobs());
        fs::write(store.path().join(name), content).unwrap();
        fs::create_dir(store.path().join("snapshots/3.pending")).unwrap();
        let writer = Store::open_for_writing(store.path()).unwrap();
        assert_eq!(save(&writer, &jobs[1]).sizes.written, 0);
        (1..).zip([&jobs[0], &jobs[1], &jobs[1]]).for_each(|(id, job)| assert_holds(&store, id, job));
        assert_eq!((marker_version(&store), store.verify(None).unwrap()), (2, vec![]));
    }
}

/// A version-1 manifest's payload with one file and one buffer of one chunk, laid out as the documentation says.
fn payload(time: &[u8], name: &str, chunks: u32, slot: u32) -> Vec<u8> {
    let (u32, u64) = (u32::to_le_bytes, u64::to_le_bytes);
    let head = [&u64(1)[..], time, &u32(10), br#"{"step":1}"#].concat();
    let files = [&u32(1)[..], &u32(name.len() as u32), name.as_bytes(), &u64(6), &u64(xxh3_64(b"core 1"))].concat();
    let packs = [&u32(1)[..], &u64(1), &u32(0), &u32(1)].concat();
    let buffers = [&u32(1)[..], &u32(A.process), &u64(A.id), &u32(chunks)].concat();
    let chunk = [&[0, 0][..], &u32(slot), &u64(xxh3_64(&bytes(&[5]))), &fingerprint(5).to_bytes()].concat();
    [head, files, packs, buffers, chunk].concat()
}

#[test]
fn a_manifest_is_written_as_documented() {
    let (_folder, writer) = new_store();
    save(&writer, &job([WEIGHTS, 5]));
    let written = fs::read(writer.path().join("snapshots/1/manifest")).unwrap();
    let (u16, u32, u64, grains) = (u16::to_le_bytes, u32::to_le_bytes, u64::to_le_bytes, stored(WEIGHTS).len() / 256);
    let start = payload(&written[HEADER + 8..][..8], "nested/core.img", 1, 0);
    let packs = [&u32(1)[..], &u64(1), &u32(0), &u32((grains as u32 + 256).div_ceil(16))].concat();
    let buffers = [&u32(1)[..], &u32(A.process), &u64(A.id), &u32(2)].concat();
    let chunk = |content, offset: usize, len: usize| {
        let (checksum, fingerprint) = (xxh3_64(&stored(content)), fingerprint(content).to_bytes());
        [&u16(0)[..], &u32(offset as u32), &u16(len as u16), &u64(checksum), &fingerprint].concat()
    };
    let rest = [packs, buffers, chunk(WEIGHTS, 0, grains), chunk(5, grains, 256), vec![0; 4]].concat();
    assert_eq!(written, seal(2, MANIFEST, &[&start[..start.len() - 46 - 20 - 20], &rest].concat()));

    let pending = writer.begin().unwrap();
    pending.add_file("f", &file_of(&bytes(&[0, 7]))).unwrap();
    pending.commit(json!(null)).unwrap();
    let chunk = bytes(&[7]);
    let packs = [&u32(1)[..], &u64(2), &u32(16), &u32(16)].concat();
    let file = [&u32(1)[..], &u32(1), b"f", &u64(chunks(2)), &u32(u32::MAX), &u32(1)].concat();
    let chunk =
        [&u64(1)[..], blake3::hash(&chunk).as_bytes(), &u16(0), &u32(0), &u16(256), &u64(xxh3_64(&chunk))].concat();
    let written = fs::read(writer.path().join("snapshots/2/manifest")).unwrap();
    assert!(written.ends_with(&[&packs[..], &u32(0), &file, &chunk].concat()));
}

#[test]
fn escaping_names_and_wild_numbers_are_damage() {
    let (_folder, writer) = new_store();
    save(&writer, &job([5]));
    let refused = |file: Vec<u8>, expected: &str| {
        fs::write(writer.path().join("snapshots/1/manifest"), file).unwrap();
        assert_error(writer.snapshot(1), expected);
    };
    let manifest = |name, chunks, slot| seal(1, MANIFEST, &payload(&[0; 8], name, chunks, slot));
    for name in ["../manifest", "/absolute", "nested/../../x", "", ".", "a//b", "a\0b", "a\nb"] {
        refused(manifest(name, 1, 0), "is not allowed");
    }
    refused(manifest("a", u32::MAX, 0), "above the limit");
    refused(manifest("a", 1 << 24, 0), "more than it has room for");
    refused(manifest("a", 1, 1), "outside the packs");
    refused(manifest("a", 0, 0), "bytes follow");
    refused(seal(1, JOB, b"{}"), "another kind");
    refused(seal(0, MANIFEST, b""), "no format version 0");
    let mut huge = seal(1, MANIFEST, b"")[..32].to_vec();
    huge[16..24].fill(0xFF);
    huge.extend(xxh3_64(&huge).to_le_bytes());
    refused(huge, "above the limit");
}

#[test]
fn a_newer_version_is_refused_and_nothing_is_cleaned_or_pruned() {
    for (name, kind) in [("gpunap-store", 1), ("snapshots/1/manifest", MANIFEST), ("job", JOB)] {
        let (_folder, store) = sample(2);
        let writer = Store::open_for_writing(store.path()).unwrap();
        fs::write(store.path().join(name), seal(3, kind, b"from the future")).unwrap();
        fs::write(store.path().join("packs/9-0.pack"), "looks left over").unwrap();
        let (before, message) = (tree(store.path()), "has format version 3, newer than version 2");
        assert_error(writer.prune(1), message);
        drop(writer);
        assert_error(Store::open_for_writing(store.path()), message);
        assert_error(Store::open(store.path()).and_then(|store| store.verify(None)), message);
        assert_eq!(tree(store.path()), before);
        assert_holds(&store, 2, &sample_jobs()[1]);
        if kind == MANIFEST {
            let info = &store.list().unwrap()[0];
            assert_eq!((info.newer_version, info.damage.len()), (Some(3), 0));
            assert!(matches!(store.snapshot(1), Err(Error::NewerVersion { version: 3, .. })));
        }
    }
}

#[test]
fn mutated_manifests_with_valid_checksums_do_no_harm() {
    let (_folder, store) = sample(2);
    let path = store.path().join("snapshots/2/manifest");
    let original = fs::read(&path).unwrap().split_off(HEADER);
    let (mut random, mut accepted) = (Random(3), 0);
    for _ in 0..2000 {
        let mut payload = original.clone();
        for _ in 0..=random.below(3) {
            let at = random.below(payload.len());
            match random.below(8) {
                0 => payload.truncate(at + 1),
                1 => payload.insert(at, random.below(256) as u8),
                2 => payload[at..].iter_mut().take(8).for_each(|byte| *byte = 0xFF),
                3 | 4 => payload[at] = [0, 1, 2, b'.', b'/'][random.below(5)],
                _ => payload[at] ^= 1 << random.below(8),
            }
        }
        fs::write(&path, seal(2, MANIFEST, &payload)).unwrap();
        accepted += usize::from(forge::exercise(&store));
    }
    assert!((200..1800).contains(&accepted), "{accepted} of the mutants were accepted");
}

#[test]
fn the_index_of_80_gib_is_compact_and_can_be_built_on() {
    const CHUNKS: u32 = 80 << 14;
    let (_folder, writer) = new_store();
    save(&writer, &job([5]));
    // The manifest of one chunk is stretched over a sparse pack; only slot 0 is ever read.
    let mut payload = payload(&[0; 8], "nested/core.img", CHUNKS, 0);
    let slots = payload.len() - 46 - 20 - 4;
    payload[slots..][..4].copy_from_slice(&CHUNKS.to_le_bytes());
    let mut entry = payload[payload.len() - 46..].to_vec();
    for slot in 1..CHUNKS {
        entry[2..6].copy_from_slice(&slot.to_le_bytes());
        payload.extend_from_slice(&entry);
    }
    fs::write(writer.path().join("snapshots/1/manifest"), seal(1, MANIFEST, &payload)).unwrap();
    truncate(&writer.path().join("packs/1-0.pack"), 80 << 30);

    let mut contents = vec![5; CHUNKS as usize];
    contents[CHUNKS as usize - 1] = 6;
    let sizes = save(&writer, &job(contents)).sizes;
    assert_eq!((sizes.written, sizes.buffers()), (chunks(1), 80 << 30));
    assert!(writer.path().join("snapshots/2/manifest").metadata().unwrap().len() < 63_000_000);
    assert_eq!(writer.prune(1).unwrap().removed, [1]);
    let out = read(&writer.snapshot(2).unwrap(), A, &[CHUNKS - 1, 0]).unwrap();
    assert!(*out == *bytes(&[6, 5]));
}
